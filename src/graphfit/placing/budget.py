"""Spend an error budget: solve under an estimated allowance, measure the real error, and correct it."""

import logging
import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphfit.engines.contract import Call
from graphfit.errors import EngineError, InputError
from graphfit.formats import dialect_of
from graphfit.measure.budget import Judge, Verdict
from graphfit.measure.worker import Worker
from graphfit.pipeline.checkable import require_checkable, require_telling
from graphfit.pipeline.isolated import IsolatedRunner
from graphfit.pipeline.verify import run_sample
from graphfit.placement.solve import Solution
from graphfit.placing.calibration import Calibration, calibrate, quantizes, rounding_noise, working_on_sizes
from graphfit.placing.choices import Chooser, Targets
from graphfit.placing.study import Original, Study
from graphfit.report.summary import spell_error

_log = logging.getLogger("graphfit")
_MAX_TRIALS = 6
_MAX_CALIBRATION = 32
_CLOSE_ENOUGH = 1.3  # The ratio of two allowances between which there is little left to gain.


class Budget:
    def __init__(self, original: Original, judge: Judge, seed: int, worker: Worker | None) -> None:
        if not (original.samples and original.traffic):
            raise InputError("An error budget needs real inputs to be measured on. Give them with --samples.")
        require_checkable(original.model, "leave out --max-error")
        self._judge, self._samples, self._parts = judge, original.samples, original.traffic.split(seed)
        self._worker = worker
        run = self._runner(original.model)
        judged = (*self._parts.search, *self._parts.confirmation)
        self._expected = {index: run_sample(run, self._samples[index]) for index in judged}
        require_telling(judge.outputs, (self._expected[index] for index in self._parts.confirmation))

    def _runner(self, model: ir.Model) -> Call:
        return IsolatedRunner(self._worker, model) if self._worker else dialect_of(model).runner(model)

    def calibrate(self, study: Study, targets: Targets) -> Calibration:
        """For the float units that some target would run in eight bits."""
        chooser, kept = Chooser(study, targets.competing), working_on_sizes(study.rw)
        units = {
            index: unit
            for index, unit in enumerate(study.units)
            if unit.node not in kept and any(quantizes(unit, each) for each in chooser.of(unit, lossy=True))
        }
        feeds = self._samples.take(self._parts.calibration[:_MAX_CALIBRATION])
        reaches = calibrate(study.rw, (unit.node for unit in units.values()), feeds, {})
        noise = {index: rounding_noise(study.rw, unit, reaches) for index, unit in units.items()}
        return Calibration(feeds, reaches, noise)

    def _verdict(self, model: ir.Model, samples: Sequence[int]) -> Verdict | None:
        try:
            run, feeds = self._runner(model), zip(samples, self._samples.take(samples), strict=True)
            return self._judge.verdict([self._judge.compare(x, self._expected[i], run(x)) for i, x in feeds])
        except EngineError as failure:
            _log.warning("A placement does not run (%s)", failure)
            return None

    def _trial(self, model: ir.Model) -> Verdict | None:
        """Only what passes on the search samples is shown the confirming ones."""
        verdict = self._verdict(model, self._parts.search)
        if verdict and verdict.load <= 1:
            verdict = self._verdict(model, self._parts.confirmation)
        if verdict:
            spelled = spell_error(verdict.error), spell_error(verdict.bound)
            _log.info("Tried a placement: error %s, and %s with its margin", *spelled)
        return verdict

    def spend(
        self, solve: Callable[[float], Solution | None], build: Callable[[Solution], ir.Model]
    ) -> tuple[Solution, Verdict] | None:
        """The cheapest inexact placement found that keeps the budget, with its confirmed error."""
        best, allowance, enough, too_much = None, math.inf, 0.0, math.inf
        for _ in range(_MAX_TRIALS):
            solution = solve(allowance)
            estimate = solution.cost.squared_error if solution else 0
            if solution is None or estimate <= enough:
                enough = allowance  # Nothing new fits into it.
            elif (verdict := self._trial(build(solution))) and verdict.load <= 1:
                best, enough = (solution, verdict), allowance
            else:
                share = (0.9 / verdict.load) ** 2 if verdict else 0
                too_much, allowance = estimate, estimate * min(max(share, 1e-3), 0.7)
            if too_much <= _CLOSE_ENOUGH * enough:
                break
            allowance = math.sqrt(enough * too_much) if enough else allowance
        return best
