"""The user's wishes for one search, checked before any long work."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.engines import cpu
from graphfit.errors import EngineError, InputError
from graphfit.formats import ModelSource, dialect_of, read_model
from graphfit.formats.digest import digest
from graphfit.formats.samples import SampleSource, read_samples
from graphfit.graph.dialect import Dialect
from graphfit.graph.inputs import runnable_feeds
from graphfit.graph.pieces import with_input_shapes
from graphfit.graph.ports import ports
from graphfit.measure import error
from graphfit.measure.budget import Judge, MaxError, make_budget
from graphfit.measure.worker import Worker
from graphfit.pipeline.checkable import Checkability, require_checkable
from graphfit.pipeline.isolated import IsolatedRunner
from graphfit.pipeline.toggles import PassNames, resolve_toggles
from graphfit.pipeline.verify import LOOP_SECONDS
from graphfit.plan.feeds import require_shapes
from graphfit.plan.schema import Budget
from graphfit.targets.contract import EngineTarget
from graphfit.targets.registry import TargetNames, default_registry
from graphfit.tuning.embedding import add_pooling
from graphfit.tuning.rows import ignoring_masked
from graphfit.tuning.traffic import Traffic

DEFAULT_TIME_LIMIT = 300.0
REPORT_BYTES = 50_000  # Room for plan.json and report.html.
OBJECTIVES = ("latency", "throughput")


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `tune`."""

    samples: SampleSource | None = None
    max_error: MaxError | None = None
    metric: str | error.Distance = error.DEFAULT_METRIC
    min_cosine: float | None = None
    aggregate: str = "rms"
    mask: str | None = None
    pool: Literal["mean", "cls"] | None = None
    normalize: bool = False
    targets: TargetNames | None = None
    threads: int | None = None
    objective: str = "latency"
    time_limit: float = DEFAULT_TIME_LIMIT
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    seed: int = 0
    max_size: float | None = None
    single_stage: bool = False
    exportable_to: str | None = None
    baseline: ModelSource | None = None
    enable: PassNames = ()
    disable: PassNames = ()
    plugins: bool = True
    cache: bool = True


def _check_numbers(options: Options) -> None:
    for name in ("threads", "time_limit", "max_size"):
        value = getattr(options, name)
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"--{name.replace('_', '-')} must be a positive number, not {value!r}.")
    if not isinstance(options.seed, int) or options.seed < 0:
        raise InputError(f"--seed must be a whole number from 0 up, not {options.seed!r}.")
    if options.objective not in OBJECTIVES:
        raise InputError(f"There is no objective named {options.objective!r}. Use {' or '.join(OBJECTIVES)}.")


def _wanted_budget(options: Options) -> tuple[MaxError | None, str | error.Distance]:
    if options.min_cosine is None:
        if options.max_error is None and (options.metric, options.aggregate) != (error.DEFAULT_METRIC, "rms"):
            error.find_metric(options.metric)
            raise InputError("--metric and --aggregate say how to read a budget. Give one with --max-error.")
        return options.max_error, options.metric
    if options.max_error is not None or options.metric not in (error.DEFAULT_METRIC, "cosine"):
        raise InputError("--min-cosine is a budget and a metric in one. Leave out --max-error and --metric.")
    if not 0 < options.min_cosine < 1:
        raise InputError(f"--min-cosine must lie between 0 and 1, such as 0.999, not {options.min_cosine!r}.")
    return round(1 - options.min_cosine, 15), "cosine"


def name_of(source: ModelSource) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else "model"


def judge_of(model: ir.Model, budget: Budget, metric: str | error.Distance) -> Judge:
    outputs = ports(model.graph.outputs)
    judge = Judge(budget, [port.name for port in outputs], error.find_metric(metric))
    judge = judge if budget.mask is None else replace(judge, of_interest=ignoring_masked(model, budget.mask))
    return judge.dequantizing(outputs)


def judge_for(
    model: ir.Model,
    max_error: MaxError | None,
    metric: str | error.Distance,
    aggregate: str = "rms",
    mask: str | None = None,
    rounding: float | None = None,
) -> Judge:
    """Without `max_error`, the budget is what float rounding may cost."""
    names = [str(value.name) for value in model.graph.outputs]
    rounding = rounding or Checkability(model).rounding
    budget = make_budget(rounding if max_error is None else max_error, metric, aggregate, names, rounding)
    return judge_of(model, msgspec.structs.replace(budget, mask=mask), metric)


class Request:
    def __init__(self, source: ModelSource, options: Options, worker: Worker | None = None) -> None:
        _check_numbers(options)
        max_error, metric = _wanted_budget(options)
        self.options, self.is_lossy = options, max_error is not None
        self.threads = min(int(options.threads or cpu.usable_threads()), cpu.usable_threads())
        self.max_bytes = (options.max_size or math.inf) * 1e6 - REPORT_BYTES  # For model files.
        self.model = read_model(source)
        self.dialect = dialect_of(self.model)
        self.targets = _engine_targets(options.targets, self.dialect)
        devices = [target.device for target in self.targets]
        self.toggles = resolve_toggles(
            enable=options.enable, disable=options.disable, plugins=options.plugins, devices=devices
        )
        if lossy := [each.name for each in self.toggles.on if each.lossy and each.when != "tune"]:
            raise InputError(
                f"The pass {lossy[0]!r} is for `optimize`. In `tune`, --max-error decides the precision."
            )
        self.notes: list[str] = []
        if (options.threads or 0) > self.threads:
            self.notes.append(f"This process may use only {self.threads} threads.")

        self.name = name_of(source)
        self.rounding = require_checkable(self.model, "use `graphfit optimize`")
        add_pooling(self.model, options.pool, options.normalize, options.mask)
        self.inputs, self.outputs = ports(self.model.graph.inputs), ports(self.model.graph.outputs)
        self.digest = digest(self.model)
        require_shapes(options.shapes, self.inputs)
        self.judge = judge_for(self.model, max_error, metric, options.aggregate, options.mask, self.rounding)
        if self.is_lossy and options.samples is None:
            raise InputError("An error budget needs real inputs to be measured on. Give them with --samples.")
        self.has_samples = options.samples is not None
        self._fed: set[str] = set()
        with contextlib.closing(Worker()) as spare:  # It starts only if it is called.
            feeds = self._made_up_feeds(worker or spare) if options.samples is None else options.samples
        self.samples = read_samples(feeds, self.inputs)
        self.traffic = Traffic(self.samples, self.inputs, options.shapes)
        self._fed = self.traffic.fed
        self.parts = self.traffic.split(options.seed) if self.is_lossy else None

    def frozen_model(self) -> tuple[ir.Model, list[str]]:
        """A copy in which the defaults that no sample overrides are constants, and their names."""
        model = self.model.clone()
        frozen = [
            value for value in model.graph.inputs if value.is_initializer() and value.name not in self._fed
        ]
        for value in frozen:
            model.graph.inputs.remove(value)
        return model, [str(value.name) for value in frozen]

    def _made_up_feeds(self, worker: Worker) -> list[Mapping[str, np.ndarray]]:
        """With the sizes asked for, and with others, on which the plan must be right too."""
        model, shapes, seed = self.frozen_model()[0], self.options.shapes, self.options.seed
        sized = with_input_shapes(model, shapes)
        try:
            run = IsolatedRunner(worker, model, LOOP_SECONDS)
            cases = runnable_feeds(sized, run, seed)
        except EngineError as failure:
            raise InputError(
                f"This model does not run on made-up inputs: {failure}. "
                "If the inputs are the cause, give real ones with --samples, or their sizes with --shape."
            ) from failure
        with contextlib.suppress(EngineError):
            cases += runnable_feeds(model, run, seed) if shapes else []
        if any(value.shape is None or value.shape.is_dynamic() for value in sized.graph.inputs):
            self.notes.append("Timed on made-up input sizes. Give --samples or --shape to tune for your own.")
        return [feed for feed, _ in cases]


def _engine_targets(names: TargetNames | None, dialect: Dialect) -> list[EngineTarget]:
    targets = default_registry().select(names, dialect)
    if others := [target.name for target in targets if not isinstance(target, EngineTarget)]:
        raise InputError(f"The target {others[0]!r} has no engine here to be timed on. Leave it out.")
    return [target for target in targets if isinstance(target, EngineTarget)]
