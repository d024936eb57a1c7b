import pytest

import graphfit
from graphfit import InputError
from graphfit.formats import read_model
from tests.models import error_against, model_of, perceptron, samples

FEEDS = samples(32, 4, 64)
BRIEF = {"samples": FEEDS, "targets": "ort:cpu", "time_limit": 0.01}


@pytest.fixture(scope="module")
def plan():
    return graphfit.tune(perceptron(), max_error=0.05, aggregate="worst", **BRIEF)


def test_another_machine_joins_a_plan_under_its_budget_and_beside_todays_model(plan, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    todays = perceptron()
    todays.graph.node[4].op_type = "Identity"
    both = graphfit.tune(perceptron(), add_to=plan, baseline=todays, **BRIEF)
    assert both.manifest.budget == plan.manifest.budget
    caps = [machine.instruction_cap for variant in both.manifest.variants for machine in variant.machines]
    assert caps == [plan.manifest.variants[0].machines[0].instruction_cap, "SSE41"]
    assert graphfit.load(both, strict=True).variant is both.manifest.variants[1]
    assert error_against(perceptron(), graphfit.load(both), samples(8, 4, 64, seed=1)) <= 0.05
    assert both.summary.todays.seconds > 0
    assert both.summary.todays.error > 0.1 and not both.summary.todays.within_budget
    assert graphfit.check(both, FEEDS, model=read_model(perceptron())).passed


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (perceptron(), {"max_error": 0.01}, "budgets differ"),
        (perceptron(), {"normalize": True}, "models differ"),
        (
            perceptron(),
            {"baseline": model_of("g (float[N,64] x) => (float[N,64] z) { z = Neg(x) }")},
            "no output 'y'",
        ),
    ],
)
def test_a_mismatch_is_refused_before_the_search(plan, model, options, cause):
    with pytest.raises(InputError, match=cause):
        graphfit.tune(model, add_to=plan, **BRIEF | options)
