import numpy as np
import pytest

from graphfit.passes.forms.pooling import pool_before_activation
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import ints, model

ENDS = ["ReduceMin", "ReduceMax", "Concat"]
# In the first channel, the least element has the greatest activation.
FEEDS = [{"x": np.array([[[-4, -0.7, -1, -0.8], [-1, 2, 0.5, 0]]], np.float32)}]


def pooled(body, outputs="float[N,2,1] y"):
    return f"""g (float[N,2,L] x) => ({outputs})
        <float one = {{1}}, float half = {{0.5}}, float root = {{1.4142135}}, int64[1] last = {{-1}}>
        {{ {body} }}"""


@pytest.mark.parametrize("activation", ["Gelu", "HardSwish", "Mish"])
@pytest.mark.parametrize("pool", ["GlobalMaxPool(a)", "ReduceMax(a, last)"])
def test_the_activation_sees_only_the_ends_of_the_range(activation, pool):
    after = [*ENDS, activation, pool.partition("(")[0]]
    before = pooled(f"a = {activation}(x) y = {pool}")
    assert_rewrites(pool_before_activation, before, after, opset=20, feeds=FEEDS)


def test_a_gelu_that_is_spelled_out():
    body = "d = Div(x, root) e = Erf(d) s = Add(e, one) p = Mul(x, s) a = Mul(p, half) y = GlobalMaxPool(a)"
    after = [*ENDS, "Div", "Erf", "Add", "Mul", "Mul", "GlobalMaxPool"]
    assert_rewrites(pool_before_activation, pooled(body), after, feeds=FEEDS)


@pytest.mark.parametrize(
    "before",
    [
        pooled("a = Mish(x) y = GlobalAveragePool(a)"),
        pooled("a = Mish(x) y = GlobalMaxPool(a)", "float[N,2,1] y, float[N,2,L] a"),
        pooled("e = Erf(x) s = Sub(one, e) a = Mul(x, s) y = GlobalMaxPool(a)"),
    ],
)
def test_other_pools_readers_and_functions_stay(before):
    assert_declines(pool_before_activation, before, None)


@pytest.mark.parametrize(
    ("width", "result", "middle"),
    [(1, "N,2,1", "s = Squeeze(c, last) a = Mish(s)"), (5, "N,2,1,1", "a = Mish(c)")],
)
def test_a_convolution_is_pooled_with_channels_last(width, result, middle):
    body = f"c = Conv(x, w) {middle} y = GlobalMaxPool(a)"
    before = model(
        f"g (float[N,3,4,{width}] x) => (float[{result}] y) {{ {body} }}", w=(2, 3, 1, 1), last=ints(-1)
    )
    after = [
        "Conv",
        "Transpose",
        "Reshape",
        "ReduceMin",
        "Unsqueeze",
        "ReduceMax",
        "Unsqueeze",
        "Concat",
        "Mish",
        "GlobalMaxPool",
    ]
    x = np.random.default_rng(0).normal(-1, 1, (2, 3, 4, width)).astype(np.float32)
    assert_rewrites(pool_before_activation, before, after, feeds=[{"x": x}, {"x": x[:0]}])
