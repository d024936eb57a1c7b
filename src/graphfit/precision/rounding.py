"""Round a layer's weights so that its output, not each weight, stays close."""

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


def _response(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return (weights @ inputs.swapaxes(1, 2)).reshape(-1)


class _Drift:
    """The error of each output's mean while weights are rounded, where no bias will take it up.

    This adds the square of that error to what `Rounder` keeps small, without a second factorization.
    `start` is [groups, outputs]. The others are by block, with the inputs in the order of rounding.
    """

    def __init__(
        self, start: np.ndarray, mean: np.ndarray, feedback: np.ndarray, stiffness: np.ndarray
    ) -> None:
        runs = len(mean) // len(start)
        self._error = np.repeat(start / runs, runs, axis=0).astype(np.float32)
        lever = mean.copy()  # How far a slip of each weight moves the mean, once later ones have answered it.
        for k in reversed(range(1, lever.shape[1])):
            lever[:, :k] -= feedback[:, k, :k] * lever[:, k, None]
        ease = lever / stiffness
        still_to_come = np.cumsum((lever * ease)[:, ::-1], axis=1)[:, ::-1]
        self._lever, self._share = lever.astype(np.float32), (ease / (1 + still_to_come)).astype(np.float32)

    def remedy(self, k: int) -> np.ndarray:
        return self._share[:, k, None] * self._error

    def add(self, k: int, slip: np.ndarray) -> None:
        self._error += self._lever[:, k, None] * slip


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

    def _round(
        self, layer: Layer, steps: np.ndarray, nearest: Nearest, mean: np.ndarray, drift: _Drift | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The weights as [groups, outputs, inputs], and what they lose of the output on the `mean` input."""
        moments, feedback = self._moments, self._feedback
        exact = layer.weights.reshape(*layer.weights.shape[:2], -1)
        weights = moments.in_blocks(exact).swapaxes(1, 2)[self._order]
        steps = moments.in_blocks(steps, fill=1).swapaxes(1, 2)[self._order]
        rounded, errors = np.empty_like(weights), np.empty_like(weights)
        for start in range(0, weights.shape[1], _PANEL):
            panel = slice(start, start + _PANEL)
            wanted = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
            for k in range(start, start + wanted.shape[1]):
                best = wanted[:, k - start] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
                rounded[:, k] = nearest(best + drift.remedy(k) if drift else best, steps[:, k])
                errors[:, k] = weights[:, k] - rounded[:, k]
                if drift:
                    drift.add(k, best - rounded[:, k])
        weights[self._order] = rounded
        rounded = moments.from_blocks(weights.swapaxes(1, 2))
        return rounded, _response(exact - rounded, mean)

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

        rounded, lost = self._round(layer, steps, nearest, self._mean)
        bias = layer.bias + lost - _response(rounded, _by_input(layer, grid.shift * grid.step.astype(float)))
        weights = np.rint(rounded / steps).astype(np.int8).reshape(layer.weights.shape)
        return IntegerForm(
            grid, weights, scale.reshape((-1, runs) if runs > 1 else -1), bias.astype(np.float32)
        )

    def to_bfloat16(self, layer: Layer, centre: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Weights, as the upper halves of float32 numbers, and their bias, for an input less `centre`.

        Engines round the bias too. That error is the same at all positions, so the weights make up for it.
        """
        taken = _by_input(layer, np.zeros(layer.channels) if centre is None else centre.astype(float))
        bias = layer.bias + _response(layer.weights.reshape(*layer.weights.shape[:2], -1), taken)
        mean = self._mean - taken
        in_order = self._moments.in_blocks(mean)[:, 0][self._order]
        bias_error = (bias - _in_bfloat16(bias)).reshape(len(layer.weights), -1)
        drift = _Drift(bias_error, in_order, self._feedback, self._stiffness)
        rounded, lost = self._round(layer, np.ones_like(mean), lambda x, _: _in_bfloat16(x), mean, drift)
        halves = rounded.astype(ml_dtypes.bfloat16).view(np.uint16)
        return halves.reshape(layer.weights.shape), _in_bfloat16(bias + lost)


def weights_error(layer: Layer, form: IntegerForm, patches: np.ndarray) -> float:
    """The squared error that the form's weights add at each output position, on `Layer.patches`."""
    groups, outputs = layer.weights.shape[:2]
    scale = form.scale.reshape(groups, outputs, -1, 1)
    rounded = (form.weights.reshape(*scale.shape[:3], -1) * scale).reshape(groups, outputs, -1)
    offset = _response(rounded, _by_input(layer, form.grid.shift)) + form.bias - layer.bias
    gap = rounded / _by_input(layer, form.grid.step) - layer.weights.reshape(rounded.shape)
    errors = gap @ patches.T.reshape(groups, -1, len(patches)) + offset.reshape(groups, outputs, 1)
    return float(np.square(errors).sum()) / len(patches)
