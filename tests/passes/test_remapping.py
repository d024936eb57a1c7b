import numpy as np
import pytest

from graphfit.passes.remapping import REMAPPING, add_one_to_gate
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import ints, model

SPATIAL = ints(0, 0, 1, 2, 0, 0, 0, 1)


def padded(pad, conv="", opset=18, **weights):
    text = f"g (float[N,C,5,5] x) => (float[M,3,H,W] y) {{ p = {pad}  y = Conv{conv}(p, w) }}"
    return model(text, opset, w=(3, 2, 3, 3), **weights)


@pytest.mark.parametrize(
    "before",
    [
        padded("Pad(x, pads)", "<pads = [1, 0, 2, 0], strides = [2, 1]>", pads=SPATIAL),
        padded("Pad(x, pads, zero)", '<auto_pad = "VALID">', pads=SPATIAL, zero=np.float32(0)),
        padded('Pad(x, pads, "", axes)', pads=ints(1, 2, 3, 0), axes=ints(-1, 2)),
        padded("Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1]>(x)", opset=9),
    ],
)
def test_zero_padding_moves_into_the_convolution(before):
    assert_rewrites(REMAPPING, before, ["Conv"], feeds=[{"x": np.ones((1, 2, 5, 5), "f4")}])


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (padded('Pad<mode = "edge">(x, pads)', pads=SPATIAL), "not zeros"),
        (padded("Pad(x, pads, one)", pads=SPATIAL, one=np.float32(1)), "not zeros"),
        (padded("Pad(x, pads)", pads=-SPATIAL), "crop"),
        (padded("Pad(x, pads)", pads=ints(0, 1, 0, 0, 0, 0, 0, 0)), "channels"),
        (padded("Pad(x, pads)", '<auto_pad = "SAME_UPPER">', pads=SPATIAL), "its own padding"),
    ],
)
def test_other_padding_stays(before, because):
    assert_declines(REMAPPING, before, because)


@pytest.mark.parametrize("bias", [(), (3,), (2, 1), (2, 3)])
def test_matmul_and_bias_become_a_gemm(bias):
    text = "g (float[2,K] a, float[K,3] b) => (float[2,3] y) { p = MatMul(a, b)  y = Add(c, p) }"
    assert_rewrites(REMAPPING, model(text, c=bias), ["Gemm"])


@pytest.mark.parametrize(
    ("ports", "bias", "because"),
    [
        ("(float[N,4] a, float[4,3] b) => (float[2,3] y)", (2, 3), "widen"),
        ("(float[2,4] a, float[4,3] b) => (float[1,2,3] y)", (1, 1, 3), "widen"),
        ("(int32[2,4] a, int32[4,3] b) => (int32[2,3] y)", np.int32(1), "integers"),
        ("(float[5,2,4] a, float[4,3] b) => (float[5,2,3] y)", (3,), None),
    ],
)
def test_other_sums_stay(ports, bias, because):
    assert_declines(REMAPPING, model(f"g {ports} {{ p = MatMul(a, b)  y = Add(p, c) }}", c=bias), because)


@pytest.mark.parametrize("opset", [10, 18])
def test_residual_gate_takes_one_pass_over_the_large_tensor(opset):
    text = """g (float[N,3,H,W] x) => (float[N,3,H,W] y) { m = GlobalAveragePool(x)  c = Conv(m, w, b)
        gate = HardSigmoid<alpha = 3.0, beta = -3.0>(c)  p = Mul(gate, x)  y = Add(x, p) }"""
    feeds = [{"x": np.full((1, 3, 2, 2), level, "f4")} for level in (-1, 0.01, 0.1, 1)]
    before = model(text, opset, w=(3, 3, 1, 1), b=(3,))
    assert_rewrites(REMAPPING, before, ["GlobalAveragePool", "Conv", "Clip", "Mul"], feeds=feeds)


def test_gate_of_full_size_stays():
    text = "g (float[N,3] x) => (float[N,3] y) { gate = Sigmoid(x)  p = Mul(x, gate)  y = Add(x, p) }"
    assert_declines(add_one_to_gate, text, None)
