"""First-fit and TAC's picker, choosing from graphfit's alternatives and judged by its cost model."""

from collections import deque

import msgspec

from graphfit.placement.alternatives import Alternative, Placement
from graphfit.placement.solve import paid_tolls
from graphfit.placement.stages import group
from graphfit.placing.choices import FUSED
from graphfit.placing.search import Search
from graphfit.targets.described import DescribedTarget

TAC_REWRITES = {
    "GPU": "pack_to_concat expand_squared_difference split_to_slices uneven_split_to_slices sub_to_add "
    "add_conv_bias slice_in_rank_4 concat_in_rank_4 dense_to_conv"
    " as_reshape expand_global_pool",  # TFLite's converter has done these two before TAC runs.
}


def with_tacs_rewrites(target: DescribedTarget) -> DescribedTarget:
    if target.name not in TAC_REWRITES:
        return target
    return DescribedTarget(
        msgspec.structs.replace(target.description, rewrites=TAC_REWRITES[target.name].split())
    )


def _on(search: Search, unit: int, target: str) -> Alternative | None:
    return next(
        (a for a in search.menu.choices[unit] if a.target == target and FUSED not in a.rewrites), None
    )


def first_fit(search: Search) -> Placement:
    """Each op on the first listed target that supports it as it is, as runtimes and TAC's annotation do."""
    placed = []
    for index, unit in enumerate(search.study.units):
        fitting = (_on(search, index, t.name) for t in search.targets.all if not t.op_refusal(unit.op))
        placed.append(next(filter(None, fitting)))
    return Placement((*placed, search.pricing.on_host))


def tac(search: Search) -> Placement:
    """Cluster first-fit's ops, let each cluster look one step back, and spread the choices from the outputs.

    If two consumers want different targets for one cluster, the first-fit placement stands.
    """
    start, pricing, host = first_fit(search), search.pricing, len(search.study.units)
    clusters = group([each.target for each in start.pieces], pricing.reads, {}).pieces
    cluster_of = {unit: index for index, units in enumerate(clusters) for unit in units}
    options: list[dict[str, dict[int, Alternative]]] = []
    for units in clusters:
        clones = {t.name: {unit: _on(search, unit, t.name) for unit in units} for t in search.targets.all}
        options.append({name: clone for name, clone in clones.items() if all(clone.values())})
    passed: list[dict[int, list]] = [
        {} for _ in clusters
    ]  # By consumer and producer, the tensors between them.
    for flow in (each for each in search.study.flows if each.source != host):
        for sink in {cluster_of[s]: s for s in flow.sinks if s != host}.values():
            if cluster_of[sink] != cluster_of[flow.source]:
                passed[cluster_of[sink]].setdefault(cluster_of[flow.source], []).append(
                    flow._replace(sinks=(sink,))
                )

    def compute(cluster: int, target: str) -> float:
        return sum(
            search.menu.choices[unit][each].cost.seconds for unit, each in options[cluster][target].items()
        )

    def best_producer(producer: int, consumer: int, target: str) -> tuple[float, str]:
        flows, scores = passed[consumer][producer], []
        for name, clone in options[producer].items():
            taken = clone | options[consumer][target]
            open_to = {unit: frozenset([each]) for unit, each in taken.items()}
            edge = sum(
                toll.price for flow in flows for toll in paid_tolls(pricing.tolls(flow, open_to), taken)
            )
            scores.append((compute(producer, name) + edge, name))
        # It charges a producer once for each tensor that it passes, each time for all of them.
        score, name = min(scores)
        return score * len(flows), name

    def total(cluster: int, target: str) -> float:
        return compute(cluster, target) + sum(
            best_producer(each, cluster, target)[0] for each in passed[cluster]
        )

    outputs = {cluster_of[f.source] for f in search.study.flows if host in f.sinks and f.source != host}
    chosen = {
        cluster: min(options[cluster], key=lambda name: total(cluster, name)) for cluster in sorted(outputs)
    }
    waiting = deque(chosen)
    while waiting:
        consumer = waiting.popleft()
        for producer in passed[consumer]:
            wanted = best_producer(producer, consumer, chosen[consumer])[1]
            if producer not in chosen:
                chosen[producer] = wanted
                waiting.append(producer)
            elif chosen[producer] != wanted:
                return start
    picked = {unit: each for cluster, name in chosen.items() for unit, each in options[cluster][name].items()}
    return Placement(tuple(picked.get(unit, each) for unit, each in enumerate(start.pieces)))
