import pytest

from graphfit.passes.forms.channels_last import quantize_before_transpose, transpose_from_channels_last
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model


def convolved(shape, perm):
    text = f"g (float[{shape}] x) => (float[N,2,?,?] y) {{ t = Transpose<perm={perm}>(x) y = Conv(t, w) }}"
    return model(text, w=(2, 3, 1, 1))


def quantized(body, result="float"):
    head = f"g (float[N,L,3] x) => ({result}[3,N,L] y) <float s = {{0.1}}, int8 z = {{0}}>"
    return model(f"{head} {{ t = Transpose<perm=[2,0,1]>(x) {body} }}", a=(3, 1, 1), b=(1,), steps=(3,))


@pytest.mark.parametrize(("shape", "perm"), [("N,L,3,1", [0, 2, 1, 3]), ("N,1,L,3", [0, 3, 2, 1])])
def test_an_axis_of_one_moves_so_that_channels_are_last(shape, perm):
    after = ["Squeeze", "Unsqueeze", "Transpose", "Conv"]
    result = assert_rewrites(transpose_from_channels_last, convolved(shape, perm), after)
    assert list(result.graph[2].attributes.get_ints("perm")) == [0, 3, 1, 2]


@pytest.mark.parametrize(
    ("shape", "perm"), [("N,L,3,W", [0, 2, 1, 3]), ("N,3,1,L", [0, 1, 3, 2]), ("N,L,1,3", [0, 3, 1, 2])]
)
def test_other_transposes_stay(shape, perm):
    assert_declines(transpose_from_channels_last, convolved(shape, perm), None)


def test_the_transpose_follows_the_whole_quantization():
    body = "m = Mul(t, a) n = Add(m, b) q = QuantizeLinear(n, s, z) y = DequantizeLinear(q, s, z)"
    after = ["Mul", "Add", "QuantizeLinear", "DequantizeLinear", "Transpose"]
    assert_rewrites(quantize_before_transpose, quantized(body), after)


def test_the_transpose_moves_integers():
    before = quantized("y = QuantizeLinear(t, s, z)", "int8")
    assert_rewrites(quantize_before_transpose, before, ["QuantizeLinear", "Transpose"])


def test_a_grid_for_each_channel_stays():
    before = quantized("y = QuantizeLinear<axis=0>(t, steps)", "uint8")
    assert_declines(quantize_before_transpose, before, "channel to channel")


def test_a_term_that_is_computed_stays():
    before = quantized("c = Neg(a) m = Mul(t, c) y = QuantizeLinear(m, s, z)", "int8")
    assert_declines(quantize_before_transpose, before, None)
