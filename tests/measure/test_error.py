from math import inf, nan

import numpy as np
import pytest

from graphfit import InputError
from graphfit.measure.error import error_bound, find_metric, output_error, overall_error


@pytest.mark.parametrize(
    ("metric", "original", "candidate", "expected"),
    [
        ("relative-l2", [3.0, 4], [3.0, 4.5], 0.1),
        ("relative-l2", [0.0], [0.0], 0),
        ("relative-l2", [0.0], [1e-9], inf),
        ("relative-l2", [1.0, 2], [1.0, nan], inf),
        ("relative-l2", [1.0, nan, -inf], [1.5, nan, -inf], 0.5),
        ("relative-l2", [1.0], [[1.0]], inf),
        ("relative-l2", [1, 2, 3, 4], [1, 2, 3, 9], 0.25),
        ("relative-l2", [], [], 0),
        ("Cosine", [[1.0, 0]], [[1.0, 1]], 1 - 0.5**0.5),
        ("cosine", [[1.0, 0]], [[0.0, 0]], 1),
        ("top1", [[1.0, 0], [0, 1]], [[9.0, 0], [2, 1]], 0.5),
        ("max-abs", [1.0, 2], [0.0, 5], 3),
    ],
)
def test_metrics(metric, original, candidate, expected):
    assert output_error(np.array(original), np.array(candidate), find_metric(metric)) == pytest.approx(
        expected
    )


def test_top1_refuses_an_output_on_which_it_sees_nothing():
    with pytest.raises(InputError, match="top1"):
        output_error(np.ones((4, 1)), -np.ones((4, 1)), find_metric("top1"))


def test_the_overall_error_is_the_worst_output_s_root_mean_square():
    assert overall_error([[1, 2], [7, 2]]) == 5


def test_the_margin_grows_with_few_samples_and_heavy_tails():
    rng = np.random.default_rng(0)

    def margin(count, spread):
        errors = rng.lognormal(0, spread, (count, 1))
        return error_bound(errors) / overall_error(errors)

    assert 1 < margin(200, 0.2) < margin(6, 0.2) < margin(6, 1.5)
    assert error_bound([[0.1]]) == inf


def test_a_value_that_one_engine_flushes_to_zero_is_no_error():
    assert output_error(np.float32([1.2e-38]), np.float32([0])) == 0
    assert output_error(np.float32([1e-30]), np.float32([0])) == 1
    assert output_error(np.float64([1.2e-38]), np.float64([0])) == 1
