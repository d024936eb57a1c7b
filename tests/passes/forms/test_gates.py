import numpy as np
import pytest

from graphfit.passes.forms.gates import clip_for_hard_sigmoid
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model


def gate(side=1, operands="x, w, b", attributes="", opset=17):
    text = f"""g (float[N,4,{side},{side}] x) => (float[N,6,{side},{side}] y) {{
        c = Conv({operands})  y = HardSigmoid{attributes}(c) }}"""
    return model(text, opset, w=(6, 4, 1, 1), b=(6,))


@pytest.mark.parametrize("operands", ["x, w", "x, w, b"])
@pytest.mark.parametrize("attributes", ["", "<alpha = 0.1667, beta = 0.4>"])
def test_the_slope_and_both_ends_are_kept(operands, attributes):
    feeds = [{"x": np.linspace(-30, 30, 400, dtype=np.float32).reshape(100, 4, 1, 1)}]
    assert_rewrites(clip_for_hard_sigmoid, gate(1, operands, attributes), ["Conv", "Clip"], feeds=feeds)


@pytest.mark.parametrize("before", [gate(side=5), gate(opset=10)])
def test_whole_images_and_old_opsets_keep_their_hard_sigmoid(before):
    assert_declines(clip_for_hard_sigmoid, before, None)
