"""Orders the nodes so that few bytes are live at once. Peaks are estimates: an engine may reorder again."""

import heapq
import logging
from collections import Counter
from collections.abc import Sequence

from graphfit.graph import walk
from graphfit.passes.axes import estimated_bytes
from graphfit.passes.registry import Pass
from graphfit.rewrite import Rewriter

_MIN_GAIN = 0.02


class _Lives:
    """The main graph's nodes by their places, with the values that each makes and reads."""

    def __init__(self, rw: Rewriter) -> None:
        self.nodes = list(rw.model.graph)
        self.maker = {value: place for place, node in enumerate(self.nodes) for value in node.outputs}
        self.bytes = {value: estimated_bytes(rw, value) for value in self.maker}
        self.reads = [
            [value for value in dict.fromkeys(walk.values_read(node)) if value in self.maker]
            for node in self.nodes
        ]
        self.made = [sum(self.bytes[value] for value in node.outputs) for node in self.nodes]
        self.readers = Counter(value for values in self.reads for value in values)
        self.readers.update(rw.model.graph.outputs)

    def peak(self, order: Sequence[int]) -> int:
        live, peak, waiting = 0, 0, dict(self.readers)
        for place in order:
            live += self.made[place]
            peak = max(peak, live)
            for value in self.reads[place]:
                waiting[value] -= 1
            for value in (*self.reads[place], *self.nodes[place].outputs):
                live -= 0 if waiting.get(value) else self.bytes[value]
        return peak

    def depth_first(self) -> list[int]:
        """Each node as late as it can be; of its inputs, the one that takes most room to make comes first."""
        needs: list[int] = []
        sources: list[list[int]] = []
        for place, values in enumerate(self.reads):
            makers = sorted(
                {self.maker[value] for value in values}, key=lambda m: (self.made[m] - needs[m], m)
            )
            held, need = 0, 0
            for maker in makers:
                held, need = held + self.made[maker], max(need, held + needs[maker])
            needs.append(max(need, held + self.made[place]))
            sources.append(makers)
        read = {maker for makers in sources for maker in makers}
        stack = [(place, False) for place in reversed(range(len(self.nodes))) if place not in read]
        order, seen = [], set()
        while stack:
            place, is_ready = stack.pop()
            if is_ready:
                order.append(place)
            elif place not in seen:
                seen.add(place)
                stack += [(place, True), *((maker, False) for maker in reversed(sources[place]))]
        return order

    def greedy(self) -> list[int]:
        """Always the node that adds the fewest live bytes, with a value's size shared among its readers."""
        missing = [len(values) for values in self.reads]
        followers: list[list[int]] = [[] for _ in self.nodes]
        growth = []
        for place, values in enumerate(self.reads):
            growth.append(
                self.made[place] - sum(self.bytes[value] // self.readers[value] for value in values)
            )
            for value in values:
                followers[self.maker[value]].append(place)
        ready = sorted((growth[place], place) for place, count in enumerate(missing) if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for follower in followers[order[-1]]:
                missing[follower] -= 1
                if not missing[follower]:
                    heapq.heappush(ready, (growth[follower], follower))
        return order


def order_for_low_peak(rw: Rewriter) -> None:
    """Take the better of two orders of the nodes, if it lowers the estimated peak of live bytes."""
    lives = _Lives(rw)
    before = lives.peak(range(len(lives.nodes)))
    after, order = min((lives.peak(order), order) for order in (lives.depth_first(), lives.greedy()))
    if after >= before * (1 - _MIN_GAIN):
        return
    if impure := next((node for node in lives.nodes if not rw.dialect.is_pure(node)), None):
        rw.decline(impure, "the op is random or unknown, so the order of the nodes may matter")
        return
    for index in reversed(range(len(order) - 1)):
        rw.move(lives.nodes[order[index]], before=lives.nodes[order[index + 1]])
    logging.getLogger("graphfit").info("The estimated peak of live bytes fell from %d to %d.", before, after)


MEMORY = Pass(
    "memory_optimization",
    "Order the nodes for a low estimated peak of live bytes.",
    [order_for_low_peak],
    order=290,
    when="last",
    aliases=["memory"],
)
