"""Activations, as simpler ones and arithmetic."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from graphfit.graph.dialect import Inexpressible
from graphfit.passes.device.arithmetic import NOT_FLOAT, with_number
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# erf(x) = tanh(x * P(x * x)) for |x| <= 4, beyond which it rounds to 1. Fitted for the least relative error.
_ERF = (1.12837927, 0.102769055, -1.91827233e-4, -6.19789026e-4, 8.76395165e-5, -5.66893738e-6, 1.41885829e-7)
_ERF_REACH = 4.0
# The two terms of the usual approximation of Gelu, which is off by up to 4e-4 in erf.
_ROUGH_ERF = (2 / math.sqrt(math.pi), 4 * 0.044715 / math.sqrt(math.pi))


def _bounded(rw: Rewriter, kind: str, x: ir.Value | None, bound: ir.Value | float) -> ir.Value:
    """The Max or the Min of `x` and one number."""
    if rw.opset < 8:
        raise Inexpressible("Max and Min do not broadcast before opset 8")
    return rw.op(kind, x, bound) if isinstance(bound, ir.Value) else with_number(rw, kind, x, bound)


def _clamped(rw: Rewriter, x: ir.Value | None, low: float, high: float) -> ir.Value:
    return _bounded(rw, "Min", _bounded(rw, "Max", x, low), high)


def _tanh_of_odd_series(rw: Rewriter, x: ir.Value | None, coefficients: Sequence[float]) -> ir.Value:
    square = rw.op("Mul", x, x)
    total = with_number(rw, "Mul", square, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = rw.op("Mul", with_number(rw, "Add", total, coefficient), square)
    return rw.op("Tanh", rw.op("Mul", with_number(rw, "Add", total, coefficients[0]), x))


@rule(root="Erf", bit_exact=False)
def erf_to_tanh(node: ir.Node, rw: Rewriter) -> Replacement:
    """Erf -> Tanh of a polynomial, right to float32 rounding."""
    x = node.inputs[0]
    if rw.dtype(x) != ir.DataType.FLOAT:
        return Declined("the polynomial is for float32")
    return _tanh_of_odd_series(rw, _clamped(rw, x, -_ERF_REACH, _ERF_REACH), _ERF)


@rule(root="Erf", bit_exact=False)
def approximate_erf(node: ir.Node, rw: Rewriter) -> Replacement:
    """Erf -> Tanh of a cubic. It changes results by up to 4e-4."""
    x = node.inputs[0]
    return _tanh_of_odd_series(rw, x, _ROUGH_ERF) if rw.is_float(x) else NOT_FLOAT


@rule(root="Gelu", bit_exact=False)
def expand_gelu(node: ir.Node, rw: Rewriter) -> Replacement:
    """Gelu -> arithmetic around Erf, or around Tanh if the op asks for that."""
    x = node.inputs[0]
    if not rw.is_float(x):
        return NOT_FLOAT
    scaled = with_number(rw, "Mul", x, math.sqrt(0.5))
    is_rough = rw.attribute(node, "approximate", "none") == "tanh"
    erf = _tanh_of_odd_series(rw, scaled, _ROUGH_ERF) if is_rough else rw.op("Erf", scaled)
    return rw.op("Mul", with_number(rw, "Mul", x, 0.5), with_number(rw, "Add", erf, 1))


@rule(root=("HardSigmoid", "HardSwish"), bit_exact=False)
def expand_hard_activation(node: ir.Node, rw: Rewriter) -> Replacement:
    """HardSigmoid and HardSwish -> arithmetic, Max and Min."""
    x, is_swish = node.inputs[0], rw.kind(node) == "HardSwish"
    if not rw.is_float(x):
        return NOT_FLOAT
    slope = 1 / 6 if is_swish else rw.attribute(node, "alpha", 0.2)
    line = with_number(rw, "Add", with_number(rw, "Mul", x, slope), rw.attribute(node, "beta", 0.5))
    gate = _clamped(rw, line, 0, 1)
    return rw.op("Mul", x, gate) if is_swish else gate


@rule(root=("Relu", "LeakyRelu"))
def relu_to_max(node: ir.Node, rw: Rewriter) -> Replacement:
    """Relu -> Max(x, 0), and LeakyRelu -> Max(x, x * alpha)."""
    x, slope = node.inputs[0], rw.attribute(node, "alpha", 0.01)
    if not rw.is_float(x):
        return NOT_FLOAT
    if rw.kind(node) == "Relu" or slope == 0:
        return _bounded(rw, "Max", x, 0)
    return rw.op("Max" if slope <= 1 else "Min", x, with_number(rw, "Mul", x, slope))


@rule(root="Clip")
def clip_to_bounds(node: ir.Node, rw: Rewriter) -> Replacement:
    """Clip -> Max, then Min."""
    result = x = node.inputs[0]
    for kind, name in (("Max", "min"), ("Min", "max")):
        if (index := rw.dialect.argument_index("Clip", name)) is not None:
            bound = node.inputs[index] if index < len(node.inputs) else None
        else:
            bound = rw.attribute(node, name)
        result = result if bound is None else _bounded(rw, kind, result, bound)
    return None if result is x else result


@rule(root="Sigmoid", bit_exact=False)
def expand_sigmoid(node: ir.Node, rw: Rewriter) -> Replacement:
    """Sigmoid -> 1 / (1 + Exp(-x))."""
    x = node.inputs[0]
    if not rw.is_float(x):
        return NOT_FLOAT
    divisor = with_number(rw, "Add", rw.op("Exp", with_number(rw, "Mul", x, -1)), 1)
    return rw.op("Div", rw.tensor(1, rw.dtype(x)), divisor)


@rule(root=("Softmax", "LogSoftmax"), bit_exact=False)
def expand_softmax(node: ir.Node, rw: Rewriter) -> Replacement:
    """Softmax and LogSoftmax -> reductions, Exp and arithmetic."""
    x, rank = node.inputs[0], rw.rank(node.inputs[0])
    if not rank:
        return Declined("the rank is not known")
    is_flattening = rw.opset < 13  # It then works on all axes from the given one on.
    axis = rw.attribute(node, "axis", 1 if is_flattening else -1) % rank
    axes = list(range(axis, rank)) if is_flattening else [axis]
    shifted = rw.op("Sub", x, rw.op("ReduceMax", x, axes=axes, keepdims=1))
    powers = rw.op("Exp", shifted)
    total = rw.op("ReduceSum", powers, axes=axes, keepdims=1)
    if rw.kind(node) == "Softmax":
        return rw.op("Div", powers, total)
    return rw.op("Sub", shifted, rw.op("Log", total))


RULES = (
    erf_to_tanh,
    expand_gelu,
    expand_hard_activation,
    relu_to_max,
    clip_to_bounds,
    expand_sigmoid,
    expand_softmax,
)
