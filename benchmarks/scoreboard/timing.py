"""Timing several runners fairly in one process."""

import time
from collections.abc import Collection

import numpy as np

from benchmarks.corpus import Feed, common_shapes
from benchmarks.peers.catalog import Runner

TURN_SECONDS = 0.15
MAX_FEEDS = 32
QUICK_SECONDS = 0.02
SCREENING_ROUNDS = 2
MIN_ROUNDS, MAX_ROUNDS = 7, 21
ROUNDS_SECONDS = 15


def feeds_to_time(feeds: list[Feed], run: Runner) -> list[Feed]:
    """Enough to fill a turn of `run`. Where shapes differ, so do times, and every run takes them all."""
    if common_shapes(feeds) is None:
        return feeds
    return feeds[: np.clip(round(TURN_SECONDS / _turn(run, feeds[:1])[0]), 2, MAX_FEEDS)]


def measure_on_fresh(
    runners: dict[str, Runner], feeds: list[Feed], data_dependent: Collection[str] = ()
) -> dict[str, float]:
    """As `measure`. Only a slow runner whose time depends on shapes alone may skip feeds of one shape."""
    own = {}
    for name, run in runners.items():
        takes_all = name in data_dependent or min(_turn(run, feeds[:2])) < QUICK_SECONDS
        own[name] = feeds if takes_all else feeds_to_time(feeds, run)
    return _interleaved(runners, own, ROUNDS_SECONDS)


def screen(runners: dict[str, Runner], feeds: list[Feed]) -> dict[str, float]:
    """Rough milliseconds a call. Each feed counts at its best, so that a stall drops no contender."""
    rounds = [{name: _turn(run, feeds) for name, run in runners.items()} for _ in range(SCREENING_ROUNDS)]
    return {name: 1e3 * float(np.min([turns[name] for turns in rounds], axis=0).mean()) for name in runners}


def measure(
    runners: dict[str, Runner], feeds: list[Feed], seconds: float = ROUNDS_SECONDS
) -> dict[str, float]:
    """Milliseconds a call: each feed's median over interleaved rounds, averaged over the feeds."""
    return _interleaved(runners, dict.fromkeys(runners, feeds), seconds)


def _interleaved(
    runners: dict[str, Runner], feeds: dict[str, list[Feed]], seconds: float
) -> dict[str, float]:
    names, rng = list(runners), np.random.default_rng(0)
    rounds: list[dict[str, list[float]]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and time.monotonic() < deadline):
        rng.shuffle(names)
        rounds.append({name: _turn(runners[name], feeds[name]) for name in names})
    return {
        name: 1e3 * float(np.median([turns[name] for turns in rounds], axis=0).mean()) for name in runners
    }


def _turn(run: Runner, feeds: list[Feed]) -> list[float]:
    """Seconds for each feed, after untimed calls that wake the runner's threads and refill the caches."""
    _wait_for_idle_threads()
    warm = time.perf_counter() + 0.01
    while time.perf_counter() < warm:
        run(feeds[-1])
    seconds = []
    for feed in feeds:
        start = time.perf_counter()
        run(feed)
        seconds.append(time.perf_counter() - start)
    return seconds


def _wait_for_idle_threads() -> None:
    """An engine's threads spin for a while after a call, and would take cores from the next runner."""
    nap = 0.01
    for _ in range(100):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return
