import json
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

import graphfit
from graphfit import InputError, Plan
from graphfit.formats import read_model
from graphfit.formats.digest import digest
from graphfit.plan.schema import Budget, Guard, Route, Variant
from tests.models import model_of, samples
from tests.plan.plans import factor_of, plan_for, scaling, stage_of, write_plan

BUDGET, FEEDS, OLD = Budget("relative-l2", 0.05), samples(16, 1, 2), {"ort": "0.1"}


def test_after_an_upgrade_the_first_variant_that_passes_is_accepted(tmp_path):
    broken = plan_for(tmp_path / "a", 4, budget=BUDGET, engines=OLD)
    graphfit.merge([broken, plan_for(tmp_path / "b", 3.125, budget=BUDGET, architecture="vax")]).save(
        broken.folder
    )
    result = graphfit.check(broken.folder, FEEDS, accept=True)
    assert (result.passed, result.accepted, result.variant) == (True, True, 1)
    assert result.verdict.error == pytest.approx(0.125 / 3)
    assert factor_of(broken.folder, strict=True) == 3.125
    assert len(Plan.open(broken.folder).manifest.variants[1].machines) == 2


def test_accepting_vouches_for_the_routes_that_no_sample_takes(tmp_path):
    tuned, fallback = plan_for(tmp_path, 3, budget=BUDGET, engines=OLD).manifest.variants
    routes = [Route(tuned.routes[0].stages, Guard(max_elements=2)), Route([stage_of(tmp_path, scaling(4))])]
    plan = write_plan(tmp_path, scaling(1), Variant(routes, tuned.machines), fallback, budget=BUDGET)
    result = graphfit.check(plan, FEEDS, accept=True)
    assert not result.passed and result.verdict.error == 0 and "route 2" in result.faults[0]
    assert Plan.open(tmp_path).manifest == plan.manifest


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"fallback": None}, {}, "--model"),
        ({}, {"model": scaling(7)}, "models differ"),
        ({}, {"min_speedup": 0}, "positive"),
        ({"budget": Budget("custom", 0.1)}, {}, "function"),
        ({"engines": OLD}, {"accept": True, "samples": FEEDS[:1] * 16}, "16 distinct"),
    ],
)
def test_what_cannot_be_checked_is_refused(tmp_path, fields, options, cause):
    with pytest.raises(InputError, match=cause):
        graphfit.check(plan_for(tmp_path, 3, **fields), **{"samples": FEEDS} | options)


def test_the_command_exits_with_1_and_names_each_fault(tmp_path):
    plan_for(tmp_path / "plan", 4, budget=BUDGET)
    np.save(tmp_path / "x.npy", np.stack([feed["x"] for feed in FEEDS]))
    command = [
        sys.executable,
        "-m",
        "graphfit",
        "check",
        "plan",
        "--samples",
        "x.npy",
        "--min-speedup",
        "1000",
    ]
    done = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, text=True)
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"]) == (1, False)
    assert result["faults"] == ["the error of 'y' is beyond the budget", "the speed-up is below 1000x"]


def test_a_variant_that_load_passes_over_passes_no_gate_of_speed(tmp_path):
    plan = plan_for(tmp_path, 3, budget=BUDGET, engines=OLD)
    assert graphfit.check(plan, FEEDS).passed
    result = graphfit.check(plan, FEEDS[:1], min_speedup=0.001)
    assert not result.passed and "slower fall-back" in result.faults[0]


def test_a_plan_that_does_not_load_does_not_pass(tmp_path):
    plan = plan_for(tmp_path, 3, budget=BUDGET, engines=OLD, fallback=None)
    plan = Plan(replace(plan.manifest, model_sha256=digest(read_model(scaling(3)))), plan.folder)
    result = graphfit.check(plan, FEEDS, model=scaling(3))
    assert not result.passed and "does not load" in result.faults[0]


def test_accepting_takes_the_margin_that_tuning_does(tmp_path):
    plan = plan_for(tmp_path, 3, budget=BUDGET, engines=OLD)
    shifted = model_of(
        "g (float[N,2] x) => (float[N,2] y) <float k = {3}, float c = {0.1}> { p = Mul(x, k)  y = Add(p, c) }"
    )
    tuned, fallback = plan.manifest.variants
    variants = replace(tuned, routes=[Route([stage_of(tmp_path, shifted)])]), fallback
    error = graphfit.check(write_plan(tmp_path, scaling(1), *variants), FEEDS).verdict.error
    plan = write_plan(tmp_path, scaling(1), *variants, budget=Budget("relative-l2", 1.01 * error))
    result = graphfit.check(plan, FEEDS, accept=True)
    assert not result.accepted and "too near the budget" in result.faults[0]
