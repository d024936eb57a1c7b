"""Choose each tensor's integer grid by the error that it causes at its layers' outputs."""

import itertools

import numpy as np

from graphfit.graph.layers import Site
from graphfit.graph.quantized import Grid
from graphfit.precision.statistics import Ranges

_WIDENINGS = (1.0, 1.1, 1.2, 1.35, 1.5, 1.75, 2.0, 2.5, 3.2, 4.0)
# A channel that adds little noise can have a far wider range for free. In shares of the mean channel's noise.
_FLOORS = (0.02, 0.1, 0.3, 1.0, 3.0)
# Fresh data strays further than a held-out sample does.
_CLIP_WEIGHT = 4
_MOST_OUTSIDE = 4096  # Of one tensor's values beyond the narrowest grid, about this many are looked at.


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


def _beyond(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.square(x - x.clip(low, high))


class StaticGrids:
    """Grids for one tensor, with a step for each channel. Wide ones round coarsely, and narrow ones clip.

    Clipping is judged on held-out data: on the samples given to `try_on`, and with the ranges taken without
    each channel's farthest fold, on that fold. Without `shifted`, zero maps to zero, as padding needs.
    """

    def __init__(self, ranges: Ranges, gain: np.ndarray, shifted: bool) -> None:
        self._gain = gain = np.maximum(gain, 1e-6 * gain.max() + 1e-30)
        self._signed, self._shifted = bool(ranges.low.any()), shifted
        choices = list(itertools.product(_WIDENINGS, _FLOORS))
        (self._low, self._high), without_farthest = (
            np.stack([_reach(low, high, gain, *choice, shifted) for choice in choices], axis=1)
            for low, high in zip(ranges.low, ranges.high, strict=True)
        )
        beyond = _beyond(np.stack([ranges.low[0], ranges.high[0]])[:, None], *without_farthest)
        self._clipped_in_folds = beyond.sum(axis=0) @ gain / max(ranges.positions, 1)
        self._clipped, self._positions = np.zeros(len(choices)), 0

    def try_on(self, rows: np.ndarray) -> None:
        """`rows` is [positions, channels]."""
        outside = np.flatnonzero((rows < self._low.max(axis=0)) | (rows > self._high.min(axis=0)))
        stride = 1 + len(outside) // _MOST_OUTSIDE
        positions, channels = np.unravel_index(outside[::stride], rows.shape)
        beyond = _beyond(rows[positions, channels], self._low[:, channels], self._high[:, channels])
        self._clipped += stride * beyond @ self._gain[channels]
        self._positions += len(rows)

    def best(self) -> tuple[Grid, float]:
        """The grid, and the squared error that its clipping is expected to add at each position."""
        rounding = ((self._high - self._low) / 255) ** 2 / 12 @ self._gain
        clipping = self._clipped / max(self._positions, 1) + self._clipped_in_folds
        best = np.argmin(rounding + _CLIP_WEIGHT * clipping)
        low, high = self._low[best], self._high[best]
        step = np.where(high - low > 1e-20, (high - low) / 254, 1.0)
        shift = np.rint(-(high + low) / 2 / step) if self._signed and self._shifted else np.zeros_like(step)
        return Grid(step.astype(np.float32), shift.astype(np.float32), self._signed), float(clipping[best])


def below(grid: Grid, ceiling: float) -> Grid:
    """No level is wasted beyond a bound. An integer convolution then keeps that bound by saturating."""
    return grid if grid.signed else Grid(np.minimum(grid.step, np.float32(ceiling / 255)), grid.shift, False)


def dynamic_grid(power: np.ndarray, gain: np.ndarray) -> Grid:
    """Steps that share the spread between channels evenly between a tensor and the weights."""
    # A channel that was silent in calibration may not be on other data.
    floored = [
        side + 0.5 * np.minimum(side, np.quantile(side, 0.95)).mean() + 1e-30 for side in (power, gain)
    ]
    step = (floored[0] / floored[1]) ** 0.25
    step /= np.median(step)
    return Grid(step.astype(np.float32), np.zeros(len(step), np.float32), signed=True)


def rounding_noise(site: Site, x: np.ndarray, grid: Grid, dynamic_group: int = 0) -> np.ndarray:
    """What rounding to the grid adds to the site's tensor, clipping aside."""
    step = site.lead.along_channels(grid.step)
    units = x / step
    if not dynamic_group:
        return (np.rint(units) - units) * step
    channels = x.shape[-1]
    largest = np.maximum.reduceat(np.abs(units), np.arange(0, channels, dynamic_group), axis=-1)
    fine = np.repeat(np.maximum(largest, 1e-30) / 127, dynamic_group, axis=-1)[..., :channels]
    return (np.rint(units / fine) * fine - units) * step


def for_convolution(grid: Grid) -> Grid:
    """The same levels as unsigned numbers, where the shift allows it: convolutions run faster on those."""
    return Grid(grid.step, grid.shift + 128, signed=False) if grid.signed and grid.shift.any() else grid
