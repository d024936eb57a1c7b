"""The placement of least cost within limits on error, size, memory and stages, as an integer program.

The number of stages is no linear function of a placement. So the program starts with a lower bound on it, and
gets a tighter one for as long as its answer needs more stages than it paid for.
"""

import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphfit.measure.clock import Clock
from graphfit.placement.alternatives import Alternative, Cost, Costs, Placement, Toll, price_steps
from graphfit.placement.program import Program
from graphfit.placement.stages import Stages, group, heaviest_path

_SLACK = 1 + 1e-6  # What the solver's own tolerance may add to a limited sum.


class Solution(NamedTuple):
    placement: Placement
    cost: Cost  # An estimate: parts do not add up to the whole.
    stages: Stages
    bound: float = 0  # No placement within the limits costs less.

    @property
    def gap(self) -> float:
        """The most that a better placement could save, as a share of this one's cost."""
        return max(0, round(1 - self.bound / self.cost.seconds, 9)) if self.cost.seconds > 0 else 0


class Limits(NamedTuple):
    squared_error: float = math.inf
    size: float = math.inf
    stages: float = math.inf


def _link_tolls(costs: Costs) -> Iterator[Toll]:
    open_to = defaultdict(list)
    for option in costs.pieces if costs.links else ():
        open_to[option.piece].append(option.alternative)
    for link in costs.links:
        for sink in open_to[link.sink]:
            for price, sent in price_steps({each: link.between(each, sink) for each in open_to[link.source]}):
                yield Toll(price, link.source, sent, (link.sink,), (frozenset([sink]),))


def paid_tolls(tolls: Iterable[Toll], taken: Sequence[Alternative]) -> list[Toll]:
    return [
        toll
        for toll in tolls
        if taken[toll.source] in toll.sent
        and any(taken[sink] in wanted for sink, wanted in zip(toll.sinks, toll.wanted, strict=True))
    ]


def evaluate(costs: Costs, placement: Placement, limits: Limits = Limits()) -> Solution:  # noqa: B008
    """What `placement` costs in its best stages. Infinitely much, if it breaks a limit."""
    taken, recipes = placement.pieces, set(placement.recipes)
    options = [o for o in costs.pieces if taken[o.piece] == o.alternative]
    parts = [o.cost for o in options]
    parts += [
        o.cost for o in costs.sites if (o.site, o.recipe) in recipes and taken[o.piece] == o.alternative
    ]
    stages = group([each.target for each in taken], costs.reads, costs.launches, limits.stages)
    total = sum(c.seconds for c in parts) + stages.launch
    total += sum(toll.price for toll in paid_tolls([*costs.tolls, *_link_tolls(costs)], taken))
    error, size, held = sum(c.squared_error for c in parts), sum(c.size for c in parts), Counter[str]()
    for option in options:
        held[option.alternative.target] += option.cost.size
    sums = [
        (error, limits.squared_error),
        (size, limits.size),
        *((held[t], m) for t, m in costs.memory.items()),
    ]
    is_within = len(options) == len(taken) and all(used <= most * _SLACK + 1e-30 for used, most in sums)
    return Solution(placement, Cost(total if is_within else math.inf, error, size), stages)


class _Problem:
    def __init__(self, costs: Costs, limits: Limits) -> None:
        self._costs, self._limits = costs, limits
        self.program = program = Program()
        least: dict[int, float] = {}
        for option in costs.pieces:
            least[option.piece] = min(option.cost.seconds, least.get(option.piece, math.inf))
        self.floor = sum(least.values()) + sum(min(option.cost.seconds, 0) for option in costs.sites)
        # Costs near 1 keep the solver's absolute tolerances meaningful.
        self.unit = unit = sum(least.values()) / len(least) or 1.0
        self._takes: list[dict[Alternative, int]] = [{} for _ in least]
        self._priced: list[tuple[Cost, int]] = []
        for option in costs.pieces:
            column = self._takes[option.piece][option.alternative] = program.binary(
                option.cost.seconds / unit
            )
            self._priced.append((option.cost, column))
        for takes in self._takes:
            program.row([*takes.values()], [1] * len(takes), 1, 1)
        self._add_sites()
        for toll in itertools.chain(costs.tolls, _link_tolls(costs)):
            self._add_toll(toll)
        self._add_limits()
        targets = sorted({option.alternative.target for option in costs.pieces}) if costs.reads else []
        counted = [each for each in targets if costs.launches.get(each) or limits.stages < math.inf]
        self._counts = {each: program.variable(costs.launches.get(each, 0) / unit) for each in counted}
        self._entries: dict[tuple[int | None, int, str], int] = {}
        if limits.stages < math.inf:
            program.row([*self._counts.values()], [1] * len(counted), upper=limits.stages)

    def _add_sites(self) -> None:
        self._sites = [
            (option, self.program.binary(option.cost.seconds / self.unit))
            for option in self._costs.sites
            if option.alternative in self._takes[option.piece]
        ]
        rivals = defaultdict(list)
        for option, column in self._sites:
            rivals[option.site, self._takes[option.piece][option.alternative]].append(column)
            self._priced.append((option.cost, column))
        for (_, piece_column), columns in rivals.items():
            self.program.row([piece_column, *columns], [-1] + [1] * len(columns), upper=0)

    def _add_toll(self, toll: Toll) -> None:
        program, takes = self.program, self._takes
        paid = (
            program.variable(toll.price / self.unit) if toll.price < math.inf else program.variable(upper=0)
        )
        exempt = [column for each, column in takes[toll.source].items() if each not in toll.sent]
        for sink, wanted in zip(toll.sinks, toll.wanted, strict=True):
            asking = [column for each, column in takes[sink].items() if each in wanted]
            program.row([paid, *exempt, *asking], [1] * (1 + len(exempt)) + [-1] * len(asking), 0)

    def _add_limit(self, amounts: Sequence[tuple[float, int]], limit: float) -> None:
        # One option far beyond the limit must not leave the others below the solver's precision.
        scale = max(abs(limit), 1e-30)
        most = 2 - sum(min(amount, 0) for amount, _ in amounts) / scale
        shares = [
            (min(amount / scale, most), column) for amount, column in amounts if abs(amount) > 1e-9 * scale
        ]
        self.program.row(
            [column for _, column in shares], [share for share, _ in shares], upper=limit / scale
        )

    def _add_limits(self) -> None:
        if self._limits.squared_error < math.inf:
            self._add_limit([(cost.squared_error, x) for cost, x in self._priced], self._limits.squared_error)
        if self._limits.size < math.inf:
            self._add_limit([(cost.size, x) for cost, x in self._priced], self._limits.size)
        for target, memory in self._costs.memory.items():
            own = [o for o in self._costs.pieces if o.alternative.target == target]
            self._add_limit([(o.cost.size, self._takes[o.piece][o.alternative]) for o in own], memory)

    def _on(self, piece: int | None, target: str) -> list[int]:
        return [] if piece is None else [x for each, x in self._takes[piece].items() if each.target == target]

    def count_along(self, chain: Sequence[int], targets: Iterable[str] | None = None) -> None:
        """A target has at least as many stages as this chain of pieces has runs on it."""
        for target in self._counts if targets is None else targets:
            entries = []
            for source, piece in zip([None, *chain], chain, strict=False):
                if not (here := self._on(piece, target)):
                    continue
                if (source, piece, target) not in self._entries:
                    entry = self._entries[source, piece, target] = self.program.variable()
                    before = self._on(source, target)
                    self.program.row([entry, *before, *here], [1] * (1 + len(before)) + [-1] * len(here), 0)
                entries.append(self._entries[source, piece, target])
            self.program.row([self._counts[target], *entries], [1] + [-1] * len(entries), 0)

    @property
    def counts_stages(self) -> bool:
        return bool(self._counts)

    def placement(self, values: np.ndarray) -> Placement:
        is_taken = (values > 0.5).tolist()
        return Placement(
            tuple(each for takes in self._takes for each, column in takes.items() if is_taken[column]),
            tuple(sorted((option.site, option.recipe) for option, column in self._sites if is_taken[column])),
        )

    def tighten(self, values: np.ndarray, solution: Solution) -> bool:
        """Make the program pay in full for the stages of its answer. False if there is no way to."""
        reads, targets = self._costs.reads, [each.target for each in solution.placement.pieces]

        def enters(target: str, source: int | None, piece: int) -> float:
            return targets[piece] == target and (source is None or targets[source] != target)

        paths = {target: heaviest_path(reads, functools.partial(enters, target)) for target in self._counts}
        underpaid = [
            target for target, (runs, _) in paths.items() if runs > values[self._counts[target]] + 0.01
        ]
        for target in underpaid:
            self.count_along(paths[target][1], [target])
        if underpaid:
            return True
        launches = [self._costs.launches.get(target, 0) / self.unit for target in self._counts]
        counts, launch = [*self._counts.values()], solution.stages.launch / self.unit
        if not solution.stages.is_best or launch <= np.dot(launches, values[counts]) * _SLACK:
            return False
        # No single path shows these stages. They stay for as long as the pieces at their edges stay.
        crossings = [(a, b) for b, sources in enumerate(reads) for a in sources if targets[a] != targets[b]]
        edge = {*itertools.chain(*crossings), *map(targets.index, set(targets[: len(reads)]))}
        kept = [column for piece in sorted(edge) for column in self._on(piece, targets[piece])]
        if launch == math.inf:
            self.program.row(kept, [1] * len(kept), upper=len(edge) - 1)
        else:
            self.program.row(counts + kept, launches + [-launch] * len(kept), launch * (1 - len(edge)))
        return True


def _in_given_order(costs: Costs, limits: Limits, clock: Clock, tolerance: float) -> list[Solution]:
    """The best placement whose stages are runs of the pieces as they are numbered. It keeps any cap."""
    problem = _Problem(costs, limits)
    problem.count_along(range(len(costs.reads)))
    values = problem.program.minimize(clock, tolerance).values
    return [] if values is None else [evaluate(costs, problem.placement(values), limits)]


def solve(
    costs: Costs,
    max_squared_error: float = math.inf,
    max_size: float = math.inf,
    seconds: float = 2,
    max_stages: float = math.inf,
    tolerance: float = 1e-3,
    start: Placement | None = None,
) -> Solution | None:
    """The best placement found in `seconds`, at worst `start`. None if none was found within the limits."""
    clock, limits = Clock(seconds), Limits(max_squared_error, max_size, max_stages)
    problem = _Problem(costs, limits)
    if problem.counts_stages:
        problem.count_along(heaviest_path(costs.reads, lambda source, piece: 1)[1])
    found, bound = [], problem.floor
    for attempt in itertools.count():
        values, _, least = problem.program.minimize(clock, tolerance)
        bound = max(bound, least * problem.unit)
        if values is None:
            break
        found.append(solution := evaluate(costs, problem.placement(values), limits))
        if attempt == 0 and solution.stages.launch == math.inf:
            found += _in_given_order(costs, limits, clock.share(0.5), tolerance)
        is_close = min(each.cost.seconds for each in found) * (1 - tolerance) <= bound
        if is_close or clock.left < 0 or not problem.tighten(values, solution):
            break
    if start is not None and not (found and is_close):
        found.append(evaluate(costs, start, limits))
    best = min(found, key=lambda each: each.cost.seconds, default=None)
    if best is None or best.cost.seconds == math.inf:
        return None
    return best._replace(bound=min(bound, best.cost.seconds))
