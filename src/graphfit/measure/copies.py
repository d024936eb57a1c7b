"""Copies among the samples. One that was searched on would make the confirming samples look unseen."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError

_MAX_BATCH = 1024  # A longer first axis counts points or steps of one example.
_LEAST_LEFT = 2


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
        yield from (repr(value.shape).encode(), value.tobytes())
    elif isinstance(value, np.ndarray):  # The bytes of strings are addresses, or are padded to any width.
        yield repr(value.tolist()).encode()
    elif isinstance(value, list | tuple | dict):
        yield f"{len(value)} items".encode()
        for item in value.items() if isinstance(value, dict) else value:
            yield from _content(item)
    else:
        yield repr(value).encode()


def digest_of(feed: Feed) -> bytes:
    digest = hashlib.sha256()
    for part in _content(dict(feed)):
        digest.update(part)
    return digest.digest()


def _has_three_values(array: np.ndarray) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    return ((rows > rows.min(axis=1, keepdims=True)) & (rows < rows.max(axis=1, keepdims=True))).any(axis=1)


def _examples(feed: Feed) -> set[int]:
    """The hashes of its rows, if it is a batch: numbers whose first axes agree."""
    if not all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in feed.values()):
        return set()
    arrays = [array for array in feed.values() if array.ndim and array.size]
    if len({len(array) for array in arrays}) != 1 or len(arrays[0]) > _MAX_BATCH:
        return set()
    # Blank and one-hot rows recur in unrelated calls, and each batch pads a row with other trailing zeros.
    telling = np.flatnonzero(np.any([_has_three_values(array) for array in arrays], axis=0))
    return {hash(tuple(array[row].tobytes().rstrip(b"\0") for array in arrays)) for row in telling}


def apart_from(
    confirming: Sequence[int], parts: Sequence[list[int]], samples: Sequence[Feed]
) -> list[list[int]]:
    """`parts` without the samples that share a row with a confirming one. All are indices."""
    held_out = {row for index in confirming for row in _examples(samples[index])}
    kept = [[index for index in part if held_out.isdisjoint(_examples(samples[index]))] for part in parts]
    if lost := sum(map(len, parts)) - sum(map(len, kept)):
        cause = f"{lost} samples share rows with those that confirm the budget"
        if min(map(len, kept)) < _LEAST_LEFT:
            raise InputError(f"{cause}, and too few others are left. Put each row into one sample only.")
        logging.getLogger("graphfit").warning("%s, so nothing is fitted to them.", cause)
    return kept
