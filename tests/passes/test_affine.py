import numpy as np
import pytest

from graphfit.passes.affine import NORM_AFFINE, RULES
from graphfit.rewrite.testing import assert_declines, assert_rewrites
from tests.passes.builders import ints, model

NORM = dict.fromkeys(("gain", "offset", "mean", "variance"), (6,))
BATCH_NORM = "BatchNormalization<epsilon = 0.25>({}, gain, offset, mean, variance)"
IMAGES = "g (float[N,4,5,5] x) => (float[N,6,H,W] y)"
ROWS = "g (float[N,L,4] x) => (float[N,L,6] y)"


def test_scale_moves_into_the_weight():
    assert_rewrites(
        RULES,
        "g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {1, 2}, float s = {3}> "
        "{ p = MatMul(x, w)  y = Mul(s, p) }",
        "g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {3, 6}> { y = MatMul(x, w) }",
    )


@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize(
    ("op", "groups", "weights"),
    [
        ("Conv", 1, (6, 4, 3, 3)),
        ("Conv", 2, (6, 2, 3, 3)),
        ("ConvTranspose", 1, (4, 6, 2, 2)),
        ("ConvTranspose", 2, (4, 3, 2, 2)),
    ],
)
def test_batch_norm_moves_into_a_convolution(op, groups, weights, bias):
    text = f"{IMAGES} {{ c = {op}<group = {groups}>(x, w{bias})  y = {BATCH_NORM.format('c')} }}"
    assert_rewrites(RULES, model(text, w=weights, b=(6,), **NORM), [op])


@pytest.mark.parametrize("step", ["Add(p, c)", "Sub(p, c)", "Sub(c, p)", "Mul(c, p)", "Div(p, c)"])
@pytest.mark.parametrize(("flag", "weights"), [(0, (4, 6)), (1, (6, 4))])
def test_arithmetic_moves_into_a_gemm(step, flag, weights):
    text = f"""g (float[N,4] x) => (float[N,6] y) {{
        p = Gemm<alpha = 0.5, beta = 3.0, transB = {flag}>(x, w, b)  y = {step} }}"""
    assert_rewrites(RULES, model(text, w=weights, b=(1, 6), c=(6,)), ["Gemm"])


def test_scale_passes_the_bias_of_a_matmul():
    text = f"{ROWS} {{ p = MatMul(x, w)  q = Add(b, p)  y = Mul(q, s) }}"
    assert_rewrites(RULES, model(text, w=(4, 6), b=(6,), s=(6,)), ["MatMul", "Add"])


def test_bias_follows_the_channels_through_reshapes_and_transposes():
    text = """g (float[N,4,5,1] x) => (float[N,5,6] y) {
        c = Conv(x, w)  s = Squeeze(c, last)  t = Transpose<perm = [0, 2, 1]>(s)  y = Add(t, b) }"""
    assert_rewrites(
        RULES, model(text, w=(6, 4, 1, 1), b=(6,), last=ints(3)), ["Conv", "Squeeze", "Transpose"]
    )


def test_attention_scale_moves_into_the_query_weights():
    text = """g (float[N,L,4] x, float[N,2,3,L] k) => (float[N,2,L,L] y) {
        q = MatMul(x, w)  r = Reshape(q, heads)  t = Transpose<perm = [0, 2, 1, 3]>(r)
        scores = MatMul(t, k)  y = Div(scores, s) }"""
    before = model(text, w=(4, 6), s=(), heads=ints(0, 0, 2, 3))
    assert_rewrites(RULES, before, ["MatMul", "Reshape", "Transpose", "MatMul"])


def test_shared_weights_stay_as_they_are_for_their_other_readers():
    text = """g (float[N,4] x) => (float[N,6] y, float[N,6] z) {
        p = MatMul(x, w)  y = Mul(p, s)  z = MatMul(x, w) }"""
    assert_rewrites(RULES, model(text, w=(4, 6), s=()), ["MatMul", "MatMul"])


@pytest.mark.parametrize(("dtype", "name", "tolerance"), [("f8", "double", 1e-12), ("f2", "float16", 4e-3)])
def test_other_float_types_keep_their_type(dtype, name, tolerance):
    text = f"g ({name}[N,4] x) => ({name}[N,6] y) {{ p = MatMul(x, w)  y = Div(p, s) }}"
    assert_rewrites(RULES, model(text, dtype=dtype, w=(4, 6), s=(6,)), ["MatMul"], tolerance=tolerance)


def test_scale_and_shift_move_into_a_batch_norm():
    text = f"""g (float[N,6,5] x) => (float[N,6,5] y) {{
        n = {BATCH_NORM.format("x")}  m = Mul(n, s)  y = Add(t, m) }}"""
    assert_rewrites(RULES, model(text, s=(6, 1), t=(1, 6, 1), **NORM), ["BatchNormalization"])


@pytest.mark.parametrize(
    ("body", "weights", "because"),
    [
        ("p = MatMul(x, w)  q = Mul(p, s)  y = Add(p, q)", {"s": ()}, "needed elsewhere"),
        ("p = MatMul(x, w)  y = Mul(p, s)", {"s": (3, 1, 1)}, "each channel"),
        ("p = MatMul(x, w)  y = Mul(p, s)", {"s": np.float32(3e38)}, "out of the range"),
        ("p = MatMul(x, w)  y = Div(p, s)", {"s": np.float32(0)}, "out of the range"),
        ("p = MatMul(x, w)  q = Div(p, s)  y = Floor(q)", {"s": ()}, "rounded"),
        ("p = MatMul(x, w)  y = Div(s, p)", {"s": ()}, None),
        ("p = MatMul(x, w)  y = Add(p, s)", {"s": (6,)}, None),
        ("p = Add(x, s)  y = MatMul(p, w)", {"s": (4,)}, "no bias"),
        ("p = Sub(x, s)  q = MatMul(p, w)  y = Add(q, b)", {"s": np.float32(1e6), "b": (6,)}, "cancel"),
        ("e = Erf(x)  f = Mul(x, e)  p = Mul(f, s)  y = MatMul(p, w)", {"s": ()}, "engines recognise"),
    ],
)
def test_refusals(body, weights, because):
    text = f"g (float[N,L,4] x) => (float[M,L,6] y) {{ {body} }}"
    assert_declines(RULES, model(text, w=(4, 6), **weights), because)


def test_large_shared_weights_are_not_copied():
    text = """g (float[N,600] x) => (float[N,600] y) { p = MatMul(x, w)  q = Mul(p, s)  y = MatMul(q, w) }"""
    assert_declines(RULES, model(text, w=(600, 600), s=()), "stored twice")


def test_integers_and_overridable_weights_stay():
    body = "{ p = MatMul(x, w)  y = Div(p, s) }"
    assert_declines(
        RULES,
        model(f"g (int32[N,4] x) => (int32[N,1] y) {body}", w=np.ones((4, 1), "i4"), s=np.int32(2)),
        None,
    )
    assert_declines(
        RULES, model(f"g (float[N,4] x, float[4,6] w) => (float[N,6] y) {body}", w=(4, 6), s=()), None
    )


def test_training_batch_norm_stays():
    text = f"""{IMAGES} {{ c = Conv(x, w)
        y, m, v = BatchNormalization<training_mode = 1>(c, gain, offset, mean, variance) }}"""
    assert_declines(RULES, model(text, w=(6, 4, 1, 1), **NORM), None)


@pytest.mark.parametrize(("groups", "weights"), [(1, (4, 6, 3, 3)), (2, (4, 3, 3, 3))])
def test_batch_norm_moves_into_the_convolution_after_it(groups, weights):
    text = f"""g (float[N,6,5,5] x) => (float[N,4,3,3] y) {{
        n = {BATCH_NORM.format("x")}  y = Conv<group = {groups}>(n, w) }}"""
    assert_rewrites(RULES, model(text, w=weights, **NORM), ["Conv"])


@pytest.mark.parametrize("padding", ["pads = [1, 1, 1, 1]", 'auto_pad = "SAME_UPPER"'])
def test_a_padded_convolution_takes_a_scale_but_no_shift(padding):
    text = f"{IMAGES} {{ n = OP(x, c)  y = Conv<{padding}>(n, w) }}"
    weights = {"w": (6, 4, 3, 3), "c": (4, 1, 1)}
    assert_rewrites(RULES, model(text.replace("OP", "Mul"), **weights), ["Conv"])
    assert_declines(RULES, model(text.replace("OP", "Add"), **weights), "padding")


def test_shift_moves_into_a_transposed_gemm():
    text = "g (float[4,N] x) => (float[N,6] y) { n = Add(x, c)  y = Gemm<alpha = 2.0, transA = 1>(n, w) }"
    assert_rewrites(RULES, model(text, w=(4, 6), c=(4, 1)), ["Gemm"])


def test_weights_made_after_the_shift_are_still_made_before_their_reader():
    text = """g (float[N,2] x) => (float[N,1] y) { n = Add(x, c)
        w = Constant<value = float[2,1] {1, 2}>()  y = Gemm(n, w) }"""
    assert_rewrites(RULES, model(text, c=(2,)), ["Constant", "Gemm"])


def test_a_constant_that_widens_the_input_stays():
    text = "g (float[N,K] x) => (float[N,6] y) { n = Mul(x, c)  y = MatMul(n, w) }"
    assert_declines(RULES, model(text, w=(4, 6), c=(4,)), "each channel")


def test_layer_norm_affine_moves_into_all_its_readers():
    text = """g (float[N,L,4] x) => (float[N,L,6] y, float[N,L,6] z) { n = LayerNormalization(x, s, t)
        p = MatMul(n, w)  y = Add(p, b)  q = MatMul(n, v)  z = Add(q, b) }"""
    before = model(text, s=(4,), t=(4,), w=(4, 6), v=(4, 6), b=(6,))
    result = assert_rewrites(NORM_AFFINE, before, ["LayerNormalization", "MatMul", "Add", "MatMul", "Add"])
    _, scale = result.graph[0].inputs
    assert scale.const_value.numpy().tolist() == [1] * 4


def test_layer_norm_that_feeds_a_residual_keeps_its_affine():
    text = """g (float[N,4] x) => (float[N,4] y) {
        n = LayerNormalization(x, s, t)  p = Gemm(n, w)  y = Add(p, n) }"""
    assert_declines(NORM_AFFINE, model(text, s=(4,), t=(4,), w=(4, 4)), None)


def test_affine_of_a_plain_norm_moves_only_on_request():
    text = """g (float[N,4] x) => (float[N,6] y) { square = Mul(x, x)  total = ReduceSum(square, last)
        root = Sqrt(total)  n = Div(x, root)  m = Mul(n, s)  a = Add(m, t)  y = Gemm(a, w) }"""
    before = model(text, s=(4,), t=(4,), w=(4, 6), last=ints(1))
    assert_declines(RULES, before, "engines recognise")
    assert_rewrites(NORM_AFFINE, before, ["Mul", "ReduceSum", "Sqrt", "Div", "Gemm"])
