"""The costly groundwork for mixing: int8 recipes and measured costs, from the cache where it has them."""

import dataclasses
import logging
from collections.abc import Sequence

from graphfit.errors import EngineError
from graphfit.formats import dialect_of
from graphfit.measure.cache import Cache
from graphfit.measure.clock import Clock
from graphfit.measure.error import NEIGHBOURS
from graphfit.placement.alternatives import Alternative, Costs, Placement
from graphfit.placement.costs import Meter
from graphfit.placement.layout import Layout
from graphfit.precision.recipes import Needs, SiteRecipes, make_recipes
from graphfit.tuning.candidate import Candidate, Trial
from graphfit.tuning.referee import Referee
from graphfit.tuning.request import Request

_log = logging.getLogger("graphfit")


def _unlike_first(samples: list[int]) -> list[int]:
    """Probing may have time for only the first few, so those should be no neighbours."""
    return [sample for offset in range(NEIGHBOURS) for sample in samples[offset::NEIGHBOURS]]


def int8_recipes(
    request: Request, referee: Referee, layout: Layout, cache: Cache, clock: Clock
) -> list[SiteRecipes | None]:
    targets = [target for target in request.targets if "int8" in target.precisions()]
    if not (request.is_lossy and targets and layout.sites):
        return []
    if not dialect_of(layout.model).can_quantize:
        request.notes.append(
            "The model could not be converted to an opset that has int8. Export it at opset 17."
        )
        return []
    needs = Needs(
        weight_bits=min(target.int8_style().weight_bits for target in targets),
        dynamic_groups=tuple(sorted({group for target in targets for group in target.dynamic_groups})),
        output_grids=any(target.int8_style().integer_ops for target in targets),
        grouped_scales=dialect_of(layout.model).has_grouped_scales,
        bfloat16=any("bfloat16" in target.precisions() for target in request.targets),
    )
    cache = cache.within(layout.digest, needs)
    recipes = cache.get("recipes", list[SiteRecipes | None])
    if recipes is None:
        feeds = (
            request.samples.take(sorted(referee.parts.calibration)),
            request.samples.take(_unlike_first(referee.parts.search)),
        )
        distance, seed = request.judge.smooth_error, request.options.seed
        try:
            recipes = make_recipes(
                layout.model, layout.sites, *feeds, needs, distance, seed, clock, referee.crew.calibrate
            )
        except EngineError as error:
            request.notes.append(f"Int8 was not tried: calibration failed ({error}). Check the samples.")
            return []
        cache.put("recipes", recipes)
    return recipes


def measured_costs(
    referee: Referee, base: Candidate, alternatives: Sequence[Alternative], cache: Cache, clock: Clock
) -> Costs:
    timed: list[Trial] = []

    def whole_seconds(placements: Sequence[Placement]) -> list[float | None]:
        # A busy machine slows precisions unequally, so close rivals are best timed beside each other.
        pacer = min(timed, key=Trial.rank, default=referee.best)
        referee.tidy(pacer.candidate)
        trials = referee.race([dataclasses.replace(base, placement=each) for each in placements], pacer)
        timed.extend(trials)
        return [None if trial.failure else trial.seconds for trial in trials]

    cache = cache.within(base.builder.layout.digest, base.builder.recipes_digest, base.settings, alternatives)
    costs = cache.get("costs", Costs)
    if costs is None:
        samples = _unlike_first(referee.parts.search)
        meter = Meter(
            base.builder, base.settings, referee.lab, referee.judge, referee.feeds, samples, whole_seconds
        )
        costs = meter.costs(alternatives, clock)
        _log.info("Timed the alternatives of %d pieces", len(base.builder.layout.pieces))
        cache.put("costs", costs)
    return costs
