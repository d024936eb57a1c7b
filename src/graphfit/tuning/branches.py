"""Candidates that run two independent branches of a model at the same time, on different devices."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.graph import walk
from graphfit.pipeline import Toggles
from graphfit.placement.alternatives import Alternative, Placement
from graphfit.placement.cut import crossing_bytes
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.plan.schema import Route
from graphfit.tuning.candidate import Candidate, Trial

_MAX_NODES = 20_000  # The sets of ancestors grow with its square.
_LEAST_SHARE = 0.005  # Of the work. A smaller branch cannot pay for a second thread.


class _Overlapping(Builder):
    def route(self, placement: Placement, settings: Settings, merge: bool = True) -> Route:
        if len({each.target for each in placement.pieces}) == 1:
            return super().route(placement, settings, merge)
        # Merged with what follows the join, a branch would have to wait for the other.
        return msgspec.structs.replace(super().route(placement, settings, merge=False), overlap=True)


def find_branches(nodes: Sequence[ir.Node], work: Sequence[int]) -> list[list[int]] | None:
    """The positions of the trunk, two branches and the rest. The lighter branch is as heavy as can be."""
    count, weights = len(nodes), np.array(work, float) + 1

    def members(bits: int) -> np.ndarray:
        packed = np.frombuffer(bits.to_bytes(-(-count // 8), "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(packed, bitorder="little"))

    ancestors: dict[ir.Node | None, int] = {None: 0}  # As bits by position, with the node's own.
    joins = [[value.producer() for value in walk.values_read(node)] for node in nodes]
    for position, (node, sources) in enumerate(zip(nodes, joins, strict=True)):
        ancestors[node] = 1 << position
        for source in sources:
            ancestors[node] |= ancestors[source]
    joins.append([node for node in nodes if any(value.is_graph_output() for value in node.outputs)])
    pairs = [
        (ancestors[a], ancestors[b])
        for sources in joins
        for a, b in itertools.pairwise(filter(None, sources))
    ]

    def lighter(pair: tuple[int, int]) -> float:
        return min(weights[members(own & ~other)].sum() for own, other in (pair, pair[::-1]))

    a, b = max(pairs, key=lighter, default=(0, 0))
    if lighter((a, b)) < _LEAST_SHARE * weights.sum():
        return None
    return [members(bits).tolist() for bits in (a & b, a & ~b, b & ~a, (1 << count) - 1 & ~(a | b))]


def _fastest_of_each_device(trials: Sequence[Trial]) -> list[Alternative]:
    found: dict[str, Alternative] = {}
    for trial in sorted(trials, key=Trial.rank):
        lead, builder = trial.candidate.placement.lead, trial.candidate.builder
        if trial.failure is None and trial.load <= 1 and not trial.candidate.placement.recipes:
            found.setdefault(builder.target_of(lead).device, lead)
    return list(found.values())


def side_by_side(
    best: Candidate,
    trials: Sequence[Trial],
    typical_shapes: Mapping[str, Sequence[int | None]],
    folder: Path,
    toggles: Toggles,
) -> list[Candidate]:
    """`best`'s graph with either branch on the second fastest device, and all else on the fastest."""
    old, leads = best.builder.layout, _fastest_of_each_device(trials)[:2]
    if len(leads) < 2 or len(old.pieces) < 2 or len(old.nodes) > _MAX_NODES:
        return []
    # A node that the fastest device refuses keeps another one busy, whatever its multiply-adds.
    floor = int(2 * _LEAST_SHARE * sum(old.multiply_adds))
    nodes_work = zip(old.multiply_adds, old.refusals, strict=True)
    work = [max(count, floor * (leads[0].target in refusals)) for count, refusals in nodes_work]
    if (parts := find_branches(old.nodes, work)) is None:
        return []
    model = old.source.clone()
    nodes = list(model.graph)
    model.graph.extend(nodes[position] for part in parts for position in part)  # Moves each to the end.
    layout = Layout(f"{old.name} side-by-side", model, list(old.targets.values()), typical_shapes)
    layout.cuts = sorted({0, *itertools.accumulate(map(len, parts))})
    # Without int8, layers that read one input may part, unlike in `layout.crossing`.
    if not np.isfinite(crossing_bytes(layout.model.graph, [])[layout.cuts[1:-1]]).all():
        return []
    main = [
        leads[0] if layout.takes(piece, leads[0].target) else layout.last_resort
        for piece in range(len(layout.pieces))
    ]
    builder, first = _Overlapping(layout, folder, toggles), int(bool(parts[0]))
    return [
        Candidate(builder, Placement((*main[:branch], leads[1], *main[branch + 1 :])), best.settings)
        for branch in (first, first + 1)
        if layout.takes(branch, leads[1].target)
    ]
