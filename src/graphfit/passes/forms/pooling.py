"""Pools ahead of a costly activation, so that it sees two numbers of each channel and not all."""

import math

import onnx_ir as ir

from graphfit.graph import dims
from graphfit.passes.fusions import _GELU, _TANH_FACTOR, _is_close, _polynomial, _uses_of_gate
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# They fall and then rise, so over any set they are greatest at its least or its greatest member.
_VALLEYS = ("Gelu", "HardSwish", "Mish")
_GELU_GATES = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _TANH_FACTOR, (3, 0): _TANH_FACTOR * 0.044715},
}


def _valley_at(rw: Rewriter, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The argument and the result of the activation that `node` is, or that is spelled out around it."""
    argument, gate = node.inputs[0], node.outputs[0]
    if argument is not None and rw.kind(node) in _VALLEYS:
        return argument, gate
    for last, x in _uses_of_gate(rw, gate):
        if _is_close(_polynomial(rw, last.outputs[0], x, gate), _GELU) and _is_close(
            _polynomial(rw, argument, x, gate), _GELU_GATES[rw.kind(node)]
        ):
            return x, last.outputs[0]
    return None


def _recomputed(
    rw: Rewriter, value: ir.Value | None, done: dict[ir.Value | None, ir.Value]
) -> ir.Value | None:
    """`value` of a matched activation, computed anew from the replacements in `done`."""
    node = None if value is None else value.producer()
    if value not in done and node is not None and rw.constant(value) is None:
        done[value] = rw.like(node, *[_recomputed(rw, each, done) for each in node.inputs]).outputs[0]
    return done.get(value, value)


@rule(root=[*_VALLEYS, *_GELU_GATES], bit_exact=False)
def pool_before_activation(node: ir.Node, rw: Rewriter) -> Replacement:
    """max(Gelu(x)) -> max(Gelu([min(x), max(x)])); likewise for HardSwish and Mish."""
    found = _valley_at(rw, node)
    pool = found and rw.sole_reader(found[1], "GlobalMaxPool", "ReduceMax")
    if found is None or pool is None:
        return None
    x, result = found
    shape = rw.shape(x)
    if shape is None or len(shape) != rw.rank(result):
        return Declined("a constant may widen the result")
    axes = list(range(2, len(shape))) if rw.kind(pool) == "GlobalMaxPool" else rw.ints(pool, "axes")
    if not axes or dims.product(shape[axis] for axis in axes) in (0, 1, 2):
        return None
    with rw.before(pool):
        ends = [rw.op(kind, x, axes=axes, keepdims=1) for kind in ("ReduceMin", "ReduceMax")]
        activated = _recomputed(rw, result, {x: rw.op("Concat", *ends, axis=axes[0])})
        rw.replace(pool, rw.like(pool, activated, *pool.inputs[1:]).outputs)
    return None
