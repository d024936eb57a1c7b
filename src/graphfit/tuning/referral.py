"""Close calls go to an exact plan.

A classifier's error sits in the few inputs that it is unsure about, and those show in its output: a row of
logits or probabilities is then short. Running only them again exactly lets all others take a cheaper path.
"""

import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.measure.clock import Clock
from graphfit.measure.error import typical
from graphfit.plan.executor import shortest_row
from graphfit.tuning.candidate import Candidate, Referring, Trial
from graphfit.tuning.referee import Referee
from graphfit.tuning.traffic import evenly_spaced

_log = logging.getLogger("graphfit")
_TIMED_FEEDS = 32
_SHARES = np.array([1, 2, 3, 4, 6, 8]) / _TIMED_FEEDS  # Of the calls.
_HEAVY_TAIL = 1.5
_WORTH_IT = 0.5  # What must be left of the error, at most.
_CAUTION = 0.8  # After a miss, a hope that refers no more calls must use this much less of the budget.
_MAX_MISSES = 6


class _Hope(NamedTuple):
    seconds: float  # Estimated, as is the load.
    load: float
    rule: Referring
    candidate: Candidate


@dataclasses.dataclass(frozen=True)
class CloseCalls:
    referee: Referee
    output: str
    norms: dict[int, float]  # By sample: the original's shortest row.
    authority: Trial

    def rules(self) -> list[Referring]:
        thresholds = np.quantile([*self.norms.values()], _SHARES)
        return [
            Referring(self.output, float(threshold), float(share), self.authority.candidate)
            for share, threshold in zip(_SHARES, thresholds, strict=True)
        ]

    def share_left(self, trial: Trial) -> float:
        """Of its error, under the widest rule."""
        referee, threshold = self.referee, self.rules()[-1].min_norm
        known, output = referee.entry(trial.candidate).errors, referee.judge.outputs.index(self.output)
        errors = {s: typical(known[s][output], referee.judge.distance) for s in self.norms if s in known}
        kept = [error * (self.norms[sample] >= threshold) for sample, error in errors.items()]
        return float(typical(kept) / max(typical([*errors.values()]), 1e-30))

    def _timing_feeds(self) -> Sequence[Feed]:
        """Close calls have their true share among these."""
        picks = evenly_spaced(sorted(self.norms, key=self.norms.__getitem__), _TIMED_FEEDS)
        return [self.referee.lab.samples[sample] for sample in sorted(picks)]

    def _promising(self, trial: Trial) -> dict[Referring, float]:
        """The rules under which its errors would have kept the budget, each with the share of it used."""
        referee = self.referee
        parts = referee.parts.search, referee.parts.calibration
        known = referee.errors_on(trial, list(self.norms))

        def load(rule: Referring, part: Sequence[int]) -> float:
            is_close = {sample: self.norms[sample] < rule.min_norm for sample in part}
            errors = [[np.where(is_close[s], 0, rows) for rows in known[s]] for s in part]
            return referee.judge.verdict(errors).load

        loads = {rule: max(load(rule, part) for part in parts) for rule in self.rules() if known}
        return {rule: each for rule, each in loads.items() if each <= 1}

    def try_on(self, ladder: Iterable[Candidate], clock: Clock) -> None:
        """`ladder` holds ever slower and more accurate candidates."""
        _log.info("The error sits in a few close calls: trying plans that run those again exactly")
        referee, exact_seconds = self.referee, self.authority.rank()
        hopes: list[_Hope] = []
        for candidate in ladder:
            [trial] = referee.race([candidate])
            if trial.failure:
                continue
            if clock.left < 0 or trial.rank() + _SHARES[0] * exact_seconds > referee.best.rank():
                break
            hopes += [
                _Hope(trial.rank() + rule.share * exact_seconds, load, rule, candidate)
                for rule, load in self._promising(trial).items()
            ]
        referee.feeds = self._timing_feeds()
        missed: list[_Hope] = []
        for hope in sorted(hopes, key=lambda each: each.seconds):
            if hope.seconds > referee.best.rank() or len(missed) == _MAX_MISSES:
                break
            if any(hope.rule.share <= m.rule.share and hope.load > _CAUTION * m.load for m in missed):
                continue
            if referee.attempt(dataclasses.replace(hope.candidate, referring=hope.rule)).load <= 1:
                break
            missed.append(hope)


def close_calls(referee: Referee, ground: Candidate) -> CloseCalls | None:
    """None, unless the candidates that missed the budget did so on a few samples with short rows."""
    trials = list(referee.trials.values())
    missed = [
        t
        for t in trials
        if t.verdict and 1 < t.load < math.inf and t.verdict.bound > _HEAVY_TAIL * t.verdict.error
    ]
    if not missed or missed[0].verdict is None:
        return None
    exact = [
        trial
        for trial in trials
        if trial.candidate.is_exact and trial.rank() < math.inf and trial.candidate.settings.rows is None
        if trial.candidate.settings.shapes in ((), ground.settings.shapes)
    ]
    authority = next((trial for trial in sorted(exact, key=Trial.rank) if referee.verify_exact(trial)), None)
    name = missed[0].verdict.output
    output, samples = referee.judge.outputs.index(name), referee.parts.calibration + referee.parts.search
    first = referee.lab.original_outputs(samples[0])[output]
    if authority is None or not (isinstance(first, np.ndarray) and first.dtype.kind == "f" and first.ndim):
        return None
    norms = {sample: shortest_row(referee.lab.original_outputs(sample)[output]) for sample in samples}
    found = CloseCalls(referee, name, norms, authority)
    is_worth_it = np.isfinite([*norms.values()]).all() and min(map(found.share_left, missed)) <= _WORTH_IT
    return found if is_worth_it else None
