import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from graphfit.errors import EngineError
from graphfit.formats import dialect_of
from graphfit.plan.rows import Rows, by_rows
from tests.graph.encoders import MEAN, encoder, padded

INPUTS = ["ids", "mask"]
MODEL = encoder(MEAN, "float[B,4] y, float[B,L,4] h")
run = dialect_of(MODEL).runner(MODEL)


def trimming(call=run, **options):
    return by_rows(call, Rows(INPUTS, "mask", INPUTS, ["h"], **options), ["y", "h"])


def shapes_run(feed, **options):
    shapes = []
    trimming(lambda part: shapes.append(part["ids"].shape) or run(part), **options)(feed)
    return sorted(shapes)


def assert_same(call, feed):
    (pooled, tokens), (expected_pooled, expected_tokens) = call(feed), run(feed)
    np.testing.assert_allclose(pooled, expected_pooled, 1e-4, 1e-4)
    assert tokens.shape == expected_tokens.shape
    kept = feed["mask"] != 0
    np.testing.assert_allclose(tokens[kept], expected_tokens[kept], 1e-4, 1e-4)


ROW = st.lists(st.sampled_from([1, 1, 1, 1, 0, 0, 2, -1]) | st.just(1), max_size=12)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(ROW, min_size=1, max_size=9),
    st.integers(1, 5),
    st.integers(0, 20),
    st.none() | st.integers(1, 40),
    st.integers(1, 4),
)
def test_any_mask_under_any_policy_gives_the_models_outputs(rows, multiple, cost, limit, replicas):
    feed = padded([12] * len(rows))
    feed["mask"] = np.array([row + [0] * (12 - len(row)) for row in rows])
    before = {name: array.copy() for name, array in feed.items()}
    options = {"length_multiple": multiple, "call_cost_tokens": cost, "max_group_tokens": limit}
    assert_same(trimming(**options, replicas=replicas), feed)
    np.testing.assert_equal(feed, before)


def test_trimmed_positions_are_zero():
    _, tokens = trimming()(padded([2, 6]))
    assert tokens[0, :2].all() and not tokens[0, 2:].any()


def test_groups_follow_the_costs():
    feed = padded([3, 20, 4, 19, 3, 4], 24)
    assert shapes_run(feed) == [(1, 19), (1, 20), (2, 3), (2, 4)]
    assert shapes_run(feed, call_cost_tokens=10) == [(2, 20), (4, 4)]
    assert shapes_run(feed, call_cost_tokens=100) == [(6, 20)]
    assert shapes_run(feed, call_cost_tokens=10, length_multiple=7) == [(2, 21), (4, 7)]
    assert shapes_run(feed, call_cost_tokens=10, max_group_tokens=8) == [(1, 19), (1, 20), (2, 3), (2, 4)]
    assert shapes_run(padded([5] * 6), call_cost_tokens=100, replicas=3) == [(2, 5)] * 3
    assert shapes_run(padded([2], 9)) == [(1, 2)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 5), (0, 5)],
        [(3, 0), (3, 0)],
        [(1, 0), (1, 0)],
        [(3, 5), (1, 5)],
        [(1, 5), (3, 5)],
        [(3, 5), (3, 4)],
    ],
)
def test_empty_and_uneven_feeds_reach_the_model_as_they_are(shapes):
    feed = {name: np.eye(*shape, dtype=np.int64) for name, shape in zip(INPUTS, shapes, strict=True)}
    assert trimming(lambda part: [part], replicas=2)(feed)[0] is feed


def test_replicas_run_at_once_and_other_inputs_stay_whole():
    together = threading.Barrier(3, timeout=20)

    def call(feed):
        together.wait()
        return [feed["x"] * feed["scale"]]

    feed = {"x": np.arange(14).reshape(7, 2), "scale": np.array([2, 3])}
    (y,) = by_rows(call, Rows(["x"], replicas=3), ["y"])(feed)
    np.testing.assert_array_equal(y, feed["x"] * [2, 3])


@pytest.mark.parametrize("row", [0, 3])
def test_a_failure_in_any_group_reaches_the_caller_and_the_next_call_works(row):
    call, feed = trimming(replicas=2), padded([9, 7, 4, 2])
    feed["ids"][row, 0] = 1000
    with pytest.raises(EngineError):
        call(feed)
    assert_same(call, padded([9, 7, 4, 2]))


def test_many_callers_at_once():
    call = trimming(replicas=2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_same(call, padded([9, 2, 5, 1 + seed % 7], seed=seed)), range(40)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_replicas_work_after_a_fork():
    together = threading.Barrier(2, timeout=20)
    call = by_rows(lambda feed: [feed["x"] + together.wait()], Rows(["x"], replicas=2), ["y"])
    call({"x": np.zeros(2)})
    child = multiprocessing.get_context("fork").Process(target=call, args=({"x": np.zeros(2)},))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_the_stored_form():
    text = (
        b'{"inputs":["a","m"],"mask":"m","trimmed_inputs":["a","m"],"trimmed_outputs":["y"],'
        b'"length_multiple":2,"call_cost_tokens":48,"max_group_tokens":2048,"replicas":2}'
    )
    assert msgspec.json.encode(msgspec.json.decode(text, type=Rows)) == text
    for bad in (b'"mask":"m"', b'"replicas":0', b'"trimmed_inputs":["b"]', b'"other":1'):
        with pytest.raises(msgspec.ValidationError):
            msgspec.json.decode(b'{"inputs":["a"],%s}' % bad, type=Rows)
