"""A whole way to run the model, and what was measured of it."""

import dataclasses
from typing import Any

import msgspec

from graphfit.measure.budget import Verdict
from graphfit.placement.alternatives import Placement
from graphfit.placement.merge import Builder, Settings, runs_of
from graphfit.plan.schema import Route

ORIGINAL = "original"


@dataclasses.dataclass(frozen=True)
class Candidate:
    builder: Builder
    placement: Placement
    settings: Settings
    has_lossy_forms: bool = False

    @property
    def is_exact(self) -> bool:
        return self.placement.is_exact and not self.has_lossy_forms

    def route(self) -> Route:
        return self.builder.route(self.placement, self.settings)

    def with_settings(self, **changes: Any) -> "Candidate":
        return dataclasses.replace(self, settings=msgspec.structs.replace(self.settings, **changes))

    def __str__(self) -> str:
        layout, settings = self.builder.layout, self.settings
        words = [" + ".join(str(run.alternative) for run in runs_of(layout, self.placement))]
        layers = {False: 0, True: 0}
        for site, recipe in self.placement.recipes:
            layers[bool(recipe)] += len(layout.sites[site].layers)
        words += [
            f"{count} layers in {'dynamic ' * dynamic}int8" for dynamic, count in layers.items() if count
        ]
        words += [f"{layout.name} graph", *settings.forms, *["fixed sizes"] * bool(settings.shapes)]
        words += [f"{key}={value}" for _, key, value in settings.options]
        return ", ".join([*words, f"{settings.threads} thread{'s' * (settings.threads > 1)}"])


@dataclasses.dataclass
class Trial:
    candidate: Candidate
    # Measured in turns with the incumbent of the time, and scaled by that one's figure. So all trials compare.
    seconds: float | None = None
    interval: tuple[float, float] = (0, 0)
    size: int = 0
    verdict: Verdict | None = None  # On the search samples.
    confirmed: Verdict | None = None  # On the confirming samples.
    load: float = 0.0  # The most of the budget that it used on any samples.
    failure: str | None = None

    @property
    def is_verified(self) -> bool:
        return self.confirmed is not None and self.load <= 1 and self.failure is None
