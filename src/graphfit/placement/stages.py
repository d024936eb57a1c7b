"""Group placed pieces into the cheapest stages that can run one after another."""

import heapq
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Reads = Sequence[tuple[int, ...]]
_EFFORT = 20  # How often each piece may be visited before the search turns greedy.
_LEAST_EFFORT = 100_000


class Stages(NamedTuple):
    pieces: list[list[int]]  # Of each stage, in running order. Empty if the cap cannot be met.
    launch: float
    is_best: bool  # False if the search was cut short.


class _Step(NamedTuple):
    launch: float
    stages: int
    serial: int
    done: int  # One bit for each piece.
    ready: list[int]
    taken: list[int]
    previous: "_Step | None"


def group(
    targets: Sequence[str], reads: Reads, launches: Mapping[str, float], cap: float = math.inf
) -> Stages:
    """The stages of least launch cost, and among those the fewest.

    A stage loses nothing by taking every piece of its target that can run, so only the order of the targets
    is searched, as a shortest path.
    """
    readers: list[list[int]] = [[] for _ in reads]
    for piece, sources in enumerate(reads):
        for source in sources:
            readers[source].append(piece)
    serial, effort = itertools.count(), _EFFORT * len(reads) + _LEAST_EFFORT

    def advanced(step: _Step, target: str) -> _Step:
        done, taken = step.done, [piece for piece in step.ready if targets[piece] == target]
        ready, inside = [piece for piece in step.ready if targets[piece] != target], set()
        for piece in taken:
            inside.add(piece)
            for reader in readers[piece]:
                if all(source in inside or done >> source & 1 for source in reads[reader]):
                    (taken if targets[reader] == target else ready).append(reader)
        done |= sum(1 << piece for piece in taken)
        return _Step(
            step.launch + launches.get(target, 0), step.stages + 1, next(serial), done, ready, taken, step
        )

    heap = [_Step(0, 0, next(serial), 0, [piece for piece, each in enumerate(reads) if not each], [], None)]
    fewest: dict[int, int] = {}
    while heap and effort > 0 and heap[0].ready:
        step = heapq.heappop(heap)
        # A dearer way to the same point is worth following only if it is shorter, and there is a cap.
        if step.stages >= cap or (
            step.done in fewest and (cap == math.inf or fewest[step.done] <= step.stages)
        ):
            continue
        fewest[step.done] = step.stages
        for target in sorted({targets[piece] for piece in step.ready}):
            heapq.heappush(heap, following := advanced(step, target))
            effort -= len(following.taken) + len(following.ready)
    if not heap:
        return Stages([], math.inf, True)
    step, is_best = heap[0], not heap[0].ready
    while step.ready:
        step = advanced(step, targets[min(step.ready)])
    if step.stages > cap:
        return Stages([], math.inf, False)
    launch, pieces = step.launch, []
    while step.previous is not None:
        pieces.append(sorted(step.taken))
        step = step.previous
    return Stages(pieces[::-1], launch, is_best)


def heaviest_path(reads: Reads, weight: Callable[[int | None, int], float]) -> tuple[float, list[int]]:
    """`weight(source, piece)` is that of a step. The first step has no source."""
    totals: list[tuple[float, int | None]] = []
    for piece, sources in enumerate(reads):
        steps = [(totals[source][0] + weight(source, piece), source) for source in sources]
        totals.append(max(steps) if steps else (weight(None, piece), None))
    last = max(range(len(reads)), key=lambda piece: totals[piece][0])
    path = [last]
    while (source := totals[path[-1]][1]) is not None:
        path.append(source)
    return totals[last][0], path[::-1]
