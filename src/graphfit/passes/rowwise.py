"""Which ops treat the entries along an axis each on their own, and which inputs those entries come from."""

import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.axes import MOVING, source_axis
from graphfit.rewrite import Rewriter

# By the index of an input, its axis that runs with the output's. An input that is not named is needed whole.
Sources = dict[int, int]

_SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
_PER_CHANNEL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
_PER_SAMPLE = ("BatchNormalization", "Conv", "ConvTranspose", "InstanceNormalization")


def sources_of(rw: Rewriter, node: ir.Node, axis: int) -> Sources | None:
    """None unless entry i along `axis` of the one output needs only entry i of the inputs that it names."""
    kind, shape = rw.kind(node), rw.shape(node.outputs[0])
    if shape is None or len(node.outputs) != 1:
        return None
    rank = len(shape)
    if kind in kinds.ELEMENTWISE:
        return _broadcast(rw, node, shape, axis)
    if kind in MOVING:
        source = source_axis(rw, node, axis)
        return None if source is None or not _target_can_follow(rw, node, source, axis) else {0: source}
    if kind in ("Gemm", "MatMul"):
        return (_gemm if kind == "Gemm" else _matmul)(rw, node, shape, axis)
    if kind in _SOFTMAXES:
        own = rw.attribute(node, "axis", -1 if rw.opset >= 13 else 1) % rank
        return {0: axis} if axis < own or (axis > own and rw.opset >= 13) else None
    if kind in ("LayerNormalization", "RMSNormalization"):
        return _broadcast(rw, node, shape, axis) if axis < rw.attribute(node, "axis", -1) % rank else None
    if kind in kinds.REDUCTIONS:
        return _reduction(rw, node, axis)
    if kind == "Concat" and axis != rw.attribute(node, "axis") % rank:
        return dict.fromkeys(range(len(node.inputs)), axis)
    if kind == "Gather" and (count := rw.rank(node.inputs[1])) is not None:
        own = rw.attribute(node, "axis", 0) % (rank - count + 1)
        return {1: axis - own} if own <= axis < own + count else None
    is_channel = axis == rw.dialect.channel_axis % rank
    if (kind in _PER_CHANNEL and is_channel) or (kind in _PER_CHANNEL + _PER_SAMPLE and axis == 0):
        return None if rw.attribute(node, "training_mode") else {0: axis}
    return None


def _broadcast(
    rw: Rewriter, node: ir.Node, shape: dims.Shape, axis: int, indices: range | None = None
) -> Sources | None:
    sources = {}
    for index in range(len(node.inputs)) if indices is None else indices:
        if node.inputs[index] is None:
            continue
        operand = rw.shape(node.inputs[index])
        if operand is None:
            return None
        own = axis - len(shape) + len(operand)
        if own >= 0 and operand[own] != 1:
            if operand[own] != shape[axis]:
                return None  # At run time it may be 1, or not.
            sources[index] = own
    return sources


def _matmul(rw: Rewriter, node: ir.Node, shape: dims.Shape, axis: int) -> Sources | None:
    left, right = (rw.rank(value) or 0 for value in node.inputs)
    if min(left, right) < 2:
        return None
    if axis < len(shape) - 2:
        return _broadcast(rw, node, shape, axis)
    return {0: left - 2} if axis == len(shape) - 2 else {1: right - 1}


def _gemm(rw: Rewriter, node: ir.Node, shape: dims.Shape, axis: int) -> Sources | None:
    bias = _broadcast(rw, node, shape, axis, range(2, len(node.inputs)))
    is_transposed = bool(rw.attribute(node, "transB" if axis else "transA"))
    return None if bias is None else {axis: axis ^ is_transposed, **bias}


def _reduction(rw: Rewriter, node: ir.Node, axis: int) -> Sources | None:
    axes, rank = rw.ints(node, "axes"), rw.rank(node.inputs[0])
    if not axes or not rank:
        return None
    kept = sorted(set(range(rank)) - {each % rank for each in axes})
    if rw.attribute(node, "keepdims", 1):
        return {0: axis} if axis in kept else None
    return {0: kept[axis]}


def _target_can_follow(rw: Rewriter, node: ir.Node, source: int, axis: int) -> bool:
    """Whether the op still does the same once the axis is shorter, given its new size."""
    if rw.kind(node) == "Squeeze":
        return bool(rw.ints(node, "axes"))
    if rw.kind(node) != "Reshape":
        return True
    target = rw.ints(node, "shape")
    # A 0 copies the size at its own place in the input.
    return target is not None and (source == axis or 0 not in (target[axis], *target[source : source + 1]))
