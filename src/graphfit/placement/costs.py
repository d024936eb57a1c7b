"""Measure what each alternative of each piece, each recipe of each site, and each boundary costs."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import EngineError
from graphfit.measure.budget import Judge
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.placement.alternatives import Alternative, Cost, Costs, Link, PieceOption, Placement, SiteOption
from graphfit.placement.merge import Builder, Settings
from graphfit.precision.recipes import STATIC
from graphfit.precision.sensitivity import leaning_to_hard, steady_mean
from graphfit.targets.contract import EngineTarget

_log = logging.getLogger("graphfit")
_LEAST_CUT_SHARE = 0.005  # Of the whole time. Noise must not make a boundary look free.
_HOPELESS = 1.15  # A recipe that is this much slower on one target than on another is not studied there.
_UNHURRIED_SECONDS = 8  # But a model that is this quick to study gets every recipe on every target.
_OWED_STUDIES = 2  # The fastest target's static and dynamic int8, whatever time is left.
_MAX_CULPRITS = 3
_HARMLESS = 0.03  # Below this error, an engine is not suspected of a fault.


class _Step(NamedTuple):
    in_int8: list[int]  # Sites.
    seconds: float  # Of the whole.


def _changes(steps: Sequence[_Step], in_float: np.ndarray, in_int8: np.ndarray) -> dict[int, float]:
    """What int8 does to each site's time. The sites of a step share what it does to all other kernels."""
    changes: dict[int, float] = {}
    for before, after in itertools.pairwise(steps):
        sites = sorted({*after.in_int8} - {*before.in_int8})
        own, weights = (in_int8 - in_float)[sites], in_float[sites] + 1e-3 * after.seconds / len(sites)
        unexplained = after.seconds - before.seconds - own.sum()
        changes.update(zip(sites, own + unexplained * weights / weights.sum(), strict=True))
    return changes


class Meter:
    """`whole_seconds` times placements, all on one scale. Parts are scaled to add up to those times."""

    def __init__(
        self,
        builder: Builder,
        settings: Settings,
        lab: Lab,
        judge: Judge,
        feeds: Sequence[Feed],
        samples: Sequence[int],
        hard_samples: Sequence[int],
        whole_seconds: Callable[[Sequence[Placement]], list[float | None]],
    ) -> None:
        self._builder, self._layout = builder, builder.layout
        # Stages and kernels are timed one call at a time.
        self._alone = Settings(
            settings.threads, options=settings.options, shapes=settings.shapes, rounded=settings.rounded
        )
        self._lab, self._judge, self._feeds, self._samples = lab, judge, feeds, samples
        self._hard_samples, self._whole_seconds = hard_samples, whole_seconds

    def costs(self, alternatives: Sequence[Alternative], clock: Clock) -> Costs:
        """What `clock` leaves no time for is left out of the options."""
        timed = zip(
            alternatives, self._whole_seconds([self._layout.spread(a) for a in alternatives]), strict=True
        )
        wholes = dict(sorted(((a, seconds) for a, seconds in timed if seconds), key=lambda item: item[1]))
        if not wholes:
            return Costs([], [], [])
        sites = self._site_options(wholes, clock.share(0.6)) if any(self._builder.recipes) else []
        pieces, links = self._piece_options(wholes, clock)
        # A piece's time and error do not depend on the size of the dynamic groups, but its sites' do.
        grouped = {option.alternative for option in sites if option.alternative.dynamic_group}
        for alternative in sorted(grouped):
            plain = msgspec.structs.replace(alternative, dynamic_group=0)
            pieces += [
                msgspec.structs.replace(o, alternative=alternative) for o in pieces if o.alternative == plain
            ]
            sites += [
                msgspec.structs.replace(o, alternative=alternative) for o in sites if o.alternative == plain
            ]
        return Costs(pieces, sites, links)

    def _squared_errors(self, placement: Placement, samples: Sequence[int], merge: bool = True) -> np.ndarray:
        results = self._lab.against_original(self._builder.route(placement, self._alone, merge), samples)
        return np.square([self._judge.smooth_error(*result) for result in results])

    def _squared_error(self, placement: Placement, samples: Sequence[int]) -> float:
        return float(self._squared_errors(placement, samples).mean())

    def _piece_options(
        self, wholes: Mapping[Alternative, float], clock: Clock
    ) -> tuple[list[PieceOption], list[Link]]:
        layout, count = self._layout, len(self._layout.pieces)
        spreads = {alternative: layout.spread(alternative) for alternative in wholes}
        try:
            shares, links = (
                self._time_pieces(spreads, min(wholes.values())) if count > 1 and clock.left > 0 else ({}, [])
            )
        except EngineError as error:
            _log.info("The pieces do not run apart (%s)", error)
            shares, links = {}, []
        is_cut = bool(shares)
        if not is_cut:  # The pieces then stay together.
            shares = {alternative: np.full(count, 1 / count) for alternative in wholes}
            links = [Link(piece, piece + 1, *[max(wholes.values())] * 2) for piece in range(count - 1)]
        exact = next((spread for spread in spreads.values() if spread.is_exact), None)
        options = {}
        for alternative, spread in spreads.items():
            errors = np.zeros(count)
            if not spread.is_exact:
                try:
                    errors = self._piece_errors(spread, exact if is_cut else None, clock.share(0.5))
                except EngineError:
                    continue
            for piece, taken in enumerate(spread.pieces):
                cost = Cost(
                    float(wholes[alternative] * shares[alternative][piece]),
                    float(errors[piece]),
                    layout.weight_bytes(piece),
                )
                if taken == alternative or (piece, taken) not in options:
                    options[piece, taken] = PieceOption(piece, taken, cost)
        return list(options.values()), links

    def _time_pieces(
        self, spreads: Mapping[Alternative, Placement], fastest: float
    ) -> tuple[dict[Alternative, np.ndarray], list[Link]]:
        """Each piece's share of its alternative's time, and the boundaries' costs."""
        lead, *others = spreads.values()
        rival = next((other for other in others if other.pieces[-1].target != lead.pieces[-1].target), lead)
        in_turns = Placement(
            tuple((lead, rival)[piece % 2].pieces[piece] for piece in range(len(lead.pieces)))
        )
        routes = [
            self._builder.route(each, self._alone, merge=False) for each in (*spreads.values(), in_turns)
        ]
        routes.append(self._builder.route(lead, self._alone))
        *apart, switching, merged = map(np.array, self._lab.time_stages(routes, self._feeds, 0.5))
        times = dict(zip(spreads.values(), apart, strict=True))
        unit, cuts = fastest / merged.sum(), len(lead.pieces) - 1
        each_cut = max(unit * (apart[0].sum() - merged.sum()) / cuts, _LEAST_CUT_SHARE * fastest)
        unswitched = sum(times[(lead, rival)[piece % 2]][piece] for piece in range(cuts + 1))
        each_switch = max(unit * (switching.sum() - unswitched) / cuts, _LEAST_CUT_SHARE * fastest)
        crossing = self._layout.crossing[self._layout.cuts[1:-1]] + 1
        seconds = each_cut * (1 + crossing / crossing.mean()) / 2
        links = [
            Link(piece, piece + 1, float(cost), float(cost + each_switch))
            for piece, cost in enumerate(seconds)
        ]
        return {
            alternative: parts / parts.sum() for alternative, parts in zip(spreads, apart, strict=True)
        }, links

    def _piece_errors(self, lossy: Placement, exact: Placement | None, clock: Clock) -> np.ndarray:
        """The error of each piece when it alone is lossy, scaled to add up to that of all together."""
        count, watch = len(lossy.pieces), Clock()
        total = self._squared_error(lossy, self._samples)  # On a few, one rare error would swamp it.
        affordable = min(
            len(self._samples), int(clock.left * len(self._samples) / (2 * count * watch.elapsed))
        )
        if exact is None or affordable < 1:
            return np.full(count, total / count)
        samples = [*self._samples[:affordable], *self._hard_samples[:affordable]]
        alone = (
            Placement((*exact.pieces[:p], lossy.pieces[p], *exact.pieces[p + 1 :])) for p in range(count)
        )
        by_sample = np.transpose([self._squared_errors(each, samples, merge=False) for each in alone])
        errors = leaning_to_hard(steady_mean(by_sample[:affordable]), by_sample[affordable:])
        return errors * total / max(errors.sum(), 1e-30)

    def _site_seconds(self, placement: Placement, whole: float) -> np.ndarray:
        """Each site's time, from the kernels that the engine really ran."""
        kernels = self._lab.profile(self._builder.route(placement, self._alone), self._feeds)
        seconds = np.zeros(len(self._layout.sites))
        for kernel in kernels:
            if (site := self._layout.site_of_kernel(kernel.label)) is not None:
                seconds[site] += kernel.seconds
        if not seconds.any():  # The engine cannot time its ops.
            shares = np.array([self._layout.multiply_adds_of(site) for site in range(len(seconds))])
            return whole * shares / max(shares.sum(), 1)
        return seconds * whole / max(sum(kernel.seconds for kernel in kernels), 1e-12)

    def _all_in(self, alternative: Alternative, recipe: int) -> Placement:
        layout = self._layout
        spread = layout.spread(msgspec.structs.replace(alternative, dynamic_group=recipe))
        sites = [
            (site, recipe)
            for site, recipes in enumerate(self._builder.recipes)
            if recipes and recipe in recipes.squared_error
            if spread.pieces[layout.piece_of(site)].target == alternative.target
            and layout.takes_int8(site, alternative.target)
        ]
        return Placement(spread.pieces, tuple(sites))

    def _expected(self, site: int, recipe: int) -> float:
        recipes = self._builder.recipes[site]
        assert recipes is not None
        return recipes.squared_error[recipe]

    def _without_culprits(self, placement: Placement, clock: Clock) -> Placement:
        """Engines get some int8 patterns wrong. Find those sites by bisection, and leave them in float."""
        samples, sites = self._samples[:2], list(placement.recipes)

        def is_wrong(count: int) -> bool:
            expected = sum(self._expected(*item) for item in sites[:count]) + in_float
            return (
                self._squared_error(Placement(placement.pieces, tuple(sites[:count])), samples)
                > _HARMLESS**2 + 50 * expected
            )

        in_float = self._squared_error(
            Placement(tuple(msgspec.structs.replace(a, dynamic_group=0) for a in placement.pieces)), samples
        )
        for _ in range(_MAX_CULPRITS):
            if clock.left < 0 or not is_wrong(len(sites)):
                break
            right, wrong = 0, len(sites)
            while wrong - right > 1:
                middle = (right + wrong) // 2
                right, wrong = (right, middle) if is_wrong(middle) else (middle, wrong)
            del sites[right]
        return Placement(placement.pieces, tuple(sites))

    def _site_options(self, wholes: Mapping[Alternative, float], clock: Clock) -> list[SiteOption]:
        # Each target is studied at its fastest precision, and the fastest target first.
        leads = {a.target: a for a in reversed(list(wholes))}
        targets = [self._layout.targets[name] for name in dict.fromkeys(a.target for a in wholes)]
        jobs = [
            (leads[target.name], recipe)
            for target in targets
            if isinstance(target, EngineTarget) and "int8" in target.precisions()
            for recipe in (STATIC, *reversed(target.dynamic_groups))
        ]
        in_float = functools.cache(lambda each: self._site_seconds(self._layout.spread(each), wholes[each]))
        best: dict[int, float] = {}
        hopeless: set[tuple[Alternative, bool]] = set()
        options = []
        for lead, recipe in itertools.takewhile(
            lambda job: clock.left > 0 or job in jobs[:_OWED_STUDIES], jobs
        ):
            if (lead, recipe == STATIC) in hopeless:
                continue
            with contextlib.suppress(EngineError):
                placement = self._all_in(lead, recipe)
                placement = self._without_culprits(placement, clock) if placement.recipes else placement
                whole = self._whole_seconds([placement])[0] if placement.recipes else None
                is_behind = whole is not None and whole > _HOPELESS * best.setdefault(recipe, whole)
                if whole is None or (is_behind and clock.elapsed > _UNHURRIED_SECONDS):
                    hopeless.add((lead, recipe == STATIC))
                    continue
                in_int8 = self._site_seconds(placement, whole)
                for sibling in (each for each in wholes if each.target == lead.target):
                    steps = self._steps(placement.recipes, sibling, wholes[sibling])
                    options += [
                        self._site_option(site, recipe, sibling, seconds)
                        for site, seconds in _changes(steps, in_float(sibling), in_int8).items()
                    ]
        return options

    def _steps(self, recipes: Sequence[tuple[int, int]], rest: Alternative, seconds: float) -> list[_Step]:
        """From no layer in int8 to all. Depthwise layers gain little by themselves, so they come last.

        The precision of the rest is part of each step, since engines convert around int8 layers.
        """
        layout = self._layout
        pieces = layout.spread(msgspec.structs.replace(rest, dynamic_group=recipes[0][1])).pieces
        dense = tuple(item for item in recipes if len(layout.sites[item[0]].lead.weights) == 1)
        placements = [Placement(pieces, each) for each in dict.fromkeys([dense, tuple(recipes)]) if each]
        timed = zip(placements, self._whole_seconds(placements), strict=True)
        return [_Step([], seconds), *(_Step([*dict(each.recipes)], whole) for each, whole in timed if whole)]

    def _site_option(self, site: int, recipe: int, alternative: Alternative, seconds: float) -> SiteOption:
        size = -3 * sum(layer.weights.size for layer in self._layout.sites[site].layers)
        cost = Cost(float(seconds), self._expected(site, recipe), size)
        grouped = msgspec.structs.replace(alternative, dynamic_group=recipe)
        return SiteOption(site, recipe, self._layout.piece_of(site), grouped, cost)
