"""Which candidate wins depends on the machine, so these check only what every winner must keep."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
from ai_edge_litert import schema_py_generated as tfl

import graphfit
from graphfit.deploy import side_by_side
from graphfit.engines.contract import Settings, engine
from graphfit.errors import InputError
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.measure.clock import Clock
from graphfit.measure.error import output_error
from graphfit.placement.layout import Layout
from graphfit.precision.recipes import STATIC, Needs, make_recipes
from graphfit.targets.registry import default_registry
from tests.tflite_models import Net, mobile_net, ops_of, quantized_net, weights


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)


def images(count, batch=1, seed=0):
    rng = np.random.default_rng(seed)
    return [{"image": 3 * rng.normal(size=(batch, 16, 16, 3)).astype(np.float32)} for _ in range(count)]


def error_against(file, call, feeds):
    model = read_model(file)
    original = dialect_of(model).runner(model)
    return np.sqrt(np.mean([output_error(original(feed)[0], call(feed)[0]) ** 2 for feed in feeds]))


def test_the_default_targets_follow_the_format():
    def names(source):
        return {target.name for target in default_registry().select(None, dialect_of(read_model(source)))}

    assert {"litert:cpu", "openvino:cpu"} <= names(mobile_net()) and "ort:cpu" not in names(mobile_net())
    assert "litert:cpu" not in {target.name for target in default_registry().select(None)}
    with pytest.raises(InputError, match="takes no tflite"):
        graphfit.tune(mobile_net(), targets="ort:cpu")


def test_an_exact_plan_keeps_a_free_batch_and_can_be_exported(tmp_path):
    file, path = mobile_net(batch=-1), tmp_path / "model.tflite"
    path.write_bytes(file)
    graphfit.tune(path, samples=images(4), single_stage=True).save(tmp_path / "plan")
    session = graphfit.load(tmp_path / "plan")
    assert error_against(file, lambda feed: session.run(None, feed), images(2) + images(2, batch=3)) < 1e-4
    for _ in range(2):  # An earlier export may be replaced.
        graphfit.export(tmp_path / "plan", tmp_path / "out.tflite")
    assert side_by_side.compare(
        path, tmp_path / "out.tflite", None, {}, 1e-4, None, None, None, 0
    ).within_budget
    assert len(side_by_side.bench([path, tmp_path / "plan"], None, {}, None, None, 0)) >= 3
    with pytest.raises(InputError, match=r"ends in \.tflite"):
        graphfit.export(tmp_path / "plan", tmp_path / "out.onnx")
    with pytest.raises(InputError, match="did not export"):
        graphfit.export(tmp_path / "plan", path)


def test_a_budget_holds_on_fresh_samples():
    plan = graphfit.tune(mobile_net(), samples=images(64), max_error=0.05, time_limit=30)
    assert any("int8" in attempt.name for attempt in plan.summary.attempts)
    session = graphfit.load(plan)
    assert error_against(mobile_net(), lambda feed: session.run(None, feed), images(48, seed=1)) <= 0.05


def test_an_op_that_only_litert_has_leaves_the_rest_to_openvino():
    file = mobile_net(custom=True)
    plan = graphfit.tune(file, samples=images(4))
    mixes = [each for each in plan.summary.attempts if "openvino:cpu float32 + litert:cpu" in each.name]
    assert mixes and not any("failed" in each.outcome for each in mixes)
    assert min(each.error for each in mixes if each.error is not None) < 1e-4


def test_quantized_outputs_are_judged_as_real_numbers():
    plan = graphfit.tune(quantized_net("uint8"))
    assert plan.manifest.outputs[0].quantization == (1 / 256, 0)
    feed = {"x": np.random.default_rng(0).integers(256, size=(1, 8, 8, 4), dtype=np.uint8)}
    session = graphfit.load(plan)
    assert error_against(quantized_net("uint8"), lambda feed: session.run(None, feed), [feed]) == 0
    feeds = [{"x": np.roll(feed["x"], shift)} for shift in range(64)]
    baselines = graphfit.tune(
        quantized_net("uint8"), samples=feeds, max_error=0.2, time_limit=20
    ).summary.baselines
    assert all(each.error < 0.1 for each in baselines)


def test_what_cannot_be_tuned_is_refused():
    net = Net()
    operands = weights(3, 3), weights(3, 3), weights(3), net.tensor((1, 3), isVariable=True)
    with pytest.raises(InputError, match="keeps a state"):
        graphfit.tune(net.file(net.same("RNN", net.input(1, 3), *operands, options=tfl.RNNOptionsT())))
    with pytest.raises(InputError, match="for ONNX models"):
        graphfit.tune(mobile_net(), normalize=True)


@pytest.fixture(scope="module")
def studied():
    layout, feeds = Layout("test", read_model(mobile_net()), [], {}), images(48)
    arguments = Needs(7, (), True), lambda feed, a, b: output_error(a[0], b[0]), 0, Clock(20)
    return layout, make_recipes(layout.model, layout.sites, feeds[:40], feeds[40:], *arguments)


@pytest.mark.parametrize("name", ["litert:cpu", "openvino:cpu"])
def test_all_layers_in_int8_stay_close_on_each_engine(studied, name, tmp_path):
    layout, recipes = studied
    model, style = layout.model.clone(), default_registry().find(name).int8_style()
    layers = [
        layer for site, each in zip(layout.sites, recipes, strict=True) for layer in each.layers(site, STATIC)
    ]
    dialect_of(model).quantize(model, layers, style)
    write_model(model, tmp_path / "int8.tflite")
    settings = Settings("cpu", "float32", 1, {})
    call = (
        engine(name.partition(":")[0]).compile_model(tmp_path / "int8.tflite", ["logits"], settings).caller()
    )
    assert 1e-4 < error_against(mobile_net(), call, images(8, seed=1)) < 0.03
    if style.integer_ops:  # Past Relu6 too, a convolution writes straight onto the next one's grid.
        assert "CONV_2D DEPTHWISE_CONV_2D CONV_2D" in " ".join(
            ops_of((tmp_path / "int8.tflite").read_bytes())
        )


def test_new_weights_land_in_their_places(studied):
    model = studied[0].model.clone()
    dialect, layers = dialect_of(model), [layer for site in studied[0].sites for layer in site.layers]
    doubled = dataclasses.replace(layers[-1], weights=2 * layers[-1].weights, bias=2 * layers[-1].bias)
    dialect.reweigh(model, [*layers[:-1], doubled])
    assert error_against(mobile_net(), lambda feed: [dialect.runner(model)(feed)[0] / 2], images(1)) < 1e-6
