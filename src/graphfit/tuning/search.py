"""The steps of the search, from the user's model on each engine to the last engine setting."""

import dataclasses
import logging
import math
from pathlib import Path

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.measure.worker import Worker
from graphfit.pipeline import optimize
from graphfit.pipeline.result import Report
from graphfit.placement.alternatives import Costs, Link
from graphfit.placement.merge import Builder
from graphfit.plan.exportable import Format
from graphfit.tuning import preparation, study
from graphfit.tuning.branches import side_by_side
from graphfit.tuning.candidate import ORIGINAL, Candidate, Trial, options_of
from graphfit.tuning.crew import Crew
from graphfit.tuning.finishing import finish
from graphfit.tuning.grounds import Grounds
from graphfit.tuning.journal import Journal, cache_for
from graphfit.tuning.mixing import Mixer
from graphfit.tuning.referee import Referee
from graphfit.tuning.referral import close_calls
from graphfit.tuning.request import Request
from graphfit.tuning.shaping import Shaping

_log = logging.getLogger("graphfit")
TIMING_SECONDS = 0.25  # For each candidate in a race.
_CLEARLY_LESS, _MOST = 0.95, 0.6
_INT8_REACH = 4  # Int8 cannot make up for a target that is this much slower than the incumbent.


class Search:
    """Whenever it is stopped, `referee.incumbent` is a verified way to run the model, or None."""

    def __init__(
        self,
        request: Request,
        worker: Worker,
        folder: Path,
        clock: Clock,
        crew: Crew | None = None,
        export_format: Format | None = None,
    ) -> None:
        self.request, self._folder, self._clock = request, folder, clock
        self._cache, self._toggles = cache_for(request), request.toggles
        self._frozen, self.unfed = request.frozen_model()
        self.shaping = Shaping(request, self._frozen)
        self.baselines: list[Trial] = []
        self.mixer: Mixer | None = None
        # For the report: what the passes did, and the graph whose pieces and layers were studied.
        self.optimization: Report | None = None
        self.studied: tuple[Builder, Costs] | None = None

        self.as_written, self.reference = preparation.write_original(request, folder)
        place = preparation.workplace(request, folder, self.unfed)
        self.lab = lab = Lab(worker, place, request.samples, self.reference)
        seconds = preparation.time_original(request, lab, self._cache)
        protocol = preparation.protocol_for(request, seconds, TIMING_SECONDS)._replace(
            export_format=export_format
        )
        preparation.require_telling_outputs(request, lab, protocol.parts)
        timed, self._journal = preparation.samples_to_time(request, seconds), Journal(self._cache)
        feeds = list(request.samples.take(timed))
        self.referee = Referee(lab, request.judge, protocol, feeds, self._journal, crew)
        typical_shapes = request.traffic.shapes[timed[len(timed) // 2]]
        self.grounds = Grounds(request, self.referee, self.shaping, folder, typical_shapes)

    def remember(self) -> None:
        self._journal.store()

    def run(self) -> None:
        self._baselines()
        wholes = self._optimized()
        self.referee.contest([trial.candidate for trial in self.baselines])
        ground = self.grounds.best(wholes, self._clock)
        is_owed_a_compile = any(target.final_settings() for target in ground.targets)
        self._mix(ground, self._clock.share(0.4 if is_owed_a_compile else 1))
        self._engine_settings()

    def _baselines(self) -> None:
        """The model as it is, on each engine. The first incumbent is owed, whatever the time limit."""
        referee = self.referee
        first, *others = self.grounds.wholes(ORIGINAL, self._frozen)
        self._contest_baseline(first)
        while referee.incumbent is None and others:
            self._contest_baseline(others.pop(0))
        if referee.incumbent is None:
            dialect = self.request.dialect
            unoptimized = options_of(dialect.reference_target, dialect.reference_options())
            everywhere = dataclasses.replace(
                first, placement=first.builder.layout.everywhere(first.builder.layout.last_resort)
            )
            [trial] = referee.contest([everywhere.with_settings(options=unoptimized, callers=1)])
            if referee.incumbent is None:
                cause = trial.failure or "its results change from one run to the next"
                way_out = " Choose another --exportable-to, or leave it out." if referee.export_format else ""
                raise InputError(f"No plan for {self.request.name} can be verified: {cause}.{way_out}")
        self.lab.clock = self._clock
        # They are verified only if the optimized graph does not beat them.
        self.baselines += map(referee.enter, others)
        for trial in referee.race([trial.candidate for trial in self.baselines]):
            referee.measure_error(trial)
        self.baselines = self.grounds.drop_needless(self.baselines)

    def _contest_baseline(self, candidate: Candidate) -> None:
        self.baselines.append(self.referee.enter(candidate))  # First, since an interrupt may come any time.
        self.referee.contest([candidate])

    def _optimized(self) -> list[Trial]:
        """The optimized graph on each alternative."""
        request, referee = self.request, self.referee
        model = dialect_of(self._frozen).modernized(self._frozen)
        # The referee verifies each candidate. The slower check, which finds a guilty rule, follows a miss.
        for verify in (False, True):
            self._clock.check()
            result = optimize(
                self._frozen if verify else model,
                passes=self._toggles.on,
                plugins=False,
                verify=verify,
                samples=referee.feeds if verify else None,
                targets=request.targets,
            )
            self.optimization = report = result.report
            _log.info("Optimized the graph: %d nodes, from %d", report.nodes_after, report.nodes_before)
            trials = referee.contest(self.grounds.wholes("optimized", result.model))
            # Under a budget the engines may differ by more than rounding, as on a quantized model. So it is
            # enough to be as good as the original graph is.
            was_exact = any(map(referee.verify_exact, self.baselines))
            check = referee.verify_exact if was_exact else referee.verify
            if any(check(trial) for trial in sorted(trials, key=Trial.rank) if trial.candidate.is_exact):
                return trials
        request.notes.append("The optimized graph gave other results, so the plan keeps the original graph.")
        return self.baselines

    def _is_int8_in_reach(self) -> bool:
        return self.referee.best.size > self.referee.max_bytes or any(
            trial.rank() < _INT8_REACH * self.referee.best.rank()
            for trial in self.referee.trials.values()
            if all("int8" in target.precisions() for target in trial.candidate.targets)
        )

    def _with_fitted_weights(self, ground: Candidate) -> Candidate:
        """Bfloat16 weights are rounded for the samples, unless that measures worse than plain rounding."""
        if not any(each and each.bfloat16 for each in ground.builder.recipes):
            return ground
        fitted = ground.with_settings(rounded=True)
        if not fitted.has_rounded_weights:
            return fitted
        referee = self.referee
        plain, rounded = (
            referee.errors_on(referee.enter(each), referee.parts.search) for each in (ground, fitted)
        )
        # By a vote of the samples, since a rare, large error falls on either by chance.
        worse = sum(
            _CLEARLY_LESS * referee.judge.verdict([rounded[sample]], margin=False).load
            > referee.judge.verdict([plain[sample]], margin=False).load
            for sample in plain.keys() & rounded.keys()
        )
        return ground if not rounded or worse > _MOST * len(rounded) else fitted

    def _mix(self, ground: Candidate, clock: Clock) -> None:
        request, referee, builder = self.request, self.referee, ground.builder
        if self._is_int8_in_reach():
            builder.recipes = study.int8_recipes(request, referee, builder.layout, self._cache, clock)
        ground = self._with_fitted_weights(ground)
        costs = study.measured_costs(
            referee, ground, self.grounds.alternatives(), self._cache, clock.share(0.4)
        )
        self.studied = builder, costs
        if request.options.single_stage:
            costs.links = [Link(link.source, link.sink, math.inf, math.inf) for link in costs.links]
        if not costs.pieces:
            return
        referee.measure_error(referee.enter(ground))
        self.mixer = Mixer(referee, ground, costs)
        self.mixer.run(clock.share(0.7))
        may_refer = request.is_lossy and not request.options.single_stage
        forms = self.grounds.forms(after_int8=True)
        if close := close_calls(referee, ground, forms) if may_refer else None:
            _log.info("The error sits in a few close calls: trying plans that run those again exactly")
            close.try_on(self.mixer.ladder(), clock.share(0.5))
        targets = referee.best.candidate.targets
        finish(referee, forms, ground, costs, clock)
        if close and (best := referee.best.candidate).referring and best.targets != targets:
            # Another engine rounds otherwise, and may need fewer calls run again.
            close.try_on([(0, dataclasses.replace(best, referring=None))], clock)

    def on_other_threads(self, candidate: Candidate) -> list[Candidate]:
        """Small calls can be faster on fewer threads."""
        threads = self.request.threads
        if candidate.settings.concurrency > 1 or all(target.device != "cpu" for target in candidate.targets):
            return []
        counts = sorted({1, threads // 2, threads} - {0, candidate.settings.threads})
        return [candidate.with_settings(threads=count) for count in counts]

    def _engine_settings(self) -> None:
        referee = self.referee
        # A setting that paid in float may not pay for the mix.
        referee.contest([referee.best.candidate.with_settings(options=())])
        referee.contest(self.on_other_threads(referee.best.candidate))
        for options in referee.best.candidate.untried_settings():
            referee.contest([referee.best.candidate.with_options(options)])
        referee.contest(self.grounds.padded_mix(referee.best))
        if not self.request.options.single_stage:
            trials, shapes = list(referee.trials.values()), self.grounds.typical_shapes
            referee.contest(side_by_side(referee.best.candidate, trials, shapes, self._folder, self._toggles))
        best = referee.best.candidate
        if best.gains_from_static_shapes and not best.settings.rows:
            best = best.with_settings(shapes=best.settings.shapes or self.shaping.fixed_sizes())
        for target in best.targets:
            for setting in target.final_settings():
                referee.contest([best.with_options(options_of(target.name, setting))])
