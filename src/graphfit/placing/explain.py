"""Why a placement is cut where it is, and what a target would gain by supporting more."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from graphfit.measure.clock import Clock
from graphfit.placement.alternatives import Alternative, Cost, Costs
from graphfit.placement.solve import Solution, paid_tolls
from graphfit.placement.stages import group
from graphfit.placing.choices import Choice, Choices, is_exact, weight_bytes
from graphfit.placing.lowering import Recipe
from graphfit.placing.pricing import Pricing
from graphfit.report.placed import Boundary, Obstacle
from graphfit.targets.described import DescribedTarget


class Explainer:
    def __init__(self, pricing: Pricing, solution: Solution) -> None:
        self._pricing, self._solution, self._menu = pricing, solution, pricing.menu
        self._units, self._taken = pricing.menu.study.units, solution.placement.pieces
        self._stages = solution.stages.pieces
        self._stage_of = {unit: stage for stage, units in enumerate(self._stages) for unit in units}
        self._refused: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._reasons: dict[tuple[str, int], str] = {}
        for target in self._menu.targets.competing:
            for index in range(len(self._units)):
                if reason := self._menu.reason(index, target):
                    self._refused[target.name, reason].append(index)
                    self._reasons[target.name, index] = reason

    def _cost(self, index: int) -> float:
        return self._menu.choices[index][self._taken[index]].cost.seconds

    def _exact_on(self, index: int, target: str, choices: Sequence[Choices]) -> Alternative | None:
        own = choices[index]
        fitting = (each for each in own if each.target == target and is_exact(own[each]))
        return max(fitting, key=lambda each: own[each].cost.seconds, default=None)  # Any other is fused.

    def _cause(self, before: Sequence[int], after: Sequence[int]) -> tuple[int, str, str]:
        """The unit that keeps two stages apart, the target that does not take it, and the reason."""
        targets = self._menu.targets
        sides = [(after, self._taken[before[0]].target), (before[::-1], self._taken[after[0]].target)]
        sides.sort(key=lambda side: targets.by_name[side[1]].device == "cpu")
        for units, other in sides:
            for index in units:
                if (other, index) in self._reasons:
                    return index, other, self._reasons[other, index]
        units, other = sides[0]
        extra = {
            index: self._menu.choices[index][there].cost.seconds - self._cost(index)
            for index in units
            if (there := self._exact_on(index, other, self._menu.choices))
        }
        if targets.by_name[other] not in targets.competing:
            return units[0], other, "it takes only what no listed target supports"
        if inexact := [index for index in units if index not in extra]:
            return inexact[0], other, "it would spend more of the error budget there"
        held = (
            self._menu.choices[i][a].cost.size for i, a in enumerate(self._taken[:-1]) if a.target == other
        )
        sizes = {i: weight_bytes(self._units[i].op, self._units[i].op.precision) for i in units}
        memory = targets.by_name[other].memory
        if memory < math.inf and sum(extra.values()) < 0 and sum(held) + sum(sizes.values()) > memory:
            return max(sizes, key=sizes.__getitem__), other, "its memory is full"
        return max(extra, key=extra.__getitem__), other, "the stage costs more there"

    def _supposing(self, target: DescribedTarget, units: Sequence[int]) -> list[Choices]:
        choices = list(self._menu.choices)
        for index in units:
            op = self._units[index].op
            cost = Cost(target.op_cost(op), 0, weight_bytes(op, op.precision))
            choices[index] = choices[index] | {
                Alternative(target.name, op.precision): Choice(Recipe(0), cost)
            }
        return choices

    def _saved_by_moving(
        self, target: DescribedTarget, units: Sequence[int], choices: list[Choices]
    ) -> float:
        """What moving the stages of these units to `target` saves, where they can move as a whole."""
        moved: dict[int, Alternative] = {}
        for stage in {self._stage_of[index] for index in units}:
            there = {
                i: each for i in self._stages[stage] if (each := self._exact_on(i, target.name, choices))
            }
            moved |= there if len(there) == len(self._stages[stage]) else {}
        after = [moved.get(index, each) for index, each in enumerate(self._taken)]
        held = sum(
            choices[i][each].cost.size for i, each in enumerate(after[:-1]) if each.target == target.name
        )
        if not moved or held > target.memory:
            return 0
        flows = [
            f for f in self._menu.study.flows if f.source in moved or not moved.keys().isdisjoint(f.sinks)
        ]

        def edges(taken: Sequence[Alternative]) -> float:
            open_to = [frozenset([each]) for each in taken]
            tolls = (toll for flow in flows for toll in self._pricing.tolls(flow, open_to))
            return sum(toll.price for toll in paid_tolls(tolls, taken))

        launch = group([each.target for each in after], self._pricing.reads, self._pricing.launches).launch
        compute = sum(self._cost(index) - choices[index][each].cost.seconds for index, each in moved.items())
        return max(0, compute + edges(self._taken) - edges(after) + self._solution.stages.launch - launch)

    def explain(
        self, solve: Callable[[Costs], Solution | None], solve_seconds: float, clock: Clock
    ) -> tuple[list[Boundary], list[Obstacle]]:
        """Savings come from solving again while `clock` allows that, and are lower bounds after."""
        causes = [self._cause(*pair) for pair in itertools.pairwise(self._stages)]
        cutting = {(target, reason) for _, target, reason in causes}
        obstacles = {}
        for key, units in sorted(
            self._refused.items(), key=lambda item: (item[0] not in cutting, -sum(map(self._cost, item[1])))
        ):
            target, again = self._menu.targets.by_name[key[0]], None
            choices = self._supposing(target, units)
            if clock.left > solve_seconds:
                again = solve(self._pricing.costs(choices))
            if again:
                saving = max(0, self._solution.cost.seconds - again.cost.seconds)
            else:
                saving = self._saved_by_moving(target, units, choices)
            first = self._units[units[0]]
            obstacles[key] = Obstacle(*key, first.op.kind, len(units), first.name, saving, again is None)
        boundaries = []
        for stage, (index, target_name, reason) in enumerate(causes, 2):
            unit, obstacle = self._units[index], obstacles.get((target_name, reason))
            boundaries.append(
                Boundary(
                    stage, unit.name, unit.op.kind, target_name, reason, obstacle.saving if obstacle else None
                )
            )
        return boundaries, sorted(obstacles.values(), key=lambda each: (-each.saving, -each.ops))
