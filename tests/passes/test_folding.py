import numpy as np
import pytest

from graphfit.passes.folding import FOLDING, FoldingOptions
from graphfit.rewrite.testing import assert_declines, assert_rewrites, parse


def test_a_constant_chain_becomes_one_initializer():
    assert_rewrites(
        FOLDING,
        """g (float[N,2] x) => (float[N,2] y) {
            c = Constant<value_floats = [0.0, 1.0]>()  e = Exp(c)  y = Mul(x, e)
        }""",
        "g (float[N,2] x) => (float[N,2] y) <float[2] e = {1, 2.7182817}> { y = Mul(x, e) }",
    )


def test_fixed_sizes_fold_and_free_ones_do_not():
    before = """g (float[N,6] x) => (int64 a, int64 b) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(x)  a = Gather(s, zero)  b = Gather(s, one)
    }"""
    result = assert_rewrites(FOLDING, before, ["Shape", "Gather"])
    assert result.graph.initializers["b"].const_value.numpy() == 6


def test_a_ratio_of_sizes_folds_when_the_symbols_cancel():
    before = "g (float[N,6] x, float[N,2] z) => (int64 y) { a = Size(x)  b = Size(z)  y = Div(a, b) }"
    assert_rewrites(FOLDING, before, [])


def test_integer_division_is_exact_and_rounds_toward_zero():
    before = """g () => (int64[3] y) <int64[3] a = {-7, 7, 9007199254740993}, int64[3] b = {2, -2, 1}> {
        y = Div(a, b)
    }"""
    assert_rewrites(FOLDING, before, "g () => (int64[3] y) <int64[3] y = {-3, -3, 9007199254740993}> {}")


def test_softmax_keeps_the_meaning_of_its_opset():
    before = "g () => (float[1,2,2] y) <float[1,2,2] c = {1, 2, 3, 4}> { y = Softmax<axis = 1>(c) }"
    result = assert_rewrites(FOLDING, before, [], opset=11)
    assert result.graph.outputs[0].const_value.numpy().sum() == pytest.approx(1)


def test_a_float16_chain_rounds_once():
    before = parse(
        "g () => (float16[1] y) { a = Add(one, tiny)  y = Log(a) }",
        one=np.ones(1, np.float16),
        tiny=np.full(1, 1e-4, np.float16),
    )
    assert assert_rewrites(FOLDING, before, []).graph.outputs[0].const_value.numpy() > 0


def test_a_subgraph_keeps_a_node_for_its_constant_output():
    before = """g (bool c) => (float y) <float w = {2}> { y = If(c) <
        then_branch = a () => (float p) { p = Neg(w) },
        else_branch = b () => (float q) { q = Constant<value_float = 1.0>() }>
    }"""
    assert_rewrites(FOLDING, before, ["If", "Identity", "Constant"])


BIG = "g () => (float[200,200] y) <int64[2] s = {200, 200}> { y = ConstantOfShape(s) }"


def test_the_growth_cap_is_an_option():
    assert_declines(FOLDING, BIG, "larger")
    assert_rewrites(FOLDING, BIG, [], options=FoldingOptions(max_growth_bytes=160_000))


def test_a_large_weight_folds_only_if_that_frees_it():
    weight = np.ones((200, 200), np.float32)
    text = "g (float[1,200] x) => (float[1,200] y) {{ t = Transpose(w)  a = MatMul(x, t)  y = {} }}"
    assert_rewrites(FOLDING, parse(text.format("Relu(a)"), w=weight), ["MatMul", "Relu"])
    assert_declines(FOLDING, parse(text.format("MatMul(a, w)"), w=weight), "larger")


@pytest.mark.parametrize(
    ("source", "because"),
    [
        ("g () => (float[2] y) <float[2] c = {1, 2}> { y = RandomNormalLike(c) }", "random"),
        ("g () => (float[1] y) <int8[1] q = {1}, float s = {2}> { y = DequantizeLinear(q, s) }", "quantized"),
        ("g () => (int64 y) <int64 a = {1}, int64 b = {0}> { y = Div(a, b) }", "cannot compute"),
        ("g (float[2] gain) => (float[2] y) <float[2] gain = {1, 2}> { y = Neg(gain) }", None),
    ],
)
def test_what_must_stay(source, because):
    assert_declines(FOLDING, source, because)


def test_shapes_stored_for_inner_values_are_not_trusted():
    before = parse("g (float[N,2] x) => (int64[2] y) <float[1,2] a> { a = Relu(x)  y = Shape(a) }")
    assert_declines(FOLDING, before, None)


@pytest.mark.parametrize("dims", ["side,side", '"?","?"'])
def test_one_name_for_every_free_size_proves_nothing(dims):
    text = f"g (float[{dims}] x) => (float[A,B] y) {{ t = Transpose(x)  s = Shape(t)  y = Reshape(x, s) }}"
    assert_declines(FOLDING, text, None)
