"""Lookups in constant tables, in the place of arithmetic. Part of the pass that removes work."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.linear import FLOATS
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MAX_COPIED_BYTES = 1 << 18
_MAX_DEPTH = 1 << 24  # Up to here, float32 holds every integer.
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


def _as_indices(rw: Rewriter, value: ir.Value | None) -> ir.Value | None:
    return value if rw.dtype(value) in _INDEX_TYPES else rw.op("Cast", value, to=ir.DataType.INT64.value)


def _one_hot_indices(rw: Rewriter, node: ir.Node, depth: int) -> ir.Value | Declined | None:
    """For a OneHot of zeros and ones on the last axis: its indices, with the negative ones wrapped."""
    values, rank = rw.constant(node.inputs[2]), rw.rank(node.outputs[0])
    if values is None or values.tolist() != [0, 1] or rw.scalar(node.inputs[1]) != depth:
        return Declined("it is not zeros and ones of a constant depth")
    if rw.attribute(node, "axis", -1) not in (-1, (rank or 0) - 1):
        return Declined("the classes are not on the last axis")
    indices = _as_indices(rw, node.inputs[0])
    zero, size = (rw.tensor(number, rw.dtype(indices)) for number in (0, depth))
    return rw.op("Where", rw.op("Less", indices, zero), rw.op("Add", indices, size), indices)


def _compared_indices(rw: Rewriter, node: ir.Node, depth: int) -> ir.Value | Declined | None:
    """For Equal(x, [0, 1, 2, ...]) with a last axis of 1 in x: x without that axis."""
    for x, other in (node.inputs, node.inputs[::-1]):
        classes, shape = rw.constant(other), rw.shape(x)
        if classes is None or not shape or shape[-1] != 1 or classes.ndim > len(shape):
            continue
        if classes.shape[-1:] != (depth,) or not np.array_equal(classes.ravel(), np.arange(depth)):
            continue
        if classes.dtype.kind not in "iu":
            return Declined("the compared values need not be whole numbers")
        return _as_indices(rw, rw.op("Squeeze", x, axes=[len(shape) - 1]))
    return None


def _clipped(rw: Rewriter, indices: ir.Value, low: int, high: int) -> ir.Value:
    dtype = rw.dtype(indices)
    if rw.dialect.supports("Clip", dtype):
        return rw.op("Clip", indices, rw.tensor(low, dtype), rw.tensor(high, dtype))
    floats = rw.op("Cast", indices, to=ir.DataType.FLOAT.value)
    clipped = rw.op("Clip", floats, rw.tensor(np.float32(low)), rw.tensor(np.float32(high)))
    return rw.op("Cast", clipped, to=ir.DataType.INT64.value)


@rule(root="MatMul", bit_exact=False)
def one_hot_to_gather(node: ir.Node, rw: Rewriter) -> Replacement:
    """OneHot(i) @ W -> Gather(W, i). An index out of range gets a row of zeros, as it did."""
    cast = rw.producer(node.inputs[0], "Cast")
    source = rw.producer(cast.inputs[0], "Equal", "OneHot") if cast else rw.producer(node.inputs[0], "OneHot")
    table = rw.constant(node.inputs[1]) if source else None
    if source is None or table is None or table.ndim != 2 or not 0 < len(table) < _MAX_DEPTH:
        return None
    if rw.opset < 11:
        return Declined("before opset 11, Gather takes no negative index")
    find = _one_hot_indices if rw.kind(source) == "OneHot" else _compared_indices
    indices = find(rw, source, len(table))
    if not isinstance(indices, ir.Value):
        return indices
    if not np.isfinite(table).all():
        return Declined("the weights are not finite, so the zeros of the product matter")
    if table.nbytes > _MAX_COPIED_BYTES and not rw.has_one_reader(node.inputs[1]):
        return Declined("the weights are large and shared, and would be stored twice")
    # Both -1 and the depth name the added last row.
    padded = rw.tensor(np.concatenate([table, np.zeros_like(table[:1])]))
    return rw.op("Gather", padded, _clipped(rw, indices, -1, len(table)))


def _lookup(rw: Rewriter, value: ir.Value | None) -> ir.Node | None:
    gather = rw.producer(value, "Gather")
    if gather is None or rw.attribute(gather, "axis", 0) or rw.dtype(value) not in FLOATS:
        return None
    return gather if rw.constant_tensor(gather.inputs[0]) is not None else None


@rule(root=kinds.UNARY | kinds.ARITHMETIC | {"Clip"}, bit_exact=False)
def fold_into_table(node: ir.Node, rw: Rewriter) -> Replacement:
    """f(Gather(T, i), c) -> Gather(f(T, c), i), for an elementwise f; likewise with two lookups of i."""
    lookups = [_lookup(rw, value) for value in node.inputs]
    first = next(filter(None, lookups), None)
    if first is None or first.graph is not node.graph:
        return None
    indices, shape = first.inputs[1], tuple(rw.shape(first.inputs[0]) or ())
    arrays = []
    for value, lookup in zip(node.inputs, lookups, strict=True):
        array = rw.constant(lookup.inputs[0] if lookup else value)
        arrays.append(array)
        if value is None:
            continue
        if array is None or (lookup and (lookup.inputs[1] is not indices or array.shape != shape)):
            return None
        if lookup is None:
            row = array.shape[max(0, array.ndim - len(shape) + 1) :]
            is_rowwise = array.size == np.prod(row) and dims.broadcast(row, shape[1:]) == shape[1:]
            if not is_rowwise or array.ndim > (rw.rank(first.outputs[0]) or 0):
                return Declined("the constant differs from one looked-up row to the next")
            arrays[-1] = array.reshape(row)
        elif array.nbytes > _MAX_COPIED_BYTES and not (
            rw.has_one_reader(lookup.inputs[0]) and rw.has_one_reader(value)
        ):
            return Declined("the table is large and needed elsewhere, and would be stored twice")
    results = rw.dialect.evaluate(node, arrays)
    if results is None:
        return Declined("the reference engine cannot compute it")
    return rw.like(first, rw.tensor(results[0]), indices).outputs


RULES = [one_hot_to_gather, fold_into_table]
