import msgspec
import pytest

import graphfit
from graphfit import InputError, MachineWarning, Plan
from graphfit.engines.contract import engine
from graphfit.plan.schema import Budget, Route, Variant
from tests.plan.plans import factor_of, plan_for, scaling, stage_of, write_plan

pytestmark = pytest.mark.filterwarnings("error::graphfit.MachineWarning")


def test_each_machine_gets_its_own_variant_and_others_the_one_fall_back(tmp_path, monkeypatch):
    capped, here = plan_for(tmp_path / "a", 5, instruction_cap="SSE41"), plan_for(tmp_path / "b", 2)
    graphfit.merge([capped, here.folder]).save(here.folder)
    plan = Plan.open(here.folder)
    assert (len(plan.manifest.variants), len(plan.manifest.files)) == (3, 3)
    assert factor_of(plan, strict=True) == 2
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "sse41")
    assert factor_of(plan, strict=True) == 5
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX")
    with pytest.warns(MachineWarning):
        assert factor_of(plan) == 3


def test_a_later_variant_replaces_one_for_the_same_machine_but_not_for_another_engine_version(tmp_path):
    old = plan_for(tmp_path / "old", 4, engines={"ort": "0.1"})
    merged = graphfit.merge([old, plan_for(tmp_path / "a", 2), plan_for(tmp_path / "b", 5)])
    assert (len(merged.manifest.variants), len(merged.manifest.files), factor_of(merged)) == (3, 3, 5)


@pytest.mark.parametrize("exact", [False, True])
def test_the_variant_of_this_very_cpu_beats_one_that_would_also_do(tmp_path, exact):
    alike = plan_for(tmp_path / "a", 5, exact=exact, cpu="A cousin")
    assert factor_of(graphfit.merge([alike, plan_for(tmp_path / "b", 2, exact=exact)])) == 2


def test_an_exact_plan_runs_anywhere_in_silence(tmp_path):
    plans = [plan_for(tmp_path / name, 2, exact=True, fallback=None, architecture=name) for name in "ab"]
    assert factor_of(graphfit.merge(plans), strict=True) == 2


def test_a_fleet_with_some_accelerators_falls_back_where_there_is_none(tmp_path):
    device = plan_for(tmp_path / "a", 5, target="ort:abacus", devices={"ort:abacus": "Abacus"})
    assert factor_of(graphfit.merge([device, plan_for(tmp_path / "b", 2)])) == 2
    with pytest.warns(MachineWarning, match="vax"):
        assert factor_of(graphfit.merge([device, plan_for(tmp_path / "c", 2, architecture="vax")])) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_sha256": "1" * 64}, "models differ"),
        ({"budget": Budget("cosine", 0.1)}, r"budgets differ.*cosine"),
    ],
)
def test_plans_that_promise_different_things_are_refused(tmp_path, change, cause):
    plan = plan_for(tmp_path, 2)
    with pytest.raises(InputError, match=cause):
        graphfit.merge([plan, Plan(msgspec.structs.replace(plan.manifest, **change), plan.folder)])


def test_a_damaged_plan_is_not_given_new_checksums(tmp_path):
    plan = plan_for(tmp_path, 2)
    (tmp_path / "stage-0.onnx").write_bytes((tmp_path / "stage-1.onnx").read_bytes())
    with pytest.raises(InputError, match="damaged"):
        graphfit.merge([plan])


def test_a_winner_on_another_engine_is_preferred_and_the_earlier_is_kept_for_a_roll_back(tmp_path):
    engines = {"openvino": engine("openvino").version()}
    earlier = plan_for(tmp_path / "a", 5, target="openvino:cpu", engines=engines)
    assert factor_of(graphfit.merge([earlier, plan_for(tmp_path / "b", 2)])) == 2
    assert factor_of(graphfit.merge([earlier, plan_for(tmp_path / "c", 2, engines={"ort": "99"})])) == 5


def test_an_exact_plan_takes_up_what_was_tuned_after_an_upgrade(tmp_path):
    old = plan_for(tmp_path / "a", 5, exact=True, fallback=None, engines={"ort": "0.1"})
    assert factor_of(graphfit.merge([old, plan_for(tmp_path / "b", 2, exact=True, fallback=None)])) == 2


def test_an_exact_variant_that_is_replaced_stays_as_the_fall_back(tmp_path, monkeypatch):
    exact = plan_for(tmp_path / "a", 5, exact=True, fallback=None)
    merged = graphfit.merge([exact, plan_for(tmp_path / "b", 2, fallback=None)])
    assert factor_of(merged) == 2
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    with pytest.warns(MachineWarning):
        assert factor_of(merged) == 5


def test_a_simulation_neither_replaces_a_variant_nor_is_replaced(tmp_path):
    tuned = plan_for(tmp_path / "a", 2)
    stage = stage_of(tmp_path / "b", scaling(2), "NPU", simulated_on="ort:cpu")
    placed = write_plan(
        tmp_path / "b", scaling(1), Variant([Route([stage])], tuned.manifest.variants[0].machines)
    )
    with pytest.raises(InputError, match="only simulates NPU"):
        graphfit.merge([tuned, placed])
    with pytest.raises(InputError, match="only simulates NPU"):
        graphfit.tune(scaling(2), add_to=placed)
