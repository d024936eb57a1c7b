"""Convolutions and matrix products with constant weights, in one form for every model format."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Window:
    """How a convolution slides over the axes after the channels."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]

    @property
    def is_padded(self) -> bool:
        return any(before or after for before, after in self.pads)


@dataclass(frozen=True, eq=False)
class Layer:
    """`output = weights @ input + bias`. It holds names, so that it also fits copies of its model."""

    node: str
    input: str
    output: str  # After the bias, where a node of its own adds that.
    weights: np.ndarray  # [groups, outputs in a group, inputs in a group, taps of the window]
    bias: np.ndarray
    channel_axis: int  # Of input and output.
    window: Window | None = None
    rectified: str | None = None  # The result of a Relu that alone reads the output.
    ceiling: float = math.inf  # What the input never exceeds, as after a Relu6.

    @property
    def channels(self) -> int:
        return self.weights.shape[0] * self.weights.shape[2]

    @property
    def is_padded(self) -> bool:
        return self.window is not None and self.window.is_padded

    @cached_property
    def channel_gain(self) -> np.ndarray:
        """The squared error at the output that a unit of noise in each input channel causes."""
        return np.einsum("goit,goit->gi", self.weights, self.weights).reshape(-1).astype(np.float64)

    def along_channels(self, vector: np.ndarray) -> np.ndarray:
        """`vector`, shaped to broadcast along the channels of the input or output."""
        trailing = len(self.window.kernel) if self.window and self.channel_axis == 1 else 0
        return vector.reshape(1, -1, *[1] * trailing) if trailing else vector

    def patches(self, x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """What the weights multiply at up to `count` random positions: [positions, channels * taps]."""
        x = np.moveaxis(x, self.channel_axis, -1)
        if self.window is None:
            rows = x.reshape(-1, x.shape[-1])
            return rows if len(rows) <= count else rows[rng.choice(len(rows), count, replace=False)]
        window, spatial = self.window, tuple(range(1, x.ndim - 1))
        if window.is_padded:
            padded = np.pad(np.moveaxis(x, -1, 1), [(0, 0), (0, 0), *window.pads])
            x = np.moveaxis(padded, 1, -1)
        spans = tuple(
            (size - 1) * step + 1 for size, step in zip(window.kernel, window.dilations, strict=True)
        )
        views = np.lib.stride_tricks.sliding_window_view(x, spans, spatial)
        strided = [slice(None, None, step) for step in (1, *window.strides, 1, *window.dilations)]
        views = views[tuple(strided)]
        grid = views.shape[: x.ndim - 1]
        positions = rng.choice(math.prod(grid), min(count, math.prod(grid)), replace=False)
        return views[np.unravel_index(positions, grid)].reshape(len(positions), -1)


@dataclass(frozen=True, eq=False)
class Site:
    """The layers that read one tensor. They share its integer form, and so take one recipe together."""

    layers: tuple[Layer, ...]

    @property
    def lead(self) -> Layer:
        return self.layers[0]

    @cached_property
    def channel_gain(self) -> np.ndarray:
        return np.sum([layer.channel_gain for layer in self.layers], axis=0)

    def channel_rows(self, x: np.ndarray) -> np.ndarray:
        """The site's tensor as [positions, channels]."""
        return np.moveaxis(x, self.lead.channel_axis, -1).reshape(-1, self.lead.channels)


def sites_of(layers: list[Layer]) -> list[Site]:
    readers: dict[tuple[str, int], list[Layer]] = {}
    for layer in layers:
        readers.setdefault((layer.input, layer.channel_axis), []).append(layer)
    return [Site(tuple(group)) for group in readers.values()]
