import pytest

from graphfit.passes.forms.residuals import carry_residual
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def block(branch):
    return f"""g (float[N,2] x) => (float[N,2] y, float[N,2] d)
        <float[2] factor = {{20, 25}}, float one = {{1}}, int8 zero = {{0}},
         float[2] small = {{0.01, 0.02}}> {{
        s = Mul(x, factor)  q = QuantizeLinear(s, one, zero)  d = DequantizeLinear(q, one, zero)
        {branch}
    }}"""


@pytest.mark.parametrize("addends", ["f, x", "x, f"])
def test_the_shortcut_reads_the_rounded_tensor(addends):
    after = ["Mul", "QuantizeLinear", "DequantizeLinear", "Mul", "Mul", "Add"]
    assert_rewrites(carry_residual, block(f"f = Mul(d, small) y = Add({addends})"), after, tolerance=0.05)


def test_a_sum_that_is_no_residual_of_the_int8_layer_keeps_its_floats():
    assert_declines(carry_residual, block("f = Relu(x) y = Add(f, x)"), because=None)
