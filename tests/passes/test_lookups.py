import numpy as np
import pytest

from graphfit.passes.lookups import RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import ints, model

INDICES = np.array([-(2**40), *range(-7, 8), 2**24 + 1, 2**40])


def compared(dtype="int64", opset=18, classes=range(5), w=(5, 3)):
    text = f"""g ({dtype}[N,1] x) => (float[N,3] y) {{
        e = Equal(classes, x)  hot = Cast<to = 1>(e)  y = MatMul(hot, w) }}"""
    return model(text, opset, w=w, classes=np.array(classes, dtype.replace("float", "f4")))


def one_hot(axis=-1, values=(0, 1), dtype="int64"):
    text = f"""g ({dtype}[N] x) => (float[M,3] y) {{
        hot = OneHot<axis = {axis}>(x, depth, values)  y = MatMul(hot, w) }}"""
    return model(
        text, w=(5, 3), depth=np.array(5, dtype.replace("float", "f4")), values=np.array(values, "f4")
    )


@pytest.mark.parametrize(
    ("dtype", "opset", "ops"),
    [("int64", 18, ["Clip"]), ("int32", 13, ["Clip"]), ("int64", 11, ["Cast", "Clip", "Cast"])],
)
def test_comparison_with_a_range_becomes_a_lookup(dtype, opset, ops):
    feeds = [{"x": INDICES.astype(dtype)[:, None]}]
    assert_rewrites(RULES, compared(dtype, opset), ["Squeeze", *ops, "Gather"], feeds=feeds)


def test_one_hot_becomes_a_lookup_that_wraps_negative_indices():
    assert_rewrites(RULES, one_hot(), ["Less", "Add", "Where", "Clip", "Gather"], feeds=[{"x": INDICES}])


def test_one_hot_of_floats_becomes_a_lookup():
    ops, feeds = ["Cast", "Less", "Add", "Where", "Clip", "Gather"], [{"x": np.arange(-7, 8, dtype="f4")}]
    assert_rewrites(RULES, one_hot(dtype="float"), ops, feeds=feeds)


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (compared("float"), "whole numbers"),
        (compared(opset=10), "negative index"),
        (compared(w=np.full((5, 3), np.inf, "f4")), "not finite"),
        (compared(classes=[0, 1, 1, 3, 4]), None),
        (one_hot(values=(0.1, 0.9)), "zeros and ones"),
        (one_hot(axis=0), "last axis"),
    ],
)
def test_other_products_stay(before, because):
    assert_declines(RULES, before, because)


def lookup(body, table=(5, 3), result="N,2,3", **weights):
    text = f"g (int64[N,2] i, int64[N,2] j) => (float[{result}] y) {{ x = Gather(table, i)  {body} }}"
    return model(text, table=table, **weights)


def test_functions_of_the_rows_move_into_the_table():
    before = lookup("a = Add(x, b)  t = Tanh(a)  d = Div(s, t)  y = Mul(a, d)", b=(1, 1, 3), s=())
    assert_rewrites(RULES, before, ["Gather"], feeds=[dict.fromkeys("ij", ints(0, 4, -1, 2).reshape(2, 2))])


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (lookup("y = Add(x, b)", b=(2, 3)), "differs"),
        (lookup("y = Add(x, b)", b=(1, 1, 1, 3), result="1,N,2,3"), "differs"),
        (lookup("y = Add(x, b)", table=(5, 1), b=(3,)), "differs"),
        (lookup("z = Gather(table, j)  y = Add(x, z)"), None),
        (lookup("z = Gather(table, j)  t = Tanh(x)  y = Add(t, z)", table=(30000, 3)), "stored twice"),
    ],
)
def test_other_functions_stay(before, because):
    assert_declines(RULES, before, because)


def test_a_compressed_table_stays_compressed():
    assert_declines(RULES, lookup("y = Cast<to = 1>(x)", table=np.ones((5, 3), "i1")), None)
