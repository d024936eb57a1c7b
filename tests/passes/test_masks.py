import pytest

from graphfit.passes.masks import RULES, drop_gather_nd_in_order
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_declines, assert_rewrites, assert_same_results, op_types, parse
from tests.passes.builders import gather_nd

# How recent exporters widen a padding mask: they index it with row * length + column.
MASK = """g (float[B,2,L,L] scores, int64[B,L] mask) => (float[B,2,L,L] y)
<int64 zero = {0}, int64 one = {1}, int64[3] last = {1, 2, 3}, int64[3] others = {0, 1, 3},
 int64[1] flat = {-1}, float open = {0}, float shut = {-10000}> {
    m = Cast<to = 9>(mask)
    shape = Shape(m)  b = Gather(shape, zero)  l = Gather(shape, one)
    rows = Range(zero, b, one)  columns = Range(zero, l, one)
    row = Unsqueeze(rows, last)  query = Unsqueeze(columns, others)
    always = GreaterOrEqual(query, zero)
    offset = Mul(row, STRIDE)  index = Add(columns, offset)
    list = Reshape(m, flat)  picked = Gather(list, index)
    both = And(always, picked)
    bias = Where(both, open, shut)
    y = Add(scores, bias)
}"""


def test_an_exported_mask_collapses():
    original = parse(MASK.replace("STRIDE", "l"))
    result = optimize(original, passes="constant_folding,shape_optimization", verify=False).model
    assert op_types(result) == ["Cast", "Unsqueeze", "Where", "Add"]
    assert_same_results(original, result)


def test_indices_in_another_order_are_still_gathered():
    original = parse(MASK.replace("STRIDE", "one"))
    result = optimize(original, verify=False).model
    assert "Gather" in op_types(result)[-5:]
    assert_same_results(original, result)


@pytest.mark.parametrize(("start", "step"), [(-1, 1), (3, -1)])
def test_a_range_that_may_be_negative_is_compared(start, step):
    text = f"""g (int64 n) => (bool[?] y) <int64 a = {{{start}}}, int64 d = {{{step}}}, int64 z = {{0}}> {{
        r = Range(a, n, d)  y = GreaterOrEqual(r, z)
    }}"""
    assert_declines(RULES, text, None)


def test_an_expand_goes_where_the_op_broadcasts_anyway():
    before = (
        "g (float[N,4] x, float[4] b) => (float[N,4] y) { s = Shape(x)  e = Expand(b, s)  y = Sub(x, e) }"
    )
    assert_rewrites(RULES, before, "g (float[N,4] x, float[4] b) => (float[N,4] y) { y = Sub(x, b) }")


def test_an_expand_that_widens_the_result_moves_behind_cheap_work():
    before = "g (float[N,4] x, float[4] b) => (float[N,4] y) { s = Shape(x)  e = Expand(b, s)  y = Exp(e) }"
    assert_rewrites(RULES, before, ["Shape", "Exp", "Expand"])


def test_an_expand_to_unknown_sizes_stays():
    text = "g (float[N,4] x, int64[2] s) => (float[?,4] y) { e = Expand(x, s)  y = Add(x, e) }"
    assert_declines(RULES, text, None)


def test_a_computed_expand_target_becomes_constant():
    before = """g (float[N,1] x) => (float[N,3] y) <int64[1] three = {3}> {
        n = Shape<end = 1>(x)  s = Concat<axis = 0>(n, three)  y = Expand(x, s)
    }"""
    assert_rewrites(
        RULES, before, "g (float[N,1] x) => (float[N,3] y) <int64[2] s = {1, 3}> { y = Expand(x, s) }"
    )


def test_a_mask_picked_by_row_and_column_is_a_reshape():
    assert_rewrites(drop_gather_nd_in_order, gather_nd("rows, columns"), ["Unsqueeze"])
    assert_declines(drop_gather_nd_in_order, gather_nd("columns, rows"), because=None)
