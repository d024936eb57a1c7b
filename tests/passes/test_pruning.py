from graphfit.passes.pruning import PRUNING
from graphfit.rewrite.testing import assert_declines, assert_rewrites


def test_dead_nodes_and_weights_go_in_subgraphs_too_and_inputs_stay():
    before = """g (bool c, float x, float unread) => (float y) <float w = {1}, float lost = {2}> {
        only_for_dead = Neg(x)
        dead = Add(only_for_dead, lost)
        y = If(c) <
            then_branch = a () => (float p) { idle = Exp(only_for_dead)  p = Add(x, w) },
            else_branch = b () => (float q) { q = Neg(x) }>
    }"""
    result = assert_rewrites(PRUNING, before, ["If", "Add", "Neg"])
    assert list(result.graph.initializers) == ["w"]
    assert [value.name for value in result.graph.inputs] == ["c", "x", "unread"]


def test_an_unread_default_stays():
    assert_declines(PRUNING, "g (float x, float d) => (float y) <float d = {1}> { y = Neg(x) }", None)


def test_only_uncalled_functions_go():
    before = """<ir_version: 10, opset_import: ["": 18, "f": 1]>
    g (float x) => (float y) { y = f.outer(x) }
    <domain: "f", opset_import: ["f": 1]> outer (a) => (b) { b = f.inner(a) }
    <domain: "f", opset_import: ["": 18]> inner (a) => (b) { b = Neg(a) }
    <domain: "f", opset_import: ["": 18]> unused (a) => (b) { b = Abs(a) }"""
    result = assert_rewrites(PRUNING, before, ["outer"])
    assert [function.name for function in result.functions.values()] == ["outer", "inner"]
