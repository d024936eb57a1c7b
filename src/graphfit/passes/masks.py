"""The index arithmetic and broadcasts from which exporters build attention masks. Part of the shape pass."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.reshapes import before_reshaping, reshape_to
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MAX_DEPTH = 8
_BROADCASTERS = ("ConstantOfShape", "Expand")
# PRelu broadcasts only its slope.
_BROADCASTING = kinds.BROADCASTING - {"PRelu"}


class _Ramp(NamedTuple):
    """An integer tensor whose element at [i, j, ...] is offset + i * strides[0] + j * strides[1] + ..."""

    offset: dims.Dim
    strides: tuple[dims.Dim, ...]  # 0 for each axis of size 1.


def _ramp(rw: Rewriter, value: ir.Value | None, depth: int = _MAX_DEPTH) -> _Ramp | None:
    fact = rw.fact(value)
    if value is None or fact.shape is None or fact.dtype != ir.DataType.INT64:
        return None
    if fact.data is not None and fact.data.size == 1 and fact.data.item() is not None:
        return _Ramp(fact.data.item(), (0,) * len(fact.shape))
    node = rw.producer(value, "Range", "Add", "Mul", *kinds.RESHAPING)
    if node is None or depth == 0:
        return None
    kind = rw.kind(node)
    parts = [
        _ramp(rw, each, depth - 1) for each in (node.inputs[:1] if kind in kinds.RESHAPING else node.inputs)
    ]
    first, last = parts[0], parts[-1]
    if first is None or last is None:
        return None
    if kind == "Range":
        return _Ramp(first.offset, (last.offset,))
    if kind in kinds.RESHAPING:
        source = zip(rw.shape(node.inputs[0]) or (), first.strides, strict=True)
        axes = [(size, stride) for size, stride in source if size != 1]
        if [size for size, _ in axes] != [size for size in fact.shape if size != 1]:
            return None
        return _Ramp(first.offset, tuple(0 if size == 1 else axes.pop(0)[1] for size in fact.shape))
    for operand in node.inputs:  # A size that may turn out to be 1 would not step along its axis.
        sizes = zip(reversed(rw.shape(operand) or ()), reversed(fact.shape), strict=False)
        if any(size not in (1, result) for size, result in sizes):
            return None
    a, b = (_Ramp(r.offset, (0,) * (len(fact.shape) - len(r.strides)) + r.strides) for r in (first, last))
    if kind == "Add":
        return _Ramp(a.offset + b.offset, tuple(x + y for x, y in zip(a.strides, b.strides, strict=True)))
    ramp, factor = (b, a) if any(b.strides) else (a, b)
    if any(factor.strides):
        return None
    return _Ramp(ramp.offset * factor.offset, tuple(stride * factor.offset for stride in ramp.strides))


@rule(root=["GreaterOrEqual", "Less"])
def decide_range_comparison(node: ir.Node, rw: Rewriter) -> Replacement:
    """Range(0, n) >= 0 -> true everywhere."""
    positions, bound = node.inputs
    limit = rw.constant(bound)
    ramp = None if limit is None or limit.ndim else _ramp(rw, positions)
    if ramp is None or not all(dims.at_least(stride, 0) for stride in ramp.strides):
        return None
    if not dims.at_least(ramp.offset, rw.scalar(bound)):
        return None
    return rw.op("Expand", rw.tensor(np.array(rw.kind(node) != "Less")), rw.op("Shape", positions))


@rule(root="Gather")
def drop_gather_in_order(node: ir.Node, rw: Rewriter) -> Replacement:
    """Gather(Flatten(mask), row * length + column) -> the mask, reshaped."""
    data, indices = node.inputs
    source, sizes = rw.shape(data), rw.shape(indices)
    ramp = _ramp(rw, indices) if source and sizes and rw.constant(indices) is None else None
    if ramp is None or source is None or sizes is None or ramp.offset != 0:
        return None
    in_order = [0 if size == 1 else dims.product(sizes[axis + 1 :]) for axis, size in enumerate(sizes)]
    if list(ramp.strides) != in_order or dims.product(sizes) != source[rw.attribute(node, "axis", 0)]:
        return None
    result = reshape_to(rw, before_reshaping(rw, data), rw.shape(node.outputs[0]))
    return result or Declined("no constant target gives these sizes")


@rule(root=_BROADCASTING | kinds.UNARY | {"Cast"})
def broadcast_late(node: ir.Node, rw: Rewriter) -> Replacement:
    """op(Expand(x), y) -> op(x, y) where y widens the result anyway, or else Expand(op(x, y))."""
    for index, value in enumerate(node.inputs):
        expansion = rw.producer(value, *_BROADCASTERS)
        if expansion is None or not _may_broadcast(node, rw):
            continue
        inputs = list(node.inputs)
        inputs[index] = _before_expansion(rw, expansion)
        narrow = rw.like(node, *inputs).outputs[0]
        if rw.shape(narrow) is not None and rw.shape(narrow) == rw.shape(node.outputs[0]):
            return narrow
        # With other operands of unknown or large size, the op would save nothing and the Expand would grow.
        others = [rw.shape(other) for other in node.inputs if other is not value]
        is_small = all(shape is not None and dims.product(shape) == 1 for shape in others)
        if rw.has_one_reader(value) and (is_small or rw.dtype(narrow) == ir.DataType.BOOL):
            return rw.op("Expand", narrow, expansion.inputs[-1]) if _can_expand(rw, narrow) else None
    return None


def _may_broadcast(node: ir.Node, rw: Rewriter) -> bool:
    if node.op_type == "ADD_N":  # TFLite's Sum takes only equal shapes.
        return False
    return rw.opset >= 8 or rw.kind(node) not in ("Max", "Mean", "Min", "Sum")


def _can_expand(rw: Rewriter, value: ir.Value) -> bool:
    """Of the types that the standard allows, ONNX Runtime expands only these."""
    dtype = rw.dtype(value)
    return dtype is not None and dtype.name in ("BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT32", "INT64")


def _before_expansion(rw: Rewriter, expansion: ir.Node) -> ir.Value | None:
    if rw.kind(expansion) == "Expand":
        return expansion.inputs[0]
    fill = rw.attribute(expansion, "value")
    return rw.tensor(np.float32(0) if fill is None else fill.numpy().reshape(()))


@rule(root="Expand")
def simplify_expand(node: ir.Node, rw: Rewriter) -> Replacement:
    """Expand(Expand(x)) -> one; and a computed target -> a constant, with 1 for the sizes that x has."""
    x, target = node.inputs
    result = rw.shape(node.outputs[0])
    if result is None:
        return None
    if (inner := rw.producer(x, "Expand")) is not None:
        for sizes in (target, inner.inputs[1]):
            if rw.shape(merged := rw.op("Expand", inner.inputs[0], sizes)) == result:
                return merged
    source = rw.shape(x)
    if source is None or rw.constant(target) is not None:
        return None
    source = (1,) * (len(result) - len(source)) + source
    constant = [1 if have == want else want for have, want in zip(source, result, strict=True)]
    return rw.op("Expand", x, shape=constant) if dims.is_static(tuple(constant)) else None


@rule(root="GatherND")
def drop_gather_nd_in_order(node: ir.Node, rw: Rewriter) -> Replacement:
    """GatherND(mask, each element's own row and column) -> the mask, reshaped."""
    data, indices = node.inputs
    source, result, joined = rw.shape(data), rw.shape(node.outputs[0]), rw.producer(indices, "Concat")
    if not source or not result or joined is None or rw.attribute(node, "batch_dims", 0):
        return None
    axes = [axis for axis, size in enumerate(result) if size != 1]
    if tuple(result[axis] for axis in axes) != source or len(joined.inputs) != len(source):
        return None
    for axis, part in zip(axes, joined.inputs, strict=True):
        expansion = rw.producer(before_reshaping(rw, part), "Expand")
        if expansion is None or rw.shape(part) != (*result, 1) or rw.shape(expansion.outputs[0]) != result:
            return None
        numbers = rw.producer(before_reshaping(rw, expansion.inputs[0]), "Range")
        if numbers is None or [rw.scalar(value) for value in numbers.inputs[::2]] != [0, 1]:
            return None
        if rw.shape(expansion.inputs[0]) != tuple(n if a == axis else 1 for a, n in enumerate(result)):
            return None
    return reshape_to(rw, data, result) if rw.shape(indices) == (*result, len(source)) else None


RULES = [
    decide_range_comparison,
    drop_gather_in_order,
    drop_gather_nd_in_order,
    broadcast_late,
    simplify_expand,
]
