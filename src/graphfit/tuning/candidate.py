"""A whole way to run the model, and what was measured of it."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from graphfit.measure.budget import Verdict
from graphfit.passes.forms import FORMS
from graphfit.placement.alternatives import Placement
from graphfit.placement.merge import Builder, Settings, runs_of
from graphfit.plan.schema import Referral, Route
from graphfit.precision.recipes import STATIC
from graphfit.targets.contract import EngineTarget

ORIGINAL = "original"

Options = tuple[tuple[str, str, str], ...]


def options_of(target: str, setting: Mapping[str, str]) -> Options:
    return tuple((target, *item) for item in setting.items())


class Referring(NamedTuple):
    output: str
    min_norm: float
    share: float  # Of the samples whose output has a shorter row.
    to: "Candidate"


@dataclasses.dataclass(frozen=True)
class Candidate:
    builder: Builder
    placement: Placement
    settings: Settings
    referring: Referring | None = None

    def _pieces_with_lossy_floats(self) -> set[int]:
        """A lossy form may match in any."""
        has_lossy_form = any(form.lossy and form.name in self.settings.forms for form in FORMS)
        pieces = enumerate(self.placement.pieces)
        return {piece for piece, each in pieces if has_lossy_form or each.precision != "float32"}

    @functools.cached_property
    def lossy_pieces(self) -> frozenset[int]:
        """Those that round more than float32 does."""
        in_int8 = {self.builder.layout.piece_of(site) for site, _ in self.placement.recipes}
        return frozenset(in_int8 | self._pieces_with_lossy_floats())

    @property
    def head_noise(self) -> float:
        """What int8 adds to each result of a last layer, at most. Infinite if anything else is rounded."""
        layout, sites = self.builder.layout, {site for site, _ in self.placement.recipes}
        if not sites <= layout.heads or self._pieces_with_lossy_floats():
            return math.inf
        made = ((layout.sites[site], self.builder.recipes[site]) for site in sites)
        return max((each.noise(site) for site, each in made if each), default=math.inf)

    @property
    def can_clip(self) -> bool:
        return any(recipe == STATIC for _, recipe in self.placement.recipes)

    @property
    def is_exact(self) -> bool:
        return not self.lossy_pieces

    @property
    def is_float(self) -> bool:
        """Whether it holds no range or threshold that unseen samples could overstep."""
        return not (self.placement.recipes or self.referring)

    @property
    def has_rounded_weights(self) -> bool:
        return self.settings.rounded and any(each.precision == "bfloat16" for each in self.placement.pieces)

    @property
    def targets(self) -> list[EngineTarget]:
        return list(dict.fromkeys(map(self.builder.target_of, self.placement.pieces)))

    @property
    def gains_from_static_shapes(self) -> bool:
        return any(target.gains_from_static_shapes for target in self.targets)

    @functools.cached_property
    def key(self) -> str:
        """Equal for candidates of any run that would be built from the same bytes."""
        recipes = self.builder.recipes_digest if self.placement.recipes or self.has_rounded_weights else None
        referring = self.referring and (self.referring.output, self.referring.min_norm, self.referring.to.key)
        content = self.builder.layout.digest, recipes, self.placement, self.settings, referring
        return hashlib.sha256(msgspec.json.encode(content)).hexdigest()

    def route(self) -> Route:
        route = self.builder.route(self.placement, self.settings)
        if (rule := self.referring) is None:
            return route
        referral = Referral(rule.output, rule.min_norm, rule.to.route().stages)
        return msgspec.structs.replace(route, referral=referral)

    def with_settings(self, **changes: Any) -> "Candidate":
        return dataclasses.replace(self, settings=msgspec.structs.replace(self.settings, **changes))

    def with_options(self, options: Options) -> "Candidate":
        return self.with_settings(options=self.settings.options + options)

    def untried_settings(self) -> list[Options]:
        """The settings of its engines that it does not have yet."""
        offered = (
            options_of(target.name, each) for target in self.targets for each in target.settings_to_try()
        )
        return [options for options in offered if not set(options) <= set(self.settings.options)]

    def __str__(self) -> str:
        layout, settings = self.builder.layout, self.settings
        words = [" + ".join(str(run.alternative) for run in runs_of(layout, self.placement))]
        layers = {False: 0, True: 0}
        for site, recipe in self.placement.recipes:
            layers[bool(recipe)] += len(layout.sites[site].layers)
        words += [
            f"{count} layers in {'dynamic ' * dynamic}int8" for dynamic, count in layers.items() if count
        ]
        words += ["bfloat16 weights fitted"] * self.has_rounded_weights
        words += [f"{layout.name} graph", *settings.forms, *["fixed sizes"] * bool(settings.shapes)]
        if self.referring:
            words.append(f"the closest {self.referring.share:.0%} of calls again exactly")
        if settings.lengths:
            words.append(f"queries padded to {'/'.join(map(str, settings.lengths.sizes))}")
        if settings.rows:
            words += ["padding trimmed"] * bool(settings.rows.mask)
            words += [f"{settings.rows.replicas} replicas"] * (settings.rows.replicas > 1)
        used = {each.target for each in self.placement.pieces}
        words += [f"{key}={value}" for target, key, value in settings.options if target in used]
        return ", ".join([*words, f"{settings.threads} thread{'s' * (settings.threads > 1)}"])


@dataclasses.dataclass
class Trial:
    candidate: Candidate
    # Measured in turns with the incumbent and scaled by that one's figure, so that all trials compare.
    seconds: float | None = None
    interval: tuple[float, float] = (0, 0)
    size: int = 0
    verdict: Verdict | None = None  # On the search samples.
    confirmed: Verdict | None = None  # On the confirming samples.
    load: float = 0.0  # The most of the budget that it used on any samples.
    failure: str | None = None

    def rank(self) -> float:
        return math.inf if self.failure or self.seconds is None else self.seconds

    @property
    def is_verified(self) -> bool:
        return self.confirmed is not None and self.load <= 1 and self.failure is None
