import numpy as np
import pytest

from graphfit.passes.reshapes import RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def computed(target, result):
    return f"""g (float[B,L,8] x) => (float[{result}] y)
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] eight = {{8}}, int64[1] rest = {{-1}}> {{
        b = Shape<end = 1>(x)  l = Shape<start = 1, end = 2>(x)  bl = Mul(b, l)
        target = Concat<axis = 0>({target})  y = Reshape(x, target)  keep = Neg(bl)
    }}"""


@pytest.mark.parametrize(
    ("target", "result", "expected"),
    [
        ("b, l, two, rest", "B,L,2,4", [0, 0, 2, 4]),
        ("bl, eight", "?,8", [-1, 8]),
        ("b, rest", "B,?", [0, -1]),
    ],
)
def test_a_computed_target_becomes_constant(target, result, expected):
    after = assert_rewrites(RULES, computed(target, result), ["Shape", "Shape", "Mul", "Reshape", "Neg"])
    assert after.graph[3].inputs[1].const_value.numpy().tolist() == expected


def test_a_target_that_only_adds_an_axis_works_on_an_empty_batch():
    feeds = [{"x": np.zeros((0, 3, 8), np.float32)}]
    ops = ["Shape", "Shape", "Mul", "Unsqueeze", "Neg"]
    assert_rewrites(RULES, computed("b, one, l, eight", "B,1,L,8"), ops, feeds=feeds)


@pytest.mark.parametrize(("target", "result"), [("l, b, eight", "L,B,8"), ("b, eight, l", "B,8,L")])
def test_a_target_that_no_constant_gives_for_every_size_stays(target, result):
    assert_declines(RULES, computed(target, result), "no constant target")


@pytest.mark.parametrize("opset", [11, 18])
def test_a_chain_becomes_one_op(opset):
    before = """g (float[N,2,3] x) => (float[?,3] y) <int64[2] s = {-1, 3}> {
        a = Flatten(x)  y = Reshape(a, s)
    }"""
    assert_rewrites(RULES, before, ["Reshape"], opset=opset)


def test_a_zero_copies_from_the_inner_result_and_not_from_its_input():
    before = """g (float[2,3,4] x) => (float[6,2,2] y) <int64[2] s = {6, 4}, int64[3] t = {0, 2, 2}> {
        a = Reshape(x, s)  y = Reshape(a, t)
    }"""
    after = "g (float[2,3,4] x) => (float[6,2,2] y) <int64[3] t = {6, 2, 2}> { y = Reshape(x, t) }"
    assert_rewrites(RULES, before, after)


def test_unsqueezes_merge_in_an_old_opset():
    before = """g (float[B,L] x) => (float[B,1,1,L] y) {
        a = Unsqueeze<axes = [1]>(x)  y = Unsqueeze<axes = [-2]>(a)
    }"""
    after = "g (float[B,L] x) => (float[B,1,1,L] y) { y = Unsqueeze<axes = [1, 2]>(x) }"
    assert_rewrites(RULES, before, after, opset=11)


def test_a_reduction_keeps_its_axis_only_where_it_is_put_back():
    text = """g (float[N,4] x) => (float[{}] y) <int64[1] a = {{1}}, int64[1] b = {{{}}}> {{
        r = ReduceSum<keepdims = 0>(x, a)  y = Unsqueeze(r, b)
    }}"""
    assert_rewrites(RULES, text.format("N,1", 1), ["ReduceSum"])
    assert_declines(RULES, text.format("1,N", 0), None)
