import pytest

from graphfit.passes.siblings import SIBLINGS
from graphfit.pipeline import run_hooks
from graphfit.rewrite.testing import assert_declines, assert_rewrites, assert_same_results, op_types
from tests.passes.builders import model

CONVS = """g (float[N,4,6,6] x) => (float[N,2,H,W] y, float[N,C,I,J] z) {{
    y = Conv<{}>(x, a, bias)  z = Conv<{}>(x, b) }}"""


def test_matmuls_merge_with_and_without_a_bias():
    text = """g (float[N,L,4] x) => (float[N,L,2] q, float[N,L,3] y, float[N,L,2] v) {
        p = MatMul(x, a)  k = MatMul(x, b)  y = Relu(k)  q = Add(p, bias)  v = MatMul(x, a) }"""
    before = model(text, a=(4, 2), b=(4, 3), bias=(2,))
    assert_rewrites(SIBLINGS, before, ["MatMul", "Add", "Split", "Relu"])


@pytest.mark.parametrize("opset", [11, 18])
def test_gemms_merge_whichever_way_their_weights_lie(opset):
    text = """g (float[N,4] x) => (float[N,2] y, float[N,3] z) {
        y = Gemm<transB = 1, beta = 2.0>(x, a, bias)  z = Gemm(x, b) }"""
    before = model(text, opset, a=(2, 4), b=(4, 3), bias=())
    result = run_hooks(before, ["scoped_allocator_optimization"])
    assert op_types(result) == ["Gemm", "Split"]
    assert_same_results(before, result)


def test_convolutions_with_one_window_merge():
    before = model(CONVS.format("strides = [1, 1]", "group = 1"), a=(2, 4, 3, 3), b=(3, 4, 3, 3), bias=(2,))
    assert_rewrites(SIBLINGS, before, ["Conv", "Split"])


@pytest.mark.parametrize(
    ("first", "second", "channels", "because"),
    [
        ("strides = [2, 2]", "group = 1", 4, None),
        ("pads = [1, 1, 1, 1]", "group = 1", 4, None),
        ("group = 2", "group = 2", 2, "grouped"),
    ],
)
def test_other_convolutions_stay(first, second, channels, because):
    weights = (2, channels, 3, 3)
    assert_declines(SIBLINGS, model(CONVS.format(first, second), a=weights, b=weights, bias=(2,)), because)


def test_large_shared_weights_are_not_copied():
    text = "g (float[N,600] x) => (float[N,600] y, float[N,600] z) { y = MatMul(x, w)  z = MatMul(x, w) }"
    assert_declines(SIBLINGS, model(text, w=(600, 600)), "stored twice")


def test_tflite_convolutions_that_state_a_depth_multiplier_stay_apart():
    pytest.importorskip("ai_edge_litert")
    from tests.tflite_models import SAME, Net, tfl, weights

    net, options = Net(), tfl.DepthwiseConv2DOptionsT(SAME, 1, 1, 4)
    x = net.input(1, 5, 5, 1)
    operands = ([x, weights(1, 3, 3, 4, seed=seed), weights(4)] for seed in range(2))
    results = [net.op("DEPTHWISE_CONV_2D", each, (1, 5, 5, 4), options) for each in operands]
    assert_declines(SIBLINGS, net.file(*results), "grouped")
