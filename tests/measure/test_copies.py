import numpy as np
import pytest

from graphfit import InputError
from graphfit.measure.copies import apart_from, digest_of
from tests.models import samples


def test_a_digest_follows_the_content_alone():
    def digest(value):
        return digest_of({"x": value})

    texts = ["a cat", "a dog"]
    forms = np.array(texts), np.array(texts, "U20"), np.array([" ".join(t.split()) for t in texts], object)
    assert len(set(map(digest, forms))) == 1
    assert len({digest(np.array([f"text {n}"], object)) for n in range(50)}) == 50
    row = np.arange(4.0)
    assert digest([row, row]) == digest([row.copy(), row.copy()]) != digest([row])
    assert len({digest(row), digest(row.reshape(2, 2)), digest({1: 2.0}), digest({1: 3.0})}) == 4


def test_a_row_of_a_confirming_batch_is_in_no_other_part(caplog):
    feeds = samples(8, 4, 6)
    feeds[1]["x"][3] = feeds[7]["x"][0]
    feeds[3] = {"x": feeds[6]["x"][2:3]}
    assert apart_from([6, 7], [[0, 1, 2], [3, 4, 5]], feeds) == [[0, 2], [4, 5]]
    assert "2 samples share rows" in caplog.text


def test_a_sentence_is_known_under_other_padding():
    batches = [[[1, 5, 2, 0], [1, 6, 7, 2]], [[1, 5, 2]], [[1, 8, 2]], [[1, 9, 2]]]
    feeds = [{"ids": np.array(ids), "mask": np.sign(ids)} for ids in batches]
    assert apart_from([0], [[1, 2, 3]], feeds) == [[2, 3]]


def test_rows_that_are_no_examples_may_recur():
    one_hot = [{"x": np.eye(4)[[0, n]]} for n in range(3)]
    graphs = [{"x": np.arange(12).reshape(3, 4), "edges": np.full((2, 5), n)} for n in range(3)]
    for feeds in (one_hot, graphs):
        assert apart_from([0], [[1, 2]], feeds) == [[1, 2]]


def test_batches_drawn_from_a_few_rows_are_refused():
    rng = np.random.default_rng(0)
    pool = rng.normal(size=(10, 6))
    with pytest.raises(InputError, match="Put each row into one sample"):
        apart_from([0, 1], [[2, 3, 4]], [{"x": rng.permutation(pool)[:8]} for _ in range(5)])
