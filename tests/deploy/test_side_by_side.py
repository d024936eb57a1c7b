import numpy as np
import onnx
import pytest

from graphfit import InputError
from graphfit.deploy import side_by_side
from graphfit.plan.schema import Budget, Pooling, Route
from tests.models import model_of
from tests.plan.plans import exact_plan, one_stage_plan, scaling, stage_of

TOKENS = "g (float[N,L,2] x, float[N,L,1] m, int64[N,L] mask) => "
WHOLE = model_of(TOKENS + "(float[N,L,2] y) { y = Identity(x) }")
BLANKED = model_of(TOKENS + "(float[N,L,2] y) { y = Mul(x, m) }")
POOLED = model_of(TOKENS + "(float[N,2] embedding) <int64 i = {0}> { embedding = Gather<axis = 1>(x, i) }")


def compare(original, other, samples=None, max_error=None, metric=None):
    return side_by_side.compare(original, other, samples, {}, max_error, metric, None, 1, 0)


@pytest.fixture
def tokens(tmp_path):
    onnx.save(WHOLE, tmp_path / "model.onnx")
    mask = np.array([[1, 1, 0]])
    np.savez(tmp_path / "samples.npz", x=np.ones((1, 3, 2)), m=mask[..., None], mask=mask)
    return tmp_path / "model.onnx", tmp_path / "samples.npz"


def test_a_plan_is_held_to_its_own_budget_on_real_samples(tmp_path):
    onnx.save(scaling(1), model := tmp_path / "model.onnx")
    np.save(samples := tmp_path / "x.npy", np.ones((3, 2)))
    plan = one_stage_plan(tmp_path / "plan", scaling(1.25), budget=Budget("max-abs", 0.3)).folder
    result = compare(model, plan, samples, metric="MAX-ABS")
    assert (result.verdict.error, result.verdict.samples, result.within_budget) == (0.25, 3, True)
    assert compare(model, plan, samples, max_error=0.2).within_budget is False
    assert compare(model, plan, samples, metric="cosine").within_budget is None
    assert compare(model, plan).within_budget is None


@pytest.mark.parametrize("mask", ["mask", None])
def test_a_plan_s_mask_is_honoured(tmp_path, tokens, mask):
    model, samples = tokens
    plan = one_stage_plan(tmp_path / "plan", BLANKED, budget=Budget("cosine", 0.01, mask=mask)).folder
    for original in (model, one_stage_plan(tmp_path / "exact", WHOLE).folder):
        assert compare(original, plan, samples).within_budget is bool(mask)


def test_a_plan_s_pooling_is_added_to_the_model(tmp_path, tokens):
    model, samples = tokens
    plan = one_stage_plan(tmp_path / "plan", POOLED, pooling=Pooling("cls")).folder
    assert compare(model, plan, samples).within_budget
    with pytest.raises(InputError, match="pooling"):
        compare(plan, model, samples)


@pytest.mark.parametrize("factor", [1, 2])
def test_random_draws_do_not_count_as_error(tmp_path, factor):
    text = "g (float[N,2] x) => (float[N,2] y) <float k = {%d}> { n = RandomNormalLike(x)  y = Mul(n, k) }"
    onnx.save(model_of(text % 1), model := tmp_path / "model.onnx")
    onnx.save(model_of(text % factor), other := tmp_path / "other.onnx")
    exact = one_stage_plan(tmp_path / "exact", model_of(text % 1)).folder
    plan = one_stage_plan(tmp_path / "plan", model_of(text % factor)).folder
    for pair in ((model, other), (model, plan), (exact, plan)):
        assert compare(*pair).verdict.error == pytest.approx(factor - 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Bernoulli(x)", "cannot be repeated"), ("z = Sub(x, x)  y = Div(z, z)", "not finite")],
)
def test_what_cannot_be_compared_is_not_within_a_budget(tmp_path, body, message):
    onnx.save(model_of(f"g (float[N,2] x) => (float[N,2] y) {{ {body} }}"), model := tmp_path / "model.onnx")
    with pytest.raises(InputError, match=message):
        compare(model, model, max_error=0.1)


def test_other_inputs_are_named(tmp_path, tokens):
    plan = one_stage_plan(tmp_path / "plan", scaling(1)).folder
    with pytest.raises(InputError, match="inputs differ"):
        compare(tokens[0], plan)
    with pytest.raises(InputError, match="inputs differ"):
        side_by_side.bench([tokens[0], plan], None, {}, None, 1, 0)


def test_bench_goes_on_without_an_engine_that_fails(tmp_path, caplog):
    onnx.save(model_of("g (float[N,2,2] x) => (float[N] y) { y = Det(x) }"), model := tmp_path / "det.onnx")
    (time,) = side_by_side.bench([model], None, {"x": [3, 2, 2]}, "openvino:cpu,ort:cpu", 1, 0)
    assert time.name.endswith("ort:cpu") and "openvino:cpu could not compile" in caplog.text


def test_a_simulated_plan_is_marked_in_its_time(tmp_path):
    stage = stage_of(tmp_path / "placed", scaling(2), "example-npu", simulated_on="ort:cpu")
    plans = [
        exact_plan(tmp_path / "placed", scaling(1), Route([stage])),
        one_stage_plan(tmp_path / "real", scaling(2)),
    ]
    times = side_by_side.bench([plan.folder for plan in plans], None, {}, None, 1, 0)
    assert [each.simulated for each in times] == [True, False]
