import numpy as np
import pytest
from onnx import TensorProto

from graphfit.passes.casts import RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def chain(source, middle, target):
    to = [TensorProto.DataType.Value(name.upper()) for name in (middle, target)]
    return f"g ({source}[N] x) => ({target}[N] y) {{ a = Cast<to = {to[0]}>(x)  y = Cast<to = {to[1]}>(a) }}"


@pytest.mark.parametrize(
    ("types", "op"),
    [
        (("int32", "int64", "uint8"), "Cast"),
        (("int32", "double", "int32"), "Identity"),
        (("int32", "int64", "float"), "Cast"),
        (("int32", "double", "bool"), "Cast"),
    ],
)
def test_a_first_cast_that_loses_nothing_goes(types, op):
    feeds = [{"x": np.array([-(2**31), -300, 0, 2**24 + 1, 2**31 - 1], np.int32)}]
    assert_rewrites(RULES, chain(*types), [op], feeds=feeds)


@pytest.mark.parametrize(
    "types",
    [
        ("float", "float16", "float"),
        ("float", "int32", "float"),
        ("int32", "float", "int32"),
        ("int64", "double", "int64"),
        ("int8", "uint8", "int32"),
        ("float16", "bfloat16", "float"),
        ("int64", "bool", "int64"),
    ],
)
def test_a_narrowing_cast_stays(types):
    assert_declines(RULES, chain(*types), "lose information")


def test_a_float_does_not_wrap_around():
    assert_declines(RULES, chain("int32", "double", "uint8"), "other values")


def test_cast_like_names_its_type():
    assert_rewrites(RULES, "g (int32 x, float z) => (float y) { e = Exp(z)  y = CastLike(x, e) }", ["Cast"])
