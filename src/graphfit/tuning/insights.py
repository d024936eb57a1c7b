"""What the page shows of a search beyond its summary: the graph, its layers, and the roads not taken."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence, Set

import onnx_ir as ir

from graphfit.engines.contract import Kernel
from graphfit.errors import EngineError
from graphfit.formats import kind_of
from graphfit.graph.origin import origin
from graphfit.measure.clock import OutOfTime
from graphfit.passes.forms import FORMS
from graphfit.placement.alternatives import Alternative, Costs, Placement
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Run, runs_of
from graphfit.precision.recipes import STATIC
from graphfit.report.details import Boundary, Details, Layer, Refusal, Rival, Step, graph_of
from graphfit.targets.described.op import PRODUCTS
from graphfit.tuning.candidate import ORIGINAL, Candidate
from graphfit.tuning.search import Search

_PROFILED_FEEDS = 4


def profile(search: Search) -> list[Kernel]:
    """The kernels that the incumbent runs. Empty if it fails or there is no time left."""
    with contextlib.suppress(EngineError, OutOfTime):
        feeds = search.referee.feeds
        typical = feeds[:: math.ceil(len(feeds) / _PROFILED_FEEDS)]
        return search.lab.profile(search.referee.best.candidate.route(), typical)
    return []


def _int8(recipe: int) -> str:
    return "int8" if recipe == STATIC else "dynamic int8"


def _names(node: ir.Node, products: Set[str | None]) -> list[str]:
    """The user's nodes that it stands for. A layer goes by its product, and not by what was fused into it."""
    return sorted(origin(node), key=lambda name: kind_of(node) in PRODUCTS and name not in products)


def _shares(layout: Layout, runs: Sequence[Run], kernels: Sequence[Kernel]) -> tuple[list[float], str]:
    """Of each node, and what they are shares of."""
    seconds, total = [0.0] * len(layout.nodes), sum(kernel.seconds for kernel in kernels)
    for kernel in kernels:
        if positions := layout.positions_in(kernel.label):
            seconds[max(positions, key=layout.multiply_adds.__getitem__)] += kernel.seconds
    if all(any(seconds[position] for position in run.positions) for run in runs):
        basis = "the time, measured by the engine's profiler. Fused work counts for its heaviest node"
        return [each / total for each in seconds], basis
    work = max(1, sum(layout.multiply_adds))
    return [
        each / work for each in layout.multiply_adds
    ], "the multiply-adds, since single ops were not timed"


def _steps(
    layout: Layout, runs: Sequence[Run], shares: Sequence[float], products: Set[str | None]
) -> Iterator[Step]:
    for stage, run in enumerate(runs, 1):
        rounded = {node: _int8(recipe) for site, recipe in run.recipes for node in layout.nodes_of(site)}
        for position in run.positions:
            node = layout.nodes[position]
            was_quantized = any(v.dtype in (ir.DataType.INT8, ir.DataType.UINT8) for v in node.outputs)
            precision = rounded.get(node, "int8" if was_quantized else run.alternative.precision)
            kind, name = f"{run.alternative.target} {precision}", _names(node, products)[0]
            yield Step(name, node, [node], kind, stage, shares[position], layout.refusals[position])


def _layers(builder: Builder, best: Candidate, products: Set[str | None]) -> Iterator[Layer]:
    layout = builder.layout
    taken = dict(best.placement.recipes) if best.builder is builder else {}
    for site, recipes in enumerate(builder.recipes):
        if recipes:
            errors = {recipe: math.sqrt(squared) for recipe, squared in recipes.squared_error.items()}
            nodes, recipe = layout.nodes_of(site), taken.get(site)
            yield Layer(
                [name for node in nodes for name in _names(node, products)],
                nodes[0].op_type,
                "float" if recipe is None else _int8(recipe),
                None if recipe is None else errors[recipe],
                errors.get(STATIC),
                min((error for each, error in errors.items() if each != STATIC), default=None),
            )


def _boundary(layout: Layout, stage: int, before: Run, after: Run) -> Boundary:
    ours, theirs = after.alternative, before.alternative
    for positions, target in ((after.positions, theirs.target), (before.positions[::-1], ours.target)):
        for position in positions:
            if reason := layout.refusals[position].get(target):
                return Boundary(stage, layout.users_name(position), f"{target} does not take it: {reason}")
    if ours.target != theirs.target:
        reason = f"The plan measured faster with {theirs} before here and {ours} after"
    elif ours.precision != theirs.precision:
        reason = (
            f"A stage has one float precision. The best mix has {theirs.precision}, then {ours.precision}"
        )
    else:
        reason = "A stage has one size of dynamic int8 groups, and the best mix changes it here"
    return Boundary(stage, layout.users_name(after.positions[0]), reason)


def _refusals(layout: Layout) -> list[Refusal]:
    refused: dict[tuple[str, str], list[int]] = {}
    for position, reasons in enumerate(layout.refusals):
        for key in reasons.items():
            refused.setdefault(key, []).append(position)
    return [Refusal(*key, layout.users_name(own[0]), len(own)) for key, own in refused.items()]


def _rivals(layout: Layout, placement: Placement, costs: Costs) -> Iterator[Rival]:
    """Each piece on each alternative that was studied with the plan's layers in int8."""
    sites = {(each.site, each.recipe, each.alternative): each.cost for each in costs.sites}
    for piece, positions in enumerate(layout.pieces):
        taken = placement.pieces[piece]
        rounded = [item for item in placement.recipes if layout.piece_of(item[0]) == piece]
        found: dict[Alternative, tuple[float, float]] = {}
        for option in (each for each in costs.pieces if each.piece == piece):
            keys = [(*item, option.alternative) for item in rounded]
            if option.alternative.dynamic_group == taken.dynamic_group and all(key in sites for key in keys):
                parts = [option.cost, *map(sites.__getitem__, keys)]
                seconds, squared = sum(p.seconds for p in parts), sum(p.squared_error for p in parts)
                found[option.alternative] = max(seconds, 1e-9), math.sqrt(squared)
        if taken not in found or len(found) == 1:
            continue
        for alternative, (seconds, error) in sorted(
            found.items(), key=lambda item: (item[0] != taken, item[1])
        ):
            if alternative == taken:
                outcome = "chosen"
            elif seconds >= found[taken][0]:
                outcome = "slower"
            elif error > found[taken][1]:
                outcome = "faster, but it adds error"
            else:
                outcome = "faster alone, but no whole plan with it won"
            ends = layout.users_name(positions[0]), layout.users_name(positions[-1])
            yield Rival(*ends, str(alternative), seconds / found[taken][0], error, outcome)


def details_of(search: Search, kernels: Sequence[Kernel]) -> Details:
    best = search.referee.best.candidate
    layout = best.builder.layout
    runs = runs_of(layout, best.placement)
    shares, basis = _shares(layout, runs, kernels)
    products = {node.name for node in search.request.model.graph if kind_of(node) in PRODUCTS}
    nodes, outline = graph_of(layout.model.graph, list(_steps(layout, runs, shares, products)))
    studied, costs = search.studied or (None, None)
    forms = {*layout.name.split(), *best.settings.forms}
    return Details(
        nodes=nodes,
        outline=outline,
        basis=basis,
        shapes={name: list(sizes) for name, sizes in search.grounds.typical_shapes.items()},
        optimization=search.optimization,
        is_optimized=not layout.name.startswith(ORIGINAL),
        forms={form.name: form.summary for form in FORMS if form.name in forms},
        layers=list(_layers(studied, best, products)) if studied else [],
        boundaries=[_boundary(layout, n, *pair) for n, pair in enumerate(itertools.pairwise(runs), 2)],
        refusals=_refusals(layout),
        rivals=list(_rivals(layout, best.placement, costs)) if costs and studied is best.builder else [],
    )
