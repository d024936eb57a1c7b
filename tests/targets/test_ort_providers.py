"""On whichever providers this machine has. docs/accelerators.md tells how to get one without a GPU."""

import pytest

import graphfit
from graphfit.engines import accelerators, ort_providers
from graphfit.formats import read_model
from graphfit.pipeline.toggles import resolve_toggles
from graphfit.placement.alternatives import Alternative
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.plan.machine import this_machine
from graphfit.targets.registry import default_registry
from tests.models import convnet, error_against, model_of, samples, weights
from tests.plan.plans import exact_plan, one_stage_plan

on_each_provider = pytest.mark.parametrize("name", [f"ort:{device}" for device in ort_providers.providers()])


def test_nothing_is_ever_sent_to_azure():
    assert "azure" not in ort_providers.providers()
    assert not [target for target in default_registry().all() if "azure" in target.name]


@pytest.mark.skipif(accelerators.may_have_cuda(), reason="this machine may have a card")
def test_nvidias_providers_need_its_driver():
    assert ort_providers.device_name("cuda") is None and ort_providers.device_name("tensorrt") is None


def test_tensorrt_is_exact_only_where_tf32_is_turned_off(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert list(ort_providers.options_by_precision("tensorrt")) == ["tfloat32", "float16"]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert list(ort_providers.options_by_precision("tensorrt")) == ["float32", "float16"]


@on_each_provider
def test_what_the_provider_leaves_to_the_cpu_is_a_stage_of_the_cpu(tmp_path, name):
    model = model_of(
        """g (float[N,4,4] x) => (float[N,4] y) <int64[1] axes = {1}> {
            a = MatMul(x, w)  b = Det(a)  c = Unsqueeze(b, axes)  y = MatMul(c, v)
        }""",
        w=weights(4, 4),
        v=weights(1, 4),
    )
    targets = default_registry().select([name])
    layout = Layout("original", read_model(model), targets, {})
    assert [node.op_type for node, reasons in zip(layout.nodes, layout.refusals, strict=True) if reasons] == [
        "Det"
    ]
    placement = layout.spread(Alternative(name, targets[0].precisions()[0]))
    route = Builder(layout, tmp_path, resolve_toggles()).route(placement, Settings(1))
    assert [stage.target for stage in route.stages] == [name, "ort:cpu", name]
    assert error_against(model, graphfit.load(exact_plan(tmp_path, model, route)), samples(2, 3, 4, 4)) < 1e-4


@on_each_provider
def test_a_layer_on_the_cpu_is_never_counted_as_the_device(tmp_path, name):
    model = model_of("g (int64[2,2] x) => (int64[2,2] y) { y = MatMul(x, x) }")
    with pytest.raises(graphfit.EngineError, match="MatMul on the CPU"):
        graphfit.load(one_stage_plan(tmp_path, model, name))


@on_each_provider
def test_the_provider_competes_in_a_search(name):
    plan = graphfit.tune(convnet(), samples=samples(4, 1, 3, 16, 16), targets=name, time_limit=15)
    [baseline] = [each for each in plan.summary.baselines if name in each.name]
    assert baseline.seconds and baseline.error < 1e-4
    assert this_machine([name]).devices[name] != "none"
