"""Reshape, Squeeze, Unsqueeze and Flatten: fewer of them, with constant arguments. Part of the shape pass."""

import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


def reshape_to(
    rw: Rewriter, x: ir.Value | None, shape: dims.Shape | None, open_axis: int | None = None
) -> ir.Value | None:
    """`x` under `shape`, by at most one op with constant arguments. None where there is no such op.

    `open_axis` is where the model had a -1 already.
    """
    source = rw.shape(x)
    if shape is None or source == shape:
        return None if shape is None else x
    if source is not None:
        if (axes := _inserted_ones(source, shape)) is not None:
            return rw.op("Unsqueeze", x, axes=axes)
        if (axes := _inserted_ones(shape, source)) is not None:
            return rw.op("Squeeze", x, axes=axes)
    copied = [source is not None and source[axis : axis + 1] == (size,) for axis, size in enumerate(shape)]
    if any(size == 0 and not same for size, same in zip(shape, copied, strict=True)):
        return None  # In a target, 0 means "as in the input".
    target = [
        size if isinstance(size, int) else 0 if same else -1 for size, same in zip(shape, copied, strict=True)
    ]
    open_axes = [axis for axis, entry in enumerate(target) if entry == -1]
    # Beside a copied size that turns out to be 0, as an empty batch or a count of boxes can, -1 is an error.
    if len(open_axes) > 1 or (open_axes and 0 in target and open_axes != [open_axis]):
        return None
    return rw.op("Reshape", x, shape=target)


def _open_axis(rw: Rewriter, node: ir.Node) -> int | None:
    data = rw.fact(node.inputs[1]).data if rw.kind(node) == "Reshape" else None
    target = [] if data is None else data.tolist()
    return target.index(-1) if -1 in target else None


def _one_op(rw: Rewriter, node: ir.Node, x: ir.Value | None) -> ir.Value | Declined:
    result = reshape_to(rw, x, rw.shape(node.outputs[0]), _open_axis(rw, node))
    return result or Declined("no constant target gives these sizes")


def _inserted_ones(short: dims.Shape, long: dims.Shape) -> list[int] | None:
    """The axes of size 1 whose removal turns `long` into `short`."""
    axes, matched = [], 0
    for axis, size in enumerate(long):
        if short[matched : matched + 1] == (size,):
            matched += 1
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return axes if matched == len(short) else None


def before_reshaping(rw: Rewriter, value: ir.Value | None) -> ir.Value | None:
    """The value whose elements `value` holds, in the same order."""
    while (node := rw.producer(value, *kinds.RESHAPING)) is not None:
        value = node.inputs[0]
    return value


@rule(root="Reshape")
def fix_reshape_target(node: ir.Node, rw: Rewriter) -> Replacement:
    """Reshape(x, Concat(Gather(Shape(x)), ...)) -> Reshape(x, [0, 0, 12, 64])."""
    x, target = node.inputs
    if rw.constant(target) is not None or rw.fact(target).data is None:
        return None
    return _one_op(rw, node, x)


@rule(root=kinds.RESHAPING)
def merge_reshapes(node: ir.Node, rw: Rewriter) -> Replacement:
    """Two reshaping ops in a row -> one."""
    inner = rw.producer(node.inputs[0], *kinds.RESHAPING)
    if inner is None:
        return None
    x = inner.inputs[0]
    if rw.kind(node) == "Reshape" and rw.shape(x) != rw.shape(node.outputs[0]):
        target = rw.constant(node.inputs[1])
        if rw.attribute(node, "allowzero") or (target is not None and target.all()):
            return rw.like(node, x, node.inputs[1]).outputs
    return _one_op(rw, node, x)


@rule(root=["Reshape", "Unsqueeze"])
def keep_reduced_axes(node: ir.Node, rw: Rewriter) -> Replacement:
    """Unsqueeze(Reduce(x, keepdims=0)) -> Reduce(x, keepdims=1), where that gives the same shape."""
    reduction = rw.producer(node.inputs[0], *kinds.REDUCTIONS)
    if reduction is None or rw.attribute(reduction, "keepdims", 1) or not rw.has_one_reader(node.inputs[0]):
        return None
    kept = rw.like(reduction, *reduction.inputs, keepdims=1).outputs[0]
    return kept if rw.shape(kept) is not None and rw.shape(kept) == rw.shape(node.outputs[0]) else None


RULES = [fix_reshape_target, merge_reshapes, keep_reduced_axes]
