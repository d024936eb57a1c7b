"""Each site's rounded forms, with the error that each is expected to add."""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import ml_dtypes
import msgspec
import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.formats import dialect_of
from graphfit.graph.layers import Site
from graphfit.graph.quantized import Grid, IntegerForm, QuantizedLayer
from graphfit.measure.clock import Clock
from graphfit.precision import centring, grids
from graphfit.precision.calibration import Calibration, calibrate
from graphfit.precision.rounding import Rounder, weights_error
from graphfit.precision.sensitivity import OutputError, Probe, local_error

STATIC = 0  # A recipe is the size of its dynamic groups, or this for a grid that calibration fixed.
_PATCHES = 64  # Of a sample, on which the rounded weights are tried.
_log = logging.getLogger("graphfit")


class Needs(msgspec.Struct, frozen=True):
    """What the targets in use ask of the recipes."""

    weight_bits: int
    dynamic_groups: tuple[int, ...]
    output_grids: bool
    grouped_scales: bool = False  # Weights of dynamic layers get a scale for each group.
    bfloat16: bool = False


class SiteRecipes(msgspec.Struct):
    static: list[IntegerForm]  # One for each layer of the site.
    dynamic: list[IntegerForm]
    squared_error: dict[int, float]  # By recipe: an estimate of what it adds at the outputs.
    bfloat16: list[tuple[np.ndarray, np.ndarray]]  # Weights and bias, if a target computes in that.
    centre: np.ndarray | None = None  # Those are for an input that has had this taken off.

    def noise(self, site: Site) -> float:
        """The spread that the static grid's rounding gives each result. The dynamic recipe's is less."""
        results = sum(len(layer.bias) for layer in site.layers)
        return math.sqrt(site.channel_gain @ np.square(self.static[0].grid.step) / 12 / results)

    def layers(self, site: Site, recipe: int) -> list[QuantizedLayer]:
        forms = self.static if recipe == STATIC else self.dynamic
        return [QuantizedLayer(layer, form, recipe) for layer, form in zip(site.layers, forms, strict=True)]


def write_bfloat16(model: ir.Model, made: Sequence[tuple[Site, SiteRecipes]]) -> None:
    """Give these sites the weights that were rounded for the samples."""
    centring.write_centred(model, [(site, each.centre) for site, each in made if each.centre is not None])
    layers = [
        dataclasses.replace(layer, weights=halves.view(ml_dtypes.bfloat16).astype(np.float32), bias=bias)
        for site, each in made
        for layer, (halves, bias) in zip(site.layers, each.bfloat16, strict=False)
    ]
    dialect_of(model).reweigh(model, layers)


def _static_grids(
    sites: Sequence[Site], calibration: Calibration, probe: Probe, feeds: Sequence[Feed], clock: Clock
) -> list[tuple[Grid, float]]:
    """Each site's grid, and the squared error that its clipping is expected to add at each position."""
    choices = [
        grids.StaticGrids(
            calibration.of_input(site), site.channel_gain, not any(layer.is_padded for layer in site.layers)
        )
        for site in sites
    ]
    for feed in feeds:
        for site, choice, x in zip(sites, choices, probe.observe(feed)[1], strict=True):
            choice.try_on(site.channel_rows(x))
        if clock.left < 0:
            break
    found = []
    for site, (grid, clipping) in zip(sites, map(grids.StaticGrids.best, choices), strict=True):
        grid = grids.below(grid, site.lead.ceiling)
        found.append((grids.for_convolution(grid) if site.lead.window else grid, clipping))
    return found


def _with_output_grids(
    site: Site, forms: list[IntegerForm], calibration: Calibration, next_grids: dict[str, Grid]
) -> list[IntegerForm]:
    """A convolution writes straight onto the next one's grid where it can."""
    completed = []
    for layer, form in zip(site.layers, forms, strict=True):
        ranges, grid = calibration.of_output(layer), next_grids.get(layer.rectified or layer.output)
        if layer.window and ranges and (grid is None or grid.shift.any()):
            grid = grids.StaticGrids(ranges, np.ones(len(layer.bias)), shifted=False).best()[0]
        completed.append(dataclasses.replace(form, output_grid=grid if layer.window else None))
    return completed


def _rounded(
    site: Site,
    grid: Grid,
    calibration: Calibration,
    needs: Needs,
    next_grids: dict[str, Grid],
    may_centre: bool,
) -> SiteRecipes:
    moments = [calibration.moments.pop(layer) for layer in site.layers]
    rounders = {each: Rounder(each, grid.step) for each in set(moments)}
    layers = [(rounders[each], layer) for each, layer in zip(moments, site.layers, strict=True)]
    static = [rounder.to_integers(layer, grid, needs.weight_bits) for rounder, layer in layers]
    dynamic = []
    if needs.dynamic_groups and site.lead.window is None:
        evened = grids.dynamic_grid(moments[0].channel_power(), site.channel_gain)
        group = max(needs.dynamic_groups) if needs.grouped_scales else 0
        dynamic = [rounder.to_integers(layer, evened, needs.weight_bits, group) for rounder, layer in layers]
    centre = centring.centre_of(site, moments[0]) if needs.bfloat16 and may_centre else None
    bfloat16 = [rounder.to_bfloat16(layer, centre) for rounder, layer in layers if needs.bfloat16]
    static = _with_output_grids(site, static, calibration, next_grids)
    return SiteRecipes(static, dynamic, {}, bfloat16, centre)


def _local_errors(
    site: Site, made: SiteRecipes, x: np.ndarray, groups: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[int, float]]:
    """By recipe, the squared error at each position of the site's own outputs. Clipping is left out."""
    if not x.size:
        return
    patches = [layer.patches(x, _PATCHES, rng) for layer in site.layers]
    for forms, recipes in ((made.static, [STATIC]), (made.dynamic, groups)):
        if forms:
            of_weights = sum(map(weights_error, site.layers, forms, patches))
            for recipe in recipes:
                noise = grids.rounding_noise(site, x, forms[0].grid, recipe)
                yield recipe, of_weights + local_error(site, noise)


@np.errstate(all="ignore")  # A site whose numbers overflow gets no recipe.
def make_recipes(
    model: ir.Model,
    sites: Sequence[Site],
    calibration_feeds: Sequence[Feed],
    search_feeds: Sequence[Feed],
    needs: Needs,
    distance: OutputError,
    seed: int,
    clock: Clock,
    calibrator: Callable[..., Calibration] = calibrate,
    hard_feeds: Sequence[Feed] = (),
) -> list[SiteRecipes | None]:
    """Takes about half of `clock`, at most. Sites that it leaves no time for get None."""
    calibration = calibrator(model, sites, calibration_feeds, needs.output_grids, seed, clock.share(0.15))
    _log.info("Calibrated %d layer inputs on %d samples", len(sites), calibration.samples)
    clock.check()
    probe = Probe(model, sites, distance)
    static, clipping = zip(
        *_static_grids(sites, calibration, probe, search_feeds, clock.share(0.06)), strict=True
    )
    next_grids = {site.lead.input: grid for site, grid in zip(sites, static, strict=True) if site.lead.window}
    hurry, centrable = clock.share(0.35), centring.centrable(model, sites)
    recipes = [
        _rounded(site, grid, calibration, needs, next_grids, site in centrable) if hurry.left > 0 else None
        for site, grid in zip(sites, static, strict=True)
    ]
    _log.info("Rounded the weights of %d layers", sum(len(each.static) for each in recipes if each))

    local: list[dict[int, list[float]]] = [defaultdict(list) for _ in sites]
    rng = np.random.default_rng(seed)

    def observe(index: int, x: np.ndarray) -> None:
        if made := recipes[index]:
            for recipe, error in _local_errors(sites[index], made, x, needs.dynamic_groups, rng):
                local[index][recipe].append(error + clipping[index] * (recipe == STATIC))

    clock.check()
    gains = probe.gains(static, search_feeds, hard_feeds, clock.share(0.16), observe)
    _log.info("Measured each layer's effect on the outputs, on %d samples", len(local[0][STATIC]))
    for made, gain, errors in zip(recipes, gains, local, strict=True):
        expected = {recipe: float(gain * np.mean(each)) for recipe, each in errors.items()}
        if made and np.isfinite([*expected.values()]).all():
            made.squared_error = expected
    return [made if made and made.squared_error else None for made in recipes]
