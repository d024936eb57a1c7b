import numpy as np
import pytest

from graphfit.errors import InputError
from graphfit.plan.schema import Port
from graphfit.tuning.traffic import MAX_CALIBRATION, MAX_JUDGED, Traffic
from tests.models import samples

INPUTS = [Port("x", "tensor(float)", ["N", "L"], "float32")]


def test_copies_of_a_sample_never_reach_two_parts():
    feeds = samples(32, 1, 4) * 3
    parts = Traffic(feeds, INPUTS, {}).split(0)
    assert [len(part) for part in parts] == [16, 8, 8]
    assert len({feeds[index]["x"].tobytes() for part in parts for index in part}) == 32


def test_no_confirming_row_is_fitted_to_in_another_batch():
    batches = samples(32, 4, 6)
    feeds = batches + [{"x": feed["x"][:1]} for feed in batches]
    calibration, search, confirmation = (
        {row.tobytes() for index in part for row in feeds[index]["x"]}
        for part in Traffic(feeds, INPUTS, {}).split(0)
    )
    assert len(confirmation) >= 32 and confirmation.isdisjoint(calibration | search)


def test_copies_do_not_count_as_samples():
    with pytest.raises(InputError, match="at least 16 distinct samples, and there are 5"):
        Traffic(samples(5, 1, 4) * 10, INPUTS, {}).split(0)


def test_the_seed_decides_the_parts():
    traffic = Traffic(samples(64, 1, 4), INPUTS, {})
    assert traffic.split(1) == traffic.split(1) != traffic.split(2)


def test_parts_stop_growing_with_the_samples():
    parts = Traffic(samples(2000, 1, 2), INPUTS, {}).split(0)
    assert [len(part) for part in parts] == [MAX_CALIBRATION, MAX_JUDGED, MAX_JUDGED]


def test_queries_and_batches_are_two_groups_and_every_part_has_both():
    traffic = Traffic(samples(24, 1, 8) + samples(24, 32, 8), INPUTS, {})
    assert traffic.groups() == [list(range(24)), list(range(24, 48))]
    assert all({index < 24 for index in part} == {True, False} for part in traffic.split(0))


def test_sizes_that_all_samples_share_are_fixed():
    feeds = [{"x": np.ones((1, length), np.float32)} for length in (3, 5)]
    assert Traffic(feeds, INPUTS, {}).fixed_sizes() == (("x", (1, None)),)
    assert Traffic(feeds + samples(1, 2, 3), INPUTS, {}).fixed_sizes() == ()


def test_a_wanted_shape_sets_other_samples_aside():
    feeds = samples(2, 1, 4) + samples(1, 2, 4)
    assert Traffic(feeds, INPUTS, {"x": [1, 4]}).others == [2]
    with pytest.raises(InputError, match="No sample has the shape"):
        Traffic(feeds, INPUTS, {"x": [3, 4]})


@pytest.mark.parametrize("seed", range(5))
def test_most_sources_lie_in_one_part_alone(seed):
    parts = Traffic(samples(128, 1, 4), INPUTS, {}).split(seed)
    calibrated = {index // 16 for index in parts.calibration}
    assert len(calibrated & {index // 16 for index in parts.search + parts.confirmation}) <= 2
