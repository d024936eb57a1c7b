"""Close calls go to an exact plan.

A classifier's error sits in the few inputs that it is unsure about, and those show in its output: a row of
logits or probabilities is then short. Running only them again exactly lets all others take a cheaper path.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import EngineError
from graphfit.measure.budget import Verdict
from graphfit.measure.clock import Clock
from graphfit.measure.error import typical
from graphfit.passes.forms import Form
from graphfit.plan.executor import shortest_row
from graphfit.tuning.candidate import Candidate, Referring, Trial
from graphfit.tuning.finishing import finished_exact
from graphfit.tuning.referee import Referee
from graphfit.tuning.traffic import evenly_spaced

_TIMED_FEEDS = 32
_SHARES = np.array([1, 2, 3, 4, 6, 8]) / _TIMED_FEEDS  # Of the calls.
_HEAVY_TAIL = 1.5
_WORTH_IT = 0.5  # What must be left of the error, at most.
_CAUTION = 0.8  # After a miss, a hope that refers no more calls must have this much less error.
_MAX_ATTEMPTS = 6
_WORTH_TRYING = 0.97  # The estimated share of the incumbent's time.
_IN_RESERVE = 1.15  # Hopes this much slower than the best are kept, in case that one fails.
_TELLING_SHARE = 0.09  # Below it, noise hides what a referral costs.


class _Hope(NamedTuple):
    candidate: Candidate  # Without the rule.
    alone: float  # The seconds that it takes so.
    rule: Referring
    error: float  # Estimated.

    def seconds(self, each_referral: float) -> float:
        return self.alone + self.rule.share * each_referral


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

    def _timing_feeds(self) -> Sequence[Feed]:
        """Close calls have their true share among these."""
        picks = evenly_spaced(sorted(self.norms, key=self.norms.__getitem__), _TIMED_FEEDS)
        return [self.referee.lab.samples[sample] for sample in sorted(picks)]

    def _promising(self, trial: Trial) -> dict[Referring, float]:
        """The rules under which its errors would have kept the budget, each with the error that it leaves."""
        referee = self.referee
        parts = referee.parts.search, referee.parts.calibration
        known = referee.errors_on(trial, list(self.norms))

        def verdict(rule: Referring, part: Sequence[int]) -> Verdict:
            is_close = {sample: self.norms[sample] < rule.min_norm for sample in part}
            errors = [[np.where(is_close[s], 0, rows) for rows in known[s]] for s in part]
            return referee.judge.verdict(errors)

        return {
            rule: verdict(rule, list(known)).error
            for rule in self.rules()
            if known and all(verdict(rule, part).load <= 1 for part in parts)
        }

    def _hopes(self, ladder: Iterable[tuple[float, Candidate]], clock: Clock) -> list[_Hope]:
        referee, hopes, referral = self.referee, list[_Hope](), self.authority.rank()
        for seconds, candidate in ladder:
            worth_it = min([referee.best.rank(), *(_IN_RESERVE * each.seconds(referral) for each in hopes)])
            if clock.left < 0 or seconds + _SHARES[0] * referral > worth_it:
                break
            [trial] = referee.race([candidate])
            if trial.rank() + _SHARES[0] * referral < worth_it:
                hopes += (_Hope(candidate, trial.rank(), *each) for each in self._promising(trial).items())
        return hopes

    def _timed_together(self, hopes: list[_Hope]) -> list[_Hope]:
        """The machine's load changes how much int8 gains, so times from different moments rank them badly."""
        trials = [self.referee.trials[each] for each in dict.fromkeys(hope.candidate for hope in hopes)]
        try:
            *timings, exact = self.referee.timings([*trials, self.authority])
        except EngineError:  # Each ran by itself, so they lack the memory to run together.
            return hopes
        seconds = {
            trial.candidate: self.authority.rank() / timing.speedup_over(exact)
            for trial, timing in zip(trials, timings, strict=True)
        }
        return [hope._replace(alone=seconds[hope.candidate]) for hope in hopes]

    def try_on(self, ladder: Iterable[tuple[float, Candidate]], clock: Clock) -> None:
        """`ladder` has candidates that may be faster than the budget allows, by their expected time."""
        referee, hopes = self.referee, self._hopes(ladder, clock)
        referee.feeds = self._timing_feeds()
        hopes = self._timed_together(hopes) if hopes else []
        # Trials show what a referral really costs: close calls may be large, and they evict cached weights.
        each_referral = self.authority.rank()
        for _ in range(_MAX_ATTEMPTS):
            hope = min(hopes, key=lambda each: each.seconds(each_referral), default=None)
            if hope is None or hope.seconds(each_referral) > _WORTH_TRYING * referee.best.rank():
                return
            trial = referee.attempt(dataclasses.replace(hope.candidate, referring=hope.rule))
            hopes.remove(hope)
            if trial.failure is None and hope.rule.share >= _TELLING_SHARE:
                each_referral = max(self.authority.rank(), (trial.rank() - hope.alone) / hope.rule.share)
            if trial.load > 1:
                enough = _CAUTION * hope.error
                hopes = [each for each in hopes if each.rule.share > hope.rule.share or each.error < enough]


def _share_left(referee: Referee, trial: Trial, output: int, norms: dict[int, float]) -> float:
    """Of its error, under the widest rule."""
    threshold, known = np.quantile([*norms.values()], _SHARES[-1]), referee.entry(trial.candidate).errors
    errors = {s: typical(known[s][output], referee.judge.distance) for s in norms if s in known}
    if not np.isfinite([*errors.values()]).all():
        return math.inf
    kept = [error * (norms[sample] >= threshold) for sample, error in errors.items()]
    return float(typical(kept) / max(typical([*errors.values()]), 1e-30))


def close_calls(referee: Referee, ground: Candidate, forms: Sequence[Form]) -> CloseCalls | None:
    """None, unless the candidates that missed the budget did so on a few samples with short rows."""
    missed = [
        t
        for t in referee.trials.values()
        if t.verdict and 1 < t.load < math.inf and t.verdict.bound > _HEAVY_TAIL * t.verdict.error
    ]
    if not missed or missed[0].verdict is None:
        return None
    name = missed[0].verdict.output
    output, samples = referee.judge.outputs.index(name), referee.parts.calibration + referee.parts.search
    first = referee.lab.original_outputs(samples[0])[output]
    if not (isinstance(first, np.ndarray) and first.dtype.kind == "f" and first.ndim):
        return None
    norms = {sample: shortest_row(referee.lab.original_outputs(sample)[output]) for sample in samples}
    is_worth_it = np.isfinite([*norms.values()]).all() and any(
        _share_left(referee, trial, output, norms) <= _WORTH_IT for trial in missed
    )
    exact = [
        trial
        for trial in referee.trials.values()
        if trial.candidate.is_exact and trial.rank() < math.inf and trial.candidate.settings.rows is None
        if trial.candidate.settings.shapes in ((), ground.settings.shapes)
    ]
    authority = finished_exact(referee, exact, forms) if is_worth_it else None
    return CloseCalls(referee, name, norms, authority) if authority else None
