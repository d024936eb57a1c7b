"""Time plans and models in turns, and compare their outputs."""

import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.engines import cpu, ort
from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError, InputError
from graphfit.formats import read_model, write_model
from graphfit.formats.samples import Samples, read_samples
from graphfit.graph.inputs import runnable_feeds
from graphfit.graph.pieces import with_input_shapes
from graphfit.graph.ports import ports
from graphfit.measure import error
from graphfit.measure.budget import CUSTOM_METRIC, EVERY_OUTPUT, Judge, MaxError, Verdict, make_budget
from graphfit.measure.timing import time_interleaved
from graphfit.plan.executor import compile_stage, route_call
from graphfit.plan.feeds import require_shapes
from graphfit.plan.folder import MANIFEST
from graphfit.plan.schema import Budget, Port, Route, Stage
from graphfit.plan.session import load
from graphfit.targets.registry import DEFAULT_CPU, TargetNames, default_registry

_TIMED_SAMPLES = 8


class Runner(NamedTuple):
    name: str
    call: Call
    inputs: list[Port]
    outputs: list[str]
    budget: Budget | None = None
    shapes: Mapping[str, Sequence[int | None]] = {}  # That it was tuned for.


class Time(msgspec.Struct):
    name: str
    seconds: float
    interval: tuple[float, float]


class Comparison(msgspec.Struct):
    times: list[Time]
    verdict: Verdict
    budget: Budget
    within_budget: bool | None  # None where there is no budget to hold it to.


def _is_plan(path: Path) -> bool:
    return path.is_dir() or path.name == MANIFEST


def _model_runner(path: Path, target: str, threads: int | None, options: dict[str, str]) -> Runner:
    model = read_model(path)
    inputs, outputs = ports(model.graph.inputs), [str(value.name) for value in model.graph.outputs]
    names, count = [port.name for port in inputs], min(threads or cpu.usable_threads(), cpu.usable_threads())
    stage = Stage(target, names, outputs, "model.onnx", threads=count, options=options)
    with tempfile.TemporaryDirectory(prefix="graphfit-", ignore_cleanup_errors=True) as folder:
        write_model(model, Path(folder) / "model.onnx")  # The engine gets only what the reader has checked.
        compiled = compile_stage(stage, Path(folder), count, shares_cores=False)
    return Runner(
        f"{path} on {target}", route_call(Route([stage]), [compiled], names, outputs), inputs, outputs
    )


def open_runner(path: Path, threads: int | None, target: str = DEFAULT_CPU) -> Runner:
    """A plan, or a model in float32 on `target`."""
    if not _is_plan(path):
        return _model_runner(path, target, threads, {})
    session = load(path, threads)
    manifest, call = session.plan.manifest, functools.partial(session.run, None)
    outputs = [port.name for port in manifest.outputs]
    return Runner(
        str(path), call, manifest.inputs, outputs, manifest.budget, session.variant.routes[0].guard.shapes
    )


def _samples(runner: Runner, source: Path | None, shapes: Mapping[str, Sequence[int]]) -> Samples:
    if source is not None:
        return read_samples(source, runner.inputs)
    require_shapes(shapes, runner.inputs)
    required = [port for port in runner.inputs if not port.optional]
    values = [ir.val(p.name, ir.DataType.from_numpy(np.dtype(p.dtype)), p.shape) for p in required]
    model = ir.Model(ir.Graph(values, [], nodes=[]), ir_version=10)
    try:
        cases = runnable_feeds(with_input_shapes(model, {**runner.shapes, **shapes}), runner.call)
    except EngineError as failure:
        raise InputError(
            f"{runner.name} does not run on made-up inputs. {failure}. Give --samples."
        ) from failure
    return read_samples([feed for feed, _ in cases], runner.inputs)


def _time(runners: Sequence[Runner], samples: Sequence[Feed], seconds: float) -> list[Time]:
    feeds = list(samples[:: -(-len(samples) // _TIMED_SAMPLES)])
    timings = time_interleaved([runner.call for runner in runners], feeds, seconds)
    return [
        Time(runner.name, timing.seconds, timing.interval)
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
    names = [target.name for target in default_registry().select(targets)]
    runners = [
        open_runner(path, threads, name)
        for path in paths
        for name in (names[:1] if _is_plan(path) else names)
    ]
    return _time(runners, _samples(runners[0], samples, shapes), seconds)


def _budget(
    runner: Runner, max_error: MaxError | None, metric: str | None, aggregate: str | None
) -> tuple[Budget, bool]:
    """The budget to judge by, and whether it binds. A plan's own holds as long as its metric does."""
    own = runner.budget if runner.budget and runner.budget.metric != CUSTOM_METRIC else None
    metric = metric or (own.metric if own else error.DEFAULT_METRIC)
    aggregate = aggregate or (own.aggregate if own and own.metric == metric else "rms")
    if max_error is None and own and (own.metric, own.aggregate) == (metric, aggregate):
        max_error = {EVERY_OUTPUT: own.max_error, **own.outputs}
    rounding = error.ROUNDING["float32"]
    return make_budget(
        rounding if max_error is None else max_error, metric, aggregate, runner.outputs, rounding
    ), max_error is not None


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
    """The error of `other` against `original`, which runs unoptimized if it is a model, and both their times."""
    first, second = open_runner(original, threads), open_runner(other, threads)
    if sorted(first.outputs) != sorted(second.outputs):
        raise InputError(
            f"The outputs differ: {original} has {first.outputs}, and {other} has {second.outputs}."
        )
    reference = (
        first if _is_plan(original) else _model_runner(original, DEFAULT_CPU, threads, ort.UNOPTIMIZED)
    )
    budget, binds = _budget(second, max_error, metric, aggregate)
    judge, feeds = (
        Judge(budget, first.outputs, error.find_metric(budget.metric)),
        _samples(second, samples, shapes),
    )
    errors = []
    for feed in feeds:
        outputs = dict(zip(second.outputs, second.call(feed), strict=True))
        errors.append(judge.compare(feed, reference.call(feed), [outputs[name] for name in first.outputs]))
    verdict = judge.verdict(errors, margin=False)
    # Made-up inputs say nothing about a lossy plan's budget.
    binds = binds and (samples is not None or max_error is not None)
    return Comparison(
        _time([first, second], feeds, seconds), verdict, budget, verdict.load <= 1 if binds else None
    )
