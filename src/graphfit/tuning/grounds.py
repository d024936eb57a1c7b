"""The ground that mixing starts from: the fastest whole, in its best shapes, forms and engine settings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from graphfit.errors import EngineError
from graphfit.graph import walk
from graphfit.measure.clock import Clock
from graphfit.passes.forms import FORMS, Form
from graphfit.placement.alternatives import Alternative
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings, rewritten
from graphfit.tuning.candidate import ORIGINAL, Candidate, Trial
from graphfit.tuning.referee import Referee
from graphfit.tuning.request import Request
from graphfit.tuning.shaping import Shaping

_SMALL_SECONDS_PER_NODE = 20e-6  # Above this, what a change of sizes costs each node is lost in its work.
_TIE = 1.05
_CONTENDER = 1.3  # An alternative that is this much slower than the fastest is not tried in other shapes.


def _is_small(trial: Trial, leeway: float = 1) -> bool:
    return trial.rank() < leeway * _SMALL_SECONDS_PER_NODE * len(trial.candidate.builder.layout.nodes)


class Grounds:
    """`typical_shapes` are the input sizes by which work is judged."""

    def __init__(
        self,
        request: Request,
        referee: Referee,
        shaping: Shaping,
        folder: Path,
        typical_shapes: Mapping[str, Sequence[int | None]],
    ) -> None:
        self._request, self._referee, self._shaping = request, referee, shaping
        self._folder, self._toggles, self.typical_shapes = folder, request.toggles, typical_shapes
        self._raced: list[Candidate] = []
        self._needless: set[Alternative] = set()

    def drop_needless(self, wholes: Sequence[Trial]) -> list[Trial]:
        """An accelerator is as fast in float16 as in bfloat16, which it needs only where that overflows."""
        errors = {each: t.verdict.error for t in wholes if t.verdict for each in t.candidate.placement.pieces}
        for target in self._request.targets:
            half, brain = Alternative(target.name, "float16"), Alternative(target.name, "bfloat16")
            if target.device != "cpu" and errors.get(half, math.inf) < errors.get(brain, 0):
                self._needless.add(brain)
        return [trial for trial in wholes if self._needless.isdisjoint(trial.candidate.placement.pieces)]

    def alternatives(self) -> list[Alternative]:
        barred = set() if self._toggles.is_on("auto_mixed_precision_onednn_bfloat16") else {"bfloat16"}
        wanted = self._referee.export_format
        return [
            Alternative(target.name, precision)
            for target in self._request.targets
            for precision in target.float_precisions()
            if precision == "float32" or (self._request.is_lossy and precision not in barred)
            if Alternative(target.name, precision) not in self._needless
            if not (wanted and wanted.refusal(target.name, precision))
        ]

    def forms(self, after_int8: bool) -> list[Form]:
        is_on = self._toggles.is_on("implementation_selector")
        return [
            form
            for form in FORMS
            if is_on and form.after_int8 == after_int8 and (self._request.is_lossy or not form.lossy)
        ]

    @walk.collector_paused()
    def wholes(self, name: str, model: ir.Model) -> list[Candidate]:
        """`model` on each alternative."""
        pin_to_host = self._toggles.is_on("pin_to_host_optimization")
        layout = Layout(name, model, self._request.targets, self.typical_shapes, pin_to_host)
        builder = Builder(layout, self._folder, self._toggles)
        settings = Settings(self._request.threads, self._referee.protocol.callers)
        placements = list(dict.fromkeys(map(layout.spread, self.alternatives())))
        if self._request.options.single_stage:
            placements = [each for each in placements if len(set(each.pieces)) == 1]
        if not any(each.is_exact for each in placements):
            placements.append(layout.everywhere(layout.last_resort))
        return [Candidate(builder, each, settings) for each in placements]

    def best(self, wholes: Sequence[Trial], clock: Clock) -> Candidate:
        """Within the budget or not. Verifying is slow, so the steps on the way wait until the end for it."""
        ground = self._reformed(self._shaped(wholes), clock.share(0.2))
        # The most promising setting may change what is worth mixing. The others wait for the winner.
        ground = self._prefer(
            ground, [*map(ground.with_options, ground.untried_settings()[:1])], may_differ=False
        )
        self._referee.contest(self._raced)
        return ground

    def _prefer(
        self, ground: Candidate, rivals: Sequence[Candidate], or_equal: bool = False, may_differ: bool = True
    ) -> Candidate:
        """The fastest, unless it costs accuracy."""
        if not rivals:
            return ground
        referee = self._referee
        [standing] = referee.race([ground])
        self._raced += rivals
        for trial in sorted(referee.race(rivals, standing), key=Trial.rank):
            if (or_equal and trial.rank() < _TIE * standing.rank()) or referee.is_faster(trial, standing):
                for each in (standing, trial) if may_differ else ():
                    referee.measure_error(each)
                if trial.failure is None and trial.load <= max(1, 3 * standing.load):
                    return trial.candidate
        return ground

    def _row_rivals(self, contenders: Sequence[Candidate]) -> Iterator[Candidate]:
        request, referee = self._request, self._referee
        may_split = self._toggles.is_on("auto_parallel") and referee.protocol.callers == 1
        try:
            policies = self._shaping.row_policies(
                referee.lab.run_original, request.threads if may_split else 1
            )
        except EngineError:
            return
        yield from (each.with_settings(rows=rows) for each in contenders for rows in policies)

    def _padded(self, candidate: Candidate) -> list[Candidate]:
        request = self._request
        may_pad = request.traffic.has_single_rows and not request.options.single_stage
        lengths = self._shaping.lengths if may_pad else None
        return [candidate.with_settings(lengths=lengths)] if lengths else []

    def padded_mix(self, mix: Trial) -> list[Candidate]:
        """Int8 can make a model so quick that what a change of sizes costs comes to matter."""
        candidate, settings = mix.candidate, mix.candidate.settings
        is_free = not (settings.rows or settings.lengths or settings.shapes)
        is_whole = len(set(candidate.placement.pieces)) == 1 and candidate.gains_from_static_shapes
        has_a_chance = is_free and is_whole and candidate.placement.recipes and _is_small(mix, leeway=2)
        return self._padded(candidate) if has_a_chance else []

    def _shaped(self, wholes: Sequence[Trial]) -> Candidate:
        """With the settings that suit the samples' shapes."""
        fastest, request, shaping = min(wholes, key=Trial.rank), self._request, self._shaping
        ground, may_regroup = fastest.candidate, not request.options.single_stage
        contenders = [trial.candidate for trial in wholes if trial.rank() <= _CONTENDER * fastest.rank()]
        if may_regroup:
            ground = self._prefer(ground, list(self._row_rivals(contenders)))
        if ground.settings.rows:
            return ground
        static = [each for each in contenders if each.gains_from_static_shapes]
        fixed = shaping.fixed_sizes()
        rivals = [each.with_settings(shapes=fixed) for each in static if fixed]
        if _is_small(fastest):
            rivals += [padded for each in static for padded in self._padded(each)]
        # Int8 gains more from sizes that are all fixed than floats do, so a tie is reason enough.
        all_fixed = all(None not in sizes for _, sizes in fixed)
        return self._prefer(ground, rivals, or_equal=all_fixed)

    def _reformed(self, ground: Candidate, clock: Clock) -> Candidate:
        """Try each form that changes the layers, on top of those that paid."""
        lead = ground.placement.lead
        for form in self.forms(after_int8=False):
            layout = ground.builder.layout
            if clock.left < 0 or layout.name == ORIGINAL:
                break
            if model := rewritten(layout.source, form, self._toggles):
                builder = self.wholes(f"{layout.name} {form.name}", model)[0].builder
                rival = Candidate(builder, builder.layout.spread(lead), ground.settings)
                ground = self._prefer(ground, [rival], or_equal=form.saves_work)
                self._referee.tidy(ground)
        return ground
