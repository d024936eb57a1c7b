import numpy as np
import pytest

from graphfit.passes.loops import LOOPS, LoopOptions, hoist_invariants, unroll_loop
from graphfit.rewrite.testing import assert_declines, assert_rewrites


@pytest.mark.parametrize(("condition", "ops"), [(1, ["Neg", "Add", "Exp"]), (0, ["Neg", "Abs"])])
def test_a_decided_branch_is_inlined(condition, ops):
    before = f"""g (float[N] x) => (float[N] y) <bool c = {{{condition}}}> {{ n = Neg(x)  y = If(c) <
        then_branch = a () => (float[N] r) <float w = {{2}}> {{ t = Add(n, w)  r = Exp(t) }},
        else_branch = b () => (float[N] r) {{ r = Abs(n) }}>
    }}"""
    assert_rewrites(LOOPS, before, ops)


def loop(trips="three", step="f = Cast<to = 1>(i)", more="Identity(go)"):
    return f"""g (float[2] x, int64 n, int64 k) => (float[2] y, float[?,2] all)
    <int64 three = {{3}}, int64 none = {{0}}> {{
        y, all = Loop({trips}, "", x) <body = b (int64 i, bool go, float[2] sum)
            => (bool more, float[2] next, float[2] seen) <float w = {{2}}> {{
            {step}  more = {more}  next = Add(sum, f)  seen = Neg(next)
        }}>
    }}"""


def test_a_short_loop_is_unrolled():
    assert_rewrites(LOOPS, loop(), ["Cast", "Add", "Neg", "Unsqueeze"] * 3 + ["Concat"])


@pytest.mark.parametrize(
    ("source", "because"),
    [
        (loop(more="Less(i, k)"), "end the loop early"),
        (loop(step="f = RandomUniformLike<seed = 1.0>(x)"), "random"),
        (loop(trips="none"), "empty scan output"),
        (loop(trips="n"), None),
    ],
)
def test_a_loop_that_cannot_be_unrolled(source, because):
    assert_declines(unroll_loop, source, because, options=LoopOptions())


def test_the_length_is_capped():
    assert_declines(unroll_loop, loop(), "too long", options=LoopOptions(max_trips=2))


def test_invariants_move_in_front_of_the_loop():
    before = loop("n", "e = Exp(x)  f = Mul(e, w)")
    feeds = [{"x": np.ones(2, np.float32), "n": np.array(n), "k": np.array(0)} for n in (0, 1, 4)]
    assert_rewrites(LOOPS, before, ["Exp", "Mul", "Loop", "Identity", "Add", "Neg"], feeds=feeds)


def test_an_op_that_can_fail_moves_only_if_the_loop_surely_runs():
    assert_declines(hoist_invariants, loop("n", "f = Gather(x, k)"), "could fail")
    assert_rewrites(
        hoist_invariants, loop("three", "f = Gather(x, k)"), ["Gather", "Loop", "Identity", "Add", "Neg"]
    )


def test_a_random_draw_stays_in_the_loop():
    assert_declines(hoist_invariants, loop("three", "f = RandomUniformLike(x)"), None)


def test_invariants_leave_a_scan():
    before = """g (float[2] x, float[5,2] rows) => (float[2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] sum, float[2] row) => (float[2] next) {
            e = Exp(x)  p = Mul(row, e)  next = Add(sum, p)
        }>(x, rows)
    }"""
    assert_rewrites(LOOPS, before, ["Exp", "Scan", "Mul", "Add"])
