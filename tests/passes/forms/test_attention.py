import numpy as np
import pytest

from graphfit.passes.forms.attention import fuse_attention, multiply_scores_in_int8, read_keys_in_place
from graphfit.pipeline import run_hooks
from graphfit.rewrite.testing import assert_declines, assert_rewrites, assert_same_results, op_types, parse

SCALED = "s = Div(m, two)"
MASKED = "d = Mul(two, m) s = Add(d, mask)"


def attention(between=SCALED, axis=-1, heads="2", key_heads="2"):
    return f"""g (float[N,L,{heads},8] q, float[N,M,{key_heads},8] k, float[N,M,{key_heads},4] v,
        float[N,1,1,M] mask) => (float[N,{heads},L,4] y) <float two = {{2}}> {{
        qt = Transpose<perm=[0,2,1,3]>(q)
        kt = Transpose<perm=[0,2,3,1]>(k)
        vt = Transpose<perm=[0,2,1,3]>(v)
        m = MatMul(qt, kt)
        {between}
        p = Softmax<axis={axis}>(s)
        y = MatMul(p, vt)
    }}"""


def feed(keys=7):
    numbers = np.random.default_rng(0)
    shapes = {"q": (3, 5, 2, 8), "k": (3, keys, 2, 8), "v": (3, keys, 2, 4), "mask": (3, 1, 1, keys)}
    return {name: numbers.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}


def test_keys_are_read_in_place():
    after = ["Transpose"] * 3 + ["Einsum", "Mul", "Add", "Softmax", "MatMul"]
    fixed = attention(MASKED).replace("[N,", "[3,").replace(",L,", ",5,").replace(",M", ",7")
    assert_rewrites(read_keys_in_place, fixed, after, feeds=[feed()])


def test_einsum_never_meets_an_empty_operand():
    assert_declines(read_keys_in_place, attention(), "may be empty")


def test_einsum_needs_its_opset():
    assert_declines(read_keys_in_place, attention(), "no Einsum", opset=11)


@pytest.mark.parametrize("step", [read_keys_in_place, fuse_attention])
def test_keys_that_heads_share_stay(step):
    assert_declines(step, attention(key_heads="1"), "may differ")


def test_attention_is_fused_with_its_scale():
    after = ["Reshape"] * 3 + ["MultiHeadAttention", "Reshape", "Transpose"]
    assert_rewrites(fuse_attention, attention(), after, feeds=[feed(), feed(keys=1)])


def test_masks_and_open_head_counts_are_not_fused():
    assert_declines(fuse_attention, attention(MASKED), "no mask")
    assert_declines(fuse_attention, attention(heads="H", key_heads="H"), "not fixed")


@pytest.mark.parametrize("step", [fuse_attention, multiply_scores_in_int8])
@pytest.mark.parametrize(
    "before", [attention(axis=2), attention("s = Div(two, m)"), attention("s = Mul(m, mask)")]
)
def test_scores_that_reach_no_plain_softmax_over_the_keys_stay(step, before):
    assert_declines(step, before, None)


@pytest.mark.parametrize("between", [SCALED, MASKED])
def test_int8_scores_bear_offsets_uneven_channels_and_flat_rows(between):
    uneven = feed()
    sizes = np.logspace(-2, 2, 8, dtype=np.float32)
    uneven["k"], uneven["q"] = (uneven["k"] + 50) * sizes, uneven["q"] / sizes
    flat = feed() | {"q": np.zeros((3, 5, 2, 8), np.float32)}
    before = parse(attention(between))
    after = run_hooks(before, [multiply_scores_in_int8])
    assert op_types(after).count("QuantizeLinear") == 2
    assert_same_results(before, after, [feed(), uneven, flat, feed(keys=1)], tolerance=0.02)
    assert op_types(run_hooks(after, [multiply_scores_in_int8])) == op_types(after)


def test_int8_scores_need_their_opset():
    assert_declines(multiply_scores_in_int8, attention(axis=3), "no QuantizeLinear", opset=9)


@pytest.mark.parametrize("step", [fuse_attention, multiply_scores_in_int8])
def test_an_empty_batch_still_runs(step):
    before = parse(attention())
    assert_same_results(before, run_hooks(before, [step]), [{name: x[:0] for name, x in feed().items()}])
