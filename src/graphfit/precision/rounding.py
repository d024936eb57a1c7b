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


def _round_with_feedback(
    weights: np.ndarray, steps: np.ndarray, covariance: np.ndarray, nearest: Nearest
) -> np.ndarray:
    """Round input by input, and let the inputs still to come make up for the error so far.

    `weights` and `steps` are [blocks, inputs, outputs]. This is GPTQ in the form that needs one factorization
    and no inverse (LDLQ).
    """
    factor = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    pivots = np.diagonal(factor, axis1=1, axis2=2)
    feedback = np.ascontiguousarray((factor / pivots[:, None, :]).swapaxes(1, 2), np.float32)
    rounded, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for k in range(start, start + wanted.shape[1]):
            within = (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            rounded[:, k] = nearest(wanted[:, k - start] + within, steps[:, k])
            errors[:, k] = weights[:, k] - rounded[:, k]
    return rounded


def _fitted(
    weights: np.ndarray, steps: np.ndarray, units: np.ndarray, moments: Moments, nearest: Nearest
) -> tuple[np.ndarray, np.ndarray]:
    """Round `weights`, [groups, outputs, inputs], which multiply inputs in these `units`.

    Also returns what the bias must take up.
    """
    mean, covariance = moments.mean_and_covariance()
    in_blocks = moments.in_blocks(units, fill=1)
    covariance /= in_blocks * in_blocks.swapaxes(1, 2)
    diagonal = np.arange(moments.block)
    variances = covariance[:, diagonal, diagonal].clip(0)
    # Few rows make directions look unused that fresh data does use.
    doubt = max(0.01, 0.1 * moments.block / max(moments.rows, 1))
    covariance[:, diagonal, diagonal] += (
        doubt * variances + 0.01 * variances.mean(axis=1, keepdims=True) + 1e-12
    )

    # The inputs that matter most go first, while the most others are left to make up for them.
    order = np.argsort(-variances, axis=1)
    block = np.arange(len(order))[:, None]
    ordered = np.take_along_axis(covariance[block, order], order[:, None, :], axis=2)
    exact = moments.in_blocks(weights).swapaxes(1, 2)[block, order]
    steps = moments.in_blocks(steps, fill=1).swapaxes(1, 2)[block, order]
    rounded = _round_with_feedback(exact, steps, ordered, nearest)
    rounded = moments.from_blocks(rounded[block, np.argsort(order, axis=1)].swapaxes(1, 2))
    mean_units = moments.from_blocks(mean[:, None]).astype(np.float64) / units
    return rounded, ((weights - rounded) @ mean_units.swapaxes(1, 2)).reshape(-1)


def _by_input(layer: Layer, vector: np.ndarray) -> np.ndarray:
    groups, _, inputs, taps = layer.weights.shape
    return np.repeat(vector, taps).reshape(groups, 1, inputs * taps)


def quantize_layer(layer: Layer, moments: Moments, grid: Grid, bits: int, group: int = 0) -> IntegerForm:
    """The layer for inputs on `grid`.

    Where `group` divides the inputs, each run of that many gets its own scale. One huge weight then
    coarsens only its run, and not its whole row.
    """
    limit, units = 2 ** (bits - 1) - 1, _by_input(layer, grid.step)
    folded = layer.weights.reshape(*layer.weights.shape[:2], -1) * units
    runs = folded.shape[2] // group if group and folded.shape[2] % group == 0 else 1
    largest = np.abs(folded).reshape(*folded.shape[:2], runs, -1).max(axis=3)
    # The bias must fit into 32 bits in units of the scale, also where a channel's weights have died away.
    least = np.abs(layer.bias).reshape(*folded.shape[:2], 1) / 2**29 + np.float32(1e-30)
    scale = np.maximum(largest / limit, least)
    steps = np.repeat(scale, folded.shape[2] // runs, axis=2)

    def nearest(wanted: np.ndarray, step: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(np.rint(wanted / step), -limit), limit) * step

    rounded, drift = _fitted(folded, steps, units, moments, nearest)
    integers = np.rint(rounded / steps)
    shifted = (integers * steps) @ _by_input(layer, grid.shift).astype(np.float64).swapaxes(1, 2)
    bias = (layer.bias + drift - shifted.reshape(-1)).astype(np.float32)
    weights = integers.astype(np.int8).reshape(layer.weights.shape)
    return IntegerForm(grid, weights, scale.reshape((-1, runs) if runs > 1 else -1), bias)


def weights_error(layer: Layer, form: IntegerForm, patches: np.ndarray) -> float:
    """The squared error that the form's weights add at each output position, on `Layer.patches`."""
    groups, outputs = layer.weights.shape[:2]
    scale = form.scale.reshape(groups, outputs, -1, 1)
    rounded = (form.weights.reshape(*scale.shape[:3], -1) * scale).reshape(groups, outputs, -1)
    offset = (rounded @ _by_input(layer, form.grid.shift).swapaxes(1, 2)).reshape(-1) + form.bias - layer.bias
    gap = rounded / _by_input(layer, form.grid.step) - layer.weights.reshape(rounded.shape)
    errors = gap @ patches.T.reshape(groups, -1, len(patches)) + offset.reshape(groups, outputs, 1)
    return float(np.square(errors).sum()) / len(patches)


def round_to_bfloat16(layer: Layer, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Weights, as the upper halves of float32 numbers, and the bias that goes with them."""

    def nearest(wanted: np.ndarray, _: np.ndarray) -> np.ndarray:
        return wanted.astype(ml_dtypes.bfloat16)

    weights = layer.weights.reshape(*layer.weights.shape[:2], -1)
    units = np.ones((len(weights), 1, weights.shape[2]), np.float32)
    rounded, drift = _fitted(weights, units, units, moments, nearest)
    halves = rounded.astype(ml_dtypes.bfloat16).view(np.uint16)
    return halves.reshape(layer.weights.shape), (layer.bias + drift).astype(np.float32)
