"""Pad a single query to one of a few lengths, each compiled ahead: engines lose time when a size changes."""

import bisect
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from graphfit.engines.contract import Call, Compiled, Feed
from graphfit.plan.records import Positive, Record


class Lengths(Record, frozen=True):
    """For a stage whose inputs are all [batch, length], and where masked padding provably changes nothing."""

    mask: str
    sizes: list[Positive]
    cropped_outputs: list[str] = []  # Those with the length on axis 1.


class Padded:
    """`compile_for` takes fixed input sizes. Batches, longer queries and padded ones run with free sizes."""

    def __init__(
        self,
        lengths: Lengths,
        inputs: Sequence[str],
        outputs: Sequence[str],
        compile_for: Callable[[Mapping[str, list[int | None]]], Compiled],
    ) -> None:
        self._mask, self._sizes = lengths.mask, sorted(lengths.sizes)
        self._is_cropped = [name in lengths.cropped_outputs for name in outputs]
        self._free = compile_for({})
        self._fixed = [compile_for({name: [1, size] for name in inputs}) for size in self._sizes]

    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        free, fixed = self._free.caller(borrowed), [each.caller(borrowed) for each in self._fixed]

        def call(feed: Feed) -> list[Any]:
            mask = feed[self._mask]
            count, length = mask.shape
            index = bisect.bisect_left(self._sizes, length)
            is_query = count == 1 and length and index < len(fixed) and (mask == 1).all()
            if not is_query or any(value.shape != mask.shape for value in feed.values()):
                return free(feed)
            padded = {name: np.zeros((1, self._sizes[index]), value.dtype) for name, value in feed.items()}
            for name, value in feed.items():
                padded[name][:, :length] = value
            outputs = zip(fixed[index](padded), self._is_cropped, strict=True)
            return [output[:, :length] if is_cropped else output for output, is_cropped in outputs]

        return call
