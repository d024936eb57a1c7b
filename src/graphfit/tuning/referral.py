"""Close calls go to an exact plan.

A classifier's error sits in the few inputs that it is unsure about, and those show in its output: a row of
logits or probabilities is then short. Running only them again exactly lets all others take a cheaper path.
"""

import logging
from collections.abc import Sequence

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.measure.error import typical
from graphfit.plan.executor import shortest_row
from graphfit.tuning.candidate import Candidate, Referring, Trial
from graphfit.tuning.referee import Referee
from graphfit.tuning.traffic import evenly_spaced

_log = logging.getLogger("graphfit")
_SHARES = (0.12, 0.25)  # Of the calls.
_HEAVY_TAIL = 1.5
_WORTH_IT = 0.5  # What must be left of the error, at most.
_TIMED_FEEDS = 16


def _errors_by_sample(referee: Referee, trial: Trial, output: int) -> dict[int, float]:
    known = referee.entry(trial.candidate).errors
    distance = referee.judge.distance
    return {s: float(typical(known[s][output], distance)) for s in referee.parts.search if s in known}


def referrals(referee: Referee, ground: Candidate) -> tuple[list[tuple[Referring, float]], Sequence[Feed]]:
    """The rules worth trying, each with the seconds that it is expected to add to a mean call.

    Also the feeds to time them on, among which close calls have their true share.
    """
    trials = list(referee.trials.values())
    missed = [
        t
        for t in trials
        if t.verdict and 1 < t.load < np.inf and t.verdict.bound > _HEAVY_TAIL * t.verdict.error
    ]
    if not missed or missed[0].verdict is None:
        return [], referee.feeds
    exact = [
        trial
        for trial in trials
        if trial.candidate.is_exact and trial.rank() < np.inf and trial.candidate.settings.rows is None
        if trial.candidate.settings.shapes in ((), ground.settings.shapes)
    ]
    authority = next((trial for trial in sorted(exact, key=Trial.rank) if referee.verify_exact(trial)), None)
    if authority is None:
        return [], referee.feeds
    name = missed[0].verdict.output
    output, samples = referee.judge.outputs.index(name), referee.parts.calibration + referee.parts.search
    first = referee.lab.original_outputs(samples[0])[output]
    if not (isinstance(first, np.ndarray) and first.dtype.kind == "f" and first.ndim):
        return [], referee.feeds
    norms = {sample: shortest_row(referee.lab.original_outputs(sample)[output]) for sample in samples}
    thresholds = np.quantile([*norms.values()], _SHARES)

    def share_left(trial: Trial) -> float:
        errors = _errors_by_sample(referee, trial, output)
        kept = [error * (norms[sample] >= thresholds[-1]) for sample, error in errors.items()]
        return float(typical(kept) / max(typical([*errors.values()]), 1e-30))

    if not np.isfinite(thresholds).all() or min(map(share_left, missed)) > _WORTH_IT:
        return [], referee.feeds
    _log.info("The error sits in a few close calls: trying plans that run those again exactly")
    picks = evenly_spaced(sorted(samples, key=norms.__getitem__), _TIMED_FEEDS)
    rules = [
        (Referring(name, float(threshold), share, authority.candidate), share * authority.rank())
        for share, threshold in zip(_SHARES, thresholds, strict=True)
    ]
    return rules, [referee.lab.samples[sample] for sample in sorted(picks)]
