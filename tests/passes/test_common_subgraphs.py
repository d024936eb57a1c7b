import numpy as np
import pytest

from graphfit.graph.origin import origin
from graphfit.passes.common_subgraphs import COMMON_SUBGRAPHS
from graphfit.rewrite.testing import assert_declines, assert_rewrites, parse


def test_equal_chains_over_equal_constants_merge():
    before = """g (float[N] x) => (float[N] y) <float c = {2}, float d = {2}> {
        [left] a = Mul(x, c)  [right] b = Mul(d, x)  e = Exp(a)  f = Exp(b)  y = Add(e, f)
    }"""
    after = "g (float[N] x) => (float[N] y) <float c = {2}> { a = Mul(x, c)  e = Exp(a)  y = Add(e, e) }"
    assert origin(assert_rewrites(COMMON_SUBGRAPHS, before, after).graph[0]) == ("left", "right")


def test_a_branch_reuses_the_outer_graph_but_not_its_sibling():
    before = """g (bool c, float x) => (float y, float e) { e = Exp(x)  y = If(c) <
        then_branch = a () => (float p) { t = Exp(x)  n = Neg(x)  p = Add(t, n) },
        else_branch = b () => (float q) { q = Neg(x) }>
    }"""
    assert_rewrites(COMMON_SUBGRAPHS, before, ["Exp", "If", "Neg", "Add", "Neg"])


def test_two_equal_outputs_keep_their_names():
    before = "g (float x) => (float a, float b) { a = Exp(x)  b = Exp(x) }"
    assert_rewrites(COMMON_SUBGRAPHS, before, ["Exp", "Identity"])


def test_large_weights_merge_only_if_every_element_is_equal():
    text = "g (float[1000] x) => (float[1000] y) { a = Add(x, u)  y = Add(a, v) }"
    u = np.zeros(1000, np.float32)
    assert (
        len(assert_rewrites(COMMON_SUBGRAPHS, parse(text, u=u, v=u), ["Add", "Add"]).graph.initializers) == 1
    )
    v = u.copy()
    v[1] = -0.0
    assert_declines(COMMON_SUBGRAPHS, parse(text, u=u, v=v), None)


@pytest.mark.parametrize(
    ("nodes", "because"),
    [
        ("a = RandomUniformLike(x)  b = RandomUniformLike(x)", "random"),
        ("a = Dropout(x, z, on)  b = Dropout(x, z, on)", "random"),
        ("a = Sub(x, z)  b = Sub(z, x)", None),
        ("a = Elu<alpha = 1.0>(x)  b = Elu<alpha = 2.0>(x)", None),
    ],
)
def test_nodes_that_only_look_equal_stay(nodes, because):
    text = f"g (float[2] x, float z) => (float[2] y) <bool on = {{1}}> {{ {nodes}  y = Add(a, b) }}"
    assert_declines(COMMON_SUBGRAPHS, text, because)
