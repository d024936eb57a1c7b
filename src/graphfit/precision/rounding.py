"""Round a layer's weights to integers so that its output, not each weight, stays close."""

import numpy as np

from graphfit.graph.layers import Layer
from graphfit.graph.quantized import Grid, IntegerForm
from graphfit.precision.statistics import Moments

_PANEL = 64


def round_with_feedback(
    weights: np.ndarray, covariance: np.ndarray, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Round input by input, and let the inputs still to come make up for the error so far.

    `weights` is [blocks, inputs, outputs]. This is GPTQ in the form that needs one factorization and no
    inverse (LDLQ). Returns the integers, and the variance of the error in each block's outputs.
    """
    factor = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    pivots = np.diagonal(factor, axis1=1, axis2=2)
    feedback = np.ascontiguousarray((factor / pivots[:, None, :]).swapaxes(1, 2), np.float32)
    errors, residuals = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        wanted = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for offset in range(wanted.shape[1]):
            k = start + offset
            target = wanted[:, offset] + (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
            rounded = np.minimum(np.maximum(np.rint(target), -limit), limit)
            errors[:, k], residuals[:, k] = weights[:, k] - rounded, target - rounded
    variance = (np.square(pivots)[:, None, :] @ np.square(residuals))[:, 0]
    return np.rint(weights - errors), variance


def quantize_layer(layer: Layer, moments: Moments, grid: Grid, bits: int) -> tuple[IntegerForm, float]:
    """The layer for inputs on `grid`, and the squared error that its weights add at each output position."""
    groups, outputs, inputs, taps = layer.weights.shape
    limit = 2 ** (bits - 1) - 1

    def by_input(vector: np.ndarray) -> np.ndarray:
        return np.repeat(vector, taps).reshape(groups, 1, inputs * taps)

    folded = layer.weights.reshape(groups, outputs, -1) * by_input(grid.step)
    largest = np.abs(folded).max(axis=2, keepdims=True)
    # The bias must fit into 32 bits in units of the scale, also where a channel's weights have died away.
    least = np.abs(layer.bias).reshape(largest.shape) / 2**29 + np.float32(1e-30)
    scale = np.maximum(largest / limit, least)

    mean, covariance = moments.mean_and_covariance()
    step = moments.in_blocks(by_input(grid.step), fill=1)
    covariance /= step * step.swapaxes(1, 2)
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
    exact = moments.in_blocks(folded / scale).swapaxes(1, 2)[block, order]
    ordered = np.take_along_axis(covariance[block, order], order[:, None, :], axis=2)
    rounded, variance = round_with_feedback(exact, ordered, limit)
    integers = moments.from_blocks(rounded[block, np.argsort(order, axis=1)].swapaxes(1, 2))

    # The bias takes up the grid's shift, and the mean of the weights' error.
    mean_units = moments.from_blocks(mean[:, None]).astype(np.float64) / by_input(grid.step)
    drift = folded @ mean_units.swapaxes(1, 2) - scale * (
        integers @ (mean_units + by_input(grid.shift)).swapaxes(1, 2)
    )
    bias = (layer.bias + drift.reshape(-1)).astype(np.float32)
    weights = integers.astype(np.int8).reshape(layer.weights.shape)
    error = (variance.reshape(groups, -1, outputs).sum(axis=1) * np.square(scale[:, :, 0])).sum()
    return IntegerForm(grid, weights, scale.reshape(-1), bias), float(error)
