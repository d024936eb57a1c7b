import pytest

from graphfit.passes.fusions import HARD_SIGMOID, RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import ints, model

NUMBERS = """float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float six = {6}, float root = {1.4142135}, float cubic = {0.044715}, float slope = {0.7978846},
    float epsilon = {0.01}, float[1,1,1,1] wide = {0.5}"""
ERF = "u = Div(x, root)  e = Erf(u)  a = Add(one, e)"
RELU6 = "a = Add(x, three)  c = Clip(a, zero, six)"
NORM = """m = ReduceMean(x, axes)  d = Sub(x, m)  q = Pow(d, two)  v = ReduceMean(q, axes)
    t = Add(v, epsilon)  r = Sqrt(t)"""


def graph(body, opset=20, result="N,3,4", **weights):
    return model(f"g (float[N,3,4] x) => (float[{result}] y) <{NUMBERS}> {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    "body",
    [
        f"{ERF}  p = Mul(x, a)  y = Mul(p, half)",
        f"{ERF}  p = Mul(half, x)  y = Mul(p, a)",
        f"{ERF}  p = Div(a, two)  y = Mul(p, x)",
        """c = Pow(x, three)  d = Mul(c, cubic)  s = Add(x, d)  u = Mul(slope, s)  t = Tanh(u)
           a = Add(t, one)  p = Mul(half, a)  y = Mul(x, p)""",
        """c = Mul(x, cubic)  d = Mul(c, x)  s = Add(one, d)  v = Mul(x, slope)  u = Mul(v, s)  t = Tanh(u)
           a = Add(t, one)  p = Mul(half, x)  y = Mul(p, a)""",
    ],
)
def test_gelu_is_rebuilt(body):
    assert_rewrites(RULES, graph(body), ["Gelu"])


@pytest.mark.parametrize(
    "body",
    [
        f"{RELU6}  p = Mul(x, c)  y = Div(p, six)",
        f"{RELU6}  p = Div(c, six)  y = Mul(p, x)",
        "h = HardSigmoid<alpha = 0.16666667>(x)  y = Mul(h, x)",
    ],
)
def test_hard_swish_is_rebuilt(body):
    assert_rewrites(RULES, graph(body), ["HardSwish"])


def test_hard_sigmoid_is_rebuilt_also_where_the_opset_has_no_hard_swish():
    assert_rewrites(HARD_SIGMOID, graph(f"{RELU6}  y = Div(c, six)"), ["HardSigmoid"])
    assert_rewrites(
        HARD_SIGMOID, graph(f"{RELU6}  p = Mul(x, c)  y = Div(p, six)", 11), ["HardSigmoid", "Mul"]
    )


@pytest.mark.parametrize("axes", [ints(-1), ints(2, 1)])
@pytest.mark.parametrize(
    "rest",
    [
        "y = Div(d, r)",
        "n = Div(d, r)  y = Add(b, n)",
        "n = Div(d, r)  p = Mul(s, n)  y = Add(p, b)",
        "i = Reciprocal(r)  n = Mul(i, d)  y = Mul(n, s)",
    ],
)
def test_layer_norm_is_rebuilt(rest, axes):
    assert_rewrites(RULES, graph(f"{NORM}  {rest}", axes=axes, s=(4,), b=(1, 1, 4)), ["LayerNormalization"])


def test_a_scale_along_other_axes_stays_outside_the_norm():
    before = graph(f"{NORM}  n = Div(d, r)  y = Mul(n, s)", axes=ints(2), s=(3, 1))
    assert_rewrites(RULES, before, ["LayerNormalization", "Mul"])


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (graph(f"{ERF}  p = Mul(x, a)  y = Mul(p, half)", 17), "opset 17 has no Gelu"),
        (graph(f"{ERF}  p = Mul(x, a)  y = Mul(p, wide)", result="1,N,3,4"), "widen"),
        (graph(f"{ERF}  p = Mul(x, a)  y = Mul(p, slope)"), None),
        (graph(f"{ERF}  p = Mul(u, a)  y = Mul(p, half)"), None),
        (graph("h = HardSigmoid(x)  y = Mul(h, x)"), None),
        (graph(f"{RELU6}  y = Div(six, c)"), None),
        (graph(f"{NORM}  y = Div(d, r)", axes=ints(1)), "not the last"),
        (graph(f"{NORM}  y = Div(x, r)", axes=ints(2)), None),
        (graph(f"{NORM}  y = Div(r, d)", axes=ints(2)), None),
    ],
)
def test_near_misses_stay(before, because):
    assert_declines([*RULES, *HARD_SIGMOID.steps], before, because)


def test_doubles_keep_their_precision():
    text = f"g (float[N,4] x) => (float[N,4] y) <{NUMBERS}> {{ {NORM}  y = Div(d, r) }}"
    text = text.replace("float", "double")
    assert_declines(RULES, model(text, axes=ints(1)), "only float32")
