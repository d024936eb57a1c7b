"""Algebra that holds for NaN and infinity too. So x * 0, x - x and Log(Softmax(x)) stay."""

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds
from graphfit.passes import casts, slices
from graphfit.passes.no_ops import is_filled_with, keeps_shape
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
# They turn a difference in the last bit into a whole step.
_DISCONTINUOUS = kinds.PREDICATES | kinds.QUANTIZING | {"Cast", "Ceil", "Floor", "Mod", "Round", "Sign"}
# Engines apply an activation that follows one of these at no cost.
_FUSES_ACTIVATION = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul")
_MAX_REGROUPED_TERM = 256  # Adding and subtracting a larger number is a way to round.


@rule(root=["BitwiseNot", "Neg", "Not"])
def cancel_inverse_pair(node: ir.Node, rw: Rewriter) -> Replacement:
    """Neg(Neg(x)) -> x."""
    inner = rw.producer(node.inputs[0], rw.kind(node))
    return inner.inputs[0] if inner else None


@rule(root=["Abs", "Ceil", "Floor", "Relu", "Round", "Sign"])
def drop_repeated_op(node: ir.Node, rw: Rewriter) -> Replacement:
    """Relu(Relu(x)) -> Relu(x)."""
    return node.inputs[0] if rw.producer(node.inputs[0], rw.kind(node)) else None


@rule(root=["Add", "Sub"])
def absorb_negation(node: ir.Node, rw: Rewriter) -> Replacement:
    """x + Neg(y) -> x - y, and x - Neg(y) -> x + y."""
    is_add = rw.kind(node) == "Add"
    for x, negated in (node.inputs, node.inputs[::-1])[: 1 + is_add]:
        if (negation := rw.producer(negated, "Neg")) and rw.has_one_reader(negated):
            return rw.op("Sub" if is_add else "Add", x, negation.inputs[0])
    return None


@rule(root="Where")
def absorb_not(node: ir.Node, rw: Rewriter) -> Replacement:
    """Where(Not(c), x, y) -> Where(c, y, x)."""
    condition, x, y = node.inputs
    negation = rw.producer(condition, "Not")
    return rw.op("Where", negation.inputs[0], y, x) if negation and rw.has_one_reader(condition) else None


@rule(root="Sub")
def negate_directly(node: ir.Node, rw: Rewriter) -> Replacement:
    """0 - x -> Neg(x), for integers; for floats, it would turn the zeros negative."""
    zero, x = node.inputs
    fits = rw.dtype(x) in _INDEX_TYPES and is_filled_with(rw.constant(zero), 0) and keeps_shape(node, rw, x)
    return rw.op("Neg", x) if fits else None


@rule(root="Pow", bit_exact=False)
def simplify_power(node: ir.Node, rw: Rewriter) -> Replacement:
    """Pow(x, -1) -> Reciprocal(x). Squares and cubes stay, since engines look for them in norms and Gelu."""
    x, exponent = node.inputs
    fits = rw.scalar(exponent) == -1 and rw.dtype(x) in _WIDE_FLOATS and keeps_shape(node, rw, x)
    return rw.op("Reciprocal", x) if fits else None


@rule(root="Mul", bit_exact=False)
def divide_directly(node: ir.Node, rw: Rewriter) -> Replacement:
    """x * Reciprocal(y) -> x / y, unless y is broadcast and so costs fewer divisions as it is."""
    for x, inverse in (node.inputs, node.inputs[::-1]):
        reciprocal = rw.producer(inverse, "Reciprocal")
        if reciprocal and rw.has_one_reader(inverse) and keeps_shape(node, rw, inverse):
            return _rounding_shows(node, rw) or rw.op("Div", x, reciprocal.inputs[0])
    return None


def _rounding_shows(node: ir.Node, rw: Rewriter) -> Declined | None:
    if rw.dtype(node.outputs[0]) not in _WIDE_FLOATS:
        return Declined("the type is too narrow to change the rounding")
    if any(rw.kind(reader) in _DISCONTINUOUS for reader in node.outputs[0].consumers()):
        return Declined("the result is rounded or compared, which would magnify a change in its last bit")
    return None


def _with_constant(rw: Rewriter, node: ir.Node) -> tuple[ir.Value | None, np.ndarray] | None:
    """(x, c) of `x op c`, for a constant c and an x that is none."""
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + (rw.kind(node) in kinds.COMMUTATIVE)]:
        if (array := rw.constant(other)) is not None:
            return (x, array) if rw.constant(x) is None else None
    return None


@rule(root=["Add", "Div", "Mul", "Sub"], bit_exact=False)
def regroup_constants(node: ir.Node, rw: Rewriter) -> Replacement:
    """(x + a) + b -> x + (a + b), and (x * a) * b -> x * (a * b); likewise with - and /."""
    family = ("Add", "Sub") if rw.kind(node) in ("Add", "Sub") else ("Mul", "Div")
    outer = _with_constant(rw, node)
    inner = rw.producer(outer[0], *family) if outer and rw.has_one_reader(outer[0]) else None
    split = _with_constant(rw, inner) if inner else None
    if outer is None or inner is None or split is None:
        return None
    (x, a), b = split, outer[1]
    if np.prod(np.broadcast_shapes(a.shape, b.shape)) > max(a.size, b.size):
        return Declined("the joint constant would be larger than both")
    signs = [1 if rw.kind(each) == family[0] else -1 for each in (inner, node)]
    if rw.dtype(x) in _INDEX_TYPES:
        if family[0] == "Mul":
            return (
                rw.op("Mul", x, rw.tensor(a * b)) if signs == [1, 1] else Declined("integer division rounds")
            )
        return rw.op("Add", x, rw.tensor(signs[0] * a + signs[1] * b))
    if refusal := _rounding_shows(node, rw):
        return refusal
    if family[0] == "Mul" and _ends_gelu(rw, x):
        return Declined("engines recognise Gelu by this factor")
    joint = (_joint_term if family[0] == "Add" else _joint_factor)(a, b, *signs)
    return joint if isinstance(joint, Declined) else rw.op(family[0], x, rw.tensor(joint))


def _joint_term(a: np.ndarray, b: np.ndarray, sign_a: int, sign_b: int) -> np.ndarray | Declined:
    a, b = sign_a * a, sign_b * b
    if not (np.abs(a).max(initial=0) <= _MAX_REGROUPED_TERM and np.isfinite(b).all()):
        return Declined("the first term is so large that it rounds x")
    joint = a + b
    if np.abs(joint - a - b).max(initial=0) > 1e-6 * np.abs(b).max(initial=0):
        return Declined("the second term would be lost in the first")
    return joint


def _joint_factor(a: np.ndarray, b: np.ndarray, power_a: int, power_b: int) -> np.ndarray | Declined:
    # Near the ends of the type's range, it matters which product overflows or vanishes first.
    if not all(((np.abs(each) > 1e-12) & (np.abs(each) < 1e12)).all() for each in (a, b)):
        return Declined("a factor is zero, tiny or huge")
    return np.asarray(a.astype(np.float64) ** power_a * b.astype(np.float64) ** power_b, a.dtype)


def _ends_gelu(rw: Rewriter, value: ir.Value | None) -> bool:
    """Whether `value` is 1 + Erf(..), 1 + Tanh(..), or a product with one of these."""
    product = rw.producer(value, "Mul")
    sums = [rw.producer(factor, "Add") for factor in (product.inputs if product else [value])]
    return any(rw.producer(term, "Erf", "Tanh") for total in sums if total for term in total.inputs)


@rule(root=["Add", "Sub"], bit_exact=False)
def pull_out_common_factor(node: ir.Node, rw: Rewriter) -> Replacement:
    """x * c + y * c -> (x + y) * c, for a constant c."""
    products = [rw.producer(value, "Mul") for value in node.inputs if rw.has_one_reader(value)]
    if len(products) != 2 or products[0] is None or products[1] is None:
        return None
    left, right = _with_constant(rw, products[0]), _with_constant(rw, products[1])
    if left is None or right is None or not np.array_equal(left[1], right[1]):
        return None
    if rw.dtype(node.outputs[0]) not in _INDEX_TYPES:
        if refusal := _rounding_shows(node, rw):
            return refusal
        if isinstance(checked := _joint_factor(left[1], right[1], 1, 1), Declined):
            return checked
        if _ends_gelu(rw, left[0]) or _ends_gelu(rw, right[0]):
            return Declined("engines recognise Gelu by this factor")
    return rw.op("Mul", rw.op(rw.kind(node), left[0], right[0]), rw.tensor(left[1]))


@rule(root=["ReduceMax", "ReduceMin"], bit_exact=False)
def reduce_before_monotonic(node: ir.Node, rw: Rewriter) -> Replacement:
    """ReduceMax(Sigmoid(x)) -> Sigmoid(ReduceMax(x))."""
    function = rw.producer(node.inputs[0], "Exp", "Sigmoid", "Tanh")
    if function is None or not rw.has_one_reader(node.inputs[0]):
        return None
    shape, axes = rw.shape(node.inputs[0]), rw.ints(node, "axes", [])
    if (
        shape is None
        or axes is None
        or not all(dims.at_least(shape[a], 1) for a in axes or range(len(shape)))
    ):
        return Declined("a reduced axis may be empty")
    return rw.like(function, rw.like(node, function.inputs[0], *node.inputs[1:]).outputs[0]).outputs


@rule(root="Concat")
def share_unary_op(node: ir.Node, rw: Rewriter) -> Replacement:
    """Concat(f(a), f(b)) -> f(Concat(a, b))."""
    first = rw.producer(node.inputs[0], *kinds.UNARY)
    if first is None or first.attributes or len(node.inputs) < 2:
        return None
    functions = [rw.producer(value, rw.kind(first)) for value in node.inputs if rw.has_one_reader(value)]
    operands = [function.inputs[0] for function in functions if function and not function.attributes]
    if len(operands) != len(node.inputs):
        return None
    if any(rw.producer(operand, *_FUSES_ACTIVATION) for operand in operands):
        return Declined("engines fuse the activation into the op before it")
    return rw.like(first, rw.like(node, *operands).outputs[0]).outputs


@rule(root="Div", bit_exact=False)
def rebuild_softmax(node: ir.Node, rw: Rewriter) -> Replacement:
    """e / ReduceSum(e), with e = Exp(x - ReduceMax(x)) -> Softmax(x)."""
    powers, totals = node.inputs
    exp, total = rw.producer(powers, "Exp"), rw.producer(totals, "ReduceSum")
    shift = exp and rw.producer(exp.inputs[0], "Sub")
    peak = shift and rw.producer(shift.inputs[1], "ReduceMax")
    if (
        not (total and shift and peak)
        or total.inputs[0] is not powers
        or peak.inputs[0] is not shift.inputs[0]
    ):
        return None
    x = peak.inputs[0]
    rank, axes = rw.rank(x), [rw.ints(each, "axes") for each in (peak, total)]
    if not rank or not all(rw.attribute(each, "keepdims", 1) for each in (peak, total)):
        return None
    if any(each is None or len(each) != 1 for each in axes):
        return None
    axis, other = (each[0] % rank for each in axes if each)
    if axis != other:
        return None
    if rw.opset < 13 and axis != rank - 1:
        return Declined("before opset 13, Softmax works on all axes from the given one on")
    return _rounding_shows(node, rw) or rw.op("Softmax", x, axis=axis)


ARITHMETIC = Pass(
    "arithmetic_optimization",
    "Cancel and merge Casts, Slices, Concats, negations and constant factors.",
    [
        *casts.RULES,
        *slices.RULES,
        cancel_inverse_pair,
        drop_repeated_op,
        absorb_negation,
        absorb_not,
        negate_directly,
        simplify_power,
        divide_directly,
        regroup_constants,
        pull_out_common_factor,
        reduce_before_monotonic,
        share_unary_op,
        rebuild_softmax,
    ],
    order=110,
    cleanup=casts.RULES,
    aliases=["arithmetic"],
)
