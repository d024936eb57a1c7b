"""Each site's int8 forms, with the error that each is expected to add."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.graph.layers import Site
from graphfit.graph.quantized import Grid, IntegerForm, QuantizedLayer
from graphfit.measure.clock import Clock
from graphfit.precision import grids
from graphfit.precision.calibration import Calibration, calibrate
from graphfit.precision.rounding import quantize_layer
from graphfit.precision.sensitivity import OutputError, Probe, local_error

STATIC = 0  # A recipe is the size of its dynamic groups, or this for a grid that calibration fixed.
_HEADROOMS = (1.0, 1.25, 1.6, 2.0)
_log = logging.getLogger("graphfit")


class Needs(msgspec.Struct, frozen=True):
    """What the targets in use ask of the recipes."""

    weight_bits: int
    dynamic_groups: tuple[int, ...]
    output_grids: bool


class SiteRecipes(msgspec.Struct):
    static: list[IntegerForm]  # One for each layer of the site.
    dynamic: list[IntegerForm]
    squared_error: dict[int, float]  # By recipe: an estimate of what it adds at the outputs.

    def layers(self, site: Site, recipe: int) -> list[QuantizedLayer]:
        forms = self.static if recipe == STATIC else self.dynamic
        return [QuantizedLayer(layer, form, recipe) for layer, form in zip(site.layers, forms, strict=True)]


def _static_grids(sites: Sequence[Site], calibration: Calibration, headroom: float) -> list[Grid]:
    found = []
    for site in sites:
        shifted = not any(layer.is_padded for layer in site.layers)
        grid = grids.static_grid(calibration.of_input(site), site.channel_gain, shifted, headroom)
        found.append(grids.for_convolution(grid) if site.lead.window else grid)
    return found


def _with_output_grids(
    site: Site, forms: list[IntegerForm], calibration: Calibration, next_grids: dict[str, Grid]
) -> list[IntegerForm]:
    """A convolution writes straight onto the next one's grid where it can."""
    completed = []
    for layer, form in zip(site.layers, forms, strict=True):
        ranges, grid = calibration.of_output(layer), next_grids.get(layer.rectified or layer.output)
        if layer.window and ranges and (grid is None or grid.shift.any()):
            grid = grids.static_grid(ranges, np.ones(len(layer.bias)), shifted=False, headroom=1)
        completed.append(dataclasses.replace(form, output_grid=grid if layer.window else None))
    return completed


def make_recipes(
    model: ir.Model,
    sites: Sequence[Site],
    calibration_feeds: Sequence[Feed],
    search_feeds: Sequence[Feed],
    needs: Needs,
    distance: OutputError,
    seed: int,
    clock: Clock,
) -> list[SiteRecipes | None]:
    """Takes about half of `clock`, at most. Sites that it leaves no time for get None."""
    calibration = calibrate(model, sites, calibration_feeds, needs.output_grids, seed, clock.share(0.15))
    _log.info("Calibrated %d layer inputs on %d samples", len(sites), calibration.samples)
    clock.check()
    probe = Probe(model, sites, distance)
    choices = [_static_grids(sites, calibration, headroom) for headroom in _HEADROOMS]
    static = probe.widest_good(choices, search_feeds, clock.share(0.05))
    dynamic = {
        index: grids.dynamic_grid(calibration.moments[site.lead].channel_power(), site.channel_gain)
        for index, site in enumerate(sites)
        if needs.dynamic_groups and site.lead.window is None
    }
    noise: dict[tuple[int, int], list[float]] = defaultdict(list)

    def observe(index: int, x: np.ndarray) -> None:
        site = sites[index]
        noise[index, STATIC].append(local_error(site, grids.rounding_noise(site, x, static[index])))
        for group in needs.dynamic_groups if index in dynamic else ():
            noise[index, group].append(
                local_error(site, grids.rounding_noise(site, x, dynamic[index], group))
            )

    clock.check()
    gains = probe.gains(static, search_feeds, clock.share(0.12), observe)
    del probe
    _log.info("Measured each layer's effect on the outputs, on %d samples", len(noise[0, STATIC]))

    def rounded(site: Site, grid: Grid) -> tuple[list[IntegerForm], float]:
        results = [
            quantize_layer(layer, calibration.moments[layer], grid, needs.weight_bits)
            for layer in site.layers
        ]
        return [form for form, _ in results], sum(error for _, error in results)

    next_grids = {site.lead.input: grid for site, grid in zip(sites, static, strict=True) if site.lead.window}
    recipes: list[SiteRecipes | None] = [None] * len(sites)
    rounding_clock = clock.share(0.4)
    for index, site in enumerate(sites):
        if rounding_clock.left < 0:
            break
        static_forms, static_error = rounded(site, static[index])
        dynamic_forms, dynamic_error = rounded(site, dynamic[index]) if index in dynamic else ([], 0.0)
        errors = {STATIC: static_error} | dict.fromkeys(
            needs.dynamic_groups if dynamic_forms else (), dynamic_error
        )
        expected = {
            recipe: float(gains[index] * (np.mean(noise[index, recipe]) + errors[recipe]))
            for recipe in errors
        }
        if np.isfinite([*expected.values()]).all():
            recipes[index] = SiteRecipes(
                _with_output_grids(site, static_forms, calibration, next_grids), dynamic_forms, expected
            )
        for layer in site.layers:
            del calibration.moments[layer]
    _log.info("Rounded the weights of %d layers", sum(len(each.static) for each in recipes if each))
    return recipes
