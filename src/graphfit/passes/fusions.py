"""Rebuilds the activations and norms that exporters spell out. Part of the remapping pass."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# A sum of terms `c * x**i * gate**j`, as {(i, j): c}.
Polynomial = dict[tuple[int, int], float]

_MAX_DEPTH = 6
_TANH_FACTOR = math.sqrt(2 / math.pi)
GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
GELU_GATES: dict[str, Polynomial] = {  # By the kind of the gate: its argument.
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _TANH_FACTOR, (3, 0): _TANH_FACTOR * 0.044715},
}


def polynomial(
    rw: Rewriter, value: ir.Value | None, x: ir.Value | None, gate: ir.Value, depth: int = _MAX_DEPTH
) -> Polynomial | None:
    if value is x or value is gate:
        return {(1, 0) if value is x else (0, 1): 1.0}
    if (number := rw.scalar(value)) is not None:
        return {(0, 0): float(number)}
    node = rw.producer(value, "Add", "Div", "Mul", "Pow") if depth else None
    left = node and polynomial(rw, node.inputs[0], x, gate, depth - 1)
    right = node and left and polynomial(rw, node.inputs[1], x, gate, depth - 1)
    if node is None or not left or not right:
        return None
    kind, number = rw.kind(node), rw.scalar(node.inputs[1])
    if kind == "Add":
        return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}
    if kind == "Div":
        return {term: factor / number for term, factor in left.items()} if number else None
    if kind == "Pow":
        return {(int(number), 0): 1.0} if number in (2, 3) and node.inputs[0] is x else None
    product: Polynomial = {}
    for ((i, j), a), ((k, m), b) in itertools.product(left.items(), right.items()):
        product[i + k, j + m] = product.get((i + k, j + m), 0) + a * b
    return product


def is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    """Exporters write the constants with six digits or more."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[term], wanted[term], rel_tol=1e-5) for term in wanted)


def uses_of_gate(rw: Rewriter, gate: ir.Value) -> Iterator[tuple[ir.Node, ir.Value]]:
    """Each node that may end an activation around `gate`, with each value that may be its argument."""
    value, arguments = gate, []
    for _ in range(3):
        node = rw.sole_reader(value, "Add", "Div", "Mul")
        if node is None:
            return
        other = node.inputs[node.inputs[0] is value]
        scaling = rw.producer(other, "Div", "Mul")
        arguments += [
            each for each in (other, *(scaling.inputs if scaling else ())) if rw.constant(each) is None
        ]
        yield from ((node, argument) for argument in arguments if argument is not None)
        value = node.outputs[0]


def _unavailable(rw: Rewriter, kind: str, x: ir.Value | None) -> Declined | None:
    if not rw.dialect.supports(kind):
        return Declined(f"{rw.dialect.title} has no {kind}")
    return None if rw.dtype(x) == ir.DataType.FLOAT else Declined("only float32 is fused")


def _rebuild_gated(
    node: ir.Node, rw: Rewriter, inner: Polynomial, outer: Polynomial, kind: str, **arguments: Any
) -> Replacement:
    """`outer(x, node(inner(x)))` -> one op of `kind`."""
    gate = node.outputs[0]
    for last, x in uses_of_gate(rw, gate):
        if not is_close(polynomial(rw, last.outputs[0], x, gate), outer):
            continue
        if not is_close(polynomial(rw, node.inputs[0], x, gate), inner):
            continue
        if rw.rank(x) is None or rw.rank(x) != rw.rank(last.outputs[0]):
            return Declined("a constant may widen the result")
        if refusal := _unavailable(rw, kind, x):
            return refusal
        with rw.before(last):
            rw.replace(last, rw.op(kind, x, **arguments))
        break
    return None


@rule(root=GELU_GATES, bit_exact=False)
def rebuild_gelu(node: ir.Node, rw: Rewriter) -> Replacement:
    """x * (1 + Erf(x / sqrt(2))) / 2, or its form with Tanh -> Gelu(x)."""
    approximate = "tanh" if rw.kind(node) == "Tanh" else None
    return _rebuild_gated(node, rw, GELU_GATES[rw.kind(node)], GELU, "Gelu", approximate=approximate)


def _is_relu6(rw: Rewriter, clip: ir.Node) -> bool:
    attributes = [rw.attribute(clip, name) for name in ("min", "max")]
    return [0, 6] in (attributes, [rw.scalar(value) for value in clip.inputs[1:]])


@rule(root=["Clip", "HardSigmoid"], bit_exact=False)
def rebuild_hard_swish(node: ir.Node, rw: Rewriter) -> Replacement:
    """x * Clip(x + 3, 0, 6) / 6, or x * HardSigmoid(x) -> HardSwish(x)."""
    if rw.kind(node) == "Clip":
        shifted = {(1, 0): 1.0, (0, 0): 3.0}
        return (
            _rebuild_gated(node, rw, shifted, {(1, 1): 1 / 6}, "HardSwish") if _is_relu6(rw, node) else None
        )
    line = {(1, 0): rw.attribute(node, "alpha", 0.2), (0, 0): rw.attribute(node, "beta", 0.5)}
    if not is_close(line, {(1, 0): 1 / 6, (0, 0): 0.5}):
        return None
    return _rebuild_gated(node, rw, {(1, 0): 1.0}, {(1, 1): 1.0}, "HardSwish")


@rule(root="Clip", bit_exact=False)
def rebuild_hard_sigmoid(node: ir.Node, rw: Rewriter) -> Replacement:
    """Clip(x + 3, 0, 6) / 6 -> HardSigmoid(x), also where a factor comes before the division."""
    gate, shift = node.outputs[0], rw.producer(node.inputs[0], "Add")
    reader = rw.sole_reader(gate, "Div", "Mul")
    if shift is None or reader is None or not _is_relu6(rw, node):
        return None
    x, three = shift.inputs if rw.scalar(shift.inputs[1]) == 3 else shift.inputs[::-1]
    factor = reader.inputs[reader.inputs[0] is gate]
    is_gating = rw.kind(reader) == "Mul" and rw.constant(factor) is None
    last = rw.sole_reader(reader.outputs[0], "Div", "Mul") if is_gating else reader
    if last is None or rw.scalar(three) != 3:
        return None
    if not is_close(
        polynomial(rw, last.outputs[0], factor if is_gating else x, gate), {(is_gating, 1): 1 / 6}
    ):
        return None
    if refusal := _unavailable(rw, "HardSigmoid", x):
        return refusal
    with rw.before(last):
        result = rw.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
        result = rw.op("Mul", factor, result) if is_gating else result
        if rw.rank(result) is None or rw.rank(result) != rw.rank(last.outputs[0]):
            return Declined("a constant may widen the result")
        rw.replace(last, result)
    return None


def _mean_of(rw: Rewriter, value: ir.Value | None) -> tuple[ir.Value | None, list[int]] | None:
    """The operand and the sorted axes of a ReduceMean that keeps its axes."""
    mean = rw.producer(value, "ReduceMean")
    if mean is None or not rw.attribute(mean, "keepdims", 1):
        return None
    axes, rank = rw.ints(mean, "axes"), rw.rank(mean.inputs[0])
    return (mean.inputs[0], sorted(axis % rank for axis in axes)) if axes and rank else None


def _standardized(rw: Rewriter, root: ir.Node) -> tuple[ir.Node, ir.Value | None, list[int], float] | None:
    """For the Sqrt in (x - mean) / Sqrt(variance + epsilon): the last node, x, the axes and epsilon."""
    total = rw.producer(root.inputs[0], "Add")
    inverse = rw.sole_reader(root.outputs[0], "Reciprocal")
    spread = (inverse or root).outputs[0]
    last = rw.sole_reader(spread, "Mul" if inverse else "Div")
    if total is None or last is None or not (inverse or last.inputs[1] is spread):
        return None
    centered = last.inputs[last.inputs[0] is spread]
    variance, term = total.inputs if rw.constant(total.inputs[0]) is None else total.inputs[::-1]
    difference, squares, epsilon = rw.producer(centered, "Sub"), _mean_of(rw, variance), rw.scalar(term)
    if difference is None or squares is None or epsilon is None:
        return None
    x, axes = difference.inputs[0], squares[1]
    if _mean_of(rw, difference.inputs[1]) != (x, axes) or rw.rank(last.outputs[0]) != rw.rank(x):
        return None
    return (last, x, axes, epsilon) if polynomial(rw, squares[0], centered, spread) == {(2, 0): 1} else None


def _parameter(rw: Rewriter, node: ir.Node, kind: str, sizes: tuple) -> tuple[ir.Node, np.ndarray | None]:
    """The next node and its constant, if it is of `kind` and the constant fits `sizes`; else `node`."""
    value = node.outputs[0]
    reader = rw.sole_reader(value, kind)
    array = rw.constant(reader.inputs[reader.inputs[0] is value]) if reader else None
    if reader is None or array is None or array.ndim > (rw.rank(value) or 0):
        return node, None
    shape: Any = (1,) * (array.ndim - len(sizes)) + sizes
    if dims.broadcast(shape, array.shape) != shape:
        return node, None
    return reader, np.broadcast_to(array, shape).reshape(sizes).copy()


@rule(root="Sqrt", bit_exact=False)
def rebuild_layer_norm(node: ir.Node, rw: Rewriter) -> Replacement:
    """(x - mean) / Sqrt(variance + epsilon) * scale + shift -> LayerNormalization(x)."""
    found = _standardized(rw, node)
    if found is None:
        return None
    last, x, axes, epsilon = found
    sizes = (rw.shape(x) or ())[axes[0] :]
    if len(sizes) != len(axes) or not dims.is_static(sizes):
        return Declined("the axes are not the last ones, or their sizes are not fixed")
    if refusal := _unavailable(rw, "LayerNormalization", x):
        return refusal
    last, scale = _parameter(rw, last, "Mul", sizes)
    last, shift = _parameter(rw, last, "Add", sizes)
    ones = np.ones(np.array(sizes), np.float32)
    with rw.before(last):
        operands = [rw.tensor(a) for a in (ones if scale is None else scale, shift) if a is not None]
        rw.replace(last, rw.op("LayerNormalization", x, *operands, axis=-len(axes), epsilon=epsilon))
    return None


RULES = [rebuild_gelu, rebuild_hard_swish, rebuild_layer_norm]
# ONNX Runtime fuses only the op into a convolution, and OpenVINO only the spelled-out form.
HARD_SIGMOID = Pass(
    "hard_sigmoid_fusion",
    "Rebuild HardSigmoid from Clip: faster on ONNX Runtime, slower on OpenVINO.",
    [rebuild_hard_sigmoid],
    order=134,
    default=False,
)
