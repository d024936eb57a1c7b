"""Passes that change results. Each works on a copy, which is kept only if it stays within the budget."""

import logging
import math
from collections.abc import Sequence

import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.errors import EngineError, InputError
from graphfit.formats import dialect_of, read_model
from graphfit.formats.samples import Samples
from graphfit.measure import error as metrics
from graphfit.measure.copies import apart_from, digest_of
from graphfit.passes.registry import Pass
from graphfit.pipeline.checkable import require_checkable, require_telling
from graphfit.pipeline.replay import Replay
from graphfit.pipeline.result import Optimized, Rollback
from graphfit.pipeline.schedule import Dump, Schedule
from graphfit.pipeline.verify import run_sample
from graphfit.rewrite.rewriter import Job

_MIN_SAMPLES = 4


class Budget:
    """Half of the samples are for the passes to try things on. The other half confirm what they made."""

    def __init__(
        self, original: ir.Model, samples: Samples, max_error: float, distance: metrics.Distance
    ) -> None:
        distinct = sorted({digest_of(feed): index for index, feed in enumerate(samples)}.values())
        if len(distinct) < _MIN_SAMPLES:
            raise InputError(f"A lossy pass needs at least {_MIN_SAMPLES} distinct samples, and better 32.")
        [trial] = apart_from(distinct[1::2], [distinct[0::2]], samples)
        self._trial, self._confirming = samples.take(trial), samples.take(distinct[1::2])
        require_checkable(original, "leave out the lossy passes")
        try:
            self._run_original = dialect_of(original).runner(original)
        except EngineError as error:
            raise InputError(
                f"The model cannot be run here ({error}), so no error budget can be checked. "
                "Leave out the lossy passes."
            ) from error
        names = [str(value.name) for value in original.graph.outputs]
        require_telling(names, (run_sample(self._run_original, feed) for feed in self._confirming))
        self._max_error, self._distance = max_error, distance

    def apply(self, lossy: Pass, result: Optimized, targets: Sequence[object], dump: Dump | None) -> None:
        def script(schedule: Schedule) -> None:
            if schedule.run(lossy):
                schedule.clean_up()
                schedule.once("last")

        report = result.report
        job = Job(targets, report.references, self._trial, self._max_error, self._trial_error)
        replay = Replay(lambda: read_model(result.model), script, result.toggles, job)
        schedule = replay.run()
        report.rolled_back += replay.rolled_back
        record = next((each for each in schedule.records() if each.name == lossy.name), None)
        if record is None or not record.applied:
            report.passes += filter(None, [record])
            return
        try:
            errors = self._errors(schedule.rw.model, self._confirming)
            bound = metrics.error_bound(errors, self._distance)
            fault = f"its error on new samples may reach {bound:.3g}, over the budget of {self._max_error:g}"
        except EngineError as error:
            bound, fault = math.inf, f"its result does not run ({error})"
        if bound > self._max_error:
            report.rolled_back.append(Rollback(lossy.name, None, None, fault))
            logging.getLogger("graphfit").warning("%s", report.rolled_back[-1])
            return
        result.model, report.nodes_after = schedule.rw.model, len(schedule.rw.nodes())
        record.node_change = report.nodes_after - schedule.nodes_before
        report.passes.append(record)
        report.lossy_error = metrics.overall_error(errors, self._distance)
        if dump is not None:
            dump.write(schedule.rw, lossy.name)

    def _trial_error(self, model: ir.Model) -> float:
        try:
            return metrics.error_bound(self._errors(model, self._trial), self._distance)
        except EngineError:
            return math.inf

    def _errors(self, model: ir.Model, samples: Sequence[Feed]) -> list[list[float]]:
        run = dialect_of(model).runner(model)
        return [
            metrics.sample_errors(run_sample(self._run_original, feed), run(feed), self._distance)
            for feed in samples
        ]
