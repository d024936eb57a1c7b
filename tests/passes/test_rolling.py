import pytest

from graphfit.passes.rolling import ROLLING
from graphfit.rewrite.testing import assert_declines, assert_rewrites

STACK = """g (float[2,3,4] a, float[2,4,5] b) => (float[6,5] y) <int64[2] l = {6, 4}, int64[2] r = {8, 5}> {
    rows = Reshape(a, l)
    columns = Reshape(b, r)
    a0, a1 = Split<axis = 0, num_outputs = 2>(rows)
    b0, b1 = Split<axis = 0, num_outputs = 2>(columns)
    p0 = MatMul(a0, b0)
    p1 = MatMul(a1, b1)
    y = Concat<axis = 0>(p0, p1)
}"""


def test_a_stack_of_products_becomes_one():
    assert_rewrites(ROLLING, STACK, ["Reshape", "Reshape", "Reshape", "Reshape", "MatMul", "Reshape"])


def test_parts_out_of_order_stay():
    assert_declines(ROLLING, STACK.replace("(p0, p1)", "(p1, p0)"), because="in order")


@pytest.mark.parametrize("axis", [1, -1])
def test_products_side_by_side_are_no_stack(axis):
    joined = STACK.replace("Concat<axis = 0>", f"Concat<axis = {axis}>").replace("[6,5] y", "[3,10] y")
    assert_declines(ROLLING, joined, because=None)


def test_weights_that_all_products_share_are_stored_once():
    model = """g (float[6,2] a) => (float[6,2] y) <float[2,2] w = {1, 2, 3, 4}> {
        a0, a1, a2 = Split<axis = 0, num_outputs = 3>(a)
        p0 = MatMul(a0, w)
        p1 = MatMul(a1, w)
        p2 = MatMul(a2, w)
        y = Concat<axis = 0>(p0, p1, p2)
    }"""
    assert_rewrites(ROLLING, model, ["Reshape", "Unsqueeze", "MatMul", "Reshape"])
