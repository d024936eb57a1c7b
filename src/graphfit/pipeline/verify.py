"""Compares forms of a model with the original, by running them."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError, InputError
from graphfit.formats import dialect_of
from graphfit.graph.inputs import runnable_feeds
from graphfit.measure import error as metrics
from graphfit.measure.worker import Worker
from graphfit.pipeline.checkable import Checkability, blank_outputs, random_outputs
from graphfit.pipeline.isolated import IsolatedRunner
from graphfit.pipeline.result import Verification

LOOP_SECONDS = 10.0  # How long a model with a loop may take on one made-up input.
_MAX_SAMPLES = 8  # A wrong rule shows on the first; more would only slow a bisection down.


class Verifier:
    """Holds the original's outputs on a few feeds."""

    def __init__(
        self, original: ir.Model, samples: Sequence[Feed] | None, seed: int, worker: Worker | None = None
    ) -> None:
        """Models run in `worker`, if there is one. Raises EngineError if the original cannot be run."""
        self._worker, checkability = worker, Checkability(original)
        if checkability.obstacle:
            raise EngineError(checkability.obstacle)
        run = self._runner(original, LOOP_SECONDS if samples is None else None)
        start = time.perf_counter()
        if samples is None:
            self._cases = runnable_feeds(original, run, seed)
        else:
            chosen = itertools.islice(samples[:: math.ceil(len(samples) / _MAX_SAMPLES)], _MAX_SAMPLES)
            self._cases = [(feed, run_sample(run, feed)) for feed in chosen]
        self._patience = LOOP_SECONDS + 10 * (time.perf_counter() - start)
        self._source = "generated inputs" if samples is None else "samples"
        self._names = [str(value.name) for value in original.graph.outputs]
        self._random = set(random_outputs(original))
        self._blank = set(blank_outputs(self._names, (outputs for _, outputs in self._cases))) - self._random
        self._tolerance = checkability.rounding

    def _runner(self, model: ir.Model, loop_seconds: float | None) -> Call:
        if self._worker is None:
            return dialect_of(model).runner(model, loop_seconds)
        return IsolatedRunner(self._worker, model, loop_seconds)

    def check(self, model: ir.Model) -> Verification | str:
        """The verdict if `model` matches, or else what is wrong with it."""
        if [value.name for value in model.graph.outputs] != self._names:
            return "it changes the model's outputs"
        worst = 0.0
        try:
            run = self._runner(model, self._patience)
            for feed, expected in self._cases:
                for name, want, got in zip(self._names, expected, run(feed), strict=True):
                    error = (
                        metrics.output_error(want, got)
                        if name not in self._random
                        else _kind_error(want, got)
                    )
                    if error > (self._tolerance if _holds_floats(want) else 0):
                        return f"it changes the output {name!r} (error {error:.2g})"
                    worst = max(worst, error)
        except EngineError as error:
            return f"its result does not run ({error})"
        detail = f"ran against the original on {len(self._cases)} {self._source}"
        if self._random:
            detail += f"; {len(self._random)} random outputs were checked for their type only"
        if self._blank:
            detail += f"; {len(self._blank)} outputs were empty or not finite on all of them"
        if (self._random | self._blank).issuperset(self._names):
            return Verification("not verified", f"no output could be compared: {detail}")
        return Verification("verified", detail, worst, self._tolerance)


def run_sample(run: Call, feed: Feed) -> list[Any]:
    try:
        return run(feed)
    except EngineError as error:
        raise InputError(f"The model fails on one of the samples ({error}). Check the samples.") from error


def _kind_error(want: Any, got: Any) -> float:
    same = [(type(each), getattr(each, "dtype", None), getattr(each, "ndim", None)) for each in (want, got)]
    return 0.0 if same[0] == same[1] else math.inf


def _holds_floats(output: Any) -> bool:
    return not isinstance(output, np.ndarray) or output.dtype.kind not in "biuOSU"
