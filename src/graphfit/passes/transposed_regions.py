"""Runs a connected group of ops in another order of axes, where the Transposes around it then cancel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import kinds, walk
from graphfit.passes.axes import estimated_bytes, permutation
from graphfit.rewrite import Rewriter

_ONE_AXIS = {"Concat": 0, "Split": 0, "Hardmax": -1, "LogSoftmax": -1, "Softmax": -1}  # With its default.
# Engines have PRelu kernels only for the slopes that exporters write.
_ELEMENTWISE = kinds.ELEMENTWISE - {"PRelu"}
Arguments = dict[str, Any]


def _composed(rw: Rewriter, value: ir.Value | None, perm: Sequence[int]) -> tuple[ir.Value | None, list[int]]:
    """(x, p) such that Transpose(x, p) is Transpose(value, perm), and x is made by one Transpose fewer."""
    inner = rw.producer(value, "Transpose")
    first = permutation(rw, inner) if inner else None
    if inner is None or first is None:
        return value, list(perm)
    return inner.inputs[0], [first[axis] for axis in perm]


def transposed(rw: Rewriter, value: ir.Value | None, perm: Sequence[int]) -> ir.Value | None:
    """Transpose(value, perm), by as few ops as possible."""
    value, perm = _composed(rw, value, perm)
    return value if perm == sorted(perm) else rw.op("Transpose", value, perm=perm)


def _operands(rw: Rewriter, node: ir.Node) -> list[int]:
    """The inputs whose axes line up with the result's. A single element fits every order."""
    if rw.kind(node) in _ELEMENTWISE:
        return [index for index, value in enumerate(node.inputs) if value and rw.scalar(value) is None]
    return list(range(len(node.inputs))) if rw.kind(node) == "Concat" else [0]


def _drops_axes(rw: Rewriter, node: ir.Node) -> bool:
    return rw.kind(node) in kinds.REDUCTIONS and not rw.attribute(node, "keepdims", 1)


def _arguments(rw: Rewriter, node: ir.Node, perm: list[int]) -> Arguments | None:
    """What `node` needs to work on x in the place of Transpose(x, perm). None if it cannot."""
    kind, rank = rw.kind(node), len(perm)
    if kind in _ELEMENTWISE:
        return {}
    if kind in _ONE_AXIS:
        if kind.endswith("max") and (rw.opset < 13 or not rw.dialect.softmax_has_axis):
            return None  # It works on all axes from the given one on, or on the last.
        return {"axis": perm[rw.attribute(node, "axis", _ONE_AXIS[kind])]}
    if kind == "Pad" and rw.ints(node, "axes", []) == []:
        pads, inverse = rw.ints(node, "pads"), np.argsort(perm)
        # Engines mirror and repeat edges only on the last axes.
        if pads is None or rw.attribute(node, "mode", "constant") != "constant":
            return None
        return {"pads": [pads[side + axis] for side in (0, rank) for axis in inverse]}
    if kind == "Slice":
        starts = rw.ints(node, "starts")
        axes = rw.ints(node, "axes", starts and range(len(starts)))
    else:
        axes = rw.ints(node, "axes") if kind in kinds.REDUCTIONS else None
    if not axes:
        return None
    moved = [perm[axis] for axis in axes]
    kept = [axis for axis in perm if axis not in moved]
    return None if _drops_axes(rw, node) and kept != sorted(kept) else {"axes": moved}


def _can_join(rw: Rewriter, node: ir.Node, perm: list[int]) -> bool:
    if node.inputs and rw.kind(node):
        for index in _operands(rw, node):
            value, rank = node.inputs[index], rw.rank(node.inputs[index])
            if rank is None or rank > len(perm) or (rank < len(perm) and rw.constant(value) is None):
                return False
            if rw.producer(value, *kinds.QUANTIZING):
                return False
        is_full = _drops_axes(rw, node) or all(rw.rank(value) == len(perm) for value in node.outputs)
        return is_full and _arguments(rw, node, perm) is not None
    return False


class _Region:
    """The ops that can be reached from a Transpose's result through ops that work in any order of axes."""

    def __init__(self, rw: Rewriter, seed: ir.Node, perm: list[int], free: set[ir.Node]) -> None:
        """`free` holds the nodes that no region has looked at for this `perm`. This one's are taken out."""
        self.rw, self.perm, self.inverse = rw, perm, np.argsort(perm).tolist()
        self.nodes: dict[ir.Node, None] = {}
        self.values: dict[ir.Value, None] = {}
        pending = [seed.outputs[0]]
        while pending:
            value = pending.pop()
            if value in self.values or rw.constant_tensor(value) is not None:
                continue
            self.values[value] = None
            maker = value.producer()
            readers = [node for node, index in value.uses() if index in _operands(rw, node)]
            for node in readers if maker is None or _drops_axes(rw, maker) else [maker, *readers]:
                if node in free and node.graph is seed.graph and _can_join(rw, node, perm):
                    free.remove(node)
                    self.nodes[node] = None
                    pending += filter(None, [node.inputs[index] for index in _operands(rw, node)])
                    pending += () if _drops_axes(rw, node) else node.outputs

    def pays(self) -> bool:
        """Whether there would be fewer Transposes, which move no more bytes."""
        changes = [(self._change_at(value), estimated_bytes(self.rw, value)) for value in self.values]
        return sum(count for count, _ in changes) < 0 and sum(count * size for count, size in changes) <= 0

    def _change_at(self, value: ir.Value) -> int:
        rw, maker = self.rw, value.producer()
        outside = [
            node for node, index in value.uses() if node not in self.nodes or index not in _operands(rw, node)
        ]
        if maker in self.nodes and not _drops_axes(rw, maker):
            perms = [permutation(rw, node) if rw.kind(node) == "Transpose" else None for node in outside]
            return (None in perms or value.is_graph_output()) - perms.count(self.inverse)
        if len(outside) == walk.use_count(value):
            return 0
        source, perm = _composed(rw, value, self.inverse)
        if source is not None and source is not value and source.producer() in self.nodes:
            return 1  # A Transpose within the region stays, though it counted as cancelled at its input.
        return (perm != sorted(perm)) - (source is not value and not outside and not value.is_graph_output())

    def turn(self, position: dict[ir.Node, int]) -> None:
        """Each op becomes Transpose(op(inverse Transposes)), and the pairs between them cancel at once."""
        rw, results = self.rw, []
        turned: dict[ir.Value | None, ir.Value | None] = {}
        for node in sorted(self.nodes, key=position.__getitem__):
            with rw.before(node):
                inputs = list(node.inputs)
                for index in _operands(rw, node):
                    if inputs[index] not in turned:
                        turned[inputs[index]] = self._turned(inputs[index])
                    inputs[index] = turned[inputs[index]]
                outputs = list(rw.like(node, *inputs, **(_arguments(rw, node, self.perm) or {})).outputs)
                if not _drops_axes(rw, node):
                    outputs = [rw.op("Transpose", value, perm=self.perm) for value in outputs]
                    results += outputs
                rw.replace(node, outputs)
        for value in results:
            for reader in value.consumers():
                if rw.kind(reader) == "Transpose" and (perm := permutation(rw, reader)) is not None:
                    with rw.before(reader):
                        rw.replace(reader, [transposed(rw, value, perm)])
            rw.discard(value)

    def _turned(self, value: ir.Value | None) -> ir.Value | None:
        array = self.rw.constant(value)
        if array is None:
            return transposed(self.rw, value, self.inverse)
        full = array.reshape((1,) * (len(self.perm) - array.ndim) + array.shape)
        return self.rw.tensor(np.ascontiguousarray(full.transpose(self.inverse)))


def cancel_transposes_around_regions(rw: Rewriter) -> None:
    """Transpose(f(Transpose(x))) -> f(x), where f is any number of elementwise ops, Concats and the like."""
    nodes = rw.nodes()
    seeds = [node for node in nodes if rw.kind(node) == "Transpose"]
    position = {node: index for index, node in enumerate(nodes)} if seeds else {}
    free: dict[tuple[int, ...], set[ir.Node]] = {}
    for seed in seeds:
        if seed.graph is None or not (perm := permutation(rw, seed)):
            continue
        if tuple(perm) not in free:
            free[tuple(perm)] = set(nodes)
        region = _Region(rw, seed, perm, free[tuple(perm)])
        if region.nodes and region.pays():
            region.turn(position)
        elif region.nodes:
            rw.decline(seed, "moving it would not leave fewer Transposes")
