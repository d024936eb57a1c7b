import pytest

from graphfit.graph.origin import origin
from graphfit.rewrite import Declined, Rewriter, rule
from graphfit.rewrite.rewriter import StepFailed
from graphfit.rewrite.testing import assert_declines, assert_rewrites, parse


@rule(root="Neg")
def cancel(node, rw):
    inner = rw.producer(node.inputs[0], "Neg")
    return inner and inner.inputs[0]


@rule(root="Abs")
def abs_of_neg(node, rw):
    inner = rw.producer(node.inputs[0], "Neg")
    return inner and rw.op("Abs", inner.inputs[0])


def test_a_rewrite_is_followed_up_in_the_same_run():
    text = "g (float x) => (float y) { [p] a = Neg(x)  [q] b = Neg(a)  [r] c = Neg(b)  [s] y = Abs(c) }"
    (node,) = assert_rewrites(abs_of_neg, text, "g (float x) => (float y) { y = Abs(x) }").graph
    assert node.name == "s"
    assert origin(node) == ("s", "r", "q", "p")


def test_a_long_chain_needs_no_recursion():
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(3000))
    result = assert_rewrites(abs_of_neg, f"g (float v0) => (float y) {{ {nodes}  y = Abs(v3000) }}", ["Abs"])
    assert len(origin(result.graph[0])) == 3001


def test_an_output_that_becomes_an_input_or_another_output_keeps_its_name():
    text = "g (float x) => (float a, float b, float c) { n = Neg(x)  a = Neg(n)  b = Neg(a)  c = Neg(b) }"
    assert_rewrites(cancel, text, ["Identity", "Neg", "Identity"])


def test_rules_reach_subgraphs_and_functions():
    text = """<ir_version: 10, opset_import: ["": 18, "f": 1]>
    g (bool c, float x) => (float y) { n = Neg(x)  y = If(c) <
        then_branch = a () => (float r) { r = Abs(n) }, else_branch = b () => (float r) { r = f.size(x) }> }
    <domain: "f", opset_import: ["": 18]> size (a) => (b) { n = Neg(a)  b = Abs(n) }"""
    result = assert_rewrites(abs_of_neg, text, ["If", "Abs", "size"])
    assert [node.op_type for function in result.functions.values() for node in function] == ["Abs"]


def test_a_custom_op_is_not_taken_for_the_standard_one_of_its_name():
    text = """<ir_version: 10, opset_import: ["": 18, "mine": 1]>
    g (float x) => (float y) { a = mine.Neg(x)  y = Neg(a) }"""
    assert_declines(cancel, text, None)


def test_what_a_rule_built_before_it_declined_vanishes():
    @rule(root="Neg")
    def hesitate(node, rw):
        rw.op("Add", node.inputs[0], rw.tensor(1, rw.dtype(node.inputs[0])))
        return Declined("second thoughts")

    rw = Rewriter(parse("g (float x) => (float y) { [n] y = Neg(x) }"))
    assert not rw.run("pass", [hesitate])
    assert (len(rw.model.graph), len(rw.model.graph.initializers)) == (1, 0)
    assert rw.declines() == {("pass", "hesitate", "second thoughts"): ["n"]}


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda node, rw: rw.op("Neg", node.inputs[0]), "without end"),
        (lambda node, rw: rw.op("Unsqueeze", node.inputs[0], axes=[0]), "its replacement"),
        (lambda node, rw: rw.op("Cast", node.inputs[0], to=7), "its replacement"),
    ],
)
def test_a_faulty_rule_is_stopped(replace, cause):
    with pytest.raises(StepFailed) as failure:
        Rewriter(parse("g (float x) => (float y) { y = Neg(x) }")).run("pass", [rule("Neg")(replace)])
    assert cause in str(failure.value.__cause__)


def test_the_assertions_notice_a_wrong_result_and_a_wrong_graph():
    text = "g (float[9] x) => (float[9] y) { y = Neg(x) }"
    wrong = rule("Neg")(lambda node, rw: rw.op("Abs", node.inputs[0]))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_rewrites(wrong, text, ["Abs"])
    with pytest.raises(AssertionError, match="the result is"):
        assert_rewrites(wrong, text, text)
