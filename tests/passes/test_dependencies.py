import pytest

from graphfit.passes.dependencies import DEPENDENCIES
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def test_identity_and_dropout_go_and_the_output_keeps_its_name():
    before = """g (float[N] x) => (float[N] y) <float ratio = {0.5}, bool training = {0}> {
        a = Identity(x)  b = Exp(a)  c, mask = Dropout(b, ratio, training)  y = Identity(c)
    }"""
    assert_rewrites(DEPENDENCIES, before, "g (float[N] x) => (float[N] y) { y = Exp(x) }")


def test_an_unread_optional_output_goes():
    before = "g (float[1,1,4] x) => (float[1,1,3] y) { y, where = MaxPool<kernel_shape = [2]>(x) }"
    assert len(assert_rewrites(DEPENDENCIES, before, ["MaxPool"]).graph[0].outputs) == 1


@pytest.mark.parametrize(
    ("source", "because"),
    [
        ("g (float x) => (float y) { y = Identity(x) }", None),
        ("g (float x) => (float a, float b) { a = Exp(x)  b = Identity(a) }", None),
        ("g (float[2] x) => (float[2] y, bool[2] m) { y, m = Dropout(x) }", "mask"),
        ("g (float[2] x, float r, bool t) => (float[2] y) { y = Dropout(x, r, t) }", "training"),
        (
            """g (bool c, float x) => (float y) { e = Exp(x)  y = If(c) <
            then_branch = a () => (float p) { p = Identity(e) },
            else_branch = b () => (float q) { q = Neg(e) }> }""",
            None,
        ),
    ],
)
def test_what_must_stay(source, because):
    assert_declines(DEPENDENCIES, source, because)
