import math

import numpy as np
import pytest

from graphfit import InputError
from graphfit.measure.budget import Judge, make_budget
from graphfit.measure.error import FRESH_SAMPLES, cosine, find_metric
from graphfit.plan.schema import Budget


def judge_of(max_error=0.1, metric="relative-l2", aggregate="rms", outputs=("y",)):
    return Judge(make_budget(max_error, metric, aggregate, outputs, 1e-4), outputs, find_metric(metric))


@pytest.mark.parametrize(
    "wish",
    [
        *({"max_error": wrong} for wrong in (0, -1, math.nan, math.inf, "0.02", True, {"nope": 0.1})),
        {"metric": "nope"},
        {"aggregate": "nope"},
        {"metric": "top1", "aggregate": "worst"},
    ],
)
def test_wrong_budgets_are_refused(wish):
    with pytest.raises(InputError):
        judge_of(**wish)


def test_each_output_is_held_to_its_own_budget():
    errors = [[np.array([0.05]), np.array([0.002])]]
    for budget, output, load in [({"a": 0.1}, "b", 20), ({"a": 0.1, "*": 0.01}, "a", 0.5)]:
        verdict = judge_of(budget, outputs=["a", "b"]).verdict(errors, margin=False)
        assert (verdict.output, verdict.load) == (output, pytest.approx(load))


@pytest.mark.parametrize(("aggregate", "expected"), [("rms", 5.776), ("p99", 9.9), ("worst", 10)])
def test_aggregates(aggregate, expected):
    verdict = judge_of(9, "cosine", aggregate).verdict([[np.linspace(0, 10, 1001)]])
    assert verdict.error == pytest.approx(expected, rel=2e-3) and verdict.bound >= verdict.error
    assert verdict.share_beyond == pytest.approx(0.1, abs=2e-3)


@pytest.mark.parametrize("aggregate", ["rms", "p99", "worst"])
def test_an_infinite_error_never_passes_and_none_always_does(aggregate):
    judge, zeros = judge_of(aggregate=aggregate), [[np.zeros(1)]] * 200
    assert judge.verdict(zeros).load == 0
    assert judge.verdict([*zeros, [np.array([math.inf])]]).load > 1
    assert judge.verdict([*zeros, [np.array([math.inf])]], margin=False).load > 1


def test_masked_rows_do_not_water_down_the_error():
    original, candidate = np.zeros((2, 1, 100, 2))
    original[0, 0], candidate[0, 0] = [1, 0], [0, 1]
    judge = Judge(Budget("cosine", 0.5, mask="mask"), ["y"], cosine)
    assert judge.verdict([judge.compare({}, [original], [candidate])], margin=False).error == 1


@pytest.mark.parametrize("aggregate", ["rms", "p99", "worst"])
@pytest.mark.parametrize("spread", [0.1, 0.6])
def test_passing_on_two_parts_of_the_samples_holds_on_fresh_ones(aggregate, spread):
    rng, judge = np.random.default_rng(0), judge_of(aggregate=aggregate)

    def verdict(count):
        return judge.verdict(rng.lognormal(-4, spread, (count, 1, 1)))

    def of_two_parts():
        return max(verdict(24).bound, verdict(24).bound)

    assert np.mean([verdict(FRESH_SAMPLES).error > of_two_parts() for _ in range(200)]) <= 0.03


@pytest.mark.parametrize("share", [0.02, 0.2])
def test_the_bound_on_changed_answers_holds(share):
    rng, judge = np.random.default_rng(0), judge_of(metric="top1")

    def verdict(count):
        return judge.verdict((rng.random((count, 1, 1)) < share).astype(float))

    assert np.mean([verdict(FRESH_SAMPLES).error > verdict(24).bound for _ in range(200)]) <= 0.06
