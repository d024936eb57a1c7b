"""The steps of the search, from the user's model on each engine to the last engine setting."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
import onnx_ir as ir

from graphfit.engines import ort
from graphfit.errors import EngineError, InputError
from graphfit.formats import dialect_of, write_model
from graphfit.measure.bench import Workplace
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.measure.worker import Worker
from graphfit.passes.forms import FORMS, Form
from graphfit.pipeline import optimize
from graphfit.placement.alternatives import Alternative, Costs, Link
from graphfit.placement.layout import LAST_RESORT, Layout
from graphfit.placement.merge import Builder, Settings, rewritten
from graphfit.plan.schema import Route, Stage
from graphfit.tuning import study
from graphfit.tuning.candidate import ORIGINAL, Candidate, Trial
from graphfit.tuning.journal import Entry, cache_for
from graphfit.tuning.mixing import Mixer
from graphfit.tuning.referee import Referee
from graphfit.tuning.referral import referrals
from graphfit.tuning.request import Request
from graphfit.tuning.shaping import Shaping
from graphfit.tuning.traffic import Parts

_log = logging.getLogger("graphfit")
TIMING_SECONDS = 0.25  # For each candidate in a race.
_MAX_TIMING_FEEDS = 16
_SMALL_SECONDS_PER_NODE = 20e-6  # Above this, what a change of sizes costs each node is lost in its work.
_WORTH_A_MIX = 0.95
_TIE = 1.05
_CONTENDER = 1.3  # An alternative that is this much slower than the fastest is not tried in other shapes.


class Search:
    """Whenever it is stopped, `referee.incumbent` is a verified way to run the model, or None."""

    def __init__(self, request: Request, worker: Worker, folder: Path, clock: Clock) -> None:
        self.request, self._folder, self._clock = request, folder, clock
        self._cache, self._toggles = cache_for(request), request.toggles
        self._frozen, self.unfed = request.frozen_model()
        self.shaping = Shaping(request, self._frozen)
        self.baselines: list[Trial] = []
        self.mixer: Mixer | None = None

        inputs, outputs = [port.name for port in request.inputs], [port.name for port in request.outputs]
        write_model(request.model, folder / "original.onnx")
        stage = Stage(LAST_RESORT.target, inputs, outputs, "original.onnx", threads=request.threads)
        self.as_written = Route([stage])
        self.reference = Route([msgspec.structs.replace(stage, options=ort.UNOPTIMIZED)])
        place = Workplace(folder, [name for name in inputs if name not in self.unfed], outputs)
        self.lab = Lab(worker, place, request.samples, self.reference)
        self.referee = self._make_referee(self._original_seconds())
        self.referee.journal = self._cache.get("journal", dict[str, Entry]) or {}

    def remember(self) -> None:
        self._cache.put("journal", self.referee.journal)

    def _original_seconds(self) -> float:
        """For a typical sample. The first run also proves that the model runs at all."""
        request, watch = self.request, Clock()
        [typical] = request.traffic.spread(list(request.traffic.sizes), 1)
        self.lab.original_outputs(typical)
        self.lab.patience = 60 + 50 * watch.elapsed
        if (seconds := self._cache.get("seconds", float)) is None:  # It decides the parts, so it must repeat.
            watch = Clock()
            self.lab.run_original(request.samples[typical])
            self._cache.put("seconds", seconds := watch.elapsed)
        return seconds

    def _make_referee(self, seconds: float) -> Referee:
        request, traffic = self.request, self.request.traffic
        everything, groups, limit = list(traffic.sizes), traffic.groups(), request.options.time_limit
        affordable = max(8, int(0.05 * limit / seconds) // 4 * 4)  # Runs of the original for each part.
        if request.parts:
            calibration, search, confirmation = request.parts
            parts = Parts(calibration[: 2 * affordable], search[:affordable], confirmation[:affordable])
        else:
            parts = Parts([], traffic.spread(everything, min(affordable // 4, 32)), [])
        # Engines are slower when the shape differs from the last call's, so varied samples are timed in turn.
        is_varied = len(set(traffic.sizes.values())) > 1
        count = max(3 if is_varied else 1, min(_MAX_TIMING_FEEDS if is_varied else 4, int(0.1 / seconds)))
        timed = traffic.spread(everything, count)
        if not request.has_samples:
            timed = [max(everything, key=traffic.sizes.__getitem__)]
        self._typical_shapes = traffic.shapes[timed[len(timed) // 2]]
        referee = Referee(
            self.lab, request.judge, parts, list(request.samples.take(timed)), request.max_bytes
        )
        referee.rounding = request.rounding
        referee.groups = groups if len(groups) > 1 else ()
        referee.callers = request.threads if request.options.objective == "throughput" else 1
        referee.timing_seconds = min(TIMING_SECONDS, limit / 200)
        return referee

    def _wholes(self, name: str, model: ir.Model) -> list[Candidate]:
        """`model` on each alternative."""
        pin_to_host = self._toggles.is_on("pin_to_host_optimization")
        layout = Layout(name, model, self.request.targets, self._typical_shapes, pin_to_host)
        builder = Builder(layout, self._folder, self._toggles)
        settings = Settings(self.request.threads, self.referee.callers)
        placements = dict.fromkeys(map(layout.spread, self._alternatives()))
        if self.request.options.single_stage:
            placements = {each: None for each in placements if len(set(each.pieces)) == 1}
        return [Candidate(builder, each, settings) for each in placements or [layout.everywhere(LAST_RESORT)]]

    def _alternatives(self) -> list[Alternative]:
        barred = set() if self._toggles.is_on("auto_mixed_precision_onednn_bfloat16") else {"bfloat16"}
        return [
            Alternative(target.name, precision)
            for target in self.request.targets
            for precision in target.float_precisions()
            if precision == "float32" or (self.request.is_lossy and precision not in barred)
        ]

    def run(self) -> None:
        self._baselines()
        ground = self._shaped(self._optimized())
        self._mix(self._reformed(ground))
        self._engine_settings()

    def _baselines(self) -> None:
        """The model as it is, on each engine. The first incumbent is owed, whatever the time limit."""
        referee = self.referee
        first, *others = self._wholes(ORIGINAL, self._frozen)
        self._contest_baselines([first])
        while referee.incumbent is None and others:
            self._contest_baselines([others.pop(0)])
        if referee.incumbent is None:
            unoptimized = tuple((LAST_RESORT.target, *item) for item in ort.UNOPTIMIZED.items())
            everywhere = dataclasses.replace(first, placement=first.builder.layout.everywhere(LAST_RESORT))
            [trial] = referee.contest([everywhere.with_settings(options=unoptimized, callers=1)])
            if referee.incumbent is None:
                cause = trial.failure or "its results change from one run to the next"
                raise InputError(f"No plan for {self.request.name} can be verified: {cause}.")
        self.lab.clock = self._clock
        self._contest_baselines(others)
        for trial in self.baselines:
            referee.measure_error(trial)

    def _contest_baselines(self, candidates: Sequence[Candidate]) -> None:
        self.baselines += map(self.referee.enter, candidates)  # First, since an interrupt may come any time.
        self.referee.contest(candidates)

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
            report = result.report
            _log.info("Optimized the graph: %d nodes, from %d", report.nodes_after, report.nodes_before)
            trials = referee.contest(self._wholes("optimized", result.model))
            # Under a budget the engines may differ by more than rounding, as on a quantized model. So it is
            # enough to be as good as the original graph is.
            was_exact = any(map(referee.verify_exact, self.baselines))
            check = referee.verify_exact if was_exact else referee.verify
            if any(check(trial) for trial in sorted(trials, key=Trial.rank) if trial.candidate.is_exact):
                return trials
        request.notes.append("The optimized graph gave other results, so the plan keeps the original graph.")
        return self.baselines

    def _prefer(self, ground: Candidate, rivals: Sequence[Candidate], or_equal: bool = False) -> Candidate:
        """The fastest as the ground for int8, unless it costs accuracy. Any may become the incumbent."""
        referee = self.referee
        [standing] = referee.race([ground])
        for trial in sorted(referee.contest(rivals), key=Trial.rank):
            is_close = or_equal and trial.rank() < _TIE * standing.rank()
            if is_close or trial is referee.best or referee.is_faster(trial, standing):
                referee.measure_error(standing)
                referee.measure_error(trial)
                if trial.failure is None and trial.load <= max(1, 3 * standing.load):
                    return trial.candidate
        return ground

    def _shaped(self, wholes: Sequence[Trial]) -> Candidate:
        """The fastest whole, within the budget or not, with the settings that suit the samples' shapes."""
        fastest = min(wholes, key=Trial.rank)
        ground, shaping = fastest.candidate, self.shaping
        contenders = [trial.candidate for trial in wholes if trial.rank() <= _CONTENDER * fastest.rank()]
        may_split = self._toggles.is_on("auto_parallel") and self.referee.callers == 1
        if not self.request.options.single_stage:
            try:
                policies = shaping.row_policies(
                    self.lab.run_original, self.request.threads if may_split else 1
                )
            except EngineError:
                policies = []
            ground = self._prefer(
                ground, [each.with_settings(rows=rows) for each in contenders for rows in policies]
            )
        if ground.settings.rows:
            return ground
        static = [each for each in contenders if each.gains_from_static_shapes]
        fixed = shaping.fixed_sizes()
        rivals = [each.with_settings(shapes=fixed) for each in static if fixed]
        is_small = fastest.rank() < _SMALL_SECONDS_PER_NODE * len(ground.builder.layout.nodes)
        if is_small and self.request.traffic.has_single_rows and not self.request.options.single_stage:
            rivals += [each.with_settings(lengths=shaping.lengths) for each in static if shaping.lengths]
        # Int8 gains more from sizes that are all fixed than floats do, so a tie is reason enough.
        all_fixed = all(None not in sizes for _, sizes in fixed)
        return self._prefer(ground, rivals, or_equal=all_fixed)

    def _forms(self, after_int8: bool) -> list[Form]:
        is_on = self._toggles.is_on("implementation_selector")
        return [
            form
            for form in FORMS
            if is_on and form.after_int8 == after_int8 and (self.request.is_lossy or not form.lossy)
        ]

    def _reformed(self, ground: Candidate) -> Candidate:
        """Try each form that changes the layers, on top of those that paid."""
        clock, lead = self._clock.share(0.2), max(ground.placement.pieces, key=ground.placement.pieces.count)
        for form in self._forms(after_int8=False):
            layout = ground.builder.layout
            if clock.left < 0 or layout.name == ORIGINAL:
                break
            if model := rewritten(layout.source, form, self._toggles):
                builder = self._wholes(f"{layout.name} {form.name}", model)[0].builder
                rival = Candidate(builder, builder.layout.spread(lead), ground.settings)
                ground = self._prefer(ground, [rival])
                self.referee.tidy()
        return ground

    def _mix(self, ground: Candidate) -> None:
        request, referee, builder = self.request, self.referee, ground.builder
        builder.recipes = study.int8_recipes(request, referee, builder.layout, self._cache, self._clock)
        costs = study.measured_costs(
            referee, ground, self._alternatives(), self._cache, self._clock.share(0.4)
        )
        if request.options.single_stage:
            costs.links = [Link(link.source, link.sink, math.inf, math.inf) for link in costs.links]
        if not costs.pieces:
            return
        referee.measure_error(referee.enter(ground))
        self.mixer = Mixer(referee, ground, costs)
        self.mixer.run(self._clock.share(0.7))
        self._finishing_forms(ground, costs)
        if request.is_lossy and not request.options.single_stage:
            for rule, seconds in referrals(referee, ground):
                referring = dataclasses.replace(ground, referring=rule)
                Mixer(referee, referring, costs, seconds).run(self._clock.share(0.5))
            self._finishing_forms(ground, costs)

    def on_other_threads(self, candidate: Candidate) -> list[Candidate]:
        """Small calls can be faster on fewer threads."""
        threads = self.request.threads
        counts = sorted({1, threads // 2, threads} - {0, candidate.settings.threads})
        return [
            candidate.with_settings(threads=count) for count in counts if candidate.settings.concurrency == 1
        ]

    def _finishing_forms(self, ground: Candidate, costs: Costs) -> None:
        """Try each on the incumbent. One that is much faster but too lossy gets a mix of its own."""
        referee = self.referee
        for form in self._forms(after_int8=True):
            best = referee.best.candidate
            forms = (*best.settings.forms, form.name)
            if form.name in best.settings.forms or not best.builder.is_changed_by(
                form, best.placement, best.settings
            ):
                continue
            [trial] = referee.contest([best.with_settings(forms=forms)])
            referee.tidy()
            share = trial.rank() / referee.best.rank()
            if form.lossy and share < _WORTH_A_MIX and not best.referring:
                Mixer(referee, ground.with_settings(forms=forms), costs, slowdown=share).run(
                    self._clock.share(0.4)
                )

    def _engine_settings(self) -> None:
        referee = self.referee
        referee.contest(self.on_other_threads(referee.best.candidate))
        for target in self.request.targets:
            if any(each.target == target.name for each in referee.best.candidate.placement.pieces):
                for setting in target.settings_to_try():
                    best, added = (
                        referee.best.candidate,
                        tuple((target.name, *item) for item in setting.items()),
                    )
                    referee.contest([best.with_settings(options=best.settings.options + added)])
