"""Branches that are decided, loops that are short, and work that is the same on every turn."""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, kinds, walk
from graphfit.passes.registry import Pass
from graphfit.rewrite import Declined, Replacement, Rewriter, rule
from graphfit.rewrite.inline import inline

_NEVER_FAIL = kinds.UNARY | {"Constant", "Shape", "Size", "Transpose"}
_FAIL_ONLY_ON_SHAPES = (kinds.BROADCASTING - {"Div", "Mod"}) | {"MatMul"}


@dataclasses.dataclass(frozen=True)
class LoopOptions:
    max_trips: int = 8  # Loops of up to this many turns are unrolled,
    max_unrolled_nodes: int = 256  # if that makes no more nodes than this.


@rule(root="If")
def take_decided_branch(node: ir.Node, rw: Rewriter) -> Replacement:
    """If(true) -> the nodes of its first branch."""
    condition = rw.scalar(node.inputs[0])
    if condition is None:
        return None
    return inline(rw, node, rw.attribute(node, "then_branch" if condition else "else_branch"))


@rule(root="Loop")
def unroll_loop(node: ir.Node, rw: Rewriter) -> Replacement:
    """A Loop of a few, fixed turns -> that many copies of its body."""
    body: ir.Graph = rw.attribute(node, "body")
    trips, carried = rw.scalar(node.inputs[0]), list(node.inputs[2:])
    if trips is None:
        return None
    if not _starts(node, rw) or not _never_breaks(body, rw):
        return Declined("a condition may end the loop early")
    if trips > rw.options.max_trips or trips * len(walk.nested_nodes(body)) > rw.options.max_unrolled_nodes:
        return Declined("the unrolled loop would be too long")
    if not rw.dialect.is_pure(node):
        return Declined("the body holds a random or unknown op")
    if any(isinstance(value.type, ir.OptionalType) for value in body.inputs):
        return Declined("the loop wraps a carried value into an optional on each turn")
    if trips <= 0 and len(node.outputs) > len(carried):
        return Declined("the shape of an empty scan output is up to the engine")
    # The body states whether it takes its counter and its condition as scalars or as lists of one.
    counter_shape, condition_shape = ([1] * len(value.shape or ()) for value in body.inputs[:2])
    turns = []
    for turn in range(trips):
        header = [
            rw.tensor(np.full(counter_shape, turn, np.int64)),
            rw.tensor(np.full(condition_shape, True)),
        ]
        results = inline(rw, node, body, [*header, *carried])[1:]
        carried, scanned = results[: len(carried)], results[len(carried) :]
        turns.append([rw.op("Unsqueeze", value, axes=[0]) for value in scanned])
    return [*carried, *(rw.op("Concat", *parts, axis=0) for parts in zip(*turns, strict=True))]


def _starts(loop: ir.Node, rw: Rewriter) -> bool:
    return len(loop.inputs) < 2 or loop.inputs[1] is None or rw.scalar(loop.inputs[1]) is True


def _never_breaks(body: ir.Graph, rw: Rewriter) -> bool:
    condition: ir.Value | None = body.outputs[0]
    while (identity := rw.producer(condition, "Identity")) is not None:
        condition = identity.inputs[0]
    return condition is body.inputs[1] or rw.scalar(condition) is True


@rule(root=["Loop", "Scan"])
def hoist_invariants(node: ir.Node, rw: Rewriter) -> Replacement:
    """Move what is the same on every turn in front of the loop."""
    body: ir.Graph = rw.attribute(node, "body")
    runs, refusal = _runs_at_least_once(node, rw), None
    for inner in list(body):
        if inner.graph is None or not _is_invariant(inner, body, rw):
            continue
        if not runs and not _cannot_fail(inner, rw):
            refusal = Declined("the loop may not run at all, and then an op in it could fail")
            continue
        inputs = [rw.tensor(v.const_value) if v is not None and v.graph is body else v for v in inner.inputs]
        rw.replace(inner, rw.like(inner, *inputs).outputs)
    return refusal


def _is_invariant(node: ir.Node, body: ir.Graph, rw: Rewriter) -> bool:
    if rw.kind(node) in ("", "Identity", *kinds.QUANTIZING) or walk.subgraphs(node):
        return False
    inner = [value for value in node.inputs if value is not None and value.graph is body]
    return all(v.is_initializer() and not v.is_graph_input() for v in inner) and rw.dialect.is_pure(node)


def _runs_at_least_once(loop: ir.Node, rw: Rewriter) -> bool:
    if rw.kind(loop) == "Loop":
        return _starts(loop, rw) and (loop.inputs[0] is None or (rw.scalar(loop.inputs[0]) or 0) > 0)
    shape, axes = rw.shape(loop.inputs[-1]), rw.attribute(loop, "scan_input_axes") or [0]
    return rw.opset > 8 and bool(shape and dims.at_least(shape[axes[-1]], 1))


def _cannot_fail(node: ir.Node, rw: Rewriter) -> bool:
    kind, shapes = rw.kind(node), [rw.shape(value) for value in (*node.inputs, *node.outputs)]
    if kind not in _FAIL_ONLY_ON_SHAPES or None in shapes:
        return kind in _NEVER_FAIL
    if kind == "MatMul":
        a, b = shapes[0] or (), shapes[1] or ()
        return len(b) == 2 and a[-1:] == b[:1]
    result = (shapes[-1] or ())[::-1]
    return all(x in (1, y) for shape in shapes for x, y in zip((shape or ())[::-1], result, strict=False))


LOOPS = Pass(
    "loop_optimization",
    "Inline decided branches, unroll short loops, and hoist what is the same on every turn.",
    [take_decided_branch, unroll_loop, hoist_invariants],
    order=140,
    options=LoopOptions,
    aliases=["loop"],
)
