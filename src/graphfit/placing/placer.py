"""`place`: find the cheapest placement by estimated costs, check its results, and pack it as a plan."""

import contextlib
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
from graphfit.measure.worker import Worker
from graphfit.pipeline import run_phase
from graphfit.pipeline.verify import Verifier
from graphfit.placement.solve import Solution
from graphfit.placing import export
from graphfit.placing.apply import Placed
from graphfit.placing.budget import Budget
from graphfit.placing.filters import read_filters
from graphfit.placing.insights import details_of
from graphfit.placing.search import Options, Search
from graphfit.placing.study import Original
from graphfit.plan.folder import Plan
from graphfit.plan.machine import engines_of, this_machine
from graphfit.plan.schema import Route, Stage, Variant
from graphfit.report import placed as report
from graphfit.report.page import write_page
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

    def save_model(self, path: str | os.PathLike[str], inline: bool = False) -> list[Path]:
        """Write one model file, with a function for each stage or else with all ops in the main graph.

        A TFLite file is always inlined, and gets a `.rtmeta` file beside it. Returns what was written.
        """
        if dialect_of(self.model).name == "tflite":
            return export.write_with_runtime_metadata(self.model, self.assignments, Path(path))
        write_model(
            (export.annotated if inline else export.with_stage_functions)(self.model, self.assignments), path
        )
        return [Path(path)]

    def __repr__(self) -> str:
        return f"<Plan for {report.headline(self.summary)}>"


def _fault_or_check(
    original: Original, placed: Placed, options: Options, worker: Worker | None
) -> tuple[str | None, str]:
    """What is wrong with the results of an exact placement, and else how they were checked."""
    if not options.verify:
        return None, "The results were not checked."
    every, traffic = original.samples, original.traffic
    samples = every.take(list(traffic.shapes)) if every and traffic else None
    try:
        verifier = Verifier(original.model, samples, options.seed, worker)
    except EngineError as failure:
        return None, f"The results were not checked, because the original cannot be run here: {failure}."
    if isinstance(outcome := verifier.check(placed.model), str):
        return outcome, ""
    standing = "exact, verified" if outcome.status == "verified" else outcome.status
    return None, f"The results are {standing}: {outcome.detail}."


def _simulated_stages(
    placed: Placed, solution: Solution, host: str, notes: list[str]
) -> list[tuple[str, list[ir.Node]]]:
    """Each one's target and nodes. Files share no state, so all stages that touch one go into one file."""
    names = [solution.placement.pieces[units[0]].target for units in solution.stages.pieces]
    stages, dialect = list(zip(names, placed.stages, strict=True)), dialect_of(placed.model)
    effects = [node for node in placed.model.graph if dialect.has_effects(node)]
    # The values without a type are the handles of variables and tables.
    makers = (v.producer() for node in effects for v in node.inputs if v is not None and v.dtype is None)
    with_state = {*effects, *makers}
    stateful = [index for index, nodes in enumerate(placed.stages) if not with_state.isdisjoint(nodes)]
    if len(stateful) > 1:
        first, end = stateful[0], stateful[-1] + 1
        stages[first:end] = [(host, [node for nodes in placed.stages[first:end] for node in nodes])]
        notes.append(f"Stages {first + 1} to {end} share a state, so the plan simulates them as one stage.")
    return stages or [(host, [])]  # A model without ops still needs a stage, to hand its inputs back.


def _write_stages(
    search: Search, placed: Placed, solution: Solution, folder: Path, notes: list[str]
) -> Route:
    dialect, threads, stages = dialect_of(placed.model), cpu.usable_threads(), list[Stage]()
    for name, nodes in _simulated_stages(placed, solution, search.targets.host.name, notes):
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


def _place(source: ModelSource, options: Options, folder: Path, worker: Worker | None) -> PlacedPlan:
    original = Original(source, options.shapes, options.samples)
    # Read now, so that a mistake shows before any long work.
    targets = default_registry().listed(options.targets, dialect_of(original.model).name)
    options = dataclasses.replace(options, targets=targets, filters=read_filters(options.filters))
    judge = judge_for(original.model, options.max_error, options.metric)
    budget = None if options.max_error is None else Budget(original, judge, options.seed, worker)
    for careful in (False, True):
        search = Search(original, options, budget, careful)
        solution, verdict = search.run()
        placed = search.apply(solution)
        fault, check = (None, "") if verdict else _fault_or_check(original, placed, options, worker)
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
    route = _write_stages(search, placed, solution, folder, original.notes)
    summary = search.summary(original, solution, check, verdict)
    machine = this_machine(engines_of([route]))
    variant = Variant([route], [machine], verdict is None, {"estimated": msgspec.to_builtins(summary)})
    model = original.model
    manifest = manifest_of(folder, model, original.name, digest(model), judge.budget, [variant])
    write_page(folder, manifest, details_of(search, original, solution))
    return PlacedPlan(manifest, folder, summary, placed.model, search.assignments(solution, placed))


def place(model: ModelSource, targets: TargetNames, **options: Any) -> PlacedPlan:
    """The placement of `model` on described targets of least estimated cost. `Options` lists the keywords.

    Without `max_error` the plan is exact.
    """
    chosen = Options(targets, **options)
    with walk.collector_paused(), contextlib.closing(Worker()) as worker:
        if chosen.isolate and chosen.verify:
            worker.start()  # It gets ready while the model is placed.
        return in_temporary_folder(
            lambda folder: _place(model, chosen, folder, worker if chosen.isolate else None)
        )
