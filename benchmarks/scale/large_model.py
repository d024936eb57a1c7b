"""A 3 GB model through `optimize` and an exact `tune`: `python -m benchmarks.scale.large_model`.

Each layer has a scale to fold into its weights. The exit code is 1 if `optimize` takes 1 GB of private
memory, leaves a scale or does not verify, or if the plan's results differ. It needs 20 GB of temporary disk.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import graphfit
from benchmarks.scale import watch
from graphfit.measure.error import output_error

MAX_PRIVATE_MB = 1000


def write_model(folder: Path, layers: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Writes model.onnx and its weights. Gives an input, and its output as numpy computes it."""
    random, nodes, weights = np.random.default_rng(0), [], []
    x = y = random.standard_normal((1, width), np.float32)
    with (folder / "weights.bin").open("wb") as file:
        for layer in range(layers):
            matrix = random.random((width, width), np.float32)
            matrix -= 0.5
            scale = np.float32(random.uniform(2, 4, width) / np.sqrt(width))
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=onnx.TensorProto.FLOAT, dims=matrix.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": "weights.bin",
                "offset": file.tell(),
                "length": matrix.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            matrix.tofile(file)
            weights += [tensor, numpy_helper.from_array(scale, f"s{layer}")]
            nodes += [
                helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"product{layer}"]),
                helper.make_node("Mul", [f"product{layer}", f"s{layer}"], [f"scaled{layer}"]),
                helper.make_node("Tanh", [f"scaled{layer}"], [f"x{layer + 1}"]),
            ]
            y = np.tanh(y @ matrix * scale)
    ports = (
        [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, width])] for n in (0, layers)
    )
    graph = helper.make_graph(nodes, "large", *ports, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return x, y


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=8192)
    parser.add_argument("--time-limit", type=float, default=90, help="of `tune`; 0 leaves it out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        x, y = write_model(folder, arguments.layers, arguments.width)
        print(f"Weights: {(folder / 'weights.bin').stat().st_size / 1e9:.2f} GB")
        with tempfile.TemporaryDirectory() as results:
            usage = watch.graphfit(
                "optimize", folder / "model.onnx", "-o", small := Path(results, "small.onnx")
            )
            left = [node.op_type for node in onnx.load(small, load_external_data=False).graph.node].count(
                "Mul"
            )
        print(
            usage.output + f"optimize: {usage.seconds:.1f} s, {usage.total_mb:.0f} MB private, {left} scales"
        )
        missed = usage.total_mb >= MAX_PRIVATE_MB or left > 0 or "Verified" not in usage.output
        if arguments.time_limit:
            plan = folder / "plan"
            usage = watch.graphfit(
                "tune", folder / "model.onnx", "-o", plan, "--time-limit", arguments.time_limit
            )
            error = output_error(y, graphfit.load(plan).run(None, {"x0": x})[0])
            print(
                f"{usage.output}tune: {usage.seconds:.1f} s, {usage.main_mb:.0f} MB private, and "
                f"{usage.total_mb:.0f} MB with the engines; error against numpy {error:.2g}"
            )
            missed = missed or error > 1e-4
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
