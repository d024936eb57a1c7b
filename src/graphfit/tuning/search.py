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
from graphfit.formats import write_model
from graphfit.formats.onnx.opset import with_opset
from graphfit.measure.bench import Workplace
from graphfit.measure.cache import Cache
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.measure.worker import Worker
from graphfit.pipeline import optimize, resolve_toggles
from graphfit.placement.alternatives import Alternative, Costs, Link, Placement
from graphfit.placement.costs import Meter
from graphfit.placement.layout import LAST_RESORT, Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.plan.schema import Route, Stage
from graphfit.precision.recipes import Needs, SiteRecipes, make_recipes
from graphfit.tuning.candidate import ORIGINAL, Candidate, Trial
from graphfit.tuning.mixing import Mixer
from graphfit.tuning.referee import Referee
from graphfit.tuning.request import Request
from graphfit.tuning.traffic import Parts

_log = logging.getLogger("graphfit")
_INT8_OPSET = 13
_TIMING_FEEDS = 6
_CONTENDER = 1.5  # An alternative this much slower than the best of its precision is not tried further.


class Search:
    """Whenever it is stopped, `referee.incumbent` is a verified way to run the model, or None."""

    def __init__(self, request: Request, worker: Worker, folder: Path, cache: Cache, clock: Clock) -> None:
        self.request, self._folder, self._cache, self._clock = request, folder, cache, clock
        options = request.options
        devices = [target.device for target in request.targets]
        self._toggles = resolve_toggles(
            enable=options.enable, disable=options.disable, plugins=options.plugins, devices=devices
        )
        self._frozen, self.unfed = request.frozen_model()
        self.notes = request.notes
        self.baselines: list[Trial] = []

        inputs, outputs = [port.name for port in request.inputs], [port.name for port in request.outputs]
        write_model(request.model, folder / "original.onnx")
        stage = Stage(LAST_RESORT.target, inputs, outputs, "original.onnx", threads=request.threads)
        self.as_written = Route([stage])
        self.reference = Route([msgspec.structs.replace(stage, options=ort.UNOPTIMIZED)])
        place = Workplace(folder, [name for name in inputs if name not in self.unfed], outputs)
        self.lab = Lab(worker, place, request.samples, self.reference)
        self.referee = self._make_referee(self._time_original())

    def _time_original(self) -> float:
        """Seconds for a typical sample. Also the proof that the model runs at all."""
        request, watch = self.request, Clock()
        [typical] = request.traffic.spread(list(request.traffic.sizes), 1)
        try:
            self.lab.run_original(request.samples[typical])
            self.lab.patience = 60 + 50 * watch.elapsed
            watch = Clock()
            self.lab.original_outputs(typical)
        except EngineError as error:
            raise InputError(
                f"ONNX Runtime cannot run {request.name} as it is, so there is nothing to check a plan against. "
                f"{error}. Check the model, and that the samples suit it."
            ) from error
        return watch.elapsed

    def _make_referee(self, seconds: float) -> Referee:
        request, traffic = self.request, self.request.traffic
        everything = list(traffic.sizes)
        affordable = max(8, int(0.03 * self._clock.limit / seconds) // 4 * 4)
        if request.parts:
            calibration, search, confirmation = request.parts
            parts = Parts(
                calibration[: 4 * affordable], search[: 2 * affordable], confirmation[: 2 * affordable]
            )
        else:
            parts = Parts([], traffic.spread(everything, min(affordable, 32)), [])
        groups = traffic.groups()
        self.timing_count = max(1, min(_TIMING_FEEDS, int(0.05 / seconds)))
        timed = traffic.spread(everything, max(self.timing_count, len(groups)))
        if not request.has_samples:
            timed = [max(everything, key=traffic.sizes.__getitem__)]
        self._typical_shapes = dict(traffic.shapes[timed[len(timed) // 2]])
        referee = Referee(
            self.lab, request.judge, parts, list(request.samples.take(timed)), request.max_bytes
        )
        referee.groups = groups if len(groups) > 1 else ()
        referee.callers = request.threads if request.options.objective == "throughput" else 1
        referee.timing_seconds = min(0.25, self._clock.limit / 200)
        return referee

    def _builder(self, name: str, model: ir.Model) -> Builder:
        pin_to_host = self._toggles.is_on("pin_to_host_optimization") if False else True
        layout = Layout(name, model, self.request.targets, self._typical_shapes, pin_to_host)
        return Builder(layout, self._folder, self._toggles, {})

    def _alternatives(self) -> list[Alternative]:
        return [
            Alternative(target.name, precision)
            for target in self.request.targets
            for precision in target.float_precisions()
            if precision == "float32" or self.request.is_lossy
        ]

    def run(self) -> None:
        self._baselines()
        self.lab.clock = self._clock
        base = self._optimized()
        base = self._fixed_sizes(base)
        self._mix(base)
        self._engine_settings()

    def _baselines(self) -> None:
        """The model as it is, on each engine. The first incumbent is owed, whatever the time limit."""
        referee = self.referee
        builder = self._builder(ORIGINAL, self._frozen.clone())
        settings = Settings(self.request.threads, referee.callers)
        self._wholes = [
            Candidate(builder, builder.layout.spread(each), settings) for each in self._alternatives()
        ]
        first, *others = dict.fromkeys(self._wholes)
        self.baselines = referee.contest([first])
        if referee.incumbent is None:
            unoptimized = tuple((LAST_RESORT.target, *item) for item in ort.UNOPTIMIZED.items())
            everywhere = Placement((LAST_RESORT,) * len(builder.layout.pieces))
            [trial] = referee.contest(
                [Candidate(builder, everywhere, Settings(settings.threads, options=unoptimized))]
            )
            if referee.incumbent is None:
                cause = trial.failure or "its results change from one run to the next"
                raise InputError(
                    f"No plan for {self.request.name} can be verified: {cause}. Check the model and samples."
                )
        self.lab.clock = self._clock
        self.baselines += referee.contest(others)
        for trial in self.baselines:
            referee.measure_error(trial)

    def _optimized(self) -> Candidate:
        """The optimized graph on the alternative that is fastest for it, within the budget or not."""
        request, options, referee = self.request, self.request.options, self.referee
        model = (request.is_lossy and with_opset(self._frozen, _INT8_OPSET)) or self._frozen
        # The referee verifies each candidate. The slower check, which can find a guilty rule, follows a miss.
        for name, verify in (("optimized", False), ("verified", True)):
            self._clock.check()
            result = optimize(
                model,
                enable=options.enable,
                disable=options.disable,
                plugins=options.plugins,
                verify=verify,
                samples=referee.feeds if verify else None,
                targets=request.targets,
            )
            _log.info(
                "Optimized the graph: %d nodes, from %d",
                result.report.nodes_after,
                result.report.nodes_before,
            )
            builder = self._builder(name, result.model)
            settings = Settings(request.threads, referee.callers)
            trials = referee.contest(
                [Candidate(builder, builder.layout.spread(a), settings) for a in self._alternatives()]
            )
            exact = sorted((trial for trial in trials if trial.candidate.is_exact), key=_seconds)
            if any(referee.verify(trial) for trial in exact):
                return min(trials, key=_seconds).candidate
            model = self._frozen
        self.notes.append(
            "The optimized graph gave other results than the original, so the plan keeps the original."
        )
        return min(self.baselines, key=_seconds).candidate

    def _prefer(self, base: Candidate, rivals: Sequence[Candidate]) -> Candidate:
        """The fastest of these as the ground for int8, unless it costs accuracy. Any may become the incumbent."""
        referee = self.referee
        [ground] = referee.race([base])
        for trial in sorted(referee.contest(rivals), key=_seconds):
            if trial is referee.best or referee.is_faster(trial, ground):
                referee.measure_error(ground)
                referee.measure_error(trial)
                if trial.failure is None and trial.load <= max(1, 3 * ground.load):
                    return trial.candidate
        return base

    def _fixed_sizes(self, base: Candidate) -> Candidate:
        request = self.request
        sizes = (
            request.traffic.fixed_sizes()
            if request.has_samples
            else tuple((k, tuple(v)) for k, v in request.options.shapes.items())
        )
        if not sizes:
            return base
        layout = base.builder.layout
        rivals = [
            dataclasses.replace(base, placement=layout.spread(each)).with_settings(shapes=sizes)
            for each in self._alternatives()
            if layout.targets[each.target].gains_from_static_shapes
        ]
        return self._prefer(base, rivals)

    def _recipes(self, layout: Layout, cache: Cache) -> list[SiteRecipes | None]:
        request, parts = self.request, self.referee.parts
        targets = [target for target in request.targets if "int8" in target.precisions()]
        if not (request.is_lossy and targets and layout.sites):
            return []
        if layout.model.opset_imports[""] < _INT8_OPSET:
            self.notes.append(
                f"Int8 needs opset {_INT8_OPSET}, and the model could not be converted. Export it again."
            )
            return []
        recipes = cache.get("recipes", list[SiteRecipes | None])
        if recipes is None:
            needs = Needs(
                weight_bits=min(target.int8_style().weight_bits for target in targets),
                dynamic_groups=tuple(
                    sorted({group for target in targets for group in target.dynamic_groups})
                ),
                output_grids=any(target.int8_style().integer_ops for target in targets),
            )
            feeds = request.samples.take(parts.calibration), request.samples.take(parts.search)
            load, seed = request.judge.smooth_load, request.options.seed
            recipes = make_recipes(layout.model, layout.sites, *feeds, needs, load, seed, self._clock)
        return recipes

    def _mix(self, base: Candidate) -> None:
        referee, builder, cache = self.referee, base.builder, self._cache
        builder.recipes = self._recipes(builder.layout, cache)

        def whole_seconds(placements: Sequence[Placement]) -> list[float | None]:
            trials = referee.race([dataclasses.replace(base, placement=each) for each in placements])
            return [None if trial.failure else trial.seconds for trial in trials]

        meter = Meter(
            builder,
            base.settings,
            self.lab,
            referee.judge,
            referee.feeds,
            referee.parts.search,
            whole_seconds,
        )
        costs: Costs = meter.costs(self._alternatives(), self._clock.share(0.4))
        if self.request.options.single_stage:
            costs.links = [Link(link.source, link.sink, math.inf, math.inf) for link in costs.links]
        _log.info("Timed the alternatives of %d pieces", len(builder.layout.pieces))
        if costs.pieces:
            Mixer(referee, base, costs).run(self._clock.share(0.8))

    def unusual_samples(self) -> list[int]:
        return self.request.traffic.others

    def variations(self, candidate: Candidate) -> list[Candidate]:
        """The same on fewer threads, which small calls can prefer."""
        threads = self.request.threads
        counts = sorted({1, threads // 2, threads} - {0, candidate.settings.threads})
        return [candidate.with_settings(threads=count) for count in counts if self.referee.callers == 1]

    def _engine_settings(self) -> None:
        referee = self.referee
        best = referee.best.candidate
        referee.contest(self.variations(best))
        for target in self.request.targets:
            if any(each.target == target.name for each in best.placement.pieces):
                for setting in target.settings_to_try():
                    best = referee.best.candidate
                    added = tuple((target.name, *item) for item in setting.items())
                    referee.contest([best.with_settings(options=best.settings.options + added)])


def _seconds(trial: Trial) -> float:
    return math.inf if trial.failure or trial.seconds is None else trial.seconds
