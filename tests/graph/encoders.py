"""Small text models, written as exporters write them."""

import numpy as np

from graphfit.rewrite.testing import parse

WIDTH = 4
CONSTANTS = """
    int64 zero = {0}, int64 one = {1}, int64 last = {-1}, int64[1] a0 = {0}, int64[1] a1 = {1},
    int64[1] a2 = {2}, int64[2] a12 = {1, 2}, int64[4] heads = {0, 0, 2, 2}, int64[3] merged = {0, 0, -1},
    int64[2] flat = {-1, 4}, float f0 = {0}, float f1 = {1}, float low = {-10000}, float mild = {-3}"""

POSITIONS = {
    "range": "at = Range(zero, length, one)",
    "slice": "end = Unsqueeze(length, a0)  at = Slice(numbers, a0, end, a1)",
    "cumsum": """is_pad = Equal(ids, one)  is_word = Not(is_pad)  words = Cast<to=7>(is_word)
        count = CumSum(words, one)  at = Mul(count, words)""",
}
MASKS = {
    "additive": """m4 = Unsqueeze(weights, a12)  off = Sub(f1, m4)  bias = Mul(off, low)
        masked = Add(scores, bias)""",
    "fill": """is_off = Equal(mask, zero)  m4 = Unsqueeze(is_off, a12)  sizes = Shape(scores)
        off = Expand(m4, sizes)  masked = Where(off, low, scores)""",
    "select": """is_on = Cast<to=9>(mask)  m4 = Unsqueeze(is_on, a12)  bias = Where(m4, f0, low)
        masked = Add(bias, scores)""",
}
MEAN = """m3 = Unsqueeze(weights, a2)  kept = Mul(h, m3)  total = ReduceSum<keepdims=0>(kept, a1)
    tokens = ReduceSum(weights, a1)  y = Div(total, tokens)"""


def encoder(head="y = Identity(h)", output="float[B,L,4] y", positions="range", mask="additive", opset=18):
    """One attention layer whose result is `h`, then `head`. `mask` may also be the text of the masking."""
    rng = np.random.default_rng(0)
    shapes = {"table": (20, WIDTH), "places": (300, WIDTH), "qkv": (WIDTH, 3 * WIDTH), "w": (WIDTH, WIDTH)}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    text = f"""g (int64[B,L] ids, int64[B,L] mask) => ({output}) <{CONSTANTS}> {{
        shape = Shape(ids)  length = Gather(shape, one)  weights = Cast<to=1>(mask)
        {POSITIONS[positions]}
        e = Gather(table, ids)  p = Gather(places, at)  x = Add(e, p)
        all = MatMul(x, qkv)  q, k, v = Split<axis=-1, num_outputs=3>(all)
        q4 = Reshape(q, heads)  k4 = Reshape(k, heads)  v4 = Reshape(v, heads)
        qt = Transpose<perm=[0,2,1,3]>(q4)  kt = Transpose<perm=[0,2,3,1]>(k4)
        vt = Transpose<perm=[0,2,1,3]>(v4)  scores = MatMul(qt, kt)
        {MASKS.get(mask, mask)}
        shares = Softmax(masked)  mixed = MatMul(shares, vt)  back = Transpose<perm=[0,2,1,3]>(mixed)
        joined = Reshape(back, merged)  rows = Reshape(joined, flat)  dense = Gemm(rows, w)
        full = Shape(x)  unflat = Reshape(dense, full)  h = Add(unflat, x)
        {head}
    }}"""
    kernel = np.ones((WIDTH, WIDTH, 3), np.float32)
    return parse(text, opset, numbers=np.arange(300)[None], kernel=kernel, **weights)


def padded(lengths, width=None, seed=0):
    """A feed with tokens under the mask too, so that a model that reads them shows it."""
    mask = (np.arange(width or max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(seed).integers(2, 20, mask.shape), "mask": mask}
