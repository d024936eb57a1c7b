"""Arithmetic and normalization, as additions and multiplications where that is possible."""

import functools
import math

import numpy as np
import onnx_ir as ir

from graphfit.passes.tflite.activations import under_activation
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

NOT_FLOAT = Declined("the tensor is no float")
NARROW = Declined("it needs float32 or float64, since narrower floats would lose too much")


def _is_wide_float(rw: Rewriter, value: ir.Value | None) -> bool:
    return rw.dtype(value) in (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def with_number(rw: Rewriter, kind: str, x: ir.Value | None, number: float | np.ndarray) -> ir.Value:
    """The op of this kind on `x` and a constant of its type."""
    return rw.op(kind, x, rw.tensor(number, rw.dtype(x)))


@rule(root="SquaredDifference")
def expand_squared_difference(node: ir.Node, rw: Rewriter) -> Replacement:
    """SquaredDifference -> Sub, then the difference times itself."""
    difference = rw.op("Sub", *node.inputs)
    return rw.op("Mul", difference, difference)


@rule(root=("Pow", "Square"), bit_exact=False)
def power_to_product(node: ir.Node, rw: Rewriter) -> Replacement:
    """The second, third or fourth power -> Muls."""
    x, *given = node.inputs
    exponent = rw.scalar(given[0]) if given else 2
    if exponent not in (2, 3, 4) or rw.rank(x) is None or rw.rank(x) != rw.rank(node.outputs[0]):
        return None
    square = rw.op("Mul", x, x)
    return square if exponent == 2 else rw.op("Mul", square, x if exponent == 3 else square)


def _negated(rw: Rewriter, x: ir.Value | None) -> ir.Value | None:
    dtype, array = rw.dtype(x), rw.constant(x)
    if dtype is None or not (dtype.is_floating_point() or dtype.is_signed()):
        return None
    return with_number(rw, "Mul", x, -1) if array is None else rw.tensor(-array)


@under_activation
@rule(root=("Sub", "Neg"))
def sub_to_add(node: ir.Node, rw: Rewriter) -> Replacement:
    """x - y -> x + y * -1, and -y -> y * -1."""
    *x, y = node.inputs
    if (negative := _negated(rw, y)) is None:
        return Declined("the type has no negative numbers")
    return rw.op("Add", x[0], negative) if x else negative


@under_activation
@rule(root="Div", bit_exact=False)
def div_to_mul(node: ir.Node, rw: Rewriter) -> Replacement:
    """x / c -> x * (1 / c), for a constant c."""
    divisor = rw.constant(node.inputs[1])
    if divisor is None:
        return None
    if divisor.dtype != np.float32:
        return Declined("only a float32 divisor has a close enough inverse")
    if not ((np.abs(divisor) > 1e-30) & (np.abs(divisor) < 1e30)).all():
        return Declined("the divisor has no inverse in range")
    return with_number(rw, "Mul", node.inputs[0], 1 / divisor)


@rule(root="Reciprocal")
def reciprocal_to_div(node: ir.Node, rw: Rewriter) -> Replacement:
    """Reciprocal(x) -> 1 / x."""
    x = node.inputs[0]
    return rw.op("Div", rw.tensor(1, rw.dtype(x)), x) if rw.is_float(x) else NOT_FLOAT


@rule(root="Sum", bit_exact=False)
def sum_to_adds(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Sum of several tensors -> a chain of Adds."""
    if len(node.inputs) < 2:
        return None
    return functools.reduce(lambda total, term: rw.op("Add", total, term), node.inputs)


@rule(root="ReduceSum", bit_exact=False)
def sum_to_mean(node: ir.Node, rw: Rewriter) -> Replacement:
    """ReduceSum -> ReduceMean, times the count."""
    x, shape = node.inputs[0], rw.shape(node.inputs[0])
    axes = rw.ints(
        node, "axes", () if rw.attribute(node, "noop_with_empty_axes", 0) else range(len(shape or ()))
    )
    if not _is_wide_float(rw, x):
        return NARROW
    count = math.prod(shape[axis] for axis in axes) if shape and axes else None
    if not isinstance(count, int) or count == 0:
        return Declined("the count is not fixed")
    mean = rw.op("ReduceMean", x, axes=axes, keepdims=rw.attribute(node, "keepdims", 1))
    return with_number(rw, "Mul", mean, count)


@rule(root="LayerNormalization", bit_exact=False)
def expand_layer_norm(node: ir.Node, rw: Rewriter) -> Replacement:
    """LayerNormalization -> means and arithmetic."""
    x, scale, bias = (*node.inputs, None)[:3]
    rank = rw.rank(x)
    if any(value.name for value in node.outputs[1:]):
        return Declined("its statistics are needed too")
    if not rank or rw.dtype(x) != ir.DataType.FLOAT:
        return Declined("it needs float32 of a known rank")
    axes = list(range(rw.attribute(node, "axis", -1) % rank, rank))
    centred = rw.op("Sub", x, rw.op("ReduceMean", x, axes=axes, keepdims=1))
    variance = rw.op("ReduceMean", rw.op("Mul", centred, centred), axes=axes, keepdims=1)
    deviation = rw.op("Sqrt", with_number(rw, "Add", variance, rw.attribute(node, "epsilon", 1e-5)))
    scaled = rw.op("Mul", rw.op("Div", centred, deviation), scale)
    return scaled if bias is None else rw.op("Add", scaled, bias)


@rule(root="BatchNormalization", bit_exact=False)
def expand_batch_norm(node: ir.Node, rw: Rewriter) -> Replacement:
    """BatchNormalization -> Mul and Add."""
    x, rank = node.inputs[0], rw.rank(node.inputs[0])
    given = [array.astype(np.float64) for array in map(rw.constant, node.inputs[1:]) if array is not None]
    if len(node.outputs) > 1 or len(given) != 4 or not rank or given[0].ndim != 1:
        return Declined("it needs constant statistics and a known rank")
    if not _is_wide_float(rw, x):
        return NARROW
    scale, bias, mean, variance = (array.reshape(-1, *[1] * (rank - 2)) for array in given)
    factor = scale / np.sqrt(variance + rw.attribute(node, "epsilon", 1e-5))
    return with_number(rw, "Add", with_number(rw, "Mul", x, factor), bias - mean * factor)


RULES = (
    expand_squared_difference,
    power_to_product,
    sub_to_add,
    div_to_mul,
    reciprocal_to_div,
    sum_to_adds,
    sum_to_mean,
    expand_layer_norm,
    expand_batch_norm,
)
