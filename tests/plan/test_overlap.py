import threading

import numpy as np
import pytest

import graphfit
from graphfit.plan.executor import chain
from graphfit.plan.schema import Route, Stage
from tests.models import model_of
from tests.plan.plans import exact_plan, scaling, stage_of


def stages(*targets):
    wiring = [(["x"], ["a"]), (["x"], ["b"]), (["a", "b"], ["y"])]
    return [Stage(target, *sides, "stage.onnx") for target, sides in zip(targets, wiring, strict=True)]


def test_independent_stages_on_two_targets_are_under_way_at_once():
    meeting = threading.Barrier(2, timeout=10)
    calls = [
        lambda feed: [meeting.wait()],
        lambda feed: [meeting.wait()],
        lambda feed: [feed["a"] + feed["b"]],
    ]
    assert chain(stages("a:gpu", "a:cpu", "b:cpu"), calls, ["y"], overlap=True)({"x": 0}) == [1]


def test_stages_of_one_target_take_turns():
    calls = [lambda feed: [threading.get_ident()]] * 2 + [lambda feed: [feed["a"] == feed["b"]]]
    assert chain(stages("a:gpu", "a:gpu", "a:cpu"), calls, ["y"], overlap=True)({"x": 0}) == [True]


def test_a_failure_of_the_second_branch_reaches_the_caller():
    calls = [lambda feed: [1], lambda feed: [1 / 0], lambda feed: [0]]
    with pytest.raises(ZeroDivisionError):
        chain(stages("a:gpu", "a:cpu", "a:cpu"), calls, ["y"], overlap=True)({"x": 0})


def test_a_stored_plan_overlaps_its_branches(tmp_path):
    join = model_of("g (float[N,2] a, float[N,2] b) => (float[N,2] y) { y = Sub(a, b) }")
    parts = [(scaling(5, "x", "a"), "openvino:cpu"), (scaling(2, "x", "b"), "ort:cpu"), (join, "ort:cpu")]
    route = Route([stage_of(tmp_path, *part) for part in parts], overlap=True)
    session = graphfit.load(exact_plan(tmp_path, scaling(1), route))
    assert [session.run(None, {"x": np.full((1, 2), k, np.float32)})[0][0, 0] for k in (1, 2)] == [3, 6]
