import numpy as np
import pytest

from graphfit.errors import EngineError
from graphfit.formats import dialect_of
from graphfit.graph.inputs import runnable_feeds
from graphfit.rewrite.testing import parse


def feeds(model):
    return [feed for feed, _ in runnable_feeds(model, dialect_of(model).runner(model))]


def test_ids_cover_their_table_and_masks_have_padding():
    text = "g (int64[B,L] ids, int64[B,L] mask) => (float[B,L] y) { y = Gather(table, ids) }"
    first, second, _ = feeds(parse(text, table=np.zeros(100, np.float32)))
    assert first["ids"].shape == first["mask"].shape != second["ids"].shape
    assert 50 < second["ids"].max() < 100
    assert first["mask"][0].all()
    assert not first["mask"][1].all()


def test_sizes_grow_until_the_model_takes_them():
    text = "g (float[N,1,W] x) => (float[N,1,?] y) { y = Conv(x, w) }"
    assert [feed["x"].shape for feed in feeds(parse(text, w=np.ones((1, 1, 100), np.float32)))] == [
        (1, 1, 224)
    ]


def test_a_default_is_tried_both_ways():
    found = feeds(parse("g (float x, float gain) => (float y) <float gain = {2}> { y = Mul(x, gain) }"))
    assert ["gain" in feed for feed in found] == [False, True, True]


def test_a_model_that_takes_none_of_them_says_why():
    with pytest.raises(EngineError, match="Reshape"):
        feeds(parse("g (float[N] x) => (float[77] y) <int64[1] s = {77}> { y = Reshape(x, s) }"))
