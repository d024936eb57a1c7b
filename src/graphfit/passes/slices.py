"""Slices, Splits and Concats that undo or repeat each other. Part of the arithmetic pass."""

import itertools

import numpy as np
import onnx_ir as ir

from graphfit.graph import walk
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_END = 2**63 - 1
Cuts = dict[int, tuple[int, int, int]]  # (start, end, step) by axis.


def cuts_of(rw: Rewriter, node: ir.Node) -> Cuts | None:
    """What a Slice with constant arguments does, on axes counted from the front."""
    starts, ends, rank = rw.ints(node, "starts"), rw.ints(node, "ends"), rw.rank(node.inputs[0])
    if starts is None or ends is None:
        return None
    axes, steps = rw.ints(node, "axes", range(len(starts))), rw.ints(node, "steps", [1] * len(starts))
    if axes is None or steps is None or (not rank and min(axes, default=0) < 0):
        return None
    cuts = zip(starts, ends, steps, strict=True)
    return {axis % rank if rank else axis: cut for axis, cut in zip(axes, cuts, strict=True)}


def sliced(rw: Rewriter, x: ir.Value | None, cuts: Cuts) -> ir.Value:
    starts, ends, steps = zip(*cuts.values(), strict=True)
    return rw.op(
        "Slice", x, starts=starts, ends=ends, axes=list(cuts), steps=steps if {*steps} != {1} else None
    )


def _kept(rw: Rewriter, node: ir.Node) -> tuple[int, range] | None:
    """The axis and the indices of a Slice that goes forward along one axis of fixed size."""
    cuts, shape = cuts_of(rw, node), rw.shape(node.inputs[0])
    if cuts is None or shape is None or len(cuts) != 1:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    size = shape[axis]
    return (axis, range(size)[start:end:step]) if isinstance(size, int) and step > 0 else None


@rule(root="Slice")
def merge_slices(node: ir.Node, rw: Rewriter) -> Replacement:
    """Slice(Slice(x)) -> one Slice."""
    inner = rw.producer(node.inputs[0], "Slice")
    if inner is None or not rw.has_one_reader(node.inputs[0]):
        return None
    merged, outer, shape = cuts_of(rw, inner), cuts_of(rw, node), rw.shape(inner.inputs[0])
    if not merged or not outer:
        return None
    for axis, second in outer.items():
        first = merged.get(axis)
        merged[axis] = second
        if first is None:
            continue
        size = shape[axis] if shape else None
        if first[2] < 0 or second[2] < 0:
            return Declined("one of the two goes backward")
        if not isinstance(size, int) and min(*first, *second) < 0:
            return Declined("a bound counts from the end of an axis of unknown size")
        kept = range(size if isinstance(size, int) else _END)[slice(*first)][slice(*second)]
        merged[axis] = (kept.start, min(kept.stop, _END), min(kept.step, _END)) if kept else (0, 0, 1)
    return sliced(rw, inner.inputs[0], merged)


@rule(root="Squeeze")
def pick_one_index(node: ir.Node, rw: Rewriter) -> Replacement:
    """Squeeze(Slice(x, i, i + 1)) -> Gather(x, i)."""
    cut = rw.producer(node.inputs[0], "Slice")
    kept = _kept(rw, cut) if cut is not None and rw.has_one_reader(node.inputs[0]) else None
    axes, rank = rw.ints(node, "axes"), rw.rank(node.inputs[0])
    if cut is None or kept is None or not axes or not rank:
        return None
    axis, indices = kept
    if [each % rank for each in axes] != [axis] or len(indices) != 1:
        return None
    return rw.op("Gather", cut.inputs[0], rw.tensor(indices[0]), axis=axis)


def _parts(rw: Rewriter, concat: ir.Node | None, axis: int) -> dict[range, ir.Value | None]:
    """The inputs of a Concat along `axis`, by the indices that each fills."""
    rank = concat and rw.rank(concat.outputs[0])
    if concat is None or not rank or rw.attribute(concat, "axis") % rank != axis % rank:
        return {}
    parts, start = {}, 0
    for value in concat.inputs:
        size = (rw.shape(value) or [None] * rank)[axis]
        if not isinstance(size, int):
            break
        parts[range(start, start + size)] = value
        start += size
    return parts


@rule(root="Slice")
def cancel_slice_of_concat(node: ir.Node, rw: Rewriter) -> Replacement:
    """Slice(Concat(a, b)) -> a, where it takes just that part."""
    concat = rw.producer(node.inputs[0], "Concat")
    kept = concat and _kept(rw, node)
    return _parts(rw, concat, kept[0]).get(kept[1]) if kept and kept[1] else None


@rule(root="Gather")
def cancel_gather_of_stack(node: ir.Node, rw: Rewriter) -> Replacement:
    """Gather(Concat(Unsqueeze(a), Unsqueeze(b)), 0) -> a."""
    concat, index = rw.producer(node.inputs[0], "Concat"), rw.constant(node.inputs[1])
    if concat is None or index is None or index.ndim:
        return None
    axis = rw.attribute(node, "axis", 0)
    part = _parts(rw, concat, axis).get(range(index.item(), index.item() + 1))
    return part and rw.op("Squeeze", part, axes=[axis % (rw.rank(part) or 1)])


@rule(root="Concat")
def cancel_concat_of_split(node: ir.Node, rw: Rewriter) -> Replacement:
    """Concat(*Split(x)) -> x."""
    split = rw.producer(node.inputs[0], "Split")
    if split is None or tuple(node.inputs) != tuple(split.outputs):
        return None
    return split.inputs[0] if _same_axis(rw, node, split) else None


def _same_axis(rw: Rewriter, a: ir.Node, b: ir.Node) -> bool:
    first, second, rank = rw.attribute(a, "axis", 0), rw.attribute(b, "axis", 0), rw.rank(a.outputs[0])
    return first == second or bool(rank and first % rank == second % rank)


@rule(root="Concat")
def merge_concats(node: ir.Node, rw: Rewriter) -> Replacement:
    """Concat(Concat(a, b), c) -> Concat(a, b, c), with neighbouring constants joined."""

    def is_inner(value: ir.Value | None) -> bool:
        inner = rw.producer(value, "Concat")
        return inner is not None and rw.has_one_reader(value) and _same_axis(rw, node, inner)

    reader = rw.sole_reader(node.outputs[0], "Concat")
    if reader is not None and _same_axis(rw, reader, node):
        return None  # The outermost takes in the whole tree at once.
    flat, pending = [], list(reversed(node.inputs))
    while pending:
        value = pending.pop()
        if value is not None and is_inner(value):
            pending += reversed(value.producer().inputs)  # type: ignore[union-attr]
        else:
            flat.append(value)
    parts: list[ir.Value | None] = []
    for is_constant, group in itertools.groupby(flat, lambda value: _is_own_constant(rw, value)):
        values = list(group)
        if is_constant and len(values) > 1:
            arrays: list = [rw.constant(value) for value in values]
            values = [rw.tensor(np.concatenate(arrays, rw.attribute(node, "axis")))]
        parts += values
    return rw.like(node, *parts).outputs if parts != list(node.inputs) else None


def _is_own_constant(rw: Rewriter, value: ir.Value | None) -> bool:
    """Joining a large one that others read too would store it twice."""
    array = rw.constant(value)
    return value is not None and array is not None and (array.size <= 64 or walk.use_count(value) == 1)


RULES = [
    merge_slices,
    pick_one_index,
    cancel_slice_of_concat,
    cancel_gather_of_stack,
    cancel_concat_of_split,
    merge_concats,
]
