from graphfit.passes.shapes import SHAPES
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def test_a_size_is_computed_once_whichever_tensor_it_is_read_from():
    before = """g (float[N,3] x) => (int64 y) <int64 zero = {0}, int64 one = {1}> {
        s = Shape(x)  a = Gather(s, zero)  t = Transpose(x)  r = Shape(t)  b = Gather(r, one)  y = Mul(a, b)
    }"""
    assert_rewrites(SHAPES, before, ["Shape", "Gather", "Mul"])


def test_sizes_with_other_names_stay_apart():
    before = "g (float[N] x, float[M] z) => (int64[1] y) { a = Shape(x)  b = Shape(z)  y = Add(a, b) }"
    assert_declines(SHAPES, before, None)


def test_a_result_that_is_only_measured_is_not_computed():
    before = "g (float[N,3] x) => (int64 y) { e = Exp(x)  s = Shape(e)  y = ReduceProd<keepdims = 0>(s) }"
    assert_rewrites(SHAPES, before, "g (float[N,3] x) => (int64 y) { y = Size(x) }")


def test_a_size_is_gathered_as_a_list_at_once():
    before = """g (float[N,3] x) => (int64[1] y) <int64 i = {0}, int64[1] axes = {0}> {
        s = Shape(x)  n = Gather(s, i)  y = Unsqueeze(n, axes)
    }"""
    assert_rewrites(SHAPES, before, ["Shape", "Gather"])
