"""Ways to write attention that reach the engines' faster kernels."""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.passes.axes import permutation
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# Queries, keys and values start as [batch, tokens, heads, channels].
_TOKENS, _CHANNELS = 1, 3
_HEADS_FIRST = [0, 2, 1, 3]
_TOKENS_LAST = [0, 2, 3, 1]
_MICROSOFT = "com.microsoft"
_LEAST_STEP = 1e-15  # Keeps a constant channel from dividing by zero.


@dataclasses.dataclass(frozen=True)
class _Scores:
    """q @ k^T on its way to a Softmax over the keys."""

    queries: ir.Value
    keys: ir.Value
    scale: float
    is_masked: bool
    softmax: ir.Node


def _untransposed(rw: Rewriter, reader: ir.Node, index: int, perm: list[int]) -> ir.Value | None:
    transpose = rw.producer(reader.inputs[index], "Transpose")
    return transpose.inputs[0] if transpose is not None and permutation(rw, transpose) == perm else None


def _scores_at(rw: Rewriter, matmul: ir.Node) -> _Scores | None:
    queries, keys = _untransposed(rw, matmul, 0, _HEADS_FIRST), _untransposed(rw, matmul, 1, _TOKENS_LAST)
    if queries is None or keys is None or rw.dtype(queries) != ir.DataType.FLOAT:
        return None
    value, scale, is_masked = matmul.outputs[0], 1.0, False
    while step := rw.sole_reader(value, "Add", "Div", "Mul"):
        kind = rw.kind(step)
        if kind == "Add":
            is_masked = True
        elif factor := rw.scalar(step.inputs[kind == "Div" or step.inputs[0] is value]):
            scale *= factor if kind == "Mul" else 1 / factor
        else:
            return None
        value = step.outputs[0]
    softmax = rw.sole_reader(value, "Softmax")
    if softmax is None or rw.rank(value) != 4:
        return None
    is_over_keys = rw.attribute(softmax, "axis", -1 if rw.opset >= 13 else 1) in (-1, 3)
    return _Scores(queries, keys, scale, is_masked, softmax) if is_over_keys else None


def _broadcasting(rw: Rewriter, *operands: ir.Value) -> Declined | None:
    shapes = [rw.shape(operand) for operand in operands]
    if all(shapes) and len({shape[::2] for shape in shapes if shape}) == 1:
        return None
    return Declined("the operands may differ in their batch size or their heads")


@rule(root="MatMul", bit_exact=False)
def read_keys_in_place(node: ir.Node, rw: Rewriter) -> Replacement:
    """q @ k^T -> Einsum(q, k). OpenVINO's fused attention then reads the keys without a copy."""
    queries, keys = _untransposed(rw, node, 0, _HEADS_FIRST), _untransposed(rw, node, 1, _TOKENS_LAST)
    if queries is None or keys is None or rw.dtype(queries) != ir.DataType.FLOAT:
        return None
    if not rw.dialect.supports("Einsum"):
        return Declined(f"opset {rw.opset} has no Einsum")
    if refusal := _broadcasting(rw, queries, keys):
        return refusal
    if not all(isinstance(size, int) and size for x in (queries, keys) for size in rw.shape(x) or ()):
        return Declined("an operand may be empty, on which ONNX Runtime's Einsum crashes")
    keys = rw.op("Transpose", keys, perm=_HEADS_FIRST)
    return rw.op("Einsum", node.inputs[0], keys, equation="bhqc,bhkc->bhqk")


@rule(root="MatMul", bit_exact=False)
def fuse_attention(node: ir.Node, rw: Rewriter) -> Replacement:
    """Softmax(q @ k^T) @ v -> MultiHeadAttention, which ONNX Runtime computes without storing the scores."""
    scores = _scores_at(rw, node)
    last = rw.sole_reader(scores.softmax.outputs[0], "MatMul") if scores else None
    values = _untransposed(rw, last, 1, _HEADS_FIRST) if last else None
    if scores is None or last is None or values is None:
        return None
    if scores.is_masked:
        return Declined("the kernel that saves time takes no mask")
    operands = scores.queries, scores.keys, values
    if refusal := _broadcasting(rw, *operands):
        return refusal
    shapes = [(rw.shape(operand) or ())[2:] for operand in operands]
    sizes = [[size for size in shape if isinstance(size, int) and size] for shape in shapes]
    if any(len(each) != 2 for each in sizes):
        return Declined("the number or the size of the heads is not fixed")
    with rw.before(last):
        joined = [
            rw.op("Reshape", operand, shape=[0, 0, heads * channels])
            for operand, (heads, channels) in zip(operands, sizes, strict=True)
        ]
        attributes = {"num_heads": sizes[0][0], "scale": scores.scale}
        fused = rw.add(ir.node("MultiHeadAttention", joined, attributes, domain=_MICROSOFT))
        rw.model.opset_imports.setdefault(_MICROSOFT, 1)
        result = rw.op("Reshape", fused.outputs[0], shape=[0, 0, *sizes[2]])
        rw.replace(last, rw.op("Transpose", result, perm=_HEADS_FIRST))
    return None


def _times(rw: Rewriter, x: ir.Value, factor: float) -> ir.Value:
    return rw.op("Mul", x, rw.tensor(np.float32(factor)))


def _step(rw: Rewriter, reach: ir.Value) -> ir.Value:
    """Of signed 8-bit numbers that cover plus or minus `reach`."""
    return rw.op("Add", _times(rw, reach, 1 / 127), rw.tensor(np.float32(_LEAST_STEP)))


def _rounded(rw: Rewriter, x: ir.Value) -> ir.Value:
    grid = rw.tensor(np.float32(1)), rw.tensor(np.int8(0))
    return rw.op("DequantizeLinear", rw.op("QuantizeLinear", x, *grid), *grid)


@rule(root="MatMul", bit_exact=False)
def multiply_scores_in_int8(node: ir.Node, rw: Rewriter) -> Replacement:
    """q @ k^T in int8, with steps found at run time: one for each channel of k, and for each row of q."""
    scores = _scores_at(rw, node)
    if scores is None or rw.producer(scores.queries, "DequantizeLinear"):
        return None
    if not rw.dialect.supports("QuantizeLinear"):
        return Declined(f"opset {rw.opset} has no QuantizeLinear")
    # These lack the axis of tokens at first. Else OpenVINO fuses them with the queries into a slow kernel.
    low, high = (rw.op(kind, scores.keys, axes=[_TOKENS], keepdims=0) for kind in ("ReduceMin", "ReduceMax"))
    middle = _times(rw, rw.op("Add", low, high), 0.5)
    key_step = _step(rw, rw.op("Sub", high, middle))
    middle, key_step, inverse = (
        rw.op("Unsqueeze", each, axes=[_TOKENS]) for each in (middle, key_step, rw.op("Reciprocal", key_step))
    )
    # Centering the keys shifts all scores of a query alike, which the Softmax ignores.
    keys = _rounded(rw, rw.op("Mul", rw.op("Sub", scores.keys, middle), inverse))
    queries = rw.op("Mul", scores.queries, key_step)
    step = _step(rw, rw.op("ReduceMax", rw.op("Abs", queries), axes=[_CHANNELS], keepdims=1))
    queries = _rounded(rw, rw.op("Div", queries, step))
    operands = rw.op("Transpose", queries, perm=_HEADS_FIRST), rw.op("Transpose", keys, perm=_TOKENS_LAST)
    return rw.op("Mul", rw.like(node, *operands).outputs[0], rw.op("Transpose", step, perm=_HEADS_FIRST))
