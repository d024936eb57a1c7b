"""`place`: find the cheapest placement by estimated costs, check its results, and pack it as a plan."""

import dataclasses
import logging
import os
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from graphfit.engines import cpu
from graphfit.errors import EngineError
from graphfit.formats import ModelSource, dialect_of, write_model
from graphfit.formats.digest import digest
from graphfit.graph import walk
from graphfit.graph.pieces import extract
from graphfit.pipeline import run_phase
from graphfit.pipeline.verify import Verifier
from graphfit.placement.solve import Solution
from graphfit.placing import export
from graphfit.placing.apply import Placed
from graphfit.placing.budget import Budget
from graphfit.placing.filters import read_filters
from graphfit.placing.search import Options, Search
from graphfit.placing.study import Original
from graphfit.plan.folder import REPORT, Plan
from graphfit.plan.machine import engines_of, this_machine
from graphfit.plan.schema import Route, Stage, Variant
from graphfit.report import placed as report
from graphfit.targets.phases import Phase
from graphfit.targets.registry import TargetNames, default_registry
from graphfit.tuning.packing import in_temporary_folder, manifest_of
from graphfit.tuning.request import judge_for

_log = logging.getLogger("graphfit")


class WrongResults(EngineError):
    """A placement that should be exact is not. The command exits with 1."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PlacedPlan(Plan):
    """Lives in a temporary folder until it is saved. Its stages are simulated on the CPU."""

    summary: report.Summary
    model: ir.Model  # The whole placed graph.
    assignments: list[export.Assignment]  # One for each node of that graph.

    def save_model(self, path: str | os.PathLike[str], inline: bool = False) -> None:
        """Write one model file, with a function for each stage or else with all ops in the main graph.

        A TFLite file is always inlined, and gets a `.rtmeta` file beside it.
        """
        if dialect_of(self.model).name == "tflite":
            return export.write_with_runtime_metadata(self.model, self.assignments, Path(path))
        write_model(
            (export.annotated if inline else export.with_stage_functions)(self.model, self.assignments), path
        )

    def __repr__(self) -> str:
        return f"<Plan for {report.headline(self.summary)}>"


def _fault_or_check(original: Original, placed: Placed, options: Options) -> tuple[str | None, str]:
    """What is wrong with the results of an exact placement, and else how they were checked."""
    if not options.verify:
        return None, "The results were not checked."
    every, traffic = original.samples, original.traffic
    samples = every.take(list(traffic.shapes)) if every and traffic else None
    try:
        verifier = Verifier(original.model, samples, options.seed)
    except EngineError as failure:
        return None, f"The results were not checked, because the original cannot be run here: {failure}."
    if isinstance(outcome := verifier.check(placed.model), str):
        return outcome, ""
    standing = "exact, verified" if outcome.status == "verified" else outcome.status
    return None, f"The results are {standing}: {outcome.detail}."


def _write_stages(search: Search, placed: Placed, solution: Solution, folder: Path) -> Route:
    dialect, threads, stages = dialect_of(placed.model), cpu.usable_threads(), list[Stage]()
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
        options, engine = dialect.reference_options(), dialect.reference_target
        stages.append(
            Stage(name, inputs, outputs, file, threads=threads, options=options, simulated_on=engine)
        )
    return Route(stages)


def _place(source: ModelSource, options: Options, folder: Path) -> PlacedPlan:
    original = Original(source, options.shapes, options.samples)
    # Read now, so that a mistake shows before any long work.
    targets = default_registry().listed(options.targets, dialect_of(original.model).name)
    options = dataclasses.replace(options, targets=targets, filters=read_filters(options.filters))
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
        original.notes.append(
            f"A first placement failed its check: {fault}. "
            "So this one has none of the device rewrites that change float rounding."
        )
    else:
        raise WrongResults(f"No plan was written, because {fault}. Pin the ops concerned to the CPU.")
    if budget and not verdict:
        original.notes.append("No cheaper placement that changes results was found within the budget.")
    summary = search.summary(original, solution, check, verdict)
    route = _write_stages(search, placed, solution, folder)
    machine = this_machine(engines_of([route]))
    variant = Variant([route], [machine], verdict is None, {"estimated": msgspec.to_builtins(summary)})
    model = original.model
    manifest = manifest_of(folder, model, original.name, digest(model), judge.budget, [variant])
    (folder / REPORT).write_text(report.render_page(summary), encoding="utf-8")
    return PlacedPlan(manifest, folder, summary, placed.model, search.assignments(solution, placed))


def place(model: ModelSource, targets: TargetNames, **options: Any) -> PlacedPlan:
    """The placement of `model` on described targets of least estimated cost. `Options` lists the keywords.

    Without `max_error` the plan is exact.
    """
    with walk.collector_paused():
        return in_temporary_folder(lambda folder: _place(model, Options(targets, **options), folder))
