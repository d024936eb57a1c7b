"""Ops that only move elements, as the few that every device has."""

import itertools

import onnx_ir as ir

from graphfit.graph import dims
from graphfit.passes.reshapes import reshape_to
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

NOT_FIXED = Declined("the sizes are not fixed")


def are_static(rw: Rewriter, *values: ir.Value | None) -> bool:
    """Whether all sizes are fixed, and none is zero, which a Reshape would read as "unchanged"."""
    return all(dims.is_static(shape) and 0 not in (shape or ()) for shape in map(rw.shape, values))


def reshaped(rw: Rewriter, value: ir.Value | None, shape: dims.Shape | None) -> ir.Value | None:
    """`value` under a fixed `shape`, by a Reshape."""
    return value if rw.shape(value) == shape else rw.op("Reshape", value, shape=shape)


def _in_rank_4(rw: Rewriter, value: ir.Value | None) -> ir.Value | None:
    return reshaped(rw, value, (1, 1, 1, 1, *(rw.shape(value) or ()))[-4:])


@rule(root="Pack")
def pack_to_concat(node: ir.Node, rw: Rewriter) -> Replacement:
    """Pack -> Concat, then Reshape."""
    rank, result = rw.rank(node.inputs[0]), rw.shape(node.outputs[0])
    if rank is None or not are_static(rw, node.outputs[0]):
        return NOT_FIXED
    axis, parts = rw.attribute(node, "axis", 0) % (rank + 1), list(node.inputs)
    if axis == rank:  # There is no such axis yet to join along.
        parts = [reshaped(rw, part, (*(result or ())[:-1], 1)) for part in parts]
    return reshaped(rw, rw.op("Concat", *parts, axis=axis), result)


def _slices(node: ir.Node, rw: Rewriter, even: bool) -> Replacement:
    x, rank = node.inputs[0], rw.rank(node.inputs[0])
    if not rank:
        return Declined("the rank is not known")
    axis = rw.attribute(node, "axis", 0) % rank
    shapes = [rw.shape(value) for value in node.outputs]
    sizes = [size for shape in shapes if shape and isinstance(size := shape[axis], int)]
    if len(sizes) != len(shapes):
        return Declined("the sizes of the parts are not fixed")
    if even != (len(set(sizes)) == 1):
        return None
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [rw.op("Slice", x, starts=[start], ends=[end], axes=[axis]) for start, end in bounds]


@rule(root="Split")
def split_to_slices(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Split into equal parts -> one Slice for each."""
    return _slices(node, rw, even=True)


@rule(root="Split")
def uneven_split_to_slices(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Split into parts of given sizes (SplitV) -> one Slice for each."""
    return _slices(node, rw, even=False)


@rule(root="Slice")
def slice_in_rank_4(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Slice of a lower rank -> one of rank 4, between Reshapes."""
    x, y, rank = node.inputs[0], node.outputs[0], rw.rank(node.inputs[0])
    if not rank or rank >= 4:
        return None
    starts, ends = rw.ints(node, "starts"), rw.ints(node, "ends")
    axes, steps = rw.ints(node, "axes", range(len(starts or ()))), rw.ints(node, "steps", ())
    if starts is None or ends is None or axes is None or steps is None:
        return Declined("the bounds are not constant")
    if not are_static(rw, x, y):
        return NOT_FIXED
    axes = [axis % rank + 4 - rank for axis in axes]
    cut = rw.op("Slice", _in_rank_4(rw, x), starts=starts, ends=ends, axes=axes, steps=steps or None)
    return reshaped(rw, cut, rw.shape(y))


@rule(root="Concat")
def concat_in_rank_4(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Concat of a lower rank -> one of rank 4, between Reshapes."""
    y, rank = node.outputs[0], rw.rank(node.outputs[0])
    if not rank or rank >= 4:
        return None
    if not are_static(rw, *node.inputs, y):
        return NOT_FIXED
    parts = [_in_rank_4(rw, value) for value in node.inputs]
    return reshaped(
        rw, rw.op("Concat", *parts, axis=rw.attribute(node, "axis") % rank + 4 - rank), rw.shape(y)
    )


@rule(root=("Flatten", "Identity", "Squeeze", "Unsqueeze"))
def as_reshape(node: ir.Node, rw: Rewriter) -> Replacement:
    """Flatten, Squeeze, Unsqueeze and Identity -> Reshape."""
    shape = rw.shape(node.outputs[0])
    target = [size if isinstance(size, int) else -1 for size in shape or ()]
    if shape is None or 0 in target or target.count(-1) > 1:
        return Declined("too many sizes are not fixed")
    return rw.op("Reshape", node.inputs[0], shape=target)


@rule(root="Gather")
def gather_to_slice(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Gather of one constant index -> Slice, then Reshape."""
    x, index, rank = node.inputs[0], rw.scalar(node.inputs[1]), rw.rank(node.inputs[0])
    if index is None or not rank:
        return None
    end = index + 1 if index != -1 else 2**31 - 1
    cut = rw.op("Slice", x, starts=[index], ends=[end], axes=[rw.attribute(node, "axis", 0) % rank])
    return reshape_to(rw, cut, rw.shape(node.outputs[0])) or NOT_FIXED


@rule(root="DepthToSpace")
def depth_to_space_to_transpose(node: ir.Node, rw: Rewriter) -> Replacement:
    """A DepthToSpace with its channels last -> a Transpose of rank 4, between Reshapes."""
    x, y = node.inputs[0], node.outputs[0]
    if rw.dialect.channel_axis != -1:
        return None
    if not are_static(rw, x, y):
        return NOT_FIXED
    batch, height, width, _ = rw.shape(x) or ()
    rows = rw.op("Reshape", x, shape=[batch * height, width, rw.attribute(node, "blocksize"), -1])
    return reshaped(rw, rw.op("Transpose", rows, perm=[0, 2, 1, 3]), rw.shape(y))


RULES = (
    pack_to_concat,
    split_to_slices,
    uneven_split_to_slices,
    slice_in_rank_4,
    concat_in_rank_4,
    as_reshape,
    gather_to_slice,
    depth_to_space_to_transpose,
)
