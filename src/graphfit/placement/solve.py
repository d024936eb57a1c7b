"""The placement of least time within an error and a size, as an integer program."""

import math
from collections import defaultdict
from typing import NamedTuple

import highspy

from graphfit.placement.alternatives import Cost, Costs, Placement


class Solution(NamedTuple):
    placement: Placement
    cost: Cost  # An estimate: parts do not add up to the whole.


def solve(
    costs: Costs, max_squared_error: float, max_size: float = math.inf, seconds: float = 2
) -> Solution | None:
    """None if no placement is within the limits."""
    program = highspy.Highs()
    program.silent()
    for option, value in {"time_limit": float(seconds), "mip_rel_gap": 1e-3}.items():
        program.setOptionValue(option, value)
    # Costs near 1 keep the solver's absolute tolerances meaningful.
    unit = max(option.cost.seconds for option in costs.pieces) or 1.0
    takes = {(o.piece, o.alternative): program.addBinary(o.cost.seconds / unit) for o in costs.pieces}
    sites = [option for option in costs.sites if (option.piece, option.alternative) in takes]
    uses = [program.addBinary(option.cost.seconds / unit) for option in sites]

    of_piece = defaultdict(list)
    for piece, alternative in takes:
        of_piece[piece].append(alternative)
    for piece, alternatives in of_piece.items():
        program.addConstr(program.qsum(takes[piece, each] for each in alternatives) == 1)
    rivals = defaultdict(list)
    for site, used in zip(sites, uses, strict=True):
        rivals[site.site, site.piece, site.alternative].append(used)
    for (_, piece, alternative), recipes in rivals.items():
        program.addConstr(program.qsum(recipes) <= takes[piece, alternative])
    for link in costs.links:
        sources, sinks = of_piece[link.source], of_piece[link.sink]
        prices = {(a, b): link.between(a, b) / unit for a in sources for b in sinks}
        pair = {
            ends: program.addVariable(0, 1, price) if price < math.inf else program.addVariable(0, 0)
            for ends, price in prices.items()
        }
        for a in sources:
            program.addConstr(program.qsum(pair[a, b] for b in sinks) == takes[link.source, a])
        for b in sinks:
            program.addConstr(program.qsum(pair[a, b] for a in sources) == takes[link.sink, b])

    priced = list(
        zip([o.cost for o in costs.pieces] + [o.cost for o in sites], [*takes.values(), *uses], strict=True)
    )
    if max_squared_error < math.inf:
        # One option far beyond the limit must not leave the others below the solver's precision.
        shares = ((min(cost.squared_error / max(max_squared_error, 1e-30), 2), x) for cost, x in priced)
        program.addConstr(program.qsum((share if share > 1e-8 else 0) * x for share, x in shares) <= 1)
    if max_size < math.inf:
        program.addConstr(program.qsum(cost.size / 1e3 * x for cost, x in priced) <= max_size / 1e3)
    program.minimize()
    if program.getInfo().primal_solution_status != int(highspy.kSolutionStatusFeasible):
        return None

    values = program.getSolution().col_value
    chosen = [cost for cost, x in priced if values[x.index] > 0.5]
    placement = Placement(
        tuple(alternative for (_, alternative), x in sorted(takes.items()) if values[x.index] > 0.5),
        tuple(sorted((o.site, o.recipe) for o, x in zip(sites, uses, strict=True) if values[x.index] > 0.5)),
    )
    total = program.getObjectiveValue() * unit
    return Solution(placement, Cost(total, sum(c.squared_error for c in chosen), sum(c.size for c in chosen)))
