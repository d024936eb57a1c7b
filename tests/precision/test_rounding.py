import dataclasses

import ml_dtypes
import numpy as np
import pytest

from graphfit.graph.layers import Layer, Site
from graphfit.precision import grids, statistics
from graphfit.precision.rounding import Rounder, weights_error
from graphfit.precision.sensitivity import leaning_to_hard, steady_mean
from graphfit.precision.statistics import FOLDS, Moments, Ranges
from tests.models import weights

WIDTH = 96


def correlated(count, seed):
    """Channels of very unlike sizes, off centre, that share a few causes."""
    rng = np.random.default_rng(seed)
    mixed = rng.normal(size=(count, 8)) @ weights(8, WIDTH) + 0.1 * rng.normal(size=(count, WIDTH))
    return ((mixed + 1) * np.geomspace(0.1, 30, WIDTH)).astype(np.float32)


def calibrated(matrix):
    layer = Layer("n", "x", "y", matrix[None, :, :, None], weights(len(matrix)), channel_axis=-1)
    ranges, moments = Ranges(WIDTH), Moments(layer, 32)
    for seed in range(32):
        ranges.add(x := correlated(64, seed), -1, seed % FOLDS)
        moments.add(x, np.random.default_rng(0))
    return layer, moments, grids.StaticGrids(ranges, layer.channel_gain, shifted=True).best()[0]


@pytest.mark.parametrize("block", [40, 1536])
@pytest.mark.parametrize("bits", [7, 8])
def test_feedback_beats_rounding_to_nearest_on_fresh_data(bits, block, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_BLOCK", block)
    matrix = weights(32, WIDTH)
    layer, moments, grid = calibrated(matrix)
    form = Rounder(moments, grid.step).to_integers(layer, grid, bits)
    x, scale = correlated(2000, 99), form.scale[:, None]
    exact = x @ matrix.T + layer.bias
    ours = (x / grid.step + grid.shift) @ (form.weights[0, :, :, 0] * scale).T + form.bias
    nearest = x / grid.step @ (np.rint(matrix * grid.step / scale) * scale).T + layer.bias
    error = np.square(ours - exact).sum(axis=1).mean()
    assert np.abs(form.weights).max() <= 2 ** (bits - 1) - 1
    assert error < 0.4 * np.square(nearest - exact).sum(axis=1).mean()
    assert weights_error(layer, form, x) == pytest.approx(error, rel=0.01)


def test_a_scale_for_each_group_confines_the_harm_of_a_huge_weight():
    matrix = weights(32, WIDTH)
    matrix[:, 0] *= 1000
    layer, moments, grid = calibrated(matrix)
    whole, grouped = (Rounder(moments, grid.step).to_integers(layer, grid, 8, group) for group in (0, 16))
    assert grouped.scale.shape == (32, WIDTH // 16)
    x = correlated(500, 99)
    assert weights_error(layer, grouped, x) < 0.2 * weights_error(layer, whole, x)
    assert Rounder(moments, grid.step).to_integers(layer, grid, 8, group=64).scale.shape == (32,)


def test_fitted_bfloat16_weights_beat_the_nearest_on_fresh_data():
    matrix = weights(32, WIDTH)
    layer, moments, grid = calibrated(matrix)
    halves, bias = Rounder(moments, grid.step).to_bfloat16(layer)
    x, fitted = correlated(2000, 99), halves.view(ml_dtypes.bfloat16).astype(np.float32)[0, :, :, 0]
    nearest = matrix.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert np.linalg.norm(x @ (fitted - matrix).T + bias - layer.bias) < 0.5 * np.linalg.norm(
        x @ (nearest - matrix).T
    )


def test_held_out_samples_that_stray_widen_the_grid():
    ranges = Ranges(WIDTH)
    for fold in range(FOLDS):
        ranges.add(correlated(512, fold), -1, fold)

    def step(stray):
        choices = grids.StaticGrids(ranges, np.ones(WIDTH), shifted=True)
        choices.try_on(stray * correlated(512, 99))
        return np.median(choices.best()[0].step)

    assert step(2) > 1.3 * step(1)


def test_a_dead_output_channel_keeps_its_bias():
    matrix = weights(4, WIDTH)
    matrix[0] = 0
    layer, moments, grid = calibrated(matrix)
    form = Rounder(moments, grid.step).to_integers(layer, grid, 8)
    assert form.bias[0] == layer.bias[0]
    assert np.abs(form.bias / form.scale).max() < 2**31


def test_steps_for_each_channel_beat_one_for_the_tensor():
    layer, _, grid = calibrated(weights(32, WIDTH))
    x = correlated(500, 99)
    noise = grids.rounding_noise(Site((layer,)), x, grid)
    assert np.linalg.norm(noise) < 0.5 * (np.ptp(x) / 255 / np.sqrt(12)) * np.sqrt(x.size)


def test_zero_is_exact_on_every_grid_and_padding_gets_no_shift():
    layer, _, shifted = calibrated(weights(32, WIDTH))
    ranges = Ranges(WIDTH)
    ranges.add(correlated(64, 0), -1, 0)
    unshifted = grids.StaticGrids(ranges, layer.channel_gain, shifted=False).best()[0]
    assert not unshifted.shift.any()
    for grid in (shifted, unshifted, grids.for_convolution(shifted)):
        assert not grids.rounding_noise(Site((layer,)), np.zeros((1, WIDTH), np.float32), grid).any()


def test_a_channel_that_was_silent_in_calibration_still_has_a_range():
    ranges = Ranges(3)
    for fold in range(FOLDS):
        ranges.add(np.array([[0.0, 1.0, 2.0]]), -1, fold)
    grid = grids.StaticGrids(ranges, np.ones(3), shifted=True).best()[0]
    assert not grid.signed
    assert grid.step[0] * 255 > 0.1


def test_one_wild_sample_does_not_decide_the_ranking():
    squared_errors = np.array([[1.0, 2.0]] * 15 + [[1000.0, 0.0]])
    steady = steady_mean(squared_errors)
    assert steady[1] > steady[0]
    assert steady.sum() == pytest.approx(squared_errors.mean(axis=0).sum())


def test_hard_samples_have_half_the_say_in_sharing_out_the_error():
    totals = np.array([1.0, 3.0])
    assert leaning_to_hard(totals, [[50.0, 0.0], [0.0, 0.0], [np.inf, 1.0]]) == pytest.approx([2.5, 1.5])
    assert leaning_to_hard(totals, []) == pytest.approx(totals)


def test_ranges_widen_where_sources_differ():
    def reach(scales):
        ranges = Ranges(WIDTH)
        for fold, scale in enumerate(scales):
            ranges.add(scale * correlated(512, fold), -1, fold)
        grid = grids.StaticGrids(ranges, np.ones(WIDTH), shifted=True).best()[0]
        return np.median(255 * grid.step / (ranges.high[0] - ranges.low[0]))

    assert reach([1, 1, 1, 2]) > 1.2 * reach([1, 1, 1, 1])


@pytest.mark.parametrize("block", [40, 1536])
@pytest.mark.parametrize("is_centred", [False, True])
def test_the_weights_make_up_for_a_bias_in_bfloat16(block, is_centred, monkeypatch):
    monkeypatch.setattr(statistics, "MAX_BLOCK", block)
    matrix = weights(32, WIDTH)
    layer, moments, grid = calibrated(matrix)
    layer = dataclasses.replace(layer, bias=1000 * layer.bias / layer.bias.std())
    centre = 0.5 * moments.channel_mean() if is_centred else None
    halves, bias = Rounder(moments, grid.step).to_bfloat16(layer, centre)
    x, fitted = correlated(2000, 99), halves.view(ml_dtypes.bfloat16).astype(np.float32)[0, :, :, 0]
    error = (x - centre if is_centred else x) @ fitted.T + bias - (x @ matrix.T + layer.bias)
    plain = layer.bias.astype(ml_dtypes.bfloat16).astype(np.float32) - layer.bias
    assert not (bias.view(np.uint32) & 0xFFFF).any()
    assert np.square(error).mean() < 0.1 * np.square(plain).mean()
