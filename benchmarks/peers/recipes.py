"""How each peer's model file is made from the original, with the engines' own tools."""

import shutil
import subprocess
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import openvino
from onnxruntime import quantization
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

from benchmarks.corpus import Feed, common_shapes, read_feeds
from benchmarks.corpus.downloads import own_environment
from benchmarks.peers.store import Store

# What ONNX Runtime's transformer optimizer asks its user for: family, heads, hidden size.
TRANSFORMERS = {
    "minilm": ("bert", 12, 384),
    "distilbert": ("bert", 12, 768),
    "vit": ("vit", 12, 768),
    "whisper": ("bart", 6, 384),
    "dinov2": ("vit", 6, 384),
    "e5": ("bert", 12, 384),
    "embeddings": ("bert", 12, 384),
}
# Relu is listed so that it folds into the product before it.
PRODUCTS = ["Conv", "Gemm", "MatMul", "Relu"]
# These keep a convolutional network in int8 between its products.
BETWEEN_PRODUCTS = ["Add", "AveragePool", "Concat", "GlobalAveragePool", "MaxPool"]


def built(store: Store, recipe: str) -> Path:
    """The recipe's model file, made on first use."""
    path = store.model_file(recipe)
    if not path.exists():
        folder = path.parent.with_suffix(".partial")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        RECIPES[recipe](store, folder / path.name)
        folder.rename(path.parent)
    return path


def original(store: Store, path: Path) -> None:
    """Engines are faster on static shapes, so a peer gets them where all samples have the same."""
    if store.entry.is_tflite:
        shutil.copyfile(store.entry.model, path)
        return
    model = onnx.load(store.entry.model)
    for name, shape in (common_shapes(read_feeds(store.entry.tuning)) or {}).items():
        make_input_shape_fixed(model.graph, name, list(shape))
    onnx.save(model, path)


def transformer(store: Store, path: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    # Its own first step, the basic optimizations, imports torch: the preprocessed model has had them.
    source = str(built(store, "preprocessed"))
    optimize_model(source, *TRANSFORMERS.get(store.entry.name, ()), opt_level=0).save_model_to_file(str(path))


def preprocessed(store: Store, path: Path) -> None:
    """Folded and with inferred shapes, as ONNX Runtime's quantizers want it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    # These two would hide the MatMuls and constants that the quantizers and attention fusion look for.
    disabled = ["MatMulAddFusion", "ConstantSharing"]
    source = built(store, "original")
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=disabled)
    quantization.quant_pre_process(path, path, skip_optimization=True, skip_symbolic_shape=True)


def dynamic(store: Store, path: Path, *, bits: int, source: str = "preprocessed") -> None:
    quantization.quantize_dynamic(
        built(store, source),
        path,
        op_types_to_quantize=["MatMul", "Attention"],  # Its dynamic Conv is slower than float.
        per_channel=True,
        reduce_range=bits == 7,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def static(store: Store, path: Path, *, bits: int, products_only: bool) -> None:
    model = onnx.load(built(store, "preprocessed"))
    if next(opset.version for opset in model.opset_import if not opset.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # The first with per-channel scales.
    # Transformers are most accurate with attention's own products, and every MatMul's result, in float.
    weights = {tensor.name for tensor in model.graph.initializer}
    attention = [n.name for n in model.graph.node if n.op_type == "MatMul" and n.input[1] not in weights]
    quantization.quantize_static(
        model,
        path,
        FeedReader(read_feeds(store.entry.tuning)),
        op_types_to_quantize=PRODUCTS if products_only else PRODUCTS + BETWEEN_PRODUCTS,
        nodes_to_exclude=attention if products_only else [],
        per_channel=True,
        reduce_range=bits == 7,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"] if products_only else []},
        calibration_cache_path=store.folder / f"ranges-{'products' if products_only else 'all'}.json",
    )


def nbits(store: Store, path: Path, *, block_size: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = str(built(store, "preprocessed"))
    quantizer = MatMulNBitsQuantizer(source, 8, block_size, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def nncf_static(store: Store, path: Path, *, for_transformers: bool) -> None:
    import nncf

    feeds = read_feeds(store.entry.tuning)
    model = nncf.quantize(
        openvino.Core().read_model(built(store, "original")),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if for_transformers else None,
    )
    openvino.save_model(model, path, compress_to_fp16=False)


def nncf_weights(store: Store, path: Path) -> None:
    import nncf

    model = openvino.Core().read_model(built(store, "original"))
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(model, path, compress_to_fp16=False)


def run_litert_quantizer(recipe: str, model: Path, samples: Path, path: Path) -> None:
    python = own_environment("litert-quantizer-venv", "ai-edge-quantizer==0.10.0")
    subprocess.run(
        [python, Path(__file__).with_name("litert_jobs.py"), recipe, model, samples, path], check=True
    )


def litert_quantized(store: Store, path: Path, *, recipe: str) -> None:
    run_litert_quantizer(recipe, store.entry.model, store.entry.tuning, path)


RECIPES = {
    "original": original,
    "transformer": transformer,
    "transformer-dynamic8": partial(dynamic, bits=8, source="transformer"),
    "preprocessed": preprocessed,
    **{f"dynamic{bits}": partial(dynamic, bits=bits) for bits in (8, 7)},
    **{f"static{bits}": partial(static, bits=bits, products_only=False) for bits in (8, 7)},
    **{f"static-products{bits}": partial(static, bits=bits, products_only=True) for bits in (8, 7)},
    **{f"nbits-b{size}": partial(nbits, block_size=size) for size in (32, 128)},
    "nncf": partial(nncf_static, for_transformers=False),
    "nncf-transformer": partial(nncf_static, for_transformers=True),
    "nncf-weights": nncf_weights,
    "litert-static": partial(litert_quantized, recipe="static_wi8_ai8"),
    "litert-dynamic": partial(litert_quantized, recipe="dynamic_wi8_afp32"),
}
