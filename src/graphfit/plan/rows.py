"""Run a batch as several smaller ones: without its trailing padding, and on several threads."""

import collections
import functools
import itertools
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from graphfit.engines.contract import Call, Feed
from graphfit.errors import EngineError
from graphfit.plan.records import Positive, Record


class Rows(Record, frozen=True):
    """How a route regroups a batch. A token is one position of one row, or a whole row without a mask."""

    inputs: Annotated[list[str], msgspec.Meta(min_length=1)]  # Split on axis 0. Others are passed whole.
    mask: str | None = None  # The [batch, length] input whose trailing zeros are trimmed.
    trimmed_inputs: list[str] = []  # Those with the length on axis 1, the mask among them.
    trimmed_outputs: list[str] = []  # Likewise. They get zeros at trimmed positions.
    length_multiple: Positive = 1  # Trimmed lengths are rounded up to it.
    call_cost_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # One more call costs as much as these.
    max_group_tokens: Positive | None = None  # A longer row runs alone.
    replicas: Positive = 1  # Groups that run at once.

    def __post_init__(self) -> None:
        if self.mask is not None and self.mask not in self.trimmed_inputs:
            raise ValueError("the mask is not among the trimmed inputs")
        if not set(self.trimmed_inputs) <= set(self.inputs):
            raise ValueError("a trimmed input is not among the inputs")


class _Group(NamedTuple):
    rows: np.ndarray | slice
    length: int


def needed_lengths(mask: np.ndarray) -> np.ndarray:
    """How many leading positions of each row must run.

    Padding is proven harmless only for a row of zeros and ones that starts with a one. Others stay whole.
    """
    is_one = mask == 1
    is_plain = is_one[:, 0] & (is_one | (mask == 0)).all(axis=1)
    return mask.shape[1] - is_one[:, ::-1].argmax(axis=1) * is_plain


def _cheapest_cuts(lengths: list[int], rows: Rows) -> list[tuple[int, int]]:
    """Runs [start, stop) of rows, given longest first, with the least cost in tokens and calls."""
    edges = [0, *itertools.accumulate(collections.Counter(lengths).values())]
    # From each edge to the end: the least cost, and where its first run stops and in how many calls.
    best = {edges[-1]: (0, 0, 0)}
    for start in reversed(edges[:-1]):
        length, options = lengths[start], []
        per_call = max(1, rows.max_group_tokens // length) if rows.max_group_tokens else len(lengths)
        for stop, (rest, _, _) in best.items():
            calls = math.ceil((stop - start) / per_call)
            options.append((calls * rows.call_cost_tokens + (stop - start) * length + rest, stop, calls))
        best[start] = min(options)
    cuts: list[tuple[int, int]] = []
    start = 0
    while start < len(lengths):
        _, stop, calls = best[start]
        cuts += itertools.pairwise(start + (stop - start) * part // calls for part in range(calls + 1))
        start = stop
    return cuts


def _balanced_cuts(lengths: list[int], rows: Rows) -> list[tuple[int, int]]:
    """The cheapest cuts within equal shares of the work, one for each replica."""
    cuts = _cheapest_cuts(lengths, rows)
    if rows.replicas == 1:
        return cuts
    costs = np.array([lengths[a] + rows.call_cost_tokens / (b - a) for a, b in cuts for _ in range(a, b)])
    shares = np.arange(1, rows.replicas) * costs.sum() / rows.replicas
    edges = sorted({0, *np.searchsorted(costs.cumsum() - costs / 2, shares).tolist(), len(lengths)})
    return [
        (start + a, start + b)
        for start, stop in itertools.pairwise(edges)
        for a, b in _cheapest_cuts(lengths[start:stop], rows)
    ]


def _groups(rows: Rows, count: int, mask: np.ndarray | None) -> list[_Group]:
    """Largest first, so that replicas finish together."""
    if mask is None:
        lengths = np.ones(count, int)
    else:
        step = rows.length_multiple
        lengths = np.minimum(-(-needed_lengths(mask) // step) * step, mask.shape[1])
    order = np.argsort(-lengths, kind="stable")
    ordered = lengths[order].tolist()
    cuts = sorted(_balanced_cuts(ordered, rows), key=lambda cut: (cut[0] - cut[1]) * ordered[cut[0]])
    in_order = len(cuts) == 1 or ordered[0] == ordered[-1]  # Then a slice spares a copy.
    return [_Group(slice(a, b) if in_order else order[a:b], ordered[a]) for a, b in cuts]


class _Regrouped:
    def __init__(self, call: Call, rows: Rows, outputs: Sequence[str]) -> None:
        self._call, self._rows = call, rows
        self._has_length = [name in rows.trimmed_outputs for name in outputs]
        # By process id, because threads do not survive a fork.
        self._pool = functools.lru_cache(1)(lambda pid: ThreadPoolExecutor(rows.replicas - 1, "graphfit"))

    def __call__(self, feed: Feed) -> list[Any]:
        rows = self._rows
        count = len(feed[rows.inputs[0]])
        mask = None if rows.mask is None else feed[rows.mask]
        if count == 1 and (mask is None or not mask.size or mask.item(-1)):
            return self._call(feed)
        if not self._is_regular(feed, count, mask):
            return self._call(feed)  # The model may broadcast these shapes, or else explains what is wrong.
        groups = _groups(rows, count, mask)
        if len(groups) == 1 and (mask is None or groups[0].length == mask.shape[1]):
            return self._call(feed)
        results = self._run_all([self._part(feed, group) for group in groups])
        try:
            return self._joined(results, groups, count, mask)
        except (ValueError, IndexError, AttributeError) as error:
            raise EngineError(
                "The model's results are not the rows that plan.json describes. Copy or tune the plan again."
            ) from error

    def _joined(
        self, results: list[list[Any]], groups: list[_Group], count: int, mask: np.ndarray | None
    ) -> list[Any]:
        outputs = []
        for has_length, parts in zip(self._has_length, zip(*results, strict=True), strict=True):
            shape = [count, *parts[0].shape[1:]]
            if has_length and mask is not None:
                shape[1] = mask.shape[1]
            whole = (np.zeros if has_length else np.empty)(shape, parts[0].dtype)
            for group, part in zip(groups, parts, strict=True):
                whole[(group.rows, slice(group.length)) if has_length else group.rows] = part
            outputs.append(whole)
        return outputs

    def _is_regular(self, feed: Feed, count: int, mask: np.ndarray | None) -> bool:
        if not count or any(len(feed[name]) != count for name in self._rows.inputs):
            return False
        trimmed = self._rows.trimmed_inputs
        return mask is None or (mask.size > 0 and all(feed[name].shape[:2] == mask.shape for name in trimmed))

    def _part(self, feed: Feed, group: _Group) -> Feed:
        part = dict(feed)
        for name in self._rows.inputs:
            array = feed[name][:, : group.length] if name in self._rows.trimmed_inputs else feed[name]
            part[name] = np.ascontiguousarray(array[group.rows])
        return part

    def _run_all(self, parts: list[Feed]) -> list[list[Any]]:
        results: list[list[Any]] = [[] for _ in parts]
        waiting = collections.deque(enumerate(parts))

        def work() -> None:
            while True:
                try:
                    index, part = waiting.popleft()
                except IndexError:
                    return
                results[index] = self._call(part)

        extra = min(self._rows.replicas, len(parts)) - 1
        futures = [self._pool(os.getpid()).submit(work) for _ in range(extra)]
        try:
            work()
        finally:
            waiting.clear()
            for future in futures:
                if not future.cancel():  # One that is still queued behind another caller has nothing to do.
                    future.result()
        return results


def by_rows(call: Call, rows: Rows, outputs: Sequence[str]) -> Call:
    """`call`, applied to groups of rows. It must be thread-safe, and give the `outputs` in this order."""
    return _Regrouped(call, rows, outputs)
