import numpy as np

from graphfit.passes.forms.slopes import spell_out_prelu
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model

PRELU = "g (float[N,4] x) => (float[N,4] y) { y = PRelu(x, a) }"


def test_slopes_of_any_sign_and_a_nan():
    feeds = [{"x": np.float32([[-2] * 4, [3] * 4, [np.nan] * 4])}]
    before = model(PRELU, a=np.float32([0, 0.1, -0.5, 2]))
    assert_rewrites(spell_out_prelu, before, ["Min", "Mul", "Add"], feeds=feeds)


def test_one_slope_for_all_stays():
    assert_declines(spell_out_prelu, model(PRELU, a=(1,)), None)
