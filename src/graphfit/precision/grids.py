"""Choose each tensor's integer grid by the error that it causes at its layers' outputs."""

import itertools

import numpy as np

from graphfit.graph.layers import Site
from graphfit.graph.quantized import Grid
from graphfit.precision.statistics import Ranges

_WIDENINGS = (1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5)
# A channel that adds little noise can have a far wider range for free. In shares of the mean channel's noise.
_FLOORS = (0.02, 0.1, 0.3, 1.0)
# An extreme value seldom comes alone, and fresh data strays further than a held-out sample does.
_CLIP_WEIGHT = 10


def _reach(
    low: np.ndarray, high: np.ndarray, gain: np.ndarray, widening: float, floor: float, shifted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value that each channel's grid covers."""
    has_negatives = bool(low.any())
    if has_negatives and not shifted:
        high = np.maximum(high, -low)
        low = -high
    span = high - low
    least = np.minimum(floor * np.mean(gain * span**2) / gain, 16 * span.max() ** 2)
    extra = widening * np.sqrt(span**2 + least) - span
    # The extra room goes to the side that the tensor leans to: a Gelu has no use for it below.
    below = -low.sum() / max(span.sum(), 1e-30)
    return low - below * extra, high + (1 - below) * extra


def static_grid(ranges: Ranges, gain: np.ndarray, shifted: bool, headroom: float) -> Grid:
    """A step for each channel. Without `shifted`, zero maps to zero, as padding needs.

    A wide range rounds coarsely and a narrow one clips. Clipping is judged on held-out data: ranges taken
    without each channel's farthest fold are tried on that fold. `headroom` widens the result further.
    """
    gain = np.maximum(gain, 1e-6 * gain.max() + 1e-30)
    lowest, highest = ranges.low, ranges.high

    def error(choice: tuple[float, float]) -> float:
        low, high = _reach(lowest[1], highest[1], gain, *choice, shifted)
        rounding = ranges.positions * ((high - low) / 255) ** 2 / 12
        clipping = (highest[0] - high).clip(0) ** 2 + (low - lowest[0]).clip(0) ** 2
        return float(gain @ (rounding + _CLIP_WEIGHT * clipping))

    best = min(itertools.product(_WIDENINGS, _FLOORS), key=error)
    low, high = _reach(lowest[0], highest[0], gain, best[0] * headroom, best[1], shifted)
    signed = bool(lowest.any())
    step = np.where(high - low > 1e-20, (high - low) / 254, 1.0)
    shift = np.rint(-(high + low) / 2 / step) if signed and shifted else np.zeros_like(step)
    return Grid(step.astype(np.float32), shift.astype(np.float32), signed)


def dynamic_grid(power: np.ndarray, gain: np.ndarray) -> Grid:
    """Steps that share the spread between channels evenly between a tensor and the weights."""
    floored = [np.maximum(side, 1e-2 * np.median(side) + 1e-8 * side.max() + 1e-20) for side in (power, gain)]
    step = (floored[0] / floored[1]) ** 0.25
    step /= np.median(step)
    return Grid(step.astype(np.float32), np.zeros(len(step), np.float32), signed=True)


def rounding_noise(site: Site, x: np.ndarray, grid: Grid, dynamic_group: int = 0) -> np.ndarray:
    """What rounding to the grid adds to the site's tensor."""
    step, shift = site.lead.along_channels(grid.step), site.lead.along_channels(grid.shift)
    units = x / step + shift
    if not dynamic_group:
        return (np.rint(units).clip(*grid.limits) - units) * step
    channels = x.shape[-1]
    largest = np.maximum.reduceat(np.abs(units), np.arange(0, channels, dynamic_group), axis=-1)
    fine = np.repeat(np.maximum(largest, 1e-30) / 127, dynamic_group, axis=-1)[..., :channels]
    return (np.rint(units / fine) * fine - units) * step


def for_convolution(grid: Grid) -> Grid:
    """The same levels as unsigned numbers, where the shift allows it: convolutions run faster on those."""
    return Grid(grid.step, grid.shift + 128, signed=False) if grid.signed and grid.shift.any() else grid
