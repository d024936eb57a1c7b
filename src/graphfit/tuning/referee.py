"""Keeps the incumbent: the fastest candidate that is verified to keep the budget."""

import itertools
import logging
import math
from collections.abc import Sequence

from graphfit.engines.contract import Feed
from graphfit.errors import EngineError
from graphfit.measure.budget import Judge
from graphfit.measure.lab import Lab
from graphfit.measure.timing import Timing
from graphfit.placement.merge import remove_files, size_of
from graphfit.report.summary import spell_error, spell_time
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.crew import Crew
from graphfit.tuning.examiner import Examiner, Protocol
from graphfit.tuning.journal import Entry

_log = logging.getLogger("graphfit")
_MOST_RACES = 3  # To settle a close one.


class Referee(Examiner):
    """`feeds` are the calls that candidates are timed on."""

    def __init__(
        self,
        lab: Lab,
        judge: Judge,
        protocol: Protocol,
        feeds: Sequence[Feed],
        journal: dict[str, Entry],
        crew: Crew | None,
    ) -> None:
        super().__init__(lab, judge, protocol, journal, crew)
        self.feeds, self.max_bytes = feeds, protocol.max_bytes
        self.trials: dict[Candidate, Trial] = {}
        self.incumbent: Trial | None = None
        self.export_format = protocol.export_format

    @property
    def best(self) -> Trial:
        assert self.incumbent is not None
        return self.incumbent

    def enter(self, candidate: Candidate) -> Trial:
        """Build and run it once by itself, so that a crash is blamed on the right one."""
        if candidate not in self.trials:
            entry = self.entry(candidate)
            trial = Trial(candidate, entry.seconds, entry.interval, entry.size or 0)
            with self._at_risk(trial):
                if entry.size is None:
                    self.lab.clock.check()
                    route = candidate.route()
                    self.lab.run(route, self.feeds[0])
                    trial.size = entry.size = size_of(self.lab.place.folder, [route])
            self.trials[candidate] = trial
        return self.trials[candidate]

    def timings(self, trials: Sequence[Trial], feeds: Sequence[Feed] = (), effort: float = 1) -> list[Timing]:
        routes = [trial.candidate.route() for trial in trials]
        seconds = effort * self.protocol.timing_seconds * len(routes)
        return self.lab.time(routes, feeds or self.feeds, seconds, self.protocol.callers)

    def _timings_beside(self, trials: Sequence[Trial], pacer: Trial) -> list[Timing]:
        """The pacer's comes last. A slow model gets few rounds, so a duel goes on while it hides a gain."""
        timings = self.timings([*trials, pacer])
        for _ in range(_MOST_RACES - 1):
            if len(trials) == 1 and timings[0].may_beat(timings[1]):
                timings = [*map(Timing.joined, timings, self.timings([*trials, pacer]))]
        return timings

    def race(self, candidates: Sequence[Candidate], pacer: Trial | None = None) -> list[Trial]:
        """Time those that are new, together with `pacer`, or else the incumbent."""
        trials = [self.enter(candidate) for candidate in candidates]
        for trial in trials:
            if self.export_format and trial.failure is None:
                trial.failure = self.export_format.objection(trial.candidate.route())
        fresh = [trial for trial in trials if trial.seconds is None and trial.failure is None]
        if fresh:
            pacer = next((each for each in (pacer, self.incumbent) if each and each.rank() < math.inf), None)
            try:
                timings = self._timings_beside(fresh, pacer) if pacer else self.timings(fresh)
            except EngineError as error:
                if len(fresh) > 1:
                    return [self.race([trial.candidate], pacer)[0] for trial in trials]
                fresh[0].failure = str(error)
                return trials
            for trial, timing in zip(fresh, timings, strict=False):
                self._record(trial, timing, pacer, timings[-1])
        return trials

    def _record(self, trial: Trial, timing: Timing, pacer: Trial | None, pacers: Timing) -> None:
        trial.seconds = (
            pacer.seconds / timing.speedup_over(pacers) if pacer and pacer.seconds else timing.seconds
        )
        low, high = timing.interval
        trial.interval = low * trial.seconds / timing.seconds, high * trial.seconds / timing.seconds
        entry = self.entry(trial.candidate)
        entry.seconds, entry.interval = trial.seconds, trial.interval

    def _reconsider(self) -> None:
        """Later candidates may show that an earlier one passed by luck."""
        verified = [trial for trial in self.trials.values() if trial.is_verified]
        evidence = self.evidence()
        for trial in verified[1:]:  # The first is the model as it is.
            if not self.is_known_exact(trial.candidate):
                trial.load = max(trial.load, evidence.load_of_spikes(trial.candidate))
        if not self.best.is_verified:
            _log.info("Withdrew %s: other candidates show rare, large errors", self.best.candidate)
            self.incumbent = min(verified, key=lambda t: (t.load > 1, t.size > self.max_bytes, t.rank()))

    def is_faster(self, trial: Trial, rival: Trial) -> bool:
        """By more than the noise. A close race is run again, for longer."""
        share = (trial.seconds or math.inf) / (rival.seconds or math.inf)
        if not 0.85 < share < 0.99:
            return share < 0.99
        outcomes = self.entry(trial.candidate).faster_than
        ours, theirs, races = Timing(()), Timing(()), itertools.count(1)
        with self._at_risk(trial):
            while rival.candidate.key not in outcomes:
                timings = self.timings([trial, rival], effort=1.5)
                is_last = next(races) == _MOST_RACES
                ours, theirs = ours.joined(timings[0]), theirs.joined(timings[1])
                self._record(trial, ours, rival, theirs)
                if is_last or ours.beats(theirs) or ours.speedup_over(theirs) < 1.01:
                    outcomes[rival.candidate.key] = ours.beats(theirs)
        return outcomes.get(rival.candidate.key, False)

    def _could_win(self, trial: Trial) -> bool:
        if trial.failure or trial is self.incumbent:
            return False
        if self.incumbent is None:
            return True
        if max(trial.size, self.best.size) > self.max_bytes and trial.size != self.best.size:
            return trial.size < self.best.size
        return trial.rank() < self.best.rank()

    def offer(self, trial: Trial) -> bool:
        """Make it the incumbent if it is better, and verified."""
        if not self._could_win(trial):
            return False
        self.measure_error(trial)
        is_owed = self.incumbent is None or trial.size < self.best.size > self.max_bytes
        if trial.load > 1 or not (is_owed or self.is_faster(trial, self.best)) or not self.verify(trial):
            return False
        self.incumbent = trial
        error = trial.confirmed.error if trial.confirmed else None
        _log.info(
            "Best so far: %s, error %s: %s", spell_time(trial.seconds), spell_error(error), trial.candidate
        )
        return True

    def contest(self, candidates: Sequence[Candidate]) -> list[Trial]:
        trials = self.race(candidates)
        for trial in sorted(trials, key=Trial.rank):
            self.offer(trial)
        return trials

    def attempt(self, candidate: Candidate) -> Trial:
        """Like a contest of one, but its error is measured even if it is too slow to win."""
        [trial] = self.race([candidate])
        self.measure_error(trial)
        if not self.offer(trial) and trial.verdict:
            outcome = "no faster" if trial.load <= 1 else f"{trial.load:.2f}x the budget with its margin"
            spelled = spell_time(trial.seconds), spell_error(trial.verdict.error)
            _log.info("Tried %s, error %s (%s): %s", *spelled, outcome, trial.candidate)
        self._reconsider()
        self.tidy()
        return trial

    def tidy(self, *kept: Candidate) -> None:
        """Free the disk of all files but the incumbent's, and these candidates'."""
        remove_files(self.lab.place.folder, [each.route() for each in (self.best.candidate, *kept)])
