import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphfit.formats import dialect_of
from graphfit.pipeline import optimize, run_hooks
from graphfit.rewrite.testing import op_types
from tests.passes.builders import ints, model

SAMPLES = [{"x": np.random.default_rng(seed).uniform(0, 1, (3, 2, 8)).astype("f4")} for seed in range(32)]


def lowered(body, name="auto_mixed_precision", max_error=0.01, **weights):
    text = f"g (float[N,2,8] x) => (float[N,2,8] y) {{ {body} }}"
    before = model(text, w=(8, 8), v=(8, 8), **weights)
    result = optimize(before, passes=[name], samples=SAMPLES, max_error=max_error)
    assert result.report.rolled_back == []
    onnx.checker.check_model(result.to_proto(), full_check=True)
    return result


def in_float16(graph):
    return [n.op_type for n in graph if n.op_type != "Cast" and n.outputs[0].dtype == ir.DataType.FLOAT16]


def reasons(result):
    return " ".join(refusal.reason for record in result.report.passes for refusal in record.declined)


def test_a_region_has_one_cast_at_each_end():
    result = lowered("p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, v)  y = Add(q, x)")
    assert op_types(result.model) == ["Cast", "MatMul", "Relu", "MatMul", "Add", "Cast"]
    assert in_float16(result.model.graph) == ["MatMul", "Relu", "MatMul", "Add"]
    assert 0 < result.report.lossy_error < 0.01


def test_what_follows_a_wide_op_stays_in_float32():
    result = lowered("p = MatMul(x, w)  e = Exp(p)  s = ReduceSum(e, last)  y = Div(p, s)", last=ints(2))
    assert in_float16(result.model.graph) == ["MatMul"]


def test_a_constant_out_of_range_stays_in_float32():
    result = lowered("p = MatMul(x, w)  y = Mul(p, huge)", huge=np.float32(1e9))
    assert in_float16(result.model.graph) == ["MatMul"]
    assert "out of the range" in reasons(result)


def test_the_layer_that_overflows_stays_in_float32():
    weights = {"large": np.full((8, 8), 6e4, "f4")}
    result = lowered("p = MatMul(x, w)  r = Relu(p)  y = MatMul(r, large)", **weights)
    assert op_types(result.model) == ["Cast", "MatMul", "Relu", "Cast", "MatMul"]
    assert "error budget" in reasons(result)


def test_nothing_is_lowered_within_a_tight_budget():
    assert op_types(lowered("y = MatMul(x, w)", max_error=1e-6).model) == ["MatMul"]


def test_emulation_rounds_to_float16_and_computes_in_float32():
    result = lowered("p = MatMul(x, w)  y = Tanh(p)", "auto_mixed_precision_cpu")
    assert in_float16(result.model.graph) == []
    (y,) = dialect_of(result.model).runner(result.model)(SAMPLES[0])
    np.testing.assert_array_equal(y, y.astype("f2").astype("f4"))
    assert result.report.lossy_error > 0


@pytest.mark.parametrize("opset", [9, 18])
def test_as_a_hook_it_lowers_every_layer(opset):
    before = model("g (float[N,2,4,4] x) => (float[N,2,4,4] y) { y = Conv(x, w) }", opset, w=(2, 2, 1, 1))
    assert op_types(run_hooks(before, ["auto_mixed_precision"])) == ["Cast", "Conv", "Cast"]
