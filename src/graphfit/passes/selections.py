"""Computes only the entries that a Slice or Gather keeps."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator

import onnx_ir as ir

from graphfit.graph import kinds, walk
from graphfit.passes import lookups
from graphfit.passes.axes import MOVING
from graphfit.passes.linear import LINEAR
from graphfit.passes.registry import Pass
from graphfit.passes.rowwise import Sources, sources_of
from graphfit.passes.slices import Cuts, cuts_of, sliced
from graphfit.rewrite import Declined, Replacement, Rewriter, rule

_MAX_KEPT_SHARE = 0.75
_MAX_KEPT_OF_UNKNOWN = 8  # Of an axis whose size is not fixed.
_END = 2**31 - 1  # Exporters write this or more for "to the end".


@dataclasses.dataclass(frozen=True)
class _Selection:
    axis: int
    take: Callable[[ir.Value | None, int], ir.Value]  # Makes it on any axis of any value, keeping the rank.
    finish: Callable[[ir.Value], ir.Value] | None = None  # The rest of what the node does.


@dataclasses.dataclass
class _Region:
    nodes: list[tuple[ir.Node, int, Sources]]  # Readers before producers, each with its output's axis.
    entries: list[tuple[ir.Value, int]]  # What is still computed in full, and then selected from.


def _gathered(rw: Rewriter, node: ir.Node) -> Iterator[_Selection]:
    indices, shape = rw.constant(node.inputs[1]), rw.shape(node.inputs[0])
    if indices is None or indices.ndim > 1 or not shape:
        return
    axis = rw.attribute(node, "axis", 0) % len(shape)
    size = shape[axis]
    if 0 < indices.size <= (size * _MAX_KEPT_SHARE if isinstance(size, int) else _MAX_KEPT_OF_UNKNOWN):
        yield _Selection(
            axis,
            lambda value, at: rw.op("Gather", value, rw.tensor(indices.reshape(-1)), axis=at),
            None if indices.ndim else lambda value: rw.op("Squeeze", value, axes=[axis]),
        )


def _cut_out(rw: Rewriter, node: ir.Node) -> Iterator[_Selection]:
    cuts, shape = cuts_of(rw, node), rw.shape(node.inputs[0])
    if cuts is None or not shape:
        return
    for axis, (start, end, step) in cuts.items():
        size = shape[axis]
        if isinstance(size, int):
            keeps_few = step > 0 and 0 < len(range(size)[start:end:step]) <= size * _MAX_KEPT_SHARE
        else:  # The first or the last few: these are empty only if the whole is.
            count = end if start == 0 else -start if end >= _END else 0
            keeps_few = step == 1 and 0 < count <= _MAX_KEPT_OF_UNKNOWN
        if keeps_few:
            yield _one_cut(rw, cuts, axis)


def _one_cut(rw: Rewriter, cuts: Cuts, axis: int) -> _Selection:
    rest = {other: each for other, each in cuts.items() if other != axis}
    finish = (lambda value: sliced(rw, value, rest)) if rest else None
    return _Selection(axis, lambda value, at: sliced(rw, value, {at: cuts[axis]}), finish)


def _region_above(rw: Rewriter, root: ir.Node, axis: int) -> _Region:
    """The nodes whose results are needed only at the entries that `root` keeps."""
    region, pending = _Region([], []), [(root.inputs[0], axis)]
    wanted: dict[ir.Value, list[int]] = defaultdict(list)  # One axis for each use within the region.
    while pending:
        value, axis = pending.pop()
        assert value is not None
        axes, node = wanted[value], value.producer()
        axes.append(axis)
        if node is None or node.graph is not root.graph or value.is_graph_output():
            continue
        if len(axes) < walk.use_count(value) or len(set(axes)) > 1:
            continue
        sources = sources_of(rw, node, axis)
        # Engines run a quantized op in integers only if it reads its DequantizeLinear directly.
        if sources and not any(rw.producer(node.inputs[index], *kinds.QUANTIZING) for index in sources):
            del wanted[value]
            region.nodes.append((node, axis, sources))
            pending += [(node.inputs[index], source) for index, source in sources.items()]
    region.entries = [(value, axis) for value, axes in wanted.items() for axis in dict.fromkeys(axes)]
    return region


def _narrow(rw: Rewriter, region: _Region, selection: _Selection) -> ir.Value:
    narrow = {(value, axis): selection.take(value, axis) for value, axis in region.entries}
    for node, axis, sources in reversed(region.nodes):
        inputs = [
            narrow[value, sources[index]] if value is not None and index in sources else value
            for index, value in enumerate(node.inputs)
        ]
        target = rw.ints(node, "shape") if rw.kind(node) == "Reshape" else None
        if target is not None and target[axis] > 0:
            size = (rw.shape(inputs[0]) or ())[sources[0]]
            assert isinstance(size, int)
            inputs[1] = rw.tensor([*target[:axis], size, *target[axis + 1 :]])
        result = narrow[node.outputs[0], axis] = rw.like(node, *inputs).outputs[0]
    return selection.finish(result) if selection.finish else result


@rule(root=["Gather", "Slice"], bit_exact=False)
def select_early(node: ir.Node, rw: Rewriter) -> Replacement:
    """Gather(f(x), i) -> f(Gather(x, i)), through all ops that treat that axis's entries on their own."""
    refusal = None
    for selection in (_gathered if rw.kind(node) == "Gather" else _cut_out)(rw, node):
        region = _region_above(rw, node, selection.axis)
        passed = {rw.kind(each) for each, _, _ in region.nodes}
        if passed <= MOVING:
            continue
        selections = sum(rw.constant_tensor(value) is None for value, _ in region.entries)
        if passed.isdisjoint(LINEAR) and selections + bool(selection.finish) > 1:
            refusal = Declined("it would take more nodes, and save no multiply-add")
            continue
        return _narrow(rw, region, selection)
    return refusal


WORK_REMOVAL = Pass(
    "work_removal",
    "Compute only what a Slice or Gather keeps, and turn one-hot products into lookups.",
    [select_early, *lookups.RULES],
    order=115,
)
