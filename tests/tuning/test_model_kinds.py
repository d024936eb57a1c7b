"""Each kind of model tunes and runs right, or is refused with the cause and the way out."""

import numpy as np
import onnx
import pytest

import graphfit
from graphfit.measure.error import output_error
from graphfit.tuning.request import Options, Request
from tests.models import error_against, model_of, samples, weights

W, ROWS = weights(16, 16), samples(32, 2, 16)
LAYER = "g (float[2,16] x) => (float[2,16] y) {{ a = MatMul(x, w)  {} }}"


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)


def importing(model, domain, version=1):
    model.opset_import.add(domain=domain, version=version)
    return model


def old_with_sizes_of_minus_one():
    model = model_of(LAYER.format("y = Softmax(a)"), opset=8, w=W)
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    for port in (model.graph.input[0], model.graph.output[0]):
        port.type.tensor_type.shape.dim[0].dim_value = -1
    return model, ROWS + samples(4, 3, 16)


def quantized_and_float16():
    text = """g (float16[2,16] x) => (float16[2,16] y) <float s = {0.02}, int8 z = {0}> {
        f = Cast<to = 1>(x)  q = QuantizeLinear(f, s, z)  d = DequantizeLinear(q, s, z)
        v = DequantizeLinear(w, s, z)  a = MatMul(d, v)  y = Cast<to = 10>(a)
    }"""
    return model_of(text, w=(50 * W).astype(np.int8)), [{"x": f["x"].astype(np.float16)} for f in ROWS]


def control_flow_and_an_optional():
    text = """g (float[2,16] x, optional(float[2,16]) o) => (float[2,16] y) <int64 n = {20}> {
        a = MatMul(x, w)  has = OptionalHasElement(o)
        b = If(has) <then_branch = t () => (float[2,16] p) { p = OptionalGetElement(o) },
                     else_branch = e () => (float[2,16] q) { q = Neg(a) }>
        y = Loop(n, "", b) <body = l (int64 i, bool c, float[2,16] h) => (bool d, float[2,16] k) {
            d = Identity(c)  k = Sin(h)
        }>
    }"""
    return model_of(text, 18, w=W), [f | {"o": f["x"]} if n % 2 else f for n, f in enumerate(ROWS)]


def strings_sequences_and_maps():
    text = """g (string[N] t, seq(float[2,16]) s) => (seq(float) parts, seq(map(int64, float)) y) {
        i = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2], default_int64 = 0>(t)
        e = Gather(w, i)  c = ConcatFromSequence<axis = 0>(s)  j = Concat<axis = 0>(e, c)  a = MatMul(j, v)
        parts = SplitToSequence(a)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(a)
    }"""
    feeds = [{"t": np.array(["a", "c", "b"][: n % 3 + 1]), "s": [f["x"]] * 2} for n, f in enumerate(ROWS)]
    return importing(model_of(text, w=W, v=weights(16, 2)), "ai.onnx.ml", 2), feeds


def state_and_sizes_that_depend_on_the_data():
    text = """g (float[2,1,16] x, float[1,1,4] h) => (float[M] y, float[1,1,4] hn) <float z = {0}> {
        a = MatMul(x, w)  all, hn = GRU<hidden_size = 4>(a, k, r, "", "", h)
        up = Greater(all, z)  i = NonZero(up)  t = Transpose(i)  y = GatherND(all, t)
    }"""
    model = model_of(text, w=W, k=weights(1, 12, 16, fan_in=16), r=weights(1, 12, 4, fan_in=4))
    return model, [{"x": f["x"][:, None], "h": f["x"][None, :1, :4]} for f in ROWS]


@pytest.mark.parametrize(
    "kind",
    [
        old_with_sizes_of_minus_one,
        quantized_and_float16,
        control_flow_and_an_optional,
        strings_sequences_and_maps,
        state_and_sizes_that_depend_on_the_data,
    ],
)
def test_it_tunes_and_runs_right(kind):
    model, feeds = kind()
    plan = graphfit.tune(model, samples=feeds[:24], max_error=0.05, threads=1, time_limit=2)
    assert error_against(model, graphfit.load(plan), feeds[24:]) <= 0.05


def test_a_model_that_draws_is_checked_and_its_plan_still_draws():
    text = """g (float[2,16] x, float s) => (float[2,16] y) {
        a = MatMul(x, w)  n = RandomNormalLike(a)  m = Mul(n, s)  b = Add(a, m)  y = MatMul(b, w)
    }"""
    model, feeds = model_of(text, w=W), [feed | {"s": np.ones((), np.float32)} for feed in ROWS]
    plan = graphfit.tune(model, samples=feeds, max_error=0.05, threads=1, time_limit=2)
    session = graphfit.load(plan)
    assert output_error(session.run(None, feeds[0])[0], session.run(None, feeds[0])[0]) > 0.2
    assert error_against(model, session, [feed | {"s": np.zeros((), np.float32)} for feed in ROWS]) < 0.1
    assert any("draws random numbers" in note for note in plan.summary.notes)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_of(LAYER.format("y = Add(a, a)"), opset=6, w=W), "too old.*version_converter"),
        (model_of(LAYER.format("y = Neg(a)"), opset=99, w=W), "opset 99 is too new.*Upgrade"),
        (importing(model_of(LAYER.format("y = my.Magic(a)"), w=W), "my"), r"custom op my\.Magic.*--outputs"),
        (model_of(LAYER.format("y = Bernoulli(a)"), w=W), "random numbers.*Make the noise an input"),
        (model_of("g (float[2,16] x) => (bfloat16[2,16] y) { y = Cast<to = 16>(x) }"), "bfloat16.*float32"),
        (model_of(LAYER.format("e = Exp(a)  n = Neg(e)  y = Log(n)"), w=W), "not finite.*cannot be checked"),
    ],
    ids=["old", "new", "custom", "random", "bfloat16", "nan"],
)
def test_it_is_refused_with_the_way_out(model, message):
    with pytest.raises(graphfit.InputError, match=message):
        graphfit.tune(model, samples=ROWS, max_error=0.05)


def test_a_model_that_gives_no_number_is_not_called_exact():
    with pytest.raises(graphfit.InputError, match=r"Every output is empty or not finite.*Give samples"):
        graphfit.tune(model_of(LAYER.format("e = Exp(a)  n = Neg(e)  y = Log(n)"), w=W))


def test_a_loop_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("graphfit.tuning.request.LOOP_SECONDS", 0.1)
    text = """g (float x) => (float y) <bool on = {1}> {
        y = Loop("", on, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Equal(v, v)  w = Neg(v)
        }>
    }"""
    with pytest.raises(graphfit.InputError, match=r"did not end.*--samples"):
        graphfit.tune(model_of(text))


def test_tune_and_optimize_allow_the_same_rounding():
    for inner, bound in [
        ("h = Cast<to = 10>(a)  y = Cast<to = 1>(h)", 1e-2),
        ("f = Cast<to = 1>(v)  y = Add(a, f)", 1e-4),
    ]:
        model = model_of(LAYER.format(inner), w=W, v=W[0].astype(np.float16))
        assert graphfit.optimize(model).report.verification.tolerance == bound
        assert Request(model, Options(samples=ROWS)).judge.budget.max_error == bound
