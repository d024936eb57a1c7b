import numpy as np
import pytest

from graphfit.passes.arithmetic import ARITHMETIC
from graphfit.rewrite.testing import assert_declines, assert_rewrites

CONSTANTS = {
    "two": 2,
    "half": 0.5,
    "one": 1,
    "zero": 0,
    "minus": -1,
    "tiny": 1e-9,
    "huge": 12582912,
    "vast": 1e30,
}


def model(nodes, dtype="float", result="N,4"):
    constants = [
        f"{dtype} {n} = {{{v}}}" for n, v in CONSTANTS.items() if dtype == "float" or isinstance(v, int)
    ]
    return f"""g ({dtype}[N,4] x, {dtype}[N,4] z) => ({dtype}[{result}] y)
    <{", ".join(constants)}, int64[1] last = {{-1}}, int64[1] first = {{0}}> {{ {nodes} }}"""


SOFTMAX = "m = ReduceMax(x, {})  d = Sub(x, m)  e = Exp(d)  s = ReduceSum(e, {})  y = Div(e, s)"


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("a = Neg(x)  b = Neg(a)  y = Exp(b)", ["Exp"]),
        ("a = Relu(x)  y = Relu(a)", ["Relu"]),
        ("a = Neg(x)  y = Add(a, z)", ["Sub"]),
        ("a = Neg(x)  y = Sub(z, a)", ["Add"]),
        ("c = Less(x, z)  n = Not(c)  y = Where(n, x, z)", ["Less", "Where"]),
        ("y = Pow(x, minus)", ["Reciprocal"]),
        ("r = Reciprocal(z)  y = Mul(r, x)", ["Div"]),
        ("a = Mul(two, x)  y = Div(a, half)", ["Mul"]),
        ("a = Sub(x, two)  y = Add(half, a)", ["Add"]),
        ("a = Mul(x, two)  b = Mul(two, z)  y = Sub(a, b)", ["Sub", "Mul"]),
    ],
)
def test_rewrites_hold_for_nan_and_infinity(nodes, ops):
    x = np.array([[np.nan, np.inf, -np.inf, 0], [1.5, -2, 3, -0.25]], np.float32)
    assert_rewrites(
        ARITHMETIC, model(nodes), ops, feeds=[{"x": x, "z": x[::-1, ::-1].copy()}, {"x": x, "z": x}]
    )


@pytest.mark.parametrize(
    ("nodes", "result", "ops"),
    [
        ("s = Sigmoid(x)  y = ReduceMax(s, last)", "N,1", ["ReduceMax", "Sigmoid"]),
        ("a = Tanh(x)  b = Tanh(z)  y = Concat<axis = 1>(a, b)", "N,8", ["Concat", "Tanh"]),
        (SOFTMAX.format("last", "last"), "N,4", ["Softmax"]),
        (SOFTMAX.format("first", "first"), "N,4", ["Softmax"]),
    ],
)
def test_work_is_reordered_or_fused(nodes, result, ops):
    assert_rewrites(ARITHMETIC, model(nodes, result=result), ops)


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [("y = Sub(zero, x)", ["Neg"]), ("a = Add(x, two)  y = Sub(a, huge)", ["Add"])],
)
def test_integers(nodes, ops):
    assert_rewrites(ARITHMETIC, model(nodes, "int64"), ops)


def test_integer_division_is_not_undone():
    assert_declines(ARITHMETIC, model("a = Div(x, two)  y = Mul(a, two)", "int64"), "rounds")


@pytest.mark.parametrize(
    ("nodes", "result", "because"),
    [
        ("a = Sub(x, one)  y = Add(a, tiny)", "N,4", "lost"),
        ("a = Add(x, huge)  y = Sub(a, huge)", "N,4", "rounds x"),
        ("a = Mul(x, vast)  y = Div(a, vast)", "N,4", "huge"),
        ("a = Mul(x, two)  b = Mul(a, half)  y = Floor(b)", "N,4", "last bit"),
        ("e = Erf(x)  p = Add(e, one)  g = Mul(x, p)  h = Mul(g, half)  y = Mul(h, two)", "N,4", "Gelu"),
        ("e = Exp(x)  y = ReduceMax(e, first)", "1,4", "empty"),
        ("s = Add(x, z)  a = Relu(s)  b = Relu(z)  y = Concat<axis = 1>(a, b)", "N,8", "fuse"),
        ("y = Sub(x, x)", "N,4", None),
        ("y = Mul(x, zero)", "N,4", None),
        ("y = Pow(x, two)", "N,4", None),
        ("a = Sub(two, x)  y = Add(a, one)", "N,4", None),
        ("s = Softmax(x)  y = Log(s)", "N,4", None),
        (SOFTMAX.format("last", "first"), "N,4", None),
    ],
)
def test_unsafe_algebra_is_left(nodes, result, because):
    assert_declines(ARITHMETIC, model(nodes, result=result), because)


def test_an_old_softmax_is_rebuilt_only_on_the_last_axis():
    text = """g (float[2,3,4] x) => (float[2,3,4] y) {
        m = ReduceMax<axes = [1]>(x)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum<axes = [1]>(e)  y = Div(e, s)
    }"""
    assert_declines(ARITHMETIC, text, "opset 13", opset=11)
    assert_rewrites(ARITHMETIC, text.replace("[1]", "[2]"), ["Softmax"], opset=11)
