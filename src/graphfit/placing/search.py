"""The cheapest placement by estimated costs, and what there is to say about it."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.formats.samples import SampleSource
from graphfit.measure import error
from graphfit.measure.budget import MaxError, Verdict
from graphfit.measure.clock import Clock
from graphfit.pipeline.toggles import PassNames
from graphfit.placement.alternatives import Costs
from graphfit.placement.solve import Solution, evaluate, solve
from graphfit.placing import export
from graphfit.placing.apply import Placed, apply
from graphfit.placing.budget import Budget
from graphfit.placing.calibration import Calibration
from graphfit.placing.choices import FUSED, Menu, Targets
from graphfit.placing.explain import Explainer
from graphfit.placing.filters import FilterSource, labels_of, read_filters, restrictions
from graphfit.placing.pricing import Pricing
from graphfit.placing.study import Original, Study
from graphfit.report import placed as report
from graphfit.targets.registry import TargetNames, default_registry

_MANY_UNITS = 2000  # With more, the last half percent of the gap is not worth its time.
_EXPLAINING_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `place`."""

    targets: TargetNames
    filters: FilterSource | None = None
    samples: SampleSource | None = None
    max_error: MaxError | None = None
    metric: str | error.Distance = error.DEFAULT_METRIC
    shapes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    max_stages: int | None = None
    time_limit: float = 30  # For each solve.
    disable: PassNames = ()
    verify: bool = True
    seed: int = 0
    isolate: bool = False  # Checks then run in a child process, so that no crash of an engine ends this one.

    def __post_init__(self) -> None:
        for name, least in (("max_stages", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise InputError(
                    f"--{name.replace('_', '-')} must be a whole number from {least} up, not {value!r}."
                )
        if not (isinstance(self.time_limit, int | float) and 0 < self.time_limit < math.inf):
            raise InputError(f"--time-limit must be a positive number, not {self.time_limit!r}.")
        if self.max_error is None and self.metric != error.DEFAULT_METRIC:
            raise InputError("--metric says how to read a budget. Give one with --max-error.")


class Search:
    """If `careful`, the passes are verified one by one, and no device rewrite may change float rounding."""

    def __init__(
        self, original: Original, options: Options, budget: Budget | None, careful: bool = False
    ) -> None:
        self._options, self._budget = options, budget
        dialect, filters = dialect_of(original.model), read_filters(options.filters)
        self.targets = targets = Targets(default_registry().listed(options.targets, dialect.name))
        optimized = original.optimized(targets.competing, options.disable, careful)
        model, self.optimization = optimized.model, optimized.report
        if budget and not dialect.can_quantize:
            model = dialect_of(model).modernized(model)
        self.study = study = Study(model, original.typical)
        allowed = restrictions(
            filters, labels_of(original.model) if filters else {}, study.units, targets.all
        )
        self._calibration = budget.calibrate(study, targets) if budget else Calibration((), {}, {})
        self.menu = Menu(study, targets, allowed, self._calibration.noise if budget else None, careful)
        self.pricing = Pricing(self.menu)
        self.costs = self.pricing.costs()
        self.on_cpu = self.pricing.first_fit([t.name for t in targets.all if t.device == "cpu"])
        self._solve_seconds = 0.0

    def solve(self, costs: Costs, allowance: float = 0, seconds: float | None = None) -> Solution | None:
        options, watch = self._options, Clock()
        solution = solve(
            costs,
            allowance if self._budget else math.inf,
            seconds=seconds or options.time_limit,
            max_stages=options.max_stages or math.inf,
            tolerance=5e-3 if len(self.study.units) > _MANY_UNITS else 1e-7,
            start=self.on_cpu,
        )
        self._solve_seconds = watch.elapsed
        return solution

    def run(self) -> tuple[Solution, Verdict | None]:
        """The verdict is there if the placement changes results."""
        if self._budget:
            spent = self._budget.spend(
                lambda allowed: self.solve(self.costs, allowed), lambda s: self.apply(s).model
            )
            if spent:
                return spent
        if (solution := self.solve(self.costs)) is None:
            raise InputError(
                "No placement was found that keeps the filters, --max-stages, the error budget and the "
                "targets' memory. Loosen one of them, or raise --time-limit."
            )
        return solution, None

    def apply(self, solution: Solution) -> Placed:
        return apply(self.menu, solution, self._calibration)

    def assignments(self, solution: Solution, placed: Placed) -> list[export.Assignment]:
        used = {each.target for each in solution.placement.pieces}
        names = [t.name for t in self.targets.all if t in self.targets.competing or t.name in used]
        of_unit = {}
        for stage, units in enumerate(solution.stages.pieces, 1):
            for index in units:
                taken, choices = solution.placement.pieces[index], self.menu.choices[index]
                costs: dict[str, float | None] = dict.fromkeys(names)
                for each in sorted(
                    choices, key=lambda each: (each == taken, -choices[each].cost.squared_error)
                ):
                    costs |= {each.target: choices[each].cost.seconds} if each.target in costs else {}
                of_unit[index] = export.Assignment(taken.target, taken.precision, stage, costs)
        return [of_unit[placed.owner[node]] for node in placed.model.graph]

    def summary(
        self, original: Original, solution: Solution, check: str, verdict: Verdict | None
    ) -> report.Summary:
        units, taken, allowance = self.study.units, solution.placement.pieces, solution.cost.squared_error
        parts = [
            report.Part(
                taken[stage[0]].target,
                sorted({taken[index].precision for index in stage}),
                units[stage[0]].name,
                units[stage[-1]].name,
                len(stage),
                sum(self.menu.choices[index][taken[index]].cost.seconds for index in stage),
            )
            for stage in solution.stages.pieces
        ]
        clock = Clock(min(_EXPLAINING_SECONDS, self._options.time_limit))
        boundaries, obstacles = Explainer(self.pricing, solution).explain(
            lambda costs: self.solve(costs, allowance, clock.limit), 3 * self._solve_seconds, clock
        )
        compute, launch = sum(part.cost for part in parts), solution.stages.launch
        on_cpu = evaluate(self.costs, self.on_cpu).cost.seconds
        is_on_cpu = all(self.targets.by_name[each.target].device == "cpu" for each in self.on_cpu.pieces)
        return report.Summary(
            model=original.name,
            unit=self.targets.unit,
            cost_sources={target.name: target.description.cost.source for target in self.targets.competing},
            cost=solution.cost.seconds,
            compute=compute,
            transfer_and_conversion=max(0, solution.cost.seconds - compute - launch),
            launch=launch,
            bound=solution.bound,
            gap=solution.gap,
            cost_on_cpu=on_cpu if is_on_cpu and on_cpu < math.inf else None,
            stages=parts,
            boundaries=boundaries,
            obstacles=obstacles,
            rewrites=dict(Counter(name for each in taken for name in each.rewrites if name != FUSED)),
            check=check,
            verdict=verdict,
            notes=original.notes,
        )
