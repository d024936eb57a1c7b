"""Solve, measure the whole, correct the costs, and solve again."""

import dataclasses
import itertools
import math
from collections.abc import Container, Sequence

import msgspec

from graphfit.measure import error
from graphfit.measure.clock import Clock
from graphfit.placement.alternatives import Alternative, Costs, Placement
from graphfit.placement.solve import Solution, solve
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.referee import Referee

_MAX_TRIALS = 10  # Each further one is another chance for a lucky candidate to slip through.
_WORTH_TRYING = 0.98  # The estimated share of the incumbent's time.
_LEAST_SHARE = 0.05
_BOUNDARY_DOUBT = 1.03  # For each.
_AIM = 0.95  # Of the budget.
_MAX_STEP = 4  # The most by which one trial raises an allowance, or lowers that of the other families.
# A margin that one sample blew up says little of how far to go back. The steps grow as trials run out.
_FIRST_RETREAT, _RETREAT_GROWTH = 1.25, 1.1
_RUNGS, _RUNG_STEP = 7, 1.4  # Of the ladder, and the factor between their errors.
_CURVE_BUDGETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_SIZE_RESERVE = 0.02  # For the graph itself, scales and biases.


@dataclasses.dataclass
class _Family:
    """Placements that the same corrections hold for: those on one alternative, or the mixes."""

    costs: Costs
    # A placement within the budget: its estimated squared error, and its measured squared load.
    anchor: tuple[float, float] = (0.0, 0.0)
    allowance: float | None = None  # The estimated squared error that is thought to just keep the budget.
    too_much: float = math.inf
    slowdown: float | None = None  # Measured time over estimated time.
    solved: tuple[float, Solution | None] = (math.nan, None)
    seen: set[Placement] = dataclasses.field(default_factory=set)

    def reaching_aim(self, estimate: float, squared_load: float) -> float:
        """The estimate at which the line through the anchor and this trial reaches the aim."""
        start, start_load = self.anchor if estimate > self.anchor[0] else (0.0, 0.0)
        slope = max(squared_load - start_load, squared_load / _MAX_STEP**2, 1e-18) / (estimate - start)
        return min(start + max(_AIM**2 - start_load, 0) / slope, _MAX_STEP**2 * estimate)


def _only(costs: Costs, alternative: Alternative) -> Costs:
    covered = {option.piece for option in costs.pieces if option.alternative == alternative}
    pieces = [o for o in costs.pieces if o.alternative == alternative or o.piece not in covered]
    return Costs(pieces, costs.sites, costs.links)


def _heads_only(costs: Costs, heads: Container[int]) -> Costs:
    pieces = [each for each in costs.pieces if each.alternative.precision == "float32"]
    sites = [each for each in costs.sites if each.alternative.precision == "float32" and each.site in heads]
    return Costs(pieces, sites, costs.links)


def _without_idle_groups(placement: Placement) -> Placement:
    """The size of dynamic groups makes no difference where no layer is dynamic."""
    used = {recipe for _, recipe in placement.recipes}
    pieces = (
        each if each.dynamic_group in used else msgspec.structs.replace(each, dynamic_group=0)
        for each in placement.pieces
    )
    return Placement(tuple(pieces), placement.recipes)


class Mixer:
    """`base` gives all but the placement. `slowdown` is what it does to the costs."""

    def __init__(self, referee: Referee, base: Candidate, costs: Costs, slowdown: float = 1) -> None:
        self._referee, self._base, self._slowdown = referee, base, slowdown
        self._max_size = referee.max_bytes * (1 - _SIZE_RESERVE)
        self._tried: dict[Placement, Trial] = {}
        # This allowance serves the families that have had no trial, and follows the latest of any.
        distance, limit = referee.judge.distance, min(referee.judge.limits)
        self._allowance = 0.8 * (2 * limit if distance is error.cosine else limit**2)
        if distance not in (error.relative_l2, error.cosine):
            self._allowance = math.inf  # The first trial shows how these errors relate to the estimates.
        alternatives = sorted({option.alternative for option in costs.pieces})
        # Mixes without int8 get a narrower margin, so what the others learn does not hold for them.
        in_float = _Family(Costs(costs.pieces, [], costs.links), allowance=self._allowance)
        self._one_stage = [self._family(costs, each) for each in alternatives]
        self._families = [*self._one_stage, in_float, _Family(costs)]
        self._on_heads = _Family(_heads_only(costs, base.builder.layout.heads), allowance=self._allowance)

    def _seconds(self, solution: Solution) -> float:
        """On a tiny model, noise can let the layers' savings add up to more than the whole."""
        return max(solution.cost.seconds, _LEAST_SHARE * self._referee.best.rank())

    def _squared(self, load: float) -> float:
        # One minus a cosine already grows with the square of a small error.
        return load if self._referee.judge.distance is error.cosine else load**2

    def _family(self, costs: Costs, alternative: Alternative) -> _Family:
        """If the alternative was judged without int8, that anchors its family, or rules it out."""
        family = _Family(_only(costs, alternative))
        plain = self._base.builder.layout.spread(Alternative(alternative.target, alternative.precision))
        trial = self._referee.trials.get(dataclasses.replace(self._base, placement=plain))
        estimate = sum(option.cost.squared_error for option in family.costs.pieces)
        if trial and trial.verdict and estimate > 0:
            if trial.load > 1:
                family.too_much = 0
            else:
                family.anchor = estimate, self._squared(trial.verdict.load)
        return family

    def _proposal(self, family: _Family) -> tuple[float, _Family, Solution] | None:
        allowance = min(self._allowance if family.allowance is None else family.allowance, family.too_much)
        if family.solved[0] != allowance:
            family.solved = allowance, solve(family.costs, allowance, self._max_size)
        solution = family.solved[1]
        if solution is None or solution.placement in family.seen:
            return None
        seconds = self._seconds(solution) * (family.slowdown or self._slowdown)
        # Boundaries are the least certain costs, so a single stage goes first where estimates are close.
        boundaries = sum(a != b for a, b in itertools.pairwise(solution.placement.pieces))
        return seconds * (_BOUNDARY_DOUBT**boundaries if family.slowdown is None else 1), family, solution

    def _learn(self, family: _Family, solution: Solution, trial: Trial) -> None:
        estimate = solution.cost.squared_error
        family.seen.add(solution.placement)
        if trial.seconds:
            family.slowdown = trial.seconds / self._seconds(solution)
        if trial.verdict is None or math.isinf(trial.load):
            family.too_much = estimate / 4
        elif estimate > 0:
            measured = max(1, trial.verdict.error / trial.verdict.limit)
            most = measured * _FIRST_RETREAT * _RETREAT_GROWTH ** len(self._tried)
            searched = self._squared(min(trial.verdict.load, most))
            family.allowance = family.reaching_aim(estimate, searched)
            if trial.load > 1:
                # The confirming samples never raise an allowance. After a miss there, none creeps back up.
                ceiling = family.reaching_aim(estimate, self._squared(min(trial.load, most)))
                family.too_much = min(ceiling, 0.8 * estimate) if trial.confirmed else 0.9 * estimate
            else:
                family.anchor = max(family.anchor, (estimate, searched))
            self._allowance = max(min(family.allowance, family.too_much), estimate / _MAX_STEP**2)
        if trial.size > self._referee.max_bytes:
            excess = trial.size / self._referee.max_bytes
            self._max_size = min(self._max_size, solution.cost.size) / excess - 1
            for each in self._families:
                each.solved = math.nan, None

    def run(self, clock: Clock) -> None:
        self._follow_the_solver(self._families, _MAX_TRIALS, clock)
        if clock.left > 0 and (timed := self._fastest_unchecked()):
            self._referee.attempt(timed.candidate)
        if self._on_heads.costs.sites:  # Where all other noise can flip an answer, these may still take int8.
            self._follow_the_solver([self._on_heads], len(self._tried) + 1, clock)

    def _fastest_unchecked(self) -> Trial | None:
        """Of those timed for their costs. One such time can be truer than the sum of all layers' times."""
        errors = {
            (each.site, each.recipe): each.cost.squared_error for each in self._families[-1].costs.sites
        }
        unchecked = (
            trial
            for candidate, trial in self._referee.trials.items()
            if candidate.placement.recipes and trial.verdict is None
            if candidate == dataclasses.replace(self._base, placement=candidate.placement)
            if trial.rank() < _WORTH_TRYING * self._referee.best.rank()
            if sum(errors.get(each, math.inf) for each in candidate.placement.recipes) < self._allowance
        )
        return min(unchecked, key=Trial.rank, default=None)

    def _follow_the_solver(self, families: Sequence[_Family], most_trials: int, clock: Clock) -> None:
        referee = self._referee
        while len(self._tried) < most_trials:
            proposals = filter(None, map(self._proposal, families))
            proposal = min(proposals, key=lambda each: each[0], default=None)
            to_beat = math.inf if referee.best.size > referee.max_bytes else referee.best.rank()
            if proposal is None or proposal[0] > _WORTH_TRYING * to_beat or clock.left < 0:
                return
            _, family, solution = proposal
            placement = _without_idle_groups(solution.placement)
            if placement not in self._tried:
                self._tried[placement] = referee.attempt(dataclasses.replace(self._base, placement=placement))
            self._learn(family, solution, self._tried[placement])

    def ladder(self) -> list[tuple[float, Candidate]]:
        """What was tried, and one-stage candidates of ever less error, by measured or estimated time."""
        seconds: dict[Placement, float] = {}
        allowance = math.inf
        for _ in range(_RUNGS):
            found = (solve(family.costs, allowance, self._max_size) for family in self._one_stage)
            rung = min(filter(None, found), key=lambda each: each.cost.seconds, default=None)
            if rung is None or rung.placement.is_exact:
                break
            seconds[_without_idle_groups(rung.placement)] = self._seconds(rung) * self._slowdown
            allowance = rung.cost.squared_error / _RUNG_STEP**2
        measured = {self._base.placement: self._referee.enter(self._base), **self._tried}
        seconds |= {placement: trial.rank() for placement, trial in measured.items()}
        return [
            (seconds[each], dataclasses.replace(self._base, placement=each))
            for each in sorted(seconds, key=seconds.__getitem__)
            if not each.is_exact
        ]

    def estimated_curve(self) -> list[tuple[float, float]]:
        """(error, seconds) of the best placement at other budgets, on the default metric."""
        costs, found = self._families[-1].costs, {}
        for budget in _CURVE_BUDGETS:
            if solution := solve(costs, budget**2, seconds=0.2):
                found[solution.placement] = math.sqrt(solution.cost.squared_error), self._seconds(solution)
        return [(estimate, seconds * self._slowdown) for estimate, seconds in found.values()]
