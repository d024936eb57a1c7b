"""The pick against a brute force that shares no code with it."""

import functools
import itertools
import math

import numpy as np
import pytest

from graphfit.placement import stages
from graphfit.placement.alternatives import (
    Alternative,
    Cost,
    Costs,
    PieceOption,
    Placement,
    Toll,
    price_steps,
)
from graphfit.placement.solve import solve

ON = {name: Alternative(name, "float32") for name in ("cpu", "gpu", "npu")}


class Case:
    """A random graph with fan-out and diamonds. The host comes last, and holds its inputs and outputs."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.count = count = int(rng.integers(3, 7))
        self.reads = [
            tuple(sorted({*rng.integers(0, n, rng.integers(0, 3)).tolist()})) if n else ()
            for n in range(count)
        ]
        self.options = [
            {
                name: (int(rng.integers(1, 30)), int(rng.integers(0, 10)))
                for name in ON
                if name == must or rng.random() < 0.7
            }
            for must in rng.choice(["cpu", "cpu", "gpu", "npu"], count)
        ]
        readers = [[b for b in range(count) if a in self.reads[b]] or [count] for a in range(count)]
        self.tensors = [*enumerate(readers), (count, [n for n in range(count) if not self.reads[n]])]
        self.prices = [
            {pair: int(rng.integers(0, 12)) for pair in itertools.permutations(ON, 2)} for _ in self.tensors
        ]
        self.launches = {name: int(rng.choice([0, 3, 10])) for name in ON}
        self.memory = {"npu": int(rng.integers(0, 25))} if seed % 2 else {}
        self.cap = int(rng.integers(1, 5)) if seed % 3 == 0 else math.inf

    def costs(self):
        options = [*self.options, {"cpu": (0, 0)}]
        tolls = [
            Toll(price, source, sent, tuple(sinks), (frozenset([ON[to]]),) * len(sinks))
            for (source, sinks), prices in zip(self.tensors, self.prices, strict=True)
            for to in ON
            for price, sent in price_steps({ON[name]: prices.get((name, to), 0) for name in options[source]})
        ]
        pieces = [
            PieceOption(piece, ON[name], Cost(cost, 0, size))
            for piece, own in enumerate(options)
            for name, (cost, size) in own.items()
        ]
        return Costs(pieces, [], [], tolls, self.reads, self.launches, self.memory)

    def launch(self, placed):
        """Over every order in which the pieces can run."""

        @functools.cache
        def rest(done, last, left):
            costs = []
            for piece in set(range(self.count)) - done:
                is_new = placed[piece] != last
                if done.issuperset(self.reads[piece]) and left >= is_new:
                    cost = is_new * self.launches[placed[piece]]
                    costs.append(cost + rest(done | {piece}, placed[piece], left - is_new))
            return min(costs, default=math.inf) if len(done) < self.count else 0

        return rest(frozenset(), None, self.cap)

    def without_launch(self, placed):
        chosen = [own[name] for own, name in zip(self.options, placed, strict=True)]
        held = sum(size for (_, size), name in zip(chosen, placed, strict=True) if name == "npu")
        where = [*placed, "cpu"]
        sent = [
            prices.get((where[source], to), 0)
            for (source, sinks), prices in zip(self.tensors, self.prices, strict=True)
            for to in {where[sink] for sink in sinks}
        ]
        return (
            sum(cost for cost, _ in chosen) + sum(sent)
            if held <= self.memory.get("npu", math.inf)
            else math.inf
        )

    def brute_force(self):
        best = math.inf
        for placed in itertools.product(*self.options):
            if (cost := self.without_launch(placed)) < best:
                best = min(best, cost + self.launch(placed))
        return best


@pytest.mark.parametrize("first", range(0, 1000, 100))
def test_the_pick_equals_brute_force(first):
    for seed in range(first, first + 100):
        case = Case(seed)
        solution = solve(case.costs(), seconds=60, max_stages=case.cap, tolerance=1e-7)
        assert (solution.cost.seconds if solution else math.inf) == case.brute_force(), seed
        if solution:
            order = [piece for stage in solution.stages.pieces for piece in stage]
            assert sorted(order) == list(range(case.count))
            assert all(order.index(a) < order.index(b) for b in order for a in case.reads[b])
            assert all(
                len({solution.placement.pieces[p] for p in stage}) == 1 for stage in solution.stages.pieces
            )
            assert len(solution.stages.pieces) <= case.cap
            assert solution.gap < 1e-6


def test_without_time_the_start_stands_and_the_gap_says_so(monkeypatch):
    monkeypatch.setattr("graphfit.placement.program._LEAST_SECONDS", 0)
    count = 300
    pieces = [
        PieceOption(p, ON[name], Cost(cost)) for p in range(count) for name, cost in (("cpu", 2), ("gpu", 1))
    ]
    costs = Costs(pieces, [], [], reads=[(), *((p,) for p in range(count - 1))], launches={"gpu": 1})
    solution = solve(costs, seconds=0, start=Placement((ON["cpu"],) * count))
    assert (solution.cost.seconds, solution.gap) == (2 * count, 0.5)


def test_a_search_for_stages_that_is_cut_short_still_gives_an_order(monkeypatch):
    targets, reads = ["a", "b", "b", "a"], [(), (0,), (), (2,)]
    assert stages.group(targets, reads, {"a": 5, "b": 1}) == ([[2], [0, 3], [1]], 7, True)
    monkeypatch.setattr(stages, "_EFFORT", 0)
    monkeypatch.setattr(stages, "_LEAST_EFFORT", 0)
    assert stages.group(targets, reads, {"a": 5, "b": 1}) == ([[0], [1, 2], [3]], 11, False)


@pytest.mark.parametrize(
    ("options", "reads", "best"),
    [
        ([{"cpu": 1}, {"cpu": 5, "gpu": 4}, {"cpu": 5, "gpu": 4}], [(), (0,), (1,)], 11),
        ([{"cpu": 2, "gpu": 8}, {"cpu": 1}, {"gpu": 1}], [(), (0,), (0,)], 14),
    ],
)
def test_the_graphs_on_which_tac_loses(options, reads, best):
    """Each change of device costs 10 and, as in TAC, the model's inputs and outputs move for free."""
    pieces = [
        PieceOption(p, ON[name], Cost(cost)) for p, own in enumerate(options) for name, cost in own.items()
    ]
    tolls = [
        Toll(10, source, frozenset([ON[a]]), (sink,), (frozenset([ON[b]]),))
        for sink, sources in enumerate(reads)
        for source in sources
        for a, b in itertools.permutations(("cpu", "gpu"))
    ]
    assert solve(Costs(pieces, [], [], tolls, reads)).cost.seconds == best
