"""Small models from text, with seeded random weights."""

import numpy as np

from graphfit.rewrite.testing import parse


def model(text, opset=18, dtype="f4", **weights):
    """Each weight is an array, or the shape of one with elements between 0.5 and 1.5."""
    numbers = np.random.default_rng(0)
    arrays = {
        name: numbers.uniform(0.5, 1.5, given).astype(dtype) if isinstance(given, tuple) else given
        for name, given in weights.items()
    }
    return parse(text, opset, **arrays)


def ints(*numbers):
    return np.array(numbers, np.int64)


def gather_nd(order):
    return f"""g (float[B,L] x) => (float[B,1,L] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[2] a12 = {{1, 2}}, int64[2] a01 = {{0, 1}},
         int64[1] a3 = {{3}}> {{
        shape = Shape(x)  batch = Gather(shape, zero)  length = Gather(shape, one)
        r = Range(zero, batch, one)  c = Range(zero, length, one)
        r3 = Unsqueeze(r, a12)  c3 = Unsqueeze(c, a01)
        both = Max(r3, c3)  sizes = Shape(both)  re = Expand(r3, sizes)  ce = Expand(c3, sizes)
        rows = Unsqueeze(re, a3)  columns = Unsqueeze(ce, a3)  index = Concat<axis=-1>({order})
        y = GatherND(x, index)
    }}"""
