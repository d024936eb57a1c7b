from graphfit.passes.memory import MEMORY, _Lives
from graphfit.rewrite import Rewriter
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import model

WIDE = """g (float[100] x, bool c) => (float[1] y) {{
    a = Exp(x)  b = {}(x)  d = Cos(x)  s = ReduceSum(a)  t = ReduceSum(b)  u = {}  y = Sum(s, t, u) }}"""


def peak(graph):
    rw = Rewriter(graph)
    rw.update_facts()
    return _Lives(rw).peak(range(len(rw.model.graph)))


def test_each_large_value_is_reduced_before_the_next_is_made():
    before = model(WIDE.format("Sin", "ReduceSum(d)"))
    after = assert_rewrites(
        MEMORY, before, ["Exp", "ReduceSum", "Sin", "ReduceSum", "Cos", "ReduceSum", "Sum"]
    )
    assert (peak(before), peak(after)) == (1204, 412)


def test_values_that_a_branch_reads_are_made_before_it():
    branch = "b () => (float[1] r) { r = ReduceSum(d) }"
    before = model(WIDE.format("Sin", f"If<then_branch = {branch}, else_branch = {branch}>(c)"))
    ops = ["Exp", "ReduceSum", "Sin", "ReduceSum", "Cos", "If", "ReduceSum", "ReduceSum", "Sum"]
    assert_rewrites(MEMORY, before, ops)


def test_a_good_order_stays():
    assert_declines(MEMORY, "g (float[N] x) => (float[N] y) { a = Exp(x)  b = Sin(x)  y = Add(b, a) }", None)


def test_random_draws_keep_their_order():
    assert_declines(MEMORY, WIDE.format("RandomUniformLike", "ReduceSum(d)"), "order of the nodes may matter")
