"""Computes now what does not depend on the inputs."""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds, walk
from graphfit.passes import no_ops
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_COMPUTED_WIDE = (
    kinds.UNARY | kinds.ARITHMETIC | kinds.REDUCTIONS | {"Where", "Gemm", "LogSoftmax", "MatMul", "Softmax"}
)
# They can turn a few numbers into any amount, so their size must be known before they run.
_SWELLING = kinds.named("ConstantOfShape ConvTranspose Expand OneHot Pad Range Resize Tile Upsample")
_UNROUNDED = "graphfit.unrounded"
_MAX_UNROUNDED_ELEMENTS = 1 << 16


@dataclasses.dataclass(frozen=True)
class FoldingOptions:
    max_growth_bytes: int = 100 * 1024  # How much larger one fold may make the model.
    max_total_growth_bytes: int = 256 << 20  # And all folds together.


@rule(root="Constant")
def lift_constant(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Constant node -> an initializer."""
    tensor = rw.dialect.constant_of(node)
    return rw.tensor(tensor) if tensor is not None and _can_be_initializer(node, rw) else None


def _can_be_initializer(node: ir.Node, rw: Rewriter) -> bool:
    """Functions hold no initializers, and each output of a subgraph needs a node that makes it."""
    if node.graph is rw.model.graph:
        return True
    return not node.outputs[0].is_graph_output() and node.graph not in walk.root_graphs(rw.model)


@rule(root=None)
def fold_constants(node: ir.Node, rw: Rewriter) -> Replacement:
    """An op whose inputs are all constant -> its results."""
    arrays = []
    for value in node.inputs:
        arrays.append(rw.constant(value))
        if arrays[-1] is None and value is not None:
            return None
    kind = rw.kind(node)
    if not arrays or kind == "Identity" or walk.subgraphs(node) or (not kind and not node.domain):
        return None
    if not rw.dialect.is_pure(node):
        return Declined("the op is random or unknown")
    if kind in kinds.QUANTIZING:
        return Declined("quantized weights stay quantized")
    if not all(dims.is_static(rw.shape(value)) for value in node.outputs):
        rw.facts.infer(node)  # Its inputs may have become constant since.
    freed = {value: a.nbytes for value, a in zip(node.inputs, arrays, strict=True) if a is not None}
    own = sum(size for value, size in freed.items() if _is_read_only_by(node, value))
    allowed = own + min(rw.options.max_growth_bytes, rw.options.max_total_growth_bytes - rw.folded_growth)
    too_large = Declined("the result would make the model much larger")
    if sum(_expected_bytes(rw, value) for value in node.outputs) > allowed:
        return too_large
    if kind in _SWELLING and not dims.is_static(rw.shape(node.outputs[0])):
        return Declined("the size of the result is not known")
    if kind in _COMPUTED_WIDE and rw.dtype(node.outputs[0]) == ir.DataType.FLOAT16:
        rw.folded_growth += int(_expected_bytes(rw, node.outputs[0])) - own
        return _fold_float16(node, rw, arrays)
    results = rw.dialect.evaluate(node, arrays)
    if results is None or not all(map(_has_type, results, map(rw.dtype, node.outputs))):
        return Declined("the reference engine cannot compute it")
    if (size := sum(result.nbytes for result in results)) > allowed:
        return too_large
    rw.folded_growth += size - own
    return [
        rw.tensor(result) if walk.is_needed(value) else None
        for value, result in zip(node.outputs, results, strict=True)
    ]


def _fold_float16(node: ir.Node, rw: Rewriter, arrays: list[np.ndarray | None]) -> Replacement:
    """Engines run a chain of float16 ops in float32 and round once, so a chain of folds does too."""
    wide = [
        value.meta.get(_UNROUNDED, array).astype(np.float32)
        if value is not None and array is not None and array.dtype == np.float16
        else array
        for value, array in zip(node.inputs, arrays, strict=True)
    ]
    results = rw.dialect.evaluate(node, wide)
    if results is None:
        return Declined("the reference engine cannot compute it")
    with np.errstate(over="ignore"):
        folded = rw.tensor(results[0], ir.DataType.FLOAT16)
    if results[0].size <= _MAX_UNROUNDED_ELEMENTS:
        folded.meta[_UNROUNDED] = results[0]
    return folded


def _is_read_only_by(node: ir.Node, value: ir.Value | None) -> bool:
    return value is not None and walk.use_count(value) == node.inputs.count(value)


def _expected_bytes(rw: Rewriter, value: ir.Value) -> float:
    dtype, shape = rw.dtype(value), rw.shape(value)
    size = dims.product(shape or ())
    return size * dtype.itemsize if dtype and dtype != ir.DataType.STRING and isinstance(size, int) else 0


def _has_type(array: np.ndarray, dtype: ir.DataType | None) -> bool:
    """ONNX Runtime hands 8-bit floats back as bytes."""
    return dtype is None or array.dtype == dtype.numpy()


@rule(root=None)
def fold_known_result(node: ir.Node, rw: Rewriter) -> Replacement:
    """Shape, Size and arithmetic on them -> a constant, where the sizes that it reads are fixed."""
    known = rw.facts[node.outputs[0]].constant if len(node.outputs) == 1 else None
    return None if known is None or rw.kind(node) in ("Constant", "Identity") else rw.tensor(known)


_STEPS = [lift_constant, *no_ops.RULES, fold_known_result, fold_constants]
FOLDING = Pass(
    "constant_folding",
    "Compute constant parts now, and drop ops that do nothing.",
    _STEPS,
    order=60,
    options=FoldingOptions,
    cleanup=_STEPS,
    aliases=["constfold"],
)
