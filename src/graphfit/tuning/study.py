"""The costly groundwork for mixing: int8 recipes and measured costs, from the cache where it has them."""

import dataclasses
import logging
import statistics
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
_HARDEST, _STANDS_OUT = 4, 2  # How many samples, and the factor over the median error.


def _unlike_first(samples: list[int]) -> list[int]:
    """Probing may have time for only the first few, so those should be no neighbours."""
    return [sample for offset in range(NEIGHBOURS) for sample in samples[offset::NEIGHBOURS]]


def _hardest(referee: Referee) -> list[int]:
    """The samples that stand out by their error in a lossy candidate so far. None is one that confirms."""
    usable, excess = {*referee.parts.calibration, *referee.parts.search}, dict[int, float]()
    for candidate in (each for each in referee.trials if not each.is_exact):
        known = referee.entry(candidate).errors
        loads = {s: referee.judge.verdict([known[s]], margin=False).load for s in known if s in usable}
        usual = statistics.median(loads.values()) if loads else 0
        excess |= {s: load / usual for s, load in loads.items() if load > _STANDS_OUT * usual > 0}
    return sorted(excess, key=excess.__getitem__, reverse=True)[:_HARDEST]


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
        calibrator, hard = referee.crew.calibrate, request.samples.take(_hardest(referee))
        distance, seed = request.judge.smooth_error, request.options.seed
        try:
            recipes = make_recipes(
                layout.model, layout.sites, *feeds, needs, distance, seed, clock, calibrator, hard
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
        samples = _unlike_first(referee.parts.search), _hardest(referee)
        meter = Meter(
            base.builder, base.settings, referee.lab, referee.judge, referee.feeds, *samples, whole_seconds
        )
        costs = meter.costs(alternatives, clock)
        _log.info("Timed the alternatives of %d pieces", len(base.builder.layout.pieces))
        cache.put("costs", costs)
    return costs
