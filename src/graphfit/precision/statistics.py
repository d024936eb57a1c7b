"""Running summaries of a tensor over many samples. None of them grows with the number of samples."""

import math

import numpy as np

from graphfit.graph.layers import Layer

# Weights are rounded in runs of at most this many inputs. Time and memory grow with its square.
MAX_BLOCK = 1536
FOLDS = 4


class Ranges:
    """How far each channel reaches. The second-farthest fold of samples shows what unseen ones may do."""

    def __init__(self, channels: int) -> None:
        self._above, self._below = np.zeros((2, FOLDS, channels))  # Zero counts as seen.
        self.positions = 0

    def add(self, x: np.ndarray, channel_axis: int, fold: int) -> None:
        others = tuple(axis for axis in range(x.ndim) if axis != channel_axis % x.ndim)
        self._above[fold] = np.maximum(self._above[fold], x.max(axis=others, initial=0))
        self._below[fold] = np.maximum(self._below[fold], -x.min(axis=others, initial=0))
        self.positions += x.size // x.shape[channel_axis]

    def absorb(self, other: "Ranges") -> None:
        self._above = np.maximum(self._above, other._above)
        self._below = np.maximum(self._below, other._below)
        self.positions += other.positions

    @property
    def high(self) -> np.ndarray:
        """[the farthest, the second-farthest] for each channel."""
        return _two_largest(self._above)

    @property
    def low(self) -> np.ndarray:
        return -_two_largest(self._below)


def _two_largest(rows: np.ndarray) -> np.ndarray:
    return np.sort(rows, axis=0)[:-3:-1]


class Moments:
    """The mean and covariance of what one layer's weights multiply, in independent blocks."""

    def __init__(self, layer: Layer, expected_samples: int) -> None:
        self.layer = layer
        groups, _, inputs, taps = layer.weights.shape
        self._width = inputs * taps
        runs = math.ceil(self._width / MAX_BLOCK)
        self.block = math.ceil(self._width / runs)
        self._shape = groups, runs, self.block
        self._rows_per_sample = math.ceil(max(4096, 6 * self.block) / expected_samples)
        self._centre: np.ndarray | None = None
        self._sum = np.zeros((groups * runs, self.block))
        self._products = np.zeros((groups * runs, self.block, self.block), np.float32)
        self._pending: list[np.ndarray] = []
        self.rows = 0

    def in_blocks(self, array: np.ndarray, fill: float = 0) -> np.ndarray:
        """[groups, n, inputs * taps] -> [blocks, n, block]"""
        groups, runs, block = self._shape
        padded = np.pad(array, [(0, 0), (0, 0), (0, runs * block - self._width)], constant_values=fill)
        return padded.reshape(groups, -1, runs, block).swapaxes(1, 2).reshape(groups * runs, -1, block)

    def from_blocks(self, array: np.ndarray) -> np.ndarray:
        groups, runs, block = self._shape
        joined = array.reshape(groups, runs, -1, block).swapaxes(1, 2).reshape(groups, -1, runs * block)
        return joined[:, :, : self._width]

    def add(self, x: np.ndarray, rng: np.random.Generator) -> None:
        if x.size:
            self._pending.append(self.layer.patches(x, self._rows_per_sample, rng).copy())
        # A product of few rows spends its time on rewriting the matrix.
        if sum(map(len, self._pending)) >= 512:
            self._flush()

    def _flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending)
        self._pending.clear()
        blocks = self.in_blocks(rows.reshape(len(rows), self._shape[0], -1).swapaxes(0, 1))
        if self._centre is None:  # Float32 sums of uncentred products would cancel badly.
            self._centre = blocks.mean(axis=1)
        blocks = blocks - self._centre[:, None]
        self._sum += blocks.sum(axis=1)
        self._products += blocks.swapaxes(1, 2) @ blocks
        self.rows += len(rows)

    def absorb(self, mean: np.ndarray, covariance: np.ndarray, rows: int) -> None:
        """Add what another process saw of the same layer."""
        if not rows:
            return
        if self._centre is None:
            self._centre = mean
        offset = mean - self._centre
        self._sum += rows * offset
        self._products += rows * (covariance + offset[:, :, None] * offset[:, None, :])
        self.rows += rows

    def mean_and_covariance(self) -> tuple[np.ndarray, np.ndarray]:
        self._flush()
        offset = (self._sum / max(self.rows, 1)).astype(np.float32)
        covariance = self._products / max(self.rows, 1) - offset[:, :, None] * offset[:, None, :]
        return offset if self._centre is None else self._centre + offset, covariance

    def _by_channel(self, blocks: np.ndarray) -> np.ndarray:
        return self.from_blocks(blocks[:, None]).reshape(self.layer.channels, -1).mean(axis=1)

    def channel_mean(self) -> np.ndarray:
        self._flush()
        return self._by_channel(self._sum / max(self.rows, 1) + (0 if self._centre is None else self._centre))

    def channel_power(self) -> np.ndarray:
        """The mean square of each input channel."""
        self._flush()
        offset, rows = self._sum / max(self.rows, 1), max(self.rows, 1)
        variance = np.diagonal(self._products, axis1=1, axis2=2) / rows - offset**2
        power = variance.clip(0) + (offset + (0 if self._centre is None else self._centre)) ** 2
        return self._by_channel(power)
