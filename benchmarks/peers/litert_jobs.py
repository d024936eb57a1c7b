"""Google's LiteRT quantizer, in its own environment: `litert_jobs.py RECIPE MODEL SAMPLES OUT`."""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from ai_edge_quantizer import qtyping, quantizer, recipe

SIGNATURE = "serving_default"


def prepared(path: Path) -> bytearray:
    """The quantizer needs float32 weights, the newer op codes, and a signature to calibrate through."""
    model = tfl.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    graph, kept = model.subgraphs[0], []
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    for op in graph.operators:
        source, name = graph.tensors[op.inputs[0]], model.operatorCodes[op.opcodeIndex].builtinCode
        if name != tfl.BuiltinOperator.DEQUANTIZE or source.type != tfl.TensorType.FLOAT16:
            kept.append(op)
            continue
        weights = model.buffers[source.buffer].data.view(np.float16).astype(np.float32)
        graph.tensors[op.outputs[0]].buffer = len(model.buffers)
        model.buffers.append(tfl.BufferT(weights.view(np.uint8)))
    graph.operators = kept
    inputs, outputs = (
        [tfl.TensorMapT(graph.tensors[index].name, index) for index in ports]
        for ports in (graph.inputs, graph.outputs)
    )
    model.signatureDefs = [tfl.SignatureDefT(inputs, outputs, SIGNATURE)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def main(name: str, model: str, samples: str, out: str) -> None:
    job = quantizer.Quantizer(prepared(Path(model)), getattr(recipe, name)())
    for port in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
        job.update_quantization_recipe(".*", port, algorithm_key=quantizer.AlgorithmName.NO_QUANTIZE)
    feeds = [dict(np.load(path)) for path in sorted(Path(samples).glob("*.npz"))]
    ranges = job.calibrate({SIGNATURE: feeds}, num_threads=1) if job.need_calibration else None
    Path(out).write_bytes(job.quantize(ranges).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
