"""Round a layer's weights so that its output, not each weight, stays close."""

import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from graphfit.graph.layers import Layer
from graphfit.graph.quantized import Grid, IntegerForm
from graphfit.precision.statistics import Moments

_PANEL = 64

# (the weights wanted for one input, their steps) -> the nearest that can be stored.
Nearest = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _by_input(layer: Layer, vector: np.ndarray) -> np.ndarray:
    groups, _, inputs, taps = layer.weights.shape
    return np.repeat(vector, taps).reshape(groups, 1, inputs * taps)


def _in_bfloat16(array: np.ndarray) -> np.ndarray:
    return array.astype(ml_dtypes.bfloat16).astype(np.float32)


class Rounder:
    """Rounds input by input, and lets the inputs still to come make up for the error so far.

    This is GPTQ in the form that needs one factorization and no inverse (LDLQ). It serves all layers that
    share `moments`, in any type. `reach` is in proportion to how far each channel may stray.
    """

    def __init__(self, moments: Moments, reach: np.ndarray) -> None:
        self._moments = moments
        mean, covariance = moments.mean_and_covariance()
        self._mean = moments.from_blocks(mean[:, None]).astype(np.float64)
        units = moments.in_blocks(_by_input(moments.layer, reach), fill=1)
        covariance /= units * units.swapaxes(1, 2)
        diagonal = np.arange(moments.block)
        variances = covariance[:, diagonal, diagonal].clip(0)
        # Few rows make directions look unused that fresh data does use.
        doubt = max(0.01, 0.1 * moments.block / max(moments.rows, 1))
        covariance[:, diagonal, diagonal] += (
            doubt * variances + 0.01 * variances.mean(axis=1, keepdims=True) + 1e-12
        )
        # The inputs that matter most go first, while the most others are left to make up for them.
        order = np.argsort(-variances, axis=1)
        self._order = np.arange(len(order))[:, None], order
        ordered = np.take_along_axis(covariance[self._order], order[:, None, :], axis=2)
        factor = np.linalg.cholesky(ordered[:, ::-1, ::-1])[:, ::-1, ::-1] * units.swapaxes(1, 2)[self._order]
        pivots = np.diagonal(factor, axis1=1, axis2=2)
        self._feedback = np.ascontiguousarray((factor / pivots[:, None, :]).swapaxes(1, 2), np.float32)
        self._stiffness = np.square(pivots, dtype=np.float64)  # What a slip of each weight costs.

    @functools.cached_property
    def _steering(self) -> tuple[np.ndarray, np.ndarray]:
        """By input: how far a slip of its weight moves the output's mean, and the slip that suits a drift."""
        lever = self._moments.in_blocks(self._mean)[:, 0][self._order]
        for k in reversed(range(1, lever.shape[1])):
            lever[:, :k] -= self._feedback[:, k, :k] * lever[:, k, None]
        ease = lever / self._stiffness
        still_to_come = np.cumsum((lever * ease)[:, ::-1], axis=1)[:, ::-1]
        return lever.astype(np.float32), (ease / (1 + still_to_come)).astype(np.float32)

    def _round(
        self, layer: Layer, steps: np.ndarray, nearest: Nearest, bias_error: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weights as [groups, outputs, inputs], and a bias that takes up the mean of their error.

        With `bias_error`, the weights make up for that, and keep the mean of their own error small.
        """
        moments, feedback = self._moments, self._feedback
        exact = layer.weights.reshape(*layer.weights.shape[:2], -1)
        weights = moments.in_blocks(exact).swapaxes(1, 2)[self._order]
        steps = moments.in_blocks(steps, fill=1).swapaxes(1, 2)[self._order]
        rounded, errors = np.empty_like(weights), np.empty_like(weights)
        if bias_error is not None:
            lever, slip = self._steering
            runs = len(weights) // len(exact)
            drift = np.repeat(bias_error.reshape(len(exact), -1) / runs, runs, axis=0)
        for start in range(0, weights.shape[1], _PANEL):
            panel = slice(start, start + _PANEL)
            wanted = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
            for k in range(start, start + wanted.shape[1]):
                best = wanted[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
                if bias_error is None:
                    rounded[:, k] = nearest(best, steps[:, k])
                else:
                    rounded[:, k] = nearest(best + slip[:, k, None] * drift, steps[:, k])
                    drift += lever[:, k, None] * (best - rounded[:, k])
                errors[:, k] = weights[:, k] - rounded[:, k]
        weights[self._order] = rounded
        rounded = moments.from_blocks(weights.swapaxes(1, 2))
        return rounded, layer.bias + ((exact - rounded) @ self._mean.swapaxes(1, 2)).reshape(-1)

    def to_integers(self, layer: Layer, grid: Grid, bits: int, group: int = 0) -> IntegerForm:
        """The layer for inputs on `grid`.

        Where `group` divides the inputs, each run of that many gets its own scale. One huge weight then
        coarsens only its run, and not its whole row.
        """
        limit, units = 2 ** (bits - 1) - 1, _by_input(layer, grid.step)
        rows, width = layer.weights.shape[:2], units.shape[2]
        runs = width // group if group and width % group == 0 else 1
        largest = np.abs(layer.weights.reshape(*rows, -1) * units).reshape(*rows, runs, -1).max(axis=3)
        # The bias must fit into 32 bits in units of the scale, also where a channel's weights have died away.
        scale = np.maximum(largest / limit, np.abs(layer.bias).reshape(*rows, 1) / 2**29 + np.float32(1e-30))
        steps = np.repeat(scale, width // runs, axis=2) / units

        def nearest(wanted: np.ndarray, step: np.ndarray) -> np.ndarray:
            return np.minimum(np.maximum(np.rint(wanted / step), -limit), limit) * step

        rounded, bias = self._round(layer, steps, nearest)
        bias -= (rounded @ _by_input(layer, grid.shift * grid.step.astype(float)).swapaxes(1, 2)).reshape(-1)
        weights = np.rint(rounded / steps).astype(np.int8).reshape(layer.weights.shape)
        return IntegerForm(
            grid, weights, scale.reshape((-1, runs) if runs > 1 else -1), bias.astype(np.float32)
        )

    def to_bfloat16(self, layer: Layer) -> tuple[np.ndarray, np.ndarray]:
        """Weights, as the upper halves of float32 numbers, and the bias that goes with them.

        Engines round the bias too. That error is the same at all positions, so it does the most harm.
        """
        unused = _by_input(layer, np.ones(layer.channels))
        bias_error = layer.bias - _in_bfloat16(layer.bias)
        rounded, bias = self._round(layer, unused, lambda wanted, _: _in_bfloat16(wanted), bias_error)
        halves = rounded.astype(ml_dtypes.bfloat16).view(np.uint16)
        return halves.reshape(layer.weights.shape), _in_bfloat16(bias)


def weights_error(layer: Layer, form: IntegerForm, patches: np.ndarray) -> float:
    """The squared error that the form's weights add at each output position, on `Layer.patches`."""
    groups, outputs = layer.weights.shape[:2]
    scale = form.scale.reshape(groups, outputs, -1, 1)
    rounded = (form.weights.reshape(*scale.shape[:3], -1) * scale).reshape(groups, outputs, -1)
    offset = (rounded @ _by_input(layer, form.grid.shift).swapaxes(1, 2)).reshape(-1) + form.bias - layer.bias
    gap = rounded / _by_input(layer, form.grid.step) - layer.weights.reshape(rounded.shape)
    errors = gap @ patches.T.reshape(groups, -1, len(patches)) + offset.reshape(groups, outputs, 1)
    return float(np.square(errors).sum()) / len(patches)
