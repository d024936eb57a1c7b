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
