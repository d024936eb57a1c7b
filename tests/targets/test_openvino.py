import pytest

from graphfit.formats import read_model
from graphfit.targets.openvino import OpenVinoCpu
from tests.models import model_of


def refusal(text, precision="float32"):
    return OpenVinoCpu().refusal(read_model(model_of(f"g {text}")).graph[-1], precision)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(double[2] x) => (double[2] y) { y = Neg(x) }", "double"),
        ("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }", "random"),
        ("(int64[2] x) => (int64[2] y) { y = Mul(x, x) }", "32 bits"),
        ("(int64[2] x) => (int64[2] y) <int64 k = {5000000000}> { y = Add(x, k) }", "32 bits"),
        ("(float[2] x, float k) => (float[2] y) <float k = {1}> { y = Add(x, k) }", "default"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "sequences"),
        ("(float[2,2] x) => (float y) { y = Det(x) }", "cannot read this Det"),
    ],
)
def test_refusals_give_their_reason(text, reason):
    assert reason in refusal(text)


def test_what_it_takes():
    relu = "(float[N] x) => (float[N] y) { y = Relu(x) }"
    assert refusal(relu) is None
    assert refusal("(float[N] x) => (int64[1] y) { n = Shape(x)  y = Mul(n, n) }") is None
    assert "int8" in refusal(relu, "int8")


def test_a_capped_instruction_set_has_no_16_bit_floats(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert OpenVinoCpu().float_precisions() == ["float32"]
