import itertools

import numpy as np
import pytest

from graphfit.passes.slices import RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites, parse

END = 2**63 - 1


def two_slices(size, first, second):
    """Each of the two is (start, end, axis, step)."""
    bounds = {name: np.array([number]) for name, number in zip("abcdefgh", first + second, strict=True)}
    text = f"g (float[2,{size}] x) => (float[?,?] y) {{ t = Slice(x, a, b, c, d)  y = Slice(t, e, f, g, h) }}"
    return parse(text, **bounds)


CUTS = [(1, END, 1, 1), (0, 7, -1, 2), (2, 5, 1, 3), (6, 2, 1, 1)]


@pytest.mark.parametrize("size", [9, "N"])
@pytest.mark.parametrize(("first", "second"), list(itertools.product(CUTS, [*CUTS, (1, 2, 0, 1)])))
def test_forward_slices_merge(size, first, second):
    feeds = [
        {"x": np.arange(2 * n, dtype=np.float32).reshape(2, n)} for n in ([9] if size == 9 else [1, 4, 20])
    ]
    assert_rewrites(RULES, two_slices(size, first, second), ["Slice"], feeds=feeds)


def test_bounds_from_the_end_merge_only_on_a_fixed_axis():
    cuts = (1, -1, 1, 1), (-3, END, 1, 1)
    assert_rewrites(RULES, two_slices(9, *cuts), ["Slice"])
    assert_declines(RULES, two_slices("N", *cuts), "from the end")


def test_a_backward_slice_does_not_merge_on_its_own_axis():
    assert_declines(RULES, two_slices(9, (-1, -END, 1, -1), (0, 3, 1, 1)), "backward")


def test_slices_merge_where_their_bounds_are_attributes():
    before = """g (float[9] x) => (float[2] y) {
        t = Slice<starts = [2], ends = [8]>(x)  y = Slice<starts = [1], ends = [3]>(t)
    }"""
    assert_rewrites(RULES, before, ["Slice"], opset=9)


@pytest.mark.parametrize(
    ("nodes", "result", "ops"),
    [
        ("s = Slice(x, one, two, one)  t = Squeeze(s, one)", "N", ["Gather"]),
        ("c = Concat<axis = -1>(x, z)  t = Slice(c, two, nine, one)", "N,2", []),
        ("a, b = Split<axis = 1, num_outputs = 2>(x)  t = Concat<axis = -1>(a, b)", "N,2", []),
        ("c = Concat<axis = 1>(x, z)  t = Concat<axis = -1>(z, c)", "N,6", ["Concat"]),
        (
            "a = Unsqueeze(x, one)  b = Unsqueeze(z, one) "
            "c = Concat<axis = 1>(a, b)  t = Gather<axis = 1>(c, i)",
            "N,2",
            ["Unsqueeze", "Squeeze"],
        ),
    ],
)
def test_pairs_cancel(nodes, result, ops):
    before = f"""g (float[N,2] x, float[N,2] z) => (float[{result}] y)
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] nine = {{9}}, int64 i = {{1}}> {{
        {nodes}  y = Exp(t)
    }}"""
    assert_rewrites(RULES, before, [*ops, "Exp"])


@pytest.mark.parametrize(
    "nodes",
    [
        "a, b = Split<axis = 1, num_outputs = 2>(x)  y = Concat<axis = 1>(b, a)",
        "a, b = Split<axis = 1, num_outputs = 2>(x)  y = Concat<axis = 0>(a, b)",
        "c = Concat<axis = 0>(x, x)  d = Concat<axis = 0>(x, x)  y = Concat<axis = 1>(c, d)",
        "c = Concat<axis = 1>(x, x)  y = Slice(c, one, three, one)",
    ],
)
def test_near_misses_stay(nodes):
    text = f"g (float[N,2] x) => (float[?,?] y) <int64[1] one = {{1}}, int64[1] three = {{3}}> {{ {nodes} }}"
    assert_declines(RULES, text, None)


def test_neighbouring_constants_are_joined():
    assert_rewrites(
        RULES,
        """g (float[1] x) => (float[3] y) <float[1] a = {1}, float[1] b = {2}> {
            y = Concat<axis = 0>(x, a, b)
        }""",
        "g (float[1] x) => (float[3] y) <float[2] c = {1, 2}> { y = Concat<axis = 0>(x, c) }",
    )
