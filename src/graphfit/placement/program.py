"""A linear program with some 0-or-1 variables, solved by HiGHS."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import highspy
import numpy as np

from graphfit.measure.clock import Clock

_MANY_BINARIES = 2000  # With more, branching starts among those that the relaxation leaves undecided.
_DEVEX = 1  # A pricing rule that stays quick when one row, such as a memory limit, spans a large program.
_WHOLE = 1e-6
_LEAST_SECONDS = 0.05


class Outcome(NamedTuple):
    values: np.ndarray | None  # None if there is no solution, or if there was no time to find one.
    objective: float
    bound: float  # No solution is cheaper. Infinite if there is none.


class Program:
    """All variables are at least 0."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._uppers: list[float] = []
        self._binaries: list[int] = []
        self._ranges: list[tuple[float, float]] = []
        self._starts: list[int] = []
        self._columns: list[int] = []
        self._weights: list[float] = []

    def variable(self, cost: float = 0, upper: float = math.inf) -> int:
        self._costs.append(cost)
        self._uppers.append(upper)
        return len(self._costs) - 1

    def binary(self, cost: float) -> int:
        self._binaries.append(self.variable(cost, 1))
        return self._binaries[-1]

    def row(
        self,
        columns: Sequence[int],
        weights: Sequence[float],
        lower: float = -math.inf,
        upper: float = math.inf,
    ) -> None:
        """The weighted sum of these variables, none of them twice, lies within the bounds."""
        self._starts.append(len(self._columns))
        self._columns += columns
        self._weights += weights
        self._ranges.append((lower, upper))

    def minimize(self, clock: Clock, tolerance: float = 0) -> Outcome:
        """A solution that is within `tolerance` of the best, as a share of it, unless `clock` runs out."""
        lowers, uppers = np.zeros(len(self._costs)), np.array(self._uppers, float)
        relaxed = self._run(lowers, uppers, clock, None)
        if relaxed.values is None:
            return relaxed
        binaries = np.array(self._binaries, int)
        rounded = relaxed.values[binaries].round()
        is_decided = np.abs(relaxed.values[binaries] - rounded) < _WHOLE
        if is_decided.all():
            return relaxed
        near = Outcome(None, math.inf, relaxed.bound)
        if len(binaries) > _MANY_BINARIES:
            fixed = lowers.copy(), uppers.copy()
            for bounds in fixed:
                bounds[binaries[is_decided]] = rounded[is_decided]
            near = self._run(*fixed, clock, tolerance / 4)._replace(bound=relaxed.bound)
            if near.objective * (1 - tolerance) <= relaxed.bound:
                return near
        whole = self._run(lowers, uppers, clock, tolerance, near.values)
        best = min(whole, near, key=lambda each: each.objective)
        return best._replace(bound=max(whole.bound, relaxed.bound))

    def _run(
        self,
        lowers: np.ndarray,
        uppers: np.ndarray,
        clock: Clock,
        tolerance: float | None,
        start: np.ndarray | None = None,
    ) -> Outcome:
        """Without a `tolerance`, the binaries may take fractions."""
        highs, count = highspy.Highs(), len(self._costs)
        highs.silent()
        highs.setOptionValue("time_limit", max(float(clock.left), _LEAST_SECONDS))
        if len(self._binaries) > _MANY_BINARIES:
            highs.setOptionValue("simplex_dual_edge_weight_strategy", _DEVEX)
        highs.addVars(count, lowers, uppers)
        highs.changeColsCost(count, np.arange(count, dtype=np.int32), np.array(self._costs, float))
        lower, upper = np.array(self._ranges, float).reshape(-1, 2).T.copy()
        starts, columns = np.array(self._starts, np.int32), np.array(self._columns, np.int32)
        highs.addRows(
            len(starts), lower, upper, len(columns), starts, columns, np.array(self._weights, float)
        )
        if tolerance is not None:
            highs.setOptionValue("mip_rel_gap", tolerance)
            binaries = np.array(self._binaries, np.int32)
            highs.changeColsIntegrality(len(binaries), binaries, np.ones(len(binaries), np.uint8))
        if start is not None:
            highs.setSolution(count, np.arange(count, dtype=np.int32), start)
        highs.run()
        info, status = highs.getInfo(), highs.getModelStatus()
        if status == highspy.HighsModelStatus.kInfeasible:
            return Outcome(None, math.inf, math.inf)
        if tolerance is None:
            is_solved = status == highspy.HighsModelStatus.kOptimal
            bound = info.objective_function_value if is_solved else -math.inf
        else:
            is_solved = info.primal_solution_status == int(highspy.kSolutionStatusFeasible)
            bound = info.mip_dual_bound
        if not is_solved:
            return Outcome(None, math.inf, bound)
        return Outcome(np.array(highs.getSolution().col_value), info.objective_function_value, bound)
