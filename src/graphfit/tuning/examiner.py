"""Decides whether a candidate keeps the budget, from its errors on the real engines."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphfit.errors import EngineError
from graphfit.measure.budget import Judge, SampleErrors, Verdict
from graphfit.measure.error import overall_error, sample_errors
from graphfit.measure.lab import Lab
from graphfit.plan.exportable import Format
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.crew import Crew
from graphfit.tuning.evidence import Evidence
from graphfit.tuning.journal import Entry
from graphfit.tuning.traffic import Parts

_log = logging.getLogger("graphfit")
_EXACT_SAMPLES = 8  # Float rounding varies little between samples.
_HOPELESS_LOAD = 3
_MOST_FLATTERY = 2  # Calibration samples whose median error is this much less than others' do not count.
_HEAVY_TAIL = 1.3  # Where the margin is larger than this, every sample there is must have its say.


class Protocol(NamedTuple):
    """How candidates are judged."""

    parts: Parts
    groups: Sequence[Sequence[int]]  # Kinds of call. The budget holds for each.
    rounding: float
    max_bytes: float
    callers: int
    timing_seconds: float  # For each candidate in a race, beyond the least number of rounds.
    export_format: Format | None = None  # Only what it can express takes part in a race.


class Examiner:
    def __init__(
        self, lab: Lab, judge: Judge, protocol: Protocol, journal: dict[str, Entry], crew: Crew | None = None
    ) -> None:
        self.lab, self.judge, self.protocol, self.journal = lab, judge, protocol, journal
        self.parts = protocol.parts
        self.crew = crew or Crew()

    @contextlib.contextmanager
    def _at_risk(self, trial: Trial) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            trial.failure = str(error)
            _log.info("Dropped %s: %s", trial.candidate, error)

    def entry(self, candidate: Candidate) -> Entry:
        return self.journal.setdefault(candidate.key, Entry(candidate.lossy_pieces, candidate.can_clip))

    def is_exact(self, candidate: Candidate) -> bool:
        """Float32 alone is no proof: engines differ on a quantized model, and a rewrite can be wrong."""
        entry = self.entry(candidate)
        if entry.is_exact is None and candidate.is_exact and self.parts.confirmation:
            keep = self.judge.of_interest
            results = self.lab.against_original(candidate.route(), self.parts.search[:_EXACT_SAMPLES])
            errors = [sample_errors(keep(feed, want), keep(feed, got)) for feed, want, got in results]
            entry.is_exact = overall_error(errors) <= self.protocol.rounding
        return self.is_known_exact(candidate)

    def is_known_exact(self, candidate: Candidate) -> bool:
        # Without a budget there is nothing to confirm on, and whatever is verified is exact.
        return not self.parts.confirmation or bool(self.entry(candidate).is_exact)

    def _errors(self, candidate: Candidate, samples: Sequence[int]) -> dict[int, SampleErrors]:
        known = self.entry(candidate).errors
        if new := [sample for sample in samples if sample not in known]:
            known.update(self.crew.errors(self.lab, self.judge, candidate.route(), new))
        return {sample: known[sample] for sample in samples}

    def errors_on(self, trial: Trial, samples: Sequence[int]) -> dict[int, SampleErrors]:
        """Empty if it fails."""
        with self._at_risk(trial):
            return self._errors(trial.candidate, samples)
        return {}

    def verdict_on(self, candidate: Candidate, samples: Sequence[int], margin: bool = True) -> Verdict:
        """Of the kind of call that comes off worst. Stops early where the budget is far out of reach."""
        if self.is_exact(candidate):
            samples, margin = samples[:_EXACT_SAMPLES] if self.parts.confirmation else samples, False
        errors = self._errors(candidate, samples[:_EXACT_SAMPLES])
        if (
            len(samples) > len(errors)
            and self.judge.verdict([*errors.values()], False).load <= _HOPELESS_LOAD
        ):
            errors = self._errors(candidate, samples)
        return self.judge.worst_verdict(errors, self.protocol.groups, margin)

    def _pooled(self, candidate: Candidate, unseen: Sequence[int]) -> Verdict:
        """On the calibration samples too, for a narrower margin. Where they flatter, they are scaled up."""
        calibration, known = self.parts.calibration, self.entry(candidate).errors
        apart, together = (self.verdict_on(candidate, part) for part in (unseen, [*unseen, *calibration]))
        if not candidate.has_rounded_weights or not known.keys() >= {*unseen, *calibration}:
            return together
        seen, fresh = (
            np.median([max(map(np.max, known[s])) for s in part]) for part in (calibration, unseen)
        )
        if not 0 < fresh <= _MOST_FLATTERY * seen < math.inf:
            return apart
        errors = {sample: known[sample] for sample in unseen}
        errors |= {sample: [max(1, fresh / seen) * rows for rows in known[sample]] for sample in calibration}
        return self.judge.worst_verdict(errors, self.protocol.groups, margin=True)

    def measure_error(self, trial: Trial) -> None:
        if trial.verdict is None and trial.failure is None:
            with self._at_risk(trial):
                verdict = self.verdict_on(trial.candidate, self.parts.search)
                if trial.candidate.is_float and verdict.error < verdict.limit < verdict.bound:
                    verdict = self._pooled(trial.candidate, self.parts.search)
                trial.verdict, trial.load = verdict, verdict.load

    def _confirm(self, candidate: Candidate, searched: Verdict) -> tuple[Verdict, float]:
        """The verdict on the confirming samples, and the most of the budget that any check used."""
        calibration, search, confirmation = self.parts
        if not confirmation:
            return searched, searched.load
        confirmed = self.verdict_on(candidate, confirmation)
        load = max(searched.load, confirmed.load)
        has_tail = any(each.bound > _HEAVY_TAIL * each.error for each in (searched, confirmed))
        if candidate.is_float and (load > 1 or has_tail) and confirmed.error <= confirmed.limit:
            return confirmed, self._pooled(candidate, search + confirmation).load
        if load <= 1:  # The other parts may hold none of the sources that it is worst on.
            load = max(load, self.verdict_on(candidate, calibration).load)
        return confirmed, load

    def evidence(self) -> Evidence:
        return Evidence(self.journal, self.judge, self.lab, self.parts, self.protocol.groups)

    def verify_exact(self, trial: Trial) -> bool:
        return trial.candidate.is_exact and self.verify(trial) and self.is_known_exact(trial.candidate)

    def verify(self, trial: Trial) -> bool:
        """A candidate that was fitted to the samples must keep the budget, with a margin, on each part."""
        self.measure_error(trial)
        if trial.verdict and trial.load <= 1 and trial.confirmed is None and trial.failure is None:
            with self._at_risk(trial):
                trial.confirmed, trial.load = self._confirm(trial.candidate, trial.verdict)
                if not self.is_known_exact(trial.candidate):
                    evidence = self.evidence()
                    for check in (evidence.load_without_luck, evidence.load_of_spikes):
                        trial.load = trial.load if trial.load > 1 else max(trial.load, check(trial.candidate))
        return trial.is_verified
