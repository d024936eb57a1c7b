"""Where an axis goes when a tensor is broadcast, reshaped or transposed."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.rewrite import Rewriter

MOVING = kinds.RESHAPING | {"Transpose"}
_TYPICAL_SIZE = 64


def permutation(rw: Rewriter, transpose: ir.Node) -> list[int] | None:
    if (perm := rw.attribute(transpose, "perm")) is not None:
        return list(perm)
    rank = rw.rank(transpose.inputs[0])
    return None if rank is None else list(reversed(range(rank)))


def matrices_transposed(rank: int) -> list[int]:
    """The permutation that swaps the last two axes."""
    return [*range(rank - 2), rank - 1, rank - 2]


def spatial_axes(rw: Rewriter, rank: int) -> list[int]:
    """Those that a window slides over."""
    return [axis for axis in range(1, rank) if axis != rw.dialect.channel_axis % rank]


def source_axis(rw: Rewriter, node: ir.Node, axis: int) -> int | None:
    """The input axis that a MOVING op hands on, whole and alone, as `axis` of its output."""
    if rw.kind(node) == "Transpose":
        perm = permutation(rw, node)
        return None if perm is None else perm[axis]
    source, result = rw.shape(node.inputs[0]), rw.shape(node.outputs[0])
    if source is None or result is None:
        return None
    for index, size in enumerate(source):
        if size == result[axis] and dims.product(source[:index]) == dims.product(result[:axis]):
            return index
    return None


def along_axis(array: np.ndarray, rank: int, axis: int, size: int) -> np.ndarray | None:
    """The `size` numbers that `array` gives along `axis` of a tensor, if it varies along no other axis."""
    shape = (1,) * (rank - array.ndim) + array.shape
    if len(shape) != rank or array.size != shape[axis] or array.size not in (1, size):
        return None
    return np.broadcast_to(array.reshape(-1), (size,))


def estimated_bytes(rw: Rewriter, value: ir.Value | None) -> int:
    """For weighing tensors against each other: a size that is not fixed counts as a typical one."""
    fact = rw.fact(value)
    count = 1
    for size in (None,) if fact.shape is None else fact.shape:
        count *= size if isinstance(size, int) else _TYPICAL_SIZE
    is_sized = fact.dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED)
    return int(count * (fact.dtype.itemsize if fact.dtype and is_sized else 4))


def own_producer(rw: Rewriter, reader: ir.Node, value: ir.Value | None, *op_kinds: str) -> ir.Node | None:
    """The node of one of `op_kinds` that makes `value` for `reader` alone, and in the same graph."""
    node = rw.producer(value, *op_kinds)
    return node if node is not None and node.graph is reader.graph and rw.has_one_reader(value) else None
