"""Time plans and models in turns, and compare their outputs."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx_ir as ir

from graphfit.deploy.pinning import with_pinned_draws
from graphfit.engines import cpu
from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError, InputError
from graphfit.files import Scratch
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.formats.samples import Samples, SampleSource, read_samples
from graphfit.graph.inputs import runnable_feeds
from graphfit.graph.pieces import with_input_shapes
from graphfit.graph.ports import ports, value_of
from graphfit.measure import error
from graphfit.measure.budget import CUSTOM_METRIC, EVERY_OUTPUT, Judge, MaxError, Verdict, make_budget
from graphfit.measure.timing import time_interleaved
from graphfit.pipeline.checkable import random_outputs, require_telling
from graphfit.plan.executor import compile_stage, route_call
from graphfit.plan.feeds import require_shapes
from graphfit.plan.folder import MANIFEST, Plan
from graphfit.plan.schema import Budget, Pooling, Port, Route, Stage
from graphfit.plan.session import load
from graphfit.targets.registry import TargetNames, default_registry
from graphfit.tuning import embedding
from graphfit.tuning.rows import ignoring_masked

_TIMED_SAMPLES = 8


class Runner(NamedTuple):
    name: str
    call: Call
    inputs: list[Port]
    outputs: list[str]
    model: ir.Model  # Of a plan, only its inputs and outputs.
    budget: Budget | None = None
    pooling: Pooling | None = None
    shapes: Mapping[str, Sequence[int | None]] = {}  # That it was tuned for.
    simulated: bool = False


class Time(msgspec.Struct):
    name: str
    seconds: float
    interval: tuple[float, float]
    simulated: bool  # The CPU stood in for a described target, so the time says nothing about that one.


class Comparison(msgspec.Struct):
    times: list[Time]
    verdict: Verdict
    budget: Budget
    within_budget: bool | None  # None where there is no budget to hold it to.


def _is_plan(path: Path) -> bool:
    return path.is_dir() or path.name == MANIFEST


def _model_runner(
    path: Path, model: ir.Model, target: str, threads: int | None, options: dict[str, str]
) -> Runner:
    inputs, outputs = ports(model.graph.inputs), [str(value.name) for value in model.graph.outputs]
    names, count = [port.name for port in inputs], min(threads or cpu.usable_threads(), cpu.usable_threads())
    file = f"model{dialect_of(model).suffix}"
    stage = Stage(target, names, outputs, file, threads=count, options=options)
    with Scratch() as folder:  # The engine gets only what the reader has checked.
        write_model(dialect_of(model).pinned(model), folder / file)
        compiled = compile_stage(stage, folder, count, shares_cores=False)
    return Runner(
        f"{path} on {target}", route_call(Route([stage]), [compiled], names, outputs), inputs, outputs, model
    )


def interface(inputs: Sequence[Port], outputs: Sequence[Port]) -> ir.Model:
    """A model without nodes."""
    sources, results = ([value_of(port) for port in side if not port.optional] for side in (inputs, outputs))
    return ir.Model(ir.Graph(sources, results, nodes=[], opset_imports={"": 17}), ir_version=10)


def plan_runner(plan: Path | Plan, threads: int | None) -> Runner:
    session = load(plan, threads)
    manifest = session.plan.manifest
    return Runner(
        str(plan.folder if isinstance(plan, Plan) else plan),
        functools.partial(session.run, None),
        manifest.inputs,
        [port.name for port in manifest.outputs],
        interface(manifest.inputs, manifest.outputs),
        manifest.budget,
        manifest.pooling,
        session.variant.routes[0].guard.shapes,
        any(stage.simulated_on for route in session.variant.routes for stage in route.all_stages),
    )


def _pinned_runner(path: Path, threads: int | None) -> Runner:
    """It draws the same random numbers as a model's runner does."""
    return plan_runner(with_pinned_draws(Plan.open(path)), threads)._replace(name=str(path))


def _runners(path: Path, threads: int | None, targets: TargetNames | None = ()) -> list[Runner]:
    """A plan, or a model in float32 on each target that compiles it. No targets mean the default one."""
    if _is_plan(path):
        return [_pinned_runner(path, threads)]
    model, runners, failures = read_model(path), [], []
    for target in default_registry().select(targets, dialect_of(model)):
        try:
            runners.append(_model_runner(path, model, target.name, threads, {}))
        except EngineError as failure:
            failures.append(failure)
    if not runners:
        raise failures[0]
    for each in failures:
        logging.getLogger("graphfit").warning("%s: %s", path, each)
    return runners


def _require_same_inputs(runners: Sequence[Runner]) -> None:
    names = [sorted(port.name for port in runner.inputs if not port.optional) for runner in runners]
    for runner, own in zip(runners, names, strict=True):
        if own != names[0]:
            raise InputError(
                f"The inputs differ: {runners[0].name} takes {names[0]}, and {runner.name} takes {own}."
            )


def samples_for(runner: Runner, source: SampleSource | None, shapes: Mapping[str, Sequence[int]]) -> Samples:
    if source is not None:
        if shapes:
            raise InputError("--shape sizes made-up inputs, and --samples has its own sizes. Leave one out.")
        return read_samples(source, runner.inputs)
    require_shapes(shapes, runner.inputs)
    model = interface(runner.inputs, [])
    try:
        cases = runnable_feeds(with_input_shapes(model, {**runner.shapes, **shapes}), runner.call)
    except EngineError as failure:
        raise InputError(
            f"{runner.name} does not run on made-up inputs. {failure}. Give --samples."
        ) from failure
    return read_samples([feed for feed, _ in cases], runner.inputs)


def timed(runners: Sequence[Runner], samples: Sequence[Feed], seconds: float) -> list[Time]:
    feeds = list(samples[:: -(-len(samples) // _TIMED_SAMPLES)])
    timings = time_interleaved([runner.call for runner in runners], feeds, seconds)
    return [
        Time(runner.name, timing.seconds, timing.interval, runner.simulated)
        for runner, timing in zip(runners, timings, strict=True)
    ]


def bench(
    paths: Sequence[Path],
    samples: Path | None,
    shapes: Mapping[str, Sequence[int]],
    targets: TargetNames | None,
    threads: int | None,
    seconds: float,
) -> list[Time]:
    """Each plan, and each model on each target, on the same feeds."""
    if targets is not None and all(map(_is_plan, paths)):
        default_registry().select(targets)  # A misspelt name is an error even where it has no effect.
    runners = [runner for path in paths for runner in _runners(path, threads, targets)]
    _require_same_inputs(runners)
    return timed(runners, samples_for(runners[0], samples, shapes), seconds)


def budget_for(
    runner: Runner, max_error: MaxError | None, metric: str | None, aggregate: str | None
) -> tuple[Budget, bool]:
    """The budget to judge by, and whether it binds. A plan's own holds as long as its metric does."""
    own = runner.budget if runner.budget and runner.budget.metric != CUSTOM_METRIC else None
    metric = (metric or (own.metric if own else error.DEFAULT_METRIC)).lower()
    aggregate = (aggregate or (own.aggregate if own and own.metric == metric else "rms")).lower()
    if max_error is None and own and (own.metric, own.aggregate) == (metric, aggregate):
        max_error = {EVERY_OUTPUT: own.max_error, **own.outputs}
    rounding = error.ROUNDING["float32"]
    return make_budget(
        rounding if max_error is None else max_error, metric, aggregate, runner.outputs, rounding
    ), max_error is not None


def _require_same_outputs(first: Runner, second: Runner) -> None:
    if sorted(first.outputs) == sorted(second.outputs):
        return
    message = f"The outputs differ: {first.name} has {first.outputs}, and {second.name} has {second.outputs}."
    if embedding.OUTPUT in set(first.outputs) ^ set(second.outputs):
        message += (
            " Only one of them has pooling. As the original, give a plan tuned with the same --pool and"
            " --normalize and no budget."
        )
    raise InputError(message)


def judged(first: Runner, second: Runner, budget: Budget, feeds: Iterable[Feed]) -> tuple[Verdict, Budget]:
    """The error of `second`, and the budget as it was applied.

    A plan tuned with a mask promises nothing at masked positions, whatever the metric.
    """
    mask = next((each.budget.mask for each in (second, first) if each.budget and each.budget.mask), None)
    judge = Judge(msgspec.structs.replace(budget, mask=mask), first.outputs, error.find_metric(budget.metric))
    if mask is not None:
        judge = dataclasses.replace(judge, of_interest=ignoring_masked(first.model, mask))
    judge, errors = judge.dequantizing(ports(first.model.graph.outputs)), []
    for feed in feeds:
        outputs = dict(zip(second.outputs, second.call(feed), strict=True))
        errors.append(judge.compare(feed, first.call(feed), [outputs[name] for name in first.outputs]))
    return judge.verdict(errors, margin=False), judge.budget


def compare(
    original: Path,
    other: Path,
    samples: Path | None,
    shapes: Mapping[str, Sequence[int]],
    max_error: MaxError | None,
    metric: str | None,
    aggregate: str | None,
    threads: int | None,
    seconds: float,
) -> Comparison:
    """The error of `other` against `original`, which runs unoptimized if it is a model, and their times."""
    (second,) = _runners(other, threads)
    if _is_plan(original):
        first = reference = _pinned_runner(original, threads)
    else:
        model = read_model(original)
        for name, node in random_outputs(model).items():
            raise InputError(
                f"The output {name!r} depends on random numbers that cannot be repeated, at {node.name!r}, "
                "so it cannot be compared. Make the noise an input of the model."
            )
        if second.pooling and second.budget and model.graph.outputs[0].name != embedding.OUTPUT:
            embedding.add_pooling(model, second.pooling.pool, second.pooling.normalize, second.budget.mask)
        dialect = dialect_of(model)
        first = _model_runner(original, model, dialect.reference_target, threads, {})
        reference = _model_runner(
            original, model, dialect.reference_target, threads, dialect.reference_options()
        )
    _require_same_inputs([first, second])
    _require_same_outputs(first, second)
    budget, binds = budget_for(second, max_error, metric, aggregate)
    feeds = samples_for(second, samples, shapes)
    verdict, budget = judged(reference, second, budget, feeds)
    limits = {name: budget.outputs.get(name, budget.max_error) for name in first.outputs}
    budgeted = [name for name, limit in limits.items() if limit > error.ROUNDING["float32"]]
    require_telling(first.outputs, map(reference.call, feeds), budgeted)
    # Made-up inputs say nothing about a lossy plan's budget.
    binds = binds and (samples is not None or max_error is not None)
    return Comparison(
        timed([first, second], feeds, seconds), verdict, budget, verdict.load <= 1 if binds else None
    )
