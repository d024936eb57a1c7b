import itertools
import math

import numpy as np
import pytest

from graphfit.placement.alternatives import Alternative, Cost, Costs, Link, PieceOption, SiteOption
from graphfit.placement.solve import solve

ALTERNATIVES = [
    Alternative("a:cpu", "float32"),
    Alternative("b:cpu", "float32"),
    Alternative("b:cpu", "bfloat16"),
]
PIECES = 3


def random_costs(rng):
    pieces = [
        PieceOption(
            piece, each, Cost(rng.uniform(1, 2), rng.uniform(0, 1) * (each.precision != "float32"), 4000)
        )
        for piece in range(PIECES)
        for each in ALTERNATIVES
    ]
    sites = [
        SiteOption(piece, recipe, piece, each, Cost(rng.uniform(-0.8, 0.2), rng.uniform(0, 1), -3000))
        for piece in range(PIECES)
        for each in ALTERNATIVES[1:]
        for recipe in (0, 32)
    ]
    links = [Link(a, b, *sorted(rng.uniform(0, 0.4, 2))) for a, b in itertools.combinations(range(PIECES), 2)]
    return Costs(pieces, sites, links)


def brute_force(costs, max_squared_error, max_size):
    best = math.inf
    for taken in itertools.product(
        *([o for o in costs.pieces if o.piece == piece] for piece in range(PIECES))
    ):
        links = sum(k.between(taken[k.source].alternative, taken[k.sink].alternative) for k in costs.links)
        open_sites = [
            [s for s in costs.sites if (s.piece, s.alternative) == (o.piece, o.alternative)] for o in taken
        ]
        for used in itertools.product(*([None, *each] for each in open_sites)):
            parts = [option.cost for option in (*taken, *used) if option]
            if (
                sum(c.squared_error for c in parts) <= max_squared_error
                and sum(c.size for c in parts) <= max_size
            ):
                best = min(best, links + sum(c.seconds for c in parts))
    return best


@pytest.mark.parametrize("seed", range(25))
def test_the_solver_finds_what_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    costs, limits = random_costs(rng), (rng.uniform(0, 2), rng.choice([math.inf, 9500, 6500]))
    solution, best = solve(costs, *limits), brute_force(costs, *limits)
    assert (solution.cost.seconds if solution else math.inf) == pytest.approx(best, rel=2e-3)


def test_no_room_for_error_gives_an_exact_placement():
    assert solve(random_costs(np.random.default_rng(0)), 0).placement.is_exact


def test_forbidden_boundaries_give_one_stage():
    costs = random_costs(np.random.default_rng(1))
    costs.links = [Link(link.source, link.sink, math.inf, math.inf) for link in costs.links]
    assert len(set(solve(costs, 1).placement.pieces)) == 1
