import numpy as np
import pytest

from graphfit.passes.selections import select_early
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_declines, assert_rewrites, assert_same_results
from tests.passes.builders import ints, model
from tests.passes.random_chains import Chain

FIRST = {"first": np.int64(0)}


def test_a_classifier_computes_one_row_of_its_last_layer():
    text = """g (float[N,L,4] x, float[N,1,1,L] mask) => (float[N,4] y) {
        q = MatMul(x, wq)  qh = Reshape(q, heads)  qt = Transpose<perm = [0, 2, 1, 3]>(qh)
        k = MatMul(x, wk)  kh = Reshape(k, heads)  kt = Transpose<perm = [0, 2, 3, 1]>(kh)
        v = MatMul(x, wv)  vh = Reshape(v, heads)  vt = Transpose<perm = [0, 2, 1, 3]>(vh)
        scores = MatMul(qt, kt)  masked = Add(scores, mask)  p = Softmax(masked)
        mixed = MatMul(p, vt)  t = Transpose<perm = [0, 2, 1, 3]>(mixed)  joined = Reshape(t, width)
        total = Add(joined, x)  n = LayerNormalization(total, s)  e = Erf(n)  gated = Mul(n, e)
        y = Gather<axis = 1>(gated, first) }"""
    weights = dict.fromkeys(["wq", "wk", "wv"], (4, 4)) | {"heads": ints(0, 0, 2, 2), "width": ints(0, 0, 4)}
    before = model(text, s=(4,), **weights, **FIRST)
    result = optimize(before, passes=["work_removal"], verify=False).model
    assert_same_results(before, result, tolerance=1e-4)
    rows = [node.outputs[0].shape[-2] for node in result.graph if node.op_type == "MatMul"]
    assert sorted(map(str, rows)) == ["1", "1", "1", "L", "L"]


def test_a_slice_of_columns_reaches_the_weights():
    text = """g (float[N,4] x) => (float[N,2] y) {
        p = Gemm<transB = 1>(x, w, b)  y = Slice(p, start, end, axis) }"""
    before = model(text, w=(8, 4), b=(8,), start=ints(1), end=ints(3), axis=ints(-1))
    result = optimize(before, verify=False).model
    assert_same_results(before, result)
    assert [tuple(value.shape) for value in result.graph[0].inputs[1:]] == [(2, 4), (2,)]


def test_the_other_axes_of_a_slice_stay_behind():
    text = """g (float[8,4] x) => (float[2,2] y) {
        p = MatMul(x, w)  s = Softmax(p)  y = Slice(s, start, end) }"""
    before = model(text, w=(4, 4), start=ints(0, 0), end=ints(2, 2))
    assert_rewrites(select_early, before, ["Slice", "MatMul", "Softmax", "Slice"])


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("p = MatMul(x, w)  r = Softmax<axis = 1>(p)", 18),
        ("p = MatMul(x, w)  r = Softmax<axis = 0>(p)", 11),
        ("p = MatMul(x, w)  r = LayerNormalization<axis = 1>(p, s)", 18),
        ("p = MatMul(x, w)  r = Add(p, maybe_one)", 18),
        ("p = MatMul(x, w)  r = Reshape(p, mixed)", 18),
        ("p = MatMul(x, w)  r = Concat<axis = 1>(p, p)", 18),
        ("q = QuantizeLinear(x, scale)  d = DequantizeLinear(q, scale)  r = MatMul(d, w)", 18),
    ],
)
def test_ops_that_mix_the_entries_stop_it(body, opset):
    text = f"""g (float[N,6,4] x, float[N,K,4] maybe_one) => (float[N,C] y) {{
        {body}  y = Gather<axis = 1>(r, first) }}"""
    before = model(text, opset, w=(4, 4), s=(6, 4), scale=(), mixed=ints(0, 4, 6), **FIRST)
    assert_declines(select_early, before, None)


def test_a_result_that_is_needed_in_full_stays():
    text = "g (float[6,4] x) => (float[4] y, float[6,4] p) { p = MatMul(x, w)  y = Gather(p, first) }"
    assert_declines(select_early, model(text, w=(4, 4), **FIRST), None)


def test_cheap_ops_do_not_get_more_nodes():
    text = "g (float[6,4] a, float[6,4] b) => (float[4] y) { p = Add(a, b)  y = Gather(p, first) }"
    assert_declines(select_early, model(text, **FIRST), "more nodes")


def test_random_graphs_keep_their_results():
    applied = 0
    for seed in range(120):
        chain = Chain(seed)
        chain.grow(["matmul", "matmul", "elementwise", "residual", "transpose", "reshape", "on_axis"], 5)
        chain.select()
        applied += chain.check("work_removal")
    assert applied >= 30
