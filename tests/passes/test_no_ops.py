import pytest

from graphfit.passes.no_ops import RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def model(constants, nodes, result="N,1,4"):
    return f"g (float[N,1,4] x) => (float[{result}] y) <{constants}> {{ {nodes}  y = Exp(a) }}".replace(
        "<>", ""
    )


@pytest.mark.parametrize(
    ("constants", "nodes"),
    [
        ("int64[3] s = {0, 1, -1}", "a = Reshape(x, s)"),
        ("int64[2] s = {1, 4}", "a = Expand(x, s)"),
        ("int64[3] s = {1, 1, 1}", "a = Tile(x, s)"),
        ("", "s = Shape(x)  a = Reshape(x, s)"),
        ("", "a = Cast<to = 1>(x)"),
        ("int64[1] b = {0}, int64[1] e = {9223372036854775807}", "a = Slice(x, b, e)"),
        ("int64[6] p = {0, 0, 0, 0, 0, 0}", "a = Pad(x, p)"),
        ("", "a = Transpose<perm = [0, 1, 2]>(x)"),
        ("", "a = Concat<axis = 0>(x)"),
        ("", "a = Split<num_outputs = 1>(x)"),
        ("", "a = ReduceSum<noop_with_empty_axes = 1>(x)"),
        ("int64[1] s = {1}", "a = ReduceMean(x, s)"),
        ("float[4] c = {0, 0, 0, 0}", "a = Add(c, x)"),
        ("float c = {1}", "a = Div(x, c)"),
        ("float c = {-inf}", "a = Max(c, x)"),
        ("bool c = {0}, float z = {3}", "a = Where(c, z, x)"),
        ("int64[4] i = {0, 1, 2, 3}", "a = Gather<axis = 2>(x, i)"),
        ("int64[1] z = {0}, int64[1] two = {2}", "e = Slice(x, z, z, two)  a = Concat<axis = -1>(e, x)"),
    ],
)
def test_an_op_that_does_nothing_goes(constants, nodes):
    assert_rewrites(RULES, model(constants, nodes), ["Exp"])


def test_a_reduction_of_one_element_becomes_a_squeeze():
    before = model("int64[1] s = {-2}", "a = ReduceMax<keepdims = 0>(x, s)", "N,4")
    assert_rewrites(RULES, before, ["Squeeze", "Exp"])


@pytest.mark.parametrize(
    ("constants", "nodes", "result", "because"),
    [
        ("float[3,1] c = {0, 0, 0}", "a = Add(x, c)", "N,3,4", "widen"),
        ("float[1,1,1,1] c = {1}", "a = Mul(x, c)", "1,N,1,4", "widen"),
        ("bool[2,1] c = {1, 1}", "a = Where(c, x, x)", "N,2,4", "widen"),
        (
            "int64[1] b = {-1}, int64[1] e = {-9}, int64[1] s = {-1}",
            "a = Slice(x, b, e, b, s)",
            "N,1,4",
            "reverse",
        ),
        ("float c = {1e-30}", "a = Add(x, c)", "N,1,4", None),
        ("float c = {0}", "a = Sub(c, x)", "N,1,4", None),
        ("float c = {0}", "a = Mul(x, c)", "N,1,4", None),
        ("int64[1] b = {0}, int64[1] e = {512}", "a = Slice(x, b, e)", "M,1,4", None),
        ("int64[1] s = {1}", "a = ReduceL2(x, s)", "N,1,4", None),
        ("int64[4] i = {0, 2, 1, 3}", "a = Gather<axis = 2>(x, i)", "N,1,4", None),
    ],
)
def test_a_near_miss_stays(constants, nodes, result, because):
    assert_declines(RULES, model(constants, nodes, result), because)
