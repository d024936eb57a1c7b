"""What a search loses when an engine, the disk or the search itself fails."""

import ctypes
import resource
import signal
import time

import pytest

import graphfit
from graphfit.measure import bench
from graphfit.measure.lab import Lab
from graphfit.tuning.search import Search
from tests.models import error_against, perceptron, samples

FEEDS = samples(4, 2, 64)


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)


def tune(**options):
    plan = graphfit.tune(perceptron(), samples=FEEDS, targets="ort:cpu,openvino:cpu", threads=1, **options)
    assert error_against(perceptron(), graphfit.load(plan), FEEDS) < 1e-5
    return plan


def fail_when(monkeypatch, is_due, *fault):
    """The worker process makes the call `fault` in place of a measurement."""
    attempt = Lab._attempt

    def faulty(lab, function, *args):
        if is_due(function, args):
            lab._worker.call(0.2 if fault[0] is time.sleep else 30, *fault)
        return attempt(lab, function, *args)

    monkeypatch.setattr(Lab, "_attempt", faulty)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((ctypes.string_at, 0), "crashed (Segmentation fault)"),
        ((time.sleep, 60), "no answer"),
        ((bytearray, 1 << 60), "out of memory"),
    ],
)
def test_a_failing_engine_costs_its_candidates_alone(monkeypatch, caplog, fault, cause):
    caplog.set_level("INFO", "graphfit")
    fail_when(monkeypatch, lambda _, args: "openvino:cpu" in repr(args[0]), *fault)
    plan = tune(cache=False)
    assert {stage.target for route in plan.manifest.variants[0].routes for stage in route.stages} == {
        "ort:cpu"
    }
    assert cause in caplog.text and "Optimized the graph" in caplog.text


def test_a_worker_that_is_killed_once_costs_nothing(monkeypatch, caplog):
    caplog.set_level("INFO", "graphfit")
    calls = iter(range(10**6))
    fail_when(monkeypatch, lambda *_: next(calls) == 1, signal.raise_signal, signal.SIGKILL)
    tune(cache=False)
    assert "Dropped" not in caplog.text


def test_a_disk_that_fills_up_keeps_the_best_plan_so_far(monkeypatch):
    limits, optimized = resource.getrlimit(resource.RLIMIT_FSIZE), Search._optimized

    def without_room(search):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return optimized(search)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(Search, "_optimized", without_room)
    assert "Free some space" in " ".join(tune(cache=False).summary.notes)


def test_a_search_that_dies_is_resumed(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.journal._PAUSE_SECONDS", 0)
    monkeypatch.setattr("graphfit.tuning.journal._STORING_SHARE", 1e9)
    monkeypatch.setattr(Search, "_optimized", lambda _: 1 / 0)
    timed = []
    fail_when(monkeypatch, lambda function, _: timed.append(function is bench.time_routes))
    counts = []
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            tune(seed=77)
        counts.append(sum(timed) - sum(counts))
    assert counts[0] > 0 == counts[1]
