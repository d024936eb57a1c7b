import numpy as np
import pytest

from graphfit.errors import InputError
from graphfit.formats import read_model
from graphfit.passes import Pass
from graphfit.pipeline import optimize, verify
from graphfit.rewrite import rule
from graphfit.rewrite.testing import op_types, parse

TEXT = """g (float[N,8] x) => (float[N,8] y) {
    a = Identity(x)  [wave] b = Sin(a)  c = Neg(b)  d = Neg(c)  [last] y = Softsign(d)
}"""
SAMPLES = [{"x": np.random.default_rng(seed).normal(size=(4, 8)).astype(np.float32)} for seed in range(16)]


@rule(root="Sin")
def sine_is_cosine(node, rw):
    return rw.op("Cos", node.inputs[0])


@rule(root="Softsign", bit_exact=False)
def expand_softsign(node, rw):
    x = node.inputs[0]
    return rw.op("Div", x, rw.op("Add", rw.op("Abs", x), rw.tensor(np.float32(1))))


def run(*steps, text=TEXT, lossy=False, **arguments):
    return optimize(parse(text), enable=[Pass("custom", "", steps, order=50, lossy=lossy)], **arguments)


def test_a_wrong_rule_is_named_and_left_out_and_the_others_stay(caplog):
    result = run(sine_is_cosine, expand_softsign)
    (rollback,) = result.report.rolled_back
    assert (rollback.owner, rollback.rule, rollback.node) == ("custom", "sine_is_cosine", "wave")
    assert "sine_is_cosine" in caplog.text
    assert op_types(result.model) == ["Sin", "Abs", "Add", "Div"]
    assert result.report.verification.status == "verified"


def test_two_wrong_rules_are_both_found():
    @rule(root="Softsign")
    def no_such_kernel(node, rw):
        return rw.add(rw.dialect.build("Not", node.inputs, {})).outputs

    result = run(no_such_kernel, sine_is_cosine)
    assert [each.rule for each in result.report.rolled_back] == ["sine_is_cosine", "no_such_kernel"]
    assert "does not run" in result.report.rolled_back[1].reason


def test_samples_show_what_made_up_inputs_miss():
    @rule(root="Clip")
    def drop_clip(node, rw):
        return node.inputs[0]

    text = 'g (float[N,8] x) => (float[N,8] y) <float top = {100}> { y = Clip(x, "", top) }'
    assert not run(drop_clip, text=text).report.rolled_back
    assert run(drop_clip, text=text, samples=[{"x": np.full((1, 8), 200, np.float32)}]).report.rolled_back


def test_a_pass_that_fails_halfway_leaves_no_trace():
    def vandal(rw):
        rw.model.graph[0].op_type = "Exp"
        raise KeyError("oops")

    result = run(vandal, verify=False)
    assert "KeyError" in result.report.rolled_back[0].reason
    assert op_types(result.model) == ["Sin", "Softsign"]
    assert result.report.verification.status == "off"


def test_a_pass_that_breaks_the_graph_is_rolled_back_without_verification():
    def cut(rw):
        rw.model.graph.remove(rw.model.graph[0])
        return True

    assert "undefined" in run(cut, verify=False).report.rolled_back[0].reason


def test_a_model_that_cannot_run_is_optimized_and_said_to_be_unverified():
    text = """<ir_version: 10, opset_import: ["": 18, "mine": 1]>
    g (float x) => (float y) { a = Identity(x)  y = mine.Magic(a) }"""
    result = optimize(parse(text))
    assert op_types(result.model) == ["Magic"]
    assert result.report.verification.status == "not verified"
    assert "Magic" in result.report.verification.detail


def test_a_loop_that_never_ends_on_made_up_inputs_is_stopped(monkeypatch):
    monkeypatch.setattr(verify, "LOOP_SECONDS", 0.05)
    text = """g (float x) => (float y) <bool on = {1}> {
        y = Loop("", on, x) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Equal(v, v)  w = Neg(v)
        }>
    }"""
    assert "did not end" in optimize(parse(text)).report.verification.detail


def test_random_outputs_are_not_compared_and_the_others_are():
    text = "g (float[9] x) => (float[9] y, float[9] r) { y = Sin(x)  p = Sigmoid(x)  r = Bernoulli(p) }"
    report = run(sine_is_cosine, text=text).report
    assert [each.rule for each in report.rolled_back] == ["sine_is_cosine"]
    assert "1 random" in report.verification.detail


def test_a_wrong_rule_shows_behind_a_draw_that_can_be_pinned():
    text = "g (float[N,9] x) => (float[N,9] y) { n = RandomNormalLike(x)  r = Add(n, x)  y = Sin(r) }"
    result = run(sine_is_cosine, text=text)
    assert [each.rule for each in result.report.rolled_back] == ["sine_is_cosine"]
    assert result.report.verification.status == "verified"
    assert op_types(result.model) == ["RandomNormalLike", "Add", "Sin"]


@pytest.mark.parametrize("tail", ["y = Log(n)", "c = Greater(n, e)  y = Compress(x, c)"])
def test_outputs_that_hold_no_number_prove_nothing(tail):
    text = f"g (float[8] x) => (float[M] y) {{ s = Softsign(x)  e = Exp(s)  n = Neg(e)  {tail} }}"
    assert optimize(parse(text)).report.verification.status == "not verified"
    with pytest.raises(InputError, match="is empty or not finite"):
        run(approximate, text=text, lossy=True, samples=[{"x": f["x"][0]} for f in SAMPLES], max_error=0.1)


def test_verification_in_a_worker_finds_the_same_fault():
    report = run(sine_is_cosine, isolate=True).report
    assert [each.rule for each in report.rolled_back] == ["sine_is_cosine"]
    assert report.verification.status == "verified"


@rule(root="Softsign")
def approximate(node, rw):
    assert len(rw.job.samples) == 8
    assert rw.job.error_of(parse(TEXT)) == 0
    return rw.op("Tanh", node.inputs[0])


def test_a_lossy_pass_is_kept_only_within_the_budget():
    kept = run(approximate, lossy=True, samples=SAMPLES, max_error=0.9)
    assert op_types(kept.model) == ["Sin", "Tanh"]
    assert 0.1 < kept.report.lossy_error < 0.9
    dropped = run(approximate, lossy=True, samples=SAMPLES, max_error=0.01)
    assert op_types(dropped.model) == ["Sin", "Softsign"]
    assert "over the budget" in dropped.report.rolled_back[0].reason
    assert dropped.report.lossy_error is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "--max-error"),
        ({"max_error": 0.1}, "--samples"),
        ({"max_error": 0.1, "samples": SAMPLES[:2] * 8}, "at least 4 distinct"),
        ({"max_error": float("nan"), "samples": SAMPLES}, "above 0"),
    ],
)
def test_a_budget_that_cannot_be_checked_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        run(approximate, lossy=True, **arguments)


def test_a_lossy_pass_sees_none_of_the_samples_that_judge_it():
    doubled = [feed for feed in SAMPLES for _ in range(2)]
    errors = [
        run(approximate, lossy=True, samples=s, max_error=0.9).report.lossy_error for s in (SAMPLES, doubled)
    ]
    assert errors[0] == errors[1] > 0.1


def test_any_value_can_be_the_output():
    result = optimize(parse(TEXT), outputs=["b"])
    assert op_types(result.model) == ["Sin"]
    assert [(value.name, str(value.shape)) for value in result.model.graph.outputs] == [("b", "[N,8]")]
    with pytest.raises(InputError, match="no value named 'yy'"):
        optimize(parse(TEXT), outputs=["yy"])


def test_the_dump_holds_each_step_of_the_run_that_counted(tmp_path):
    run(sine_is_cosine, dump=tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["000-input.onnx", "001-dependency_optimization.onnx", "002-arithmetic_optimization.onnx"]
    assert [len(read_model(tmp_path / name).graph) for name in names] == [5, 4, 2]
    with pytest.raises(InputError, match="The dump could replace"):
        optimize(tmp_path / names[1], dump=tmp_path)
