"""What the page shows of a placement beyond its summary."""

from graphfit.placement.solve import Solution
from graphfit.placing.search import Search
from graphfit.placing.study import Original
from graphfit.report.details import Details, Step, graph_of


def details_of(search: Search, original: Original, solution: Solution) -> Details:
    menu, taken = search.menu, solution.placement.pieces
    stage_of = {index: stage for stage, units in enumerate(solution.stages.pieces, 1) for index in units}
    costs = {index: menu.choices[index][taken[index]].cost.seconds for index in stage_of}
    total, steps = sum(costs.values()) or 1, []
    for index, unit in enumerate(search.study.units):
        others = (each for each in search.targets.competing if each.name != taken[index].target)
        refusals = {each.name: reason for each in others if (reason := menu.reason(index, each))}
        kind, share = str(taken[index]), costs[index] / total
        steps.append(Step(unit.name, unit.node, unit.nodes, kind, stage_of[index], share, refusals))
    nodes, outline = graph_of(search.study.model.graph, steps)
    return Details(
        nodes=nodes,
        outline=outline,
        basis="the estimated compute",
        shapes={name: list(sizes) for name, sizes in original.typical.items()},
        optimization=search.optimization,
    )
