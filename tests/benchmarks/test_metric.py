import math

import numpy as np
import pytest

from benchmarks.metric import error


def floats(*values):
    return np.array(values, np.float32)


def test_root_mean_square_over_samples_then_the_worst_output():
    references = [[floats(3, 4), floats(10)], [floats(0, 2), floats(10)]]
    results = [[floats(3, 5), floats(11)], [floats(0, 2), floats(11)]]
    assert error(results, references) == pytest.approx(0.2 / math.sqrt(2))


def test_integers_count_their_share_of_differing_elements():
    assert error([[np.array([1, 2, 3, 900])]], [[np.array([1, 2, 3, 4])]]) == 0.25


@pytest.mark.parametrize(
    "result", [[floats(1, math.nan)], [floats(1, math.inf)], [floats(1, 2)[None]], [floats(1, 2), floats(1)]]
)
def test_a_changed_shape_or_a_new_nan_is_infinite(result):
    assert error([result], [[floats(1, 2)]]) == math.inf


def test_an_infinity_that_the_reference_shares_is_no_error():
    assert error([[floats(-math.inf, 3)]], [[floats(-math.inf, 2)]]) == 0.5


def test_a_zero_reference_allows_only_zero():
    assert error([[floats(0)]], [[floats(0)]]) == 0
    assert error([[floats(1)]], [[floats(0)]]) == math.inf
