import itertools

import numpy as np
import pytest

from graphfit.formats import dialect_of
from graphfit.rewrite.testing import parse


def shapes(model):
    dialect_of(model).infer_shapes(model)
    return {v.name: (v.dtype.name, str(v.shape)) for node in model.graph for v in node.outputs}


def test_sizes_are_stated_in_those_of_the_inputs():
    text = """g (float[B,L,8] x, float[B,P,8] past) => (int64[?,?] y) <int64[2] s = {-1, 4}> {
        all = Concat<axis = 1>(past, x)  rows = Reshape(x, s)  top = ArgMax(rows)  y = NonZero(top)
    }"""
    assert shapes(parse(text)) == {
        "all": ("FLOAT", "[B,P + L,8]"),
        "rows": ("FLOAT", "[2*B*L,4]"),
        "top": ("INT64", "[1,4]"),
        "y": ("INT64", "[2,None]"),
    }


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("pads = [1, 1]", "W"),
        ('auto_pad = "SAME_UPPER"', "W"),
        ("dilations = [2]", "W - 4"),
        ("strides = [2]", "None"),
    ],
)
def test_convolutions_keep_track_of_free_sizes(attributes, expected):
    text = f"g (float[1,1,W] x) => (float[1,1,?] y) {{ a = Conv<{attributes}>(x, w)  y = Relu(a) }}"
    assert shapes(parse(text, w=np.ones((1, 1, 3), np.float32)))["a"][1] == f"[1,1,{expected}]"


@pytest.mark.parametrize(("size", "opset"), list(itertools.product([3, 4, 5], [11, 19, 22])))
def test_a_pool_that_rounds_up_agrees_with_the_engine(size, opset):
    text = f"""g (float[1,1,{size}] x) => (float[1,1,?] y) {{
        y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)
    }}"""
    model = parse(text, opset)
    (y,) = dialect_of(model).runner(model)({"x": np.zeros((1, 1, size), np.float32)})
    assert shapes(model)["y"][1] == f"[1,1,{y.shape[2]}]"


def test_a_carried_value_may_grow():
    text = """g (float[1] x, int64 n) => (float[?] y) {
        r = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[2] w) {
            d = Identity(c)  w = Concat<axis = 0>(v, v)
        }>
        y = Relu(r)
    }"""
    assert shapes(parse(text))["r"] == ("FLOAT", "None")
