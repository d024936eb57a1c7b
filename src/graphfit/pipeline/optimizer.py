"""The entry points of the pipeline."""

import contextlib
import difflib
import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from graphfit.errors import EngineError, InputError
from graphfit.formats import ModelSource, dialect_of, read_model
from graphfit.formats.samples import SampleSource, read_samples
from graphfit.graph import walk
from graphfit.graph.facts import Facts
from graphfit.graph.ports import ports
from graphfit.measure import error as metrics
from graphfit.measure.worker import Worker
from graphfit.passes.registry import Pass, Plugin
from graphfit.pipeline.lossy import Budget
from graphfit.pipeline.replay import Replay
from graphfit.pipeline.result import Optimized, Report, Verification
from graphfit.pipeline.schedule import Dump, Schedule
from graphfit.pipeline.toggles import PassNames, Toggles, resolve_toggles
from graphfit.pipeline.verify import Verifier
from graphfit.rewrite.rewriter import Job
from graphfit.targets.phases import Hook, HookedTarget, Phase
from graphfit.targets.registry import default_registry


def optimize(
    model: ModelSource,
    *,
    enable: PassNames = (),
    disable: PassNames = (),
    passes: PassNames | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    plugins: bool | Sequence[Plugin] = True,
    outputs: Sequence[str] | None = None,
    verify: bool = True,
    samples: SampleSource | None = None,
    max_error: float | None = None,
    metric: str | metrics.Distance = metrics.DEFAULT_METRIC,
    targets: Sequence[HookedTarget | str] = (),
    exclude: Iterable[str] = (),
    devices: Iterable[str] = (),
    dump: str | os.PathLike[str] | None = None,
    seed: int = 0,
    isolate: bool = False,
) -> Optimized:
    """A model with the same inputs, outputs and results as `model`, which itself is not changed.

    `enable` and `disable` set toggles, and `passes` replaces the default list; each takes names or `Pass`
    objects. `options` holds each pass's options by its name. `outputs` keeps only those values.
    The hooks of `targets` run, except for those named in `exclude`. Plugins run for the targets' devices
    and for `devices`, or else for the CPU. Lossy passes need `max_error` and `samples`.
    With `isolate`, verification runs in a child process, so that no crash of an engine ends this one.
    """
    start = time.perf_counter()
    hooked = _without(_looked_up(targets), exclude)
    in_use = [*devices, *(target.device for target in hooked)] or ["cpu"]
    toggles = resolve_toggles(
        enable=enable, disable=disable, passes=passes, options=options, plugins=plugins, devices=in_use
    )
    lossy = [each for each in toggles.on if each.lossy and each.when != "tune"]
    distance = metrics.find_metric(metric)
    steps = None if dump is None else Dump(Path(dump))
    if steps and isinstance(model, str | os.PathLike) and steps.may_replace(Path(model)):
        raise InputError(f"The dump could replace {model}. Choose another folder for it.")

    def read() -> ir.Model:
        return read_model(model) if outputs is None else _with_outputs(read_model(model), outputs)

    with walk.collector_paused(), contextlib.closing(Worker()) as worker:
        if verify and isolate:
            worker.start()  # It gets ready while the model is read.
        unused = [read()]  # The copy that is studied here also serves the first attempt.
        feeds = None if samples is None else read_samples(samples, ports(unused[0].graph.inputs))
        _check_budget(lossy, feeds, max_error)
        budget = Budget(unused[0], feeds, max_error, distance) if lossy and feeds and max_error else None
        verifier, verdict = None, Verification("off", "verification was turned off")
        try:
            verifier = Verifier(unused[0], feeds, seed, worker if isolate else None) if verify else None
        except EngineError as error:
            verdict = Verification("not verified", f"the original cannot be run here: {error}")

        replay = Replay(
            lambda: unused.pop() if unused else read(),
            lambda schedule: schedule.whole_graph(hooked),
            toggles,
            Job(hooked),
            steps,
        )
        schedule, verdict = (replay.run(), verdict) if verifier is None else replay.run_verified(verifier)
    result = Optimized(schedule.rw.model, _report(schedule, replay, verdict), toggles)
    for each in lossy:
        assert budget is not None
        budget.apply(each, result, hooked, steps)
    result.report.seconds = time.perf_counter() - start
    return result


def run_phase(
    model: ir.Model, phase: Phase, targets: Sequence[HookedTarget], toggles: Toggles | None = None
) -> ir.Model:
    """A piece or stage after the hooks that `targets` have for `phase`; `model` itself if they have none."""
    if not any(target.hooks().get(phase) for target in targets):
        return model
    return _run_on_copy(model, lambda schedule: schedule.phase(phase, targets), toggles, targets)


def run_hooks(model: ir.Model, hooks: Sequence[Hook], toggles: Toggles | None = None) -> ir.Model:
    """A copy of `model` after `hooks`. One that fails is logged and left out. The result is not run."""
    return _run_on_copy(model, lambda schedule: schedule.hooks("hooks", hooks), toggles, ())


def _run_on_copy(model: ir.Model, work: Any, toggles: Toggles | None, targets: Sequence[object]) -> ir.Model:
    def script(schedule: Schedule) -> None:
        work(schedule)
        if schedule.rw.applied:
            schedule.clean_up()

    toggles = toggles or resolve_toggles(plugins=False)
    with walk.collector_paused():
        return Replay(lambda: read_model(model), script, toggles, Job(targets)).run().rw.model


def _report(schedule: Schedule, replay: Replay, verdict: Verification) -> Report:
    toggles = replay.toggles
    idle = [each for each in toggles.on if each.when == "tune" and not each.on_by_default]
    notes = [f"The pass {each.name} acts only in `tune`." for each in idle if not replay.job.targets]
    for note in notes:
        logging.getLogger("graphfit").warning("%s", note)
    return Report(
        nodes_before=schedule.nodes_before,
        nodes_after=len(schedule.rw.nodes()),
        passes=schedule.records(),
        rolled_back=replay.rolled_back,
        verification=verdict,
        references=list(replay.job.references),
        conflicts=toggles.conflicts,
        notes=[*toggles.notes, *notes],
    )


def _looked_up(targets: Sequence[HookedTarget | str]) -> list[HookedTarget]:
    names = targets.split(",") if isinstance(targets, str) else targets
    return [default_registry().find(target) if isinstance(target, str) else target for target in names]


def _without(targets: Sequence[HookedTarget], exclude: Iterable[str]) -> list[HookedTarget]:
    excluded = {name.lower() for name in exclude}
    if unknown := sorted(excluded - {target.name.lower() for target in targets}):
        names = ", ".join(target.name for target in targets) or "none"
        raise InputError(f"Cannot exclude {unknown[0]!r}: it is not among the targets ({names}).")
    return [target for target in targets if target.name.lower() not in excluded]


def _check_budget(lossy: Sequence[Pass], samples: object, max_error: float | None) -> None:
    if max_error is not None and not max_error > 0:
        raise InputError(f"The error budget is {max_error}. Give a number above 0, such as 0.02.")
    if max_error is not None and samples is None:
        raise InputError("An error budget can only be checked on samples. Give --samples too.")
    if lossy and max_error is None:
        raise InputError(f"The pass {lossy[0].name} changes results. Give --max-error and --samples.")


def _with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """Any value of the main graph may be named."""
    graph = model.graph
    values = {value.name or "": value for node in graph for value in node.outputs if value.name}
    values |= {value.name or "": value for value in graph.outputs}
    if not names:
        raise InputError("The list of outputs is empty. Name at least one.")
    for name in names:
        if name not in values:
            near = difflib.get_close_matches(name, values) or [value.name or "" for value in graph.outputs]
            raise InputError(f"The model has no value named {name!r}. Perhaps: {', '.join(map(repr, near))}.")
    facts = Facts(model, dialect_of(model))
    facts.infer_model()
    chosen = [values[name] for name in dict.fromkeys(names)]
    for value in chosen:
        facts.publish(value)
    graph.outputs.clear()
    graph.outputs.extend(chosen)
    return model
