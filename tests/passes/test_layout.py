import numpy as np
import pytest

from graphfit.passes.layout import LAYOUT
from graphfit.rewrite.testing import assert_declines, assert_rewrites, op_types
from tests.passes.builders import ints, model
from tests.passes.random_chains import Chain

LAST, FIRST = "Transpose<perm = [0, 2, 3, 1]>", "Transpose<perm = [0, 3, 1, 2]>"


def test_transposes_merge():
    assert_rewrites(
        LAYOUT,
        "g (float[2,3,4] x) => (float[3,2,4] y) { t = Transpose(x)  y = Transpose<perm = [1, 2, 0]>(t) }",
        "g (float[2,3,4] x) => (float[3,2,4] y) { y = Transpose<perm = [1, 0, 2]>(x) }",
    )


def test_a_residual_network_with_channels_last_loses_all_its_transposes():
    text = f"""g (float[N,3,H,W] x) => (float[N,3] y) {{
        c = Conv(x, w)  l = {LAST}(c)  a = Add(l, b)  r = Relu(a)
        f = {FIRST}(r)  d = Conv(f, w)  m = {LAST}(d)  s = Add(m, r)  e = Erf(s)  p = Mul(s, e)
        y = ReduceMean<keepdims = 0>(p, axes) }}"""
    before = model(text, w=(3, 3, 1, 1), b=(3,), axes=ints(1, 2))
    assert_rewrites(LAYOUT, before, ["Conv", "Add", "Relu", "Conv", "Add", "Erf", "Mul", "ReduceMean"])


def test_two_transposes_become_one_behind_a_concat():
    text = f"""g (float[N,2,4,5] a, float[N,3,4,5] b) => (float[N,4,5,5] y) {{
        s = {LAST}(a)  t = {LAST}(b)  y = Concat<axis = -1>(s, t) }}"""
    assert_rewrites(LAYOUT, text, ["Concat", "Transpose"])


def test_transposes_merge_across_an_axis_of_one():
    text = """g (float[N,3,1,L] x) => (float[N,3,L] y) {
        t = Transpose<perm = [0, 2, 3, 1]>(x)  s = Squeeze(t, one)  y = Transpose<perm = [0, 2, 1]>(s) }"""
    assert_rewrites(LAYOUT, model(text, one=ints(1)), ["Squeeze"])


def test_a_transpose_of_ones_becomes_a_reshape():
    assert_rewrites(LAYOUT, f"g (float[N,3,1,1] x) => (float[N,1,1,3] y) {{ y = {LAST}(x) }}", ["Reshape"])


@pytest.mark.parametrize("product", ["MatMul(s, t)", "Gemm<transA = 1>(a, t)", "Gemm<transB = 1>(s, b)"])
def test_a_gemm_takes_in_transposes(product):
    text = f"""g (float[K,2] a, float[3,K] b) => (float[2,3] y) {{
        {"s = Transpose(a)" * ("(s" in product)}  {"t = Transpose(b)" * (" t)" in product)}
        y = {product} }}"""
    assert_rewrites(LAYOUT, text, ["Gemm"])


@pytest.mark.parametrize(("product", "weights"), [("MatMul", (24, 5)), ("Gemm<transB = 1>", (5, 24))])
def test_the_weights_after_a_flatten_take_in_a_transpose(product, weights):
    text = f"""g (float[N,2,3,4] x) => (float[N,5] y) {{
        t = {LAST}(x)  f = Reshape(t, flat)  y = {product}(f, w) }}"""
    assert_rewrites(LAYOUT, model(text, w=weights, flat=ints(-1, 24)), ["Flatten", product.partition("<")[0]])


@pytest.mark.parametrize(
    ("ports", "body", "opset", "because"),
    [
        ("(float[2,3] x) => (float[3,2] y)", "y = Relu(t)", 18, "fewer Transposes"),
        ("(float[2,3] x) => (float[2,3] y)", "s = Softmax<axis = 0>(t)  y = Transpose(s)", 11, None),
        ("(float[2,3] x, float[2] v) => (float[2,3] y)", "s = Add(t, v)  y = Transpose(s)", 18, None),
        ("(float[2,3] x) => (float[3,3] y)", "y = MatMul(t, x)", 9, "needs a bias"),
        ("(int32[2,3] x) => (int32[3,3] y)", "y = MatMul(t, x)", 18, "integers"),
    ],
)
def test_refusals(ports, body, opset, because):
    assert_declines(LAYOUT, f"g {ports} {{ t = Transpose(x)  {body} }}", because, opset=opset)


def test_a_transpose_between_two_ops_of_one_region_does_not_count_as_cancelled():
    text = """g (float[3,3] x) => (float[3,3] y) {
        s = Transpose(x)  a = Add(s, x)  t = Transpose(a)  y = Add(s, t) }"""
    assert_declines(LAYOUT, text, "fewer Transposes")


def test_small_transposes_are_not_traded_for_a_large_one():
    text = """g (float[2,3,1] a, float[2,3,1] b) => (float[3,2,50] y) {
        s = Transpose<perm = [1, 0, 2]>(a)  t = Transpose<perm = [1, 0, 2]>(b)
        p = Mul(s, c)  y = Add(p, t) }"""
    assert_declines(LAYOUT, model(text, c=(50,)), "fewer Transposes")


def test_random_graphs_keep_their_results_and_gain_no_transpose():
    fewer = 0
    for seed in range(120):
        chain = Chain(seed)
        perm = chain.random.sample(range(4), 4)
        for order in (perm, np.argsort(perm).tolist()) * chain.random.randint(1, 2):
            if len(chain.shape(chain.tensors[-1])) == 4:
                chain.tensors.append(chain.op("Transpose", chain.tensors[-1], perm=order))
            chain.grow(["elementwise", "residual", "on_axis", "on_axis", "transpose"], 2)
        chain.check("layout_optimizer")
        before, after = (op_types(each).count("Transpose") for each in (chain.original, chain.result))
        assert after <= before
        fewer += after < before
    assert fewer >= 60
