import numpy as np
import pytest

from graphfit.placement.costs import _changes, _Step

IN_FLOAT, IN_INT8 = np.array([4.0, 2.0, 1.0]), np.array([1.0, 1.0, 1.0])


def test_the_sites_of_each_step_add_up_to_what_it_saved():
    changes = _changes([_Step([], 10), _Step([0, 1], 7), _Step([0, 1, 2], 5)], IN_FLOAT, IN_INT8)
    assert changes == pytest.approx({0: -3 + 2 / 3, 1: -1 + 1 / 3, 2: -2}, abs=1e-3)


def test_sites_whose_step_failed_get_no_cost():
    assert _changes([_Step([], 10), _Step([0], 7)], IN_FLOAT, IN_INT8) == {0: -3}
    assert _changes([_Step([], 10)], IN_FLOAT, IN_INT8) == {}
