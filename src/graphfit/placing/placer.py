"""`place`: find the cheapest placement by estimated costs, check its results, and pack it as a plan."""

import dataclasses
import logging
import math
import os
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from graphfit.engines import cpu, ort
from graphfit.errors import EngineError, InputError
from graphfit.formats import ModelSource, dialect_of, write_model
from graphfit.formats.digest import digest
from graphfit.formats.samples import SampleSource
from graphfit.graph import walk
from graphfit.graph.pieces import extract
from graphfit.graph.ports import ports
from graphfit.measure import error
from graphfit.measure.budget import MaxError, Verdict
from graphfit.measure.clock import Clock
from graphfit.pipeline import run_phase
from graphfit.pipeline.toggles import PassNames
from graphfit.pipeline.verify import Verifier
from graphfit.placement.alternatives import Costs
from graphfit.placement.solve import Solution, evaluate, solve
from graphfit.placing import export
from graphfit.placing.apply import Placed, apply
from graphfit.placing.budget import Budget, Calibration, judge_for
from graphfit.placing.choices import FUSED, Menu, Targets
from graphfit.placing.explain import Explainer
from graphfit.placing.filters import FilterSource, labels_of, read_filters, restrictions
from graphfit.placing.pricing import Pricing
from graphfit.placing.study import Original, Study
from graphfit.plan.folder import REPORT, Plan, describe_file
from graphfit.plan.machine import engines_of, this_machine
from graphfit.plan.schema import FORMAT_VERSION, Manifest, Route, Stage, Variant
from graphfit.report import placed as report
from graphfit.targets.phases import Phase
from graphfit.targets.registry import TargetNames, default_registry

_log = logging.getLogger("graphfit")
_MANY_UNITS = 2000  # With more, the last thousandth of the gap is not worth its time.
_EXPLAINING_SECONDS = 3


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `place`."""

    targets: TargetNames
    filters: FilterSource = ()
    samples: SampleSource | None = None
    max_error: MaxError | None = None
    metric: str | error.Distance = error.DEFAULT_METRIC
    shapes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    max_stages: int | None = None
    time_limit: float = 30  # For each solve.
    disable: PassNames = ()
    verify: bool = True
    seed: int = 0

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


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PlacedPlan(Plan):
    """Lives in a temporary folder until it is saved. Its stages are simulated on the CPU."""

    summary: report.Summary
    model: ir.Model  # The whole placed graph.
    assignments: list[export.Assignment]  # One for each node of that graph.

    def save_model(self, path: str | os.PathLike[str], inline: bool = False) -> None:
        """Write one model file, with a function for each stage or else with all ops in the main graph."""
        write_model(
            (export.annotated if inline else export.with_stage_functions)(self.model, self.assignments), path
        )

    def __repr__(self) -> str:
        return f"<Plan for {report.headline(self.summary)}>"


class Search:
    """If `careful`, the passes are verified one by one, and no device rewrite may change float rounding."""

    def __init__(
        self, original: Original, options: Options, budget: Budget | None, careful: bool = False
    ) -> None:
        self._options, self._budget = options, budget
        dialect, filters = dialect_of(original.model), read_filters(options.filters)
        self.targets = targets = Targets(default_registry().listed(options.targets, dialect.name))
        model = original.optimized(targets.competing, options.disable, careful)
        if budget and not dialect.can_quantize:
            model = dialect_of(model).modernized(model)
        self.study = study = Study(model, original.typical)
        allowed = restrictions(
            filters, labels_of(original.model) if filters else {}, study.units, targets.all
        )
        self._calibration = budget.calibrate(study, targets) if budget else Calibration({}, {})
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
            tolerance=1e-3 if len(self.study.units) > _MANY_UNITS else 1e-7,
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
        return apply(self.menu, solution, self._calibration.reaches)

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


def _fault_or_check(original: Original, placed: Placed, options: Options) -> tuple[str | None, str]:
    """What is wrong with the results of an exact placement, and else how they were checked."""
    if not options.verify:
        return None, "The results were not checked."
    samples = original.samples and original.traffic and original.samples.take(list(original.traffic.shapes))
    try:
        verifier = Verifier(original.model, samples, options.seed)
    except EngineError as failure:
        return None, f"The results were not checked, because the original cannot be run here: {failure}."
    if isinstance(outcome := verifier.check(placed.model), str):
        return outcome, ""
    return None, f"The results are exact, {outcome.status}: {outcome.detail}."


def _write_stages(search: Search, placed: Placed, solution: Solution, folder: Path) -> Route:
    dialect, threads, stages = dialect_of(placed.model), cpu.usable_threads(), []
    names = [solution.placement.pieces[units[0]].target for units in solution.stages.pieces]
    # A model without ops still needs a stage, to hand its inputs back.
    for name, nodes in zip(names or [search.targets.host.name], placed.stages or [[]], strict=True):
        model, file = extract(placed.model, nodes), f"stage-{len(stages) + 1}{dialect.suffix}"
        for phase in (Phase.PIECE, Phase.MERGED, Phase.BUILD):
            model = run_phase(model, phase, [search.targets.by_name[name]])
        write_model(model, folder / file)
        inputs, outputs = (
            [str(value.name) for value in each] for each in (model.graph.inputs, model.graph.outputs)
        )
        # The engine's own rewrites would change the ops that the target is to run.
        options = ort.UNOPTIMIZED if dialect.engine == "ort" else {}
        engine = dialect.reference_target
        stages.append(
            Stage(name, inputs, outputs, file, threads=threads, options=options, simulated_on=engine)
        )
    return Route(stages)


def _place(source: ModelSource, options: Options, folder: Path) -> PlacedPlan:
    original = Original(source, options.shapes, options.samples)
    judge = judge_for(original.model, options.max_error, options.metric)
    budget = None if options.max_error is None else Budget(original, judge, options.seed)
    for careful in (False, True):
        search = Search(original, options, budget, careful)
        solution, verdict = search.run()
        placed = search.apply(solution)
        fault, check = (None, "") if verdict else _fault_or_check(original, placed, options)
        if fault is None:
            break
        _log.info("The placement fails its check: %s", fault)
    else:
        raise EngineError(f"No plan was written, because {fault}. Pin the ops concerned to the CPU.")
    summary, route = (
        search.summary(original, solution, check, verdict),
        _write_stages(search, placed, solution, folder),
    )
    machine = this_machine(engines_of([route]))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        written_by=f"graphfit {metadata.version('graphfit')}",
        model_name=original.name,
        model_sha256=digest(original.model),
        inputs=ports(original.model.graph.inputs),
        outputs=ports(original.model.graph.outputs),
        budget=judge.budget,
        variants=[Variant([route], [machine], verdict is None, {"estimated": msgspec.to_builtins(summary)})],
        files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
        metadata=dict(original.model.metadata_props),
    )
    (folder / REPORT).write_text(report.render_page(summary), encoding="utf-8")
    return PlacedPlan(manifest, folder, summary, placed.model, search.assignments(solution, placed))


def place(model: ModelSource, targets: TargetNames, **options: Any) -> PlacedPlan:
    """The cheapest placement of `model` on described targets, by their estimates. `Options` lists the keywords.

    Without `max_error` the plan is exact.
    """
    folder = Path(tempfile.mkdtemp(prefix="graphfit-"))
    try:
        with walk.collector_paused():
            plan = _place(model, Options(targets, **options), folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    weakref.finalize(plan, shutil.rmtree, folder, ignore_errors=True)
    return plan
