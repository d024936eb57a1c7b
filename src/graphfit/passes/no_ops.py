"""Ops that hand their input on unchanged. These rules are part of constant folding."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes.tflite.activations import under_activation
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# The element that leaves the other operand as it is, and whether it may also stand on the left.
_NEUTRAL = {
    "Add": (0, True),
    "Sub": (0, False),
    "Mul": (1, True),
    "Div": (1, False),
    "Pow": (1, False),
    "Max": (-np.inf, True),
    "Min": (np.inf, True),
    "And": (True, True),
    "Or": (False, True),
    "Xor": (False, True),
}


def keeps_shape(node: ir.Node, rw: Rewriter, value: ir.Value | None) -> bool:
    """Whether the output of `node` is certain to have the shape of `value`."""
    shape = rw.shape(value)
    return shape is not None and shape == rw.shape(node.outputs[0])


def is_filled_with(array: np.ndarray | None, element: float) -> bool:
    return (
        array is not None and array.size > 0 and array.flat[0] == element and bool((array == element).all())
    )


@rule(root=[*kinds.RESHAPING, "Expand", "Tile"])
def drop_same_shape_op(node: ir.Node, rw: Rewriter) -> Replacement:
    """Reshape, Expand, Tile and their like -> their input, if it has that shape already."""
    return node.inputs[0] if keeps_shape(node, rw, node.inputs[0]) else None


@rule(root=["Cast", "CastLike"])
def drop_same_type_cast(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Cast to the type that its input has -> that input."""
    x = node.inputs[0]
    return x if rw.dtype(x) is not None and rw.dtype(x) == rw.dtype(node.outputs[0]) else None


@rule(root="Slice")
def drop_full_slice(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Slice that takes every element, in order -> its input."""
    if not keeps_shape(node, rw, node.inputs[0]):
        return None
    steps = rw.ints(node, "steps", [])
    if steps is None or min(steps, default=1) < 0:
        return Declined("it may reverse the elements")
    return node.inputs[0]


@rule(root="Pad")
def drop_zero_pad(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Pad by nothing -> its input."""
    pads = rw.ints(node, "pads")
    return node.inputs[0] if pads is not None and not any(pads) else None


@rule(root="Transpose")
def drop_still_transpose(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Transpose that at most swaps axes of size 1 with each other -> its input."""
    perm, shape = rw.attribute(node, "perm"), rw.shape(node.inputs[0])
    if perm is None:
        return node.inputs[0] if shape is not None and len(shape) < 2 else None
    moved = [axis for index, axis in enumerate(perm) if axis != index]
    return node.inputs[0] if all(shape is not None and shape[axis] == 1 for axis in moved) else None


@rule(root=["Concat", "Max", "Mean", "Min", "Split", "Sum"])
def drop_one_way_op(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Split into one part, or a Concat, Sum, Mean, Min or Max of one input -> that input."""
    is_one_way = len(node.outputs if rw.kind(node) == "Split" else node.inputs) == 1
    return node.inputs[0] if is_one_way else None


@rule(root=["ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"])
def drop_trivial_reduction(node: ir.Node, rw: Rewriter) -> Replacement:
    """A reduction over axes of size 1 -> its input, squeezed unless the axes are kept."""
    x, axes, shape = node.inputs[0], rw.ints(node, "axes", []), rw.shape(node.inputs[0])
    if axes == [] and rw.attribute(node, "noop_with_empty_axes"):
        return x
    if axes is None or shape is None or any(shape[axis] != 1 for axis in axes or range(len(shape))):
        return None
    if rw.attribute(node, "keepdims", 1) or not shape:
        return x
    return rw.op("Squeeze", x, axes=sorted({axis % len(shape) for axis in axes or range(len(shape))}))


@under_activation
@rule(root=_NEUTRAL, bit_exact=False)
def drop_neutral_operand(node: ir.Node, rw: Rewriter) -> Replacement:
    """x + 0, x * 1, x / 1, x and true -> x. Only the sign of a zero can change."""
    element, commutes = _NEUTRAL[rw.kind(node)]
    if len(node.inputs) != 2:
        return None
    for x, neutral in (node.inputs, node.inputs[::-1])[: 1 + commutes]:
        array = rw.constant(neutral)
        if array is None or not is_filled_with(array, element):
            continue
        if array.ndim == 0 or keeps_shape(node, rw, x):
            return x
        return Declined("the neutral operand may widen the result")
    return None


@rule(root="Where")
def drop_decided_where(node: ir.Node, rw: Rewriter) -> Replacement:
    """Where(true, x, y) -> x, and Where(c, x, x) -> x."""
    condition, x, y = node.inputs
    mask = rw.constant(condition)
    chosen = x if x is y or is_filled_with(mask, True) else y if is_filled_with(mask, False) else None
    if chosen is None:
        return None
    return chosen if keeps_shape(node, rw, chosen) else Declined("the other operands may widen the result")


@rule(root="Gather")
def drop_full_gather(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Gather of 0, 1, 2, ... over a whole axis -> its input."""
    indices = rw.constant(node.inputs[1])
    if indices is None or indices.ndim != 1 or not keeps_shape(node, rw, node.inputs[0]):
        return None
    return node.inputs[0] if np.array_equal(indices, np.arange(indices.size)) else None


@rule(root="Concat")
def drop_empty_parts(node: ir.Node, rw: Rewriter) -> Replacement:
    """Concat(x, empty, y) -> Concat(x, y)."""
    axis = rw.attribute(node, "axis")
    shapes: list[dims.Shape | None] = [rw.shape(value) for value in node.inputs]
    parts = [value for value, shape in zip(node.inputs, shapes, strict=True) if not shape or shape[axis] != 0]
    return rw.like(node, *parts).outputs if 0 < len(parts) < len(node.inputs) else None


RULES = [
    drop_same_shape_op,
    drop_same_type_cast,
    drop_full_slice,
    drop_zero_pad,
    drop_still_transpose,
    drop_one_way_op,
    drop_trivial_reduction,
    drop_neutral_operand,
    drop_decided_where,
    drop_full_gather,
    drop_empty_parts,
]
