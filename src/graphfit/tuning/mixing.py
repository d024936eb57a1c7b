"""Solve, measure the whole, correct the costs, and solve again."""

import dataclasses
import logging
import math

from graphfit.measure import error
from graphfit.measure.clock import Clock
from graphfit.placement.alternatives import Alternative, Costs, Placement
from graphfit.placement.solve import Solution, solve
from graphfit.report.summary import spell_error, spell_time
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.referee import Referee

_log = logging.getLogger("graphfit")
_MAX_TRIALS = 10  # Each further one is another chance for a lucky candidate to slip through.
_WORTH_TRYING = 0.98  # The estimated share of the incumbent's time.
_BOUNDARY_DOUBT = 1.04
_FAR_OFF = 3
_AIM = 0.97  # Of the budget.
_CURVE_BUDGETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)
_SIZE_RESERVE = 0.02  # For the graph itself, scales and biases.


@dataclasses.dataclass
class _Family:
    """Placements that the same corrections hold for: those on one alternative, or the free mixes."""

    costs: Costs
    allowance: float | None = None  # The estimated error that is thought to just keep the budget.
    too_much: float = math.inf  # The least estimated error that broke it.
    slowdown: float | None = None  # Measured time over estimated time.
    solved: tuple[float, Solution | None] = (math.nan, None)


def _only(costs: Costs, alternative: Alternative) -> Costs:
    covered = {option.piece for option in costs.pieces if option.alternative == alternative}
    pieces = [o for o in costs.pieces if o.alternative == alternative or o.piece not in covered]
    return Costs(pieces, costs.sites, costs.links)


class Mixer:
    """`base` gives all but the placement. `added_seconds` and `slowdown` are what it does to the costs."""

    def __init__(
        self, referee: Referee, base: Candidate, costs: Costs, added_seconds: float = 0, slowdown: float = 1
    ) -> None:
        self._referee, self._base, self._added_seconds = referee, base, added_seconds
        alternatives = sorted({option.alternative for option in costs.pieces})
        self._families = [*(_Family(_only(costs, each)) for each in alternatives), _Family(costs)]
        self._max_size = referee.max_bytes * (1 - _SIZE_RESERVE)
        # What the latest trial showed of errors holds for the families that have had none.
        self._allowance, self._slowdown = 0.9 * min(referee.judge.limits), slowdown
        # One minus a cosine grows with the square of a small error.
        self._power = 2 if referee.judge.distance is error.cosine else 1
        if self._power == 2:
            self._allowance = math.sqrt(2 * self._allowance)
        if base.referring or referee.judge.distance not in (error.relative_l2, error.cosine):
            self._allowance = math.inf  # The first trial shows how these errors relate to the estimates.
        self._tried: set[Placement] = set()

    def _proposal(self, family: _Family) -> tuple[float, _Family, Solution] | None:
        allowance = min(family.allowance or self._allowance, family.too_much)
        if family.solved[0] != allowance:
            family.solved = allowance, solve(family.costs, allowance**2, self._max_size)
        solution = family.solved[1]
        if (
            solution is None
            or solution.placement in self._tried
            or (self._base.referring and solution.placement.is_exact)
        ):
            return None
        seconds = (solution.cost.seconds + self._added_seconds) * (family.slowdown or self._slowdown)
        # Boundaries are the least certain costs, so a single stage goes first where estimates are close.
        is_untried_mix = family.slowdown is None and len(set(solution.placement.pieces)) > 1
        return seconds * (_BOUNDARY_DOUBT if is_untried_mix else 1), family, solution

    def _step(self, load: float) -> float:
        """The factor on the estimated error that would bring this load to the aim."""
        return min(4.0, (_AIM / max(load, 1e-9)) ** (1 / self._power))

    def _learn(self, family: _Family, solution: Solution, trial: Trial) -> None:
        estimate = math.sqrt(solution.cost.squared_error)
        if trial.seconds:
            family.slowdown = trial.seconds / (solution.cost.seconds + self._added_seconds)
        if trial.failure or math.isinf(trial.load):
            family.too_much = estimate / 2
        elif estimate > 0 and trial.verdict:
            family.allowance = estimate * self._step(trial.verdict.load)
            # After a far miss, from one wild sample or one bad layer, the others start as after a near one.
            self._allowance = estimate * self._step(min(trial.verdict.load, _FAR_OFF))
            if trial.load > 1 and trial.confirmed:
                # The confirming samples never raise an allowance. After a miss there, none creeps back up.
                family.too_much = estimate * min(self._step(trial.load), 0.9)
                self._allowance = min(self._allowance, max(family.too_much, estimate / _FAR_OFF))
            elif trial.load > 1:
                family.too_much = 0.95 * estimate
        if trial.size > self._referee.max_bytes:
            self._max_size = (
                min(self._max_size, solution.cost.size) * self._referee.max_bytes / trial.size - 1
            )
            for each in self._families:
                each.solved = math.nan, None

    def run(self, clock: Clock) -> None:
        referee = self._referee
        for _ in range(_MAX_TRIALS):
            proposals = filter(None, map(self._proposal, self._families))
            proposal = min(proposals, key=lambda each: each[0], default=None)
            to_beat = math.inf if referee.best.size > referee.max_bytes else referee.best.seconds or math.inf
            if proposal is None or proposal[0] > _WORTH_TRYING * to_beat or clock.left < 0:
                return
            _, family, solution = proposal
            self._tried.add(solution.placement)
            [trial] = referee.race([dataclasses.replace(self._base, placement=solution.placement)])
            referee.measure_error(trial)
            if not referee.offer(trial) and trial.verdict:
                outcome = "no faster" if trial.load <= 1 else f"{trial.load:.2f}x the budget with its margin"
                spelled = spell_time(trial.seconds), spell_error(trial.verdict.error)
                _log.info("Tried %s, error %s (%s): %s", *spelled, outcome, trial.candidate)
            self._learn(family, solution, trial)
            referee.tidy()

    def estimated_curve(self) -> list[tuple[float, float]]:
        """(error, seconds) of the best placement at other budgets, on the default metric."""
        costs, found = self._families[-1].costs, {}
        for budget in _CURVE_BUDGETS:
            if solution := solve(costs, budget**2, seconds=0.2):
                found[solution.placement] = math.sqrt(solution.cost.squared_error), solution.cost.seconds
        return [(estimate, seconds * self._slowdown) for estimate, seconds in found.values()]
