import numpy as np
import pytest

from graphfit.passes.forms.winograd import convolve_by_tiles
from graphfit.rewrite import Rewriter
from graphfit.rewrite.testing import assert_declines, assert_same_results, op_types
from tests.passes.builders import model


def conv(sides, kernel, attributes="", channels=128, bias=True, opset=18):
    numbers, free = np.random.default_rng(0), ",".join("ABC"[: len(kernel)])
    text = f"""g (float[N,{channels},{sides}] x) => (float[N,130,{free}] y)
        {{ y = Conv{attributes}(x, w{", b" * bias}) }}"""
    return model(text, opset, w=numbers.normal(size=(130, channels, *kernel)).astype("f4"), b=(130,))


@pytest.mark.parametrize(
    "before",
    [
        conv("132", [5]),
        conv("131", [4], "<pads=[3,0]>", bias=False),
        conv("133,1", [5, 1]),
        conv("12,14", [3, 3], "<pads=[1,1,1,1]>"),
        conv("16,16", [2, 3], "<pads=[0,2,1,1]>"),
        conv("13,15", [3, 3], '<auto_pad="VALID">', opset=7),
        conv("4,5,9", [2, 1, 3], "<pads=[1,0,1,0,1,1]>", opset=10),
    ],
    ids=["whole tiles", "causal", "a flat image", "an image", "uneven", "opset 7", "a volume"],
)
def test_tiles_give_the_same_results(before):
    rw = Rewriter(before.clone())
    rw.run("test", [convolve_by_tiles], None)
    after = rw.finish()
    assert op_types(after).count("MatMul") == 2
    x = np.random.default_rng(1).normal(size=(2, *before.graph.inputs[0].shape[1:])).astype("f4")
    assert_same_results(before, after, [{"x": x}, {"x": x[:0]}])


@pytest.mark.parametrize(
    ("before", "because"),
    [
        (conv("L", [3]), "free"),
        (conv("40", [3]), "too small"),
        (conv("300", [3], "<strides=[2]>"), None),
        (conv("300", [3], "<dilations=[2]>"), None),
        (conv("300", [3], channels=8), None),
        (conv("300", [7]), None),
    ],
)
def test_other_convolutions_stay(before, because):
    assert_declines(convolve_by_tiles, before, because)
