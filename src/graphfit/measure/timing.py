"""Time calls against each other on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from graphfit.engines.contract import Feed

_MIN_ROUNDS = 5
_BLOCK_SECONDS = 0.02


def _median_interval(values: Sequence[float]) -> tuple[float, float]:
    """About 90% confidence for the median, from order statistics."""
    ordered, count = sorted(values), len(values)
    outside = max(0, math.floor((count - 1.645 * math.sqrt(count)) / 2))
    return ordered[outside], ordered[-1 - outside]


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]  # Seconds a call, in each round.

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    @property
    def interval(self) -> tuple[float, float]:
        return _median_interval(self.rounds)

    def joined(self, later: "Timing") -> "Timing":
        return Timing(self.rounds + later.rounds)

    def _ratios(self, rival: "Timing") -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.rounds, rival.rounds, strict=True)]

    def speedup_over(self, rival: "Timing") -> float:
        """Over a rival timed in the same rounds. Taken round by round, so that drift cancels."""
        return statistics.median(self._ratios(rival))

    def beats(self, rival: "Timing") -> bool:
        """Faster by more than the noise."""
        return _median_interval(self._ratios(rival))[0] > 1 and self.speedup_over(rival) > 1.01

    def may_beat(self, rival: "Timing") -> bool:
        """Whether the noise leaves open if it is no faster, or faster by a twentieth."""
        low, high = _median_interval(self._ratios(rival))
        return low <= 1 and high >= 1.05


def wait_until_idle(patience: float = 0.3) -> None:
    """Wait for this process's thread pools to stop spinning, so that they do not slow the next engine."""
    deadline = time.perf_counter() + patience
    while (start := time.perf_counter()) < deadline:
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.2 * (time.perf_counter() - start):
            return


def _seconds_per_call(call: Callable[[Feed], Any], feeds: Sequence[Feed], repeats: int) -> float:
    passes = []
    for _ in range(repeats):
        start = time.perf_counter()
        for feed in feeds:
            call(feed)
        passes.append(time.perf_counter() - start)
    return statistics.median(passes) / len(feeds)


def _seconds_per_call_together(
    call: Callable[[Feed], Any], feeds: Sequence[Feed], repeats: int, callers: int
) -> float:
    if callers == 1:
        return _seconds_per_call(call, feeds, repeats)
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda _: _seconds_per_call(call, feeds, repeats), range(callers)))
    return (time.perf_counter() - start) / (callers * repeats * len(feeds))


def time_interleaved(
    calls: Sequence[Callable[[Feed], Any]], feeds: Sequence[Feed], seconds: float, callers: int = 1
) -> list[Timing]:
    """Time the calls in turns for about `seconds`, after a warm-up on every feed.

    With several `callers` at once, the time a call is the inverse of their throughput.
    """
    repeats = []
    for call in calls:
        _seconds_per_call_together(call, feeds, 1, callers)
        repeats.append(math.ceil(_BLOCK_SECONDS / (_seconds_per_call(call, feeds, 1) * len(feeds))))
    rounds: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(rounds[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for call, count, taken in zip(calls, repeats, rounds, strict=True):
            if len(calls) > 1:
                wait_until_idle()
                call(feeds[-1])  # Wakes its threads, and brings its weights back into the caches.
            taken.append(_seconds_per_call_together(call, feeds, count, callers))
    return [Timing(tuple(taken)) for taken in rounds]
