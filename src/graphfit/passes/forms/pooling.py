"""Pools ahead of a costly activation, so that it sees two numbers of each channel and not all."""

import onnx_ir as ir

from graphfit.graph import dims
from graphfit.passes.fusions import GELU, GELU_GATES, is_close, polynomial, uses_of_gate
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

# They fall and then rise, so over any set they are greatest at its least or its greatest member.
_VALLEYS = ("Gelu", "HardSwish", "Mish")
_ENDS = ("ReduceMin", "ReduceMax")


def _valley_at(rw: Rewriter, node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The argument and the result of the activation that `node` is, or that is spelled out around it."""
    argument, gate = node.inputs[0], node.outputs[0]
    if argument is not None and rw.kind(node) in _VALLEYS:
        return argument, gate
    for last, x in uses_of_gate(rw, gate):
        if is_close(polynomial(rw, last.outputs[0], x, gate), GELU) and is_close(
            polynomial(rw, argument, x, gate), GELU_GATES[rw.kind(node)]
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


def _ends(rw: Rewriter, x: ir.Value, shape: dims.Shape, axes: list[int]) -> ir.Value:
    """The least and the greatest of `x` over `axes`, side by side along the first of them."""
    squeeze = rw.producer(x, "Squeeze")
    image = squeeze.inputs[0] if squeeze else x
    sizes = rw.shape(image) or ()
    is_global = sorted(axis % len(shape) for axis in axes) == list(range(2, len(shape)))
    if is_global and rw.producer(image, "Conv") and sizes[:2] == shape[:2] and dims.is_static(sizes[1:]):
        # Engines convolve with channels last, so this Transpose is free and saves one.
        moved = rw.op("Transpose", image, perm=[0, *range(2, len(sizes)), 1])
        rows = rw.op("Reshape", moved, shape=[0, dims.product(sizes[2:]), sizes[1]])
        ends = [rw.op("Unsqueeze", rw.op(kind, rows, axes=[1], keepdims=0), axes=axes) for kind in _ENDS]
    else:
        ends = [rw.op(kind, x, axes=axes, keepdims=1) for kind in _ENDS]
    return rw.op("Concat", *ends, axis=axes[0])


@rule(root=[*_VALLEYS, *GELU_GATES], bit_exact=False)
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
        activated = _recomputed(rw, result, {x: _ends(rw, x, shape, axes)})
        rw.replace(pool, rw.like(pool, activated, *pool.inputs[1:]).outputs)
    return None
