import math

import pytest

from benchmarks.scoreboard import markdown
from benchmarks.scoreboard.scores import Result, Row, geometric_mean, rivals, shortlist

PEERS = [
    Result("float32", 12, 1e-6, plain=True, float32=True),
    Result("slow float32", 20, 1e-6, plain=True, float32=True),
    Result("bfloat16", 8, 0.01, plain=True),
    Result("dynamic", 4, 0.04),
    Result("close to dynamic", 5, 0.03),
    Result("far from dynamic", 6, 0.03),
    Result("static", 1, 0.3),
]


def row(budget, plan):
    return Row("model", budget, plan, rivals(PEERS, budget))


@pytest.mark.parametrize(
    ("budget", "ratios"), [("exact", [6, 6, 6]), ("0.02", [4, 4, 6]), ("0.05", [2, 4, 6])]
)
def test_a_plan_races_the_fastest_peer_within_its_budget(budget, ratios):
    scored = row(budget, Result("plan", 2, 1e-5))
    assert [scored.ratio(name) for name in ("best", "plain", "float32")] == ratios


@pytest.mark.parametrize("plan", [None, Result("plan", 1, 0.0201), Result("plan", 1, math.nan)])
def test_a_missing_plan_or_a_broken_budget_scores_zero(plan):
    assert row("0.02", plan).ratio() == 0


def test_the_shortlist_keeps_whoever_could_win_a_class():
    assert shortlist(PEERS, ["0.05"]) == {"dynamic", "close to dynamic", "bfloat16", "float32"}
    assert shortlist(PEERS, ["exact"]) == {"float32"}


def test_one_broken_plan_zeroes_the_mean():
    assert geometric_mean([2, 8]) == 4
    assert geometric_mean([2, 8, 0]) == 0


def test_held_out_models_stay_out_of_the_headline():
    rows = [
        Row(model, "0.05", Result("plan", ms, 0), rivals(PEERS, "0.05"))
        for model, ms in [("vit", 2), ("e5", 1)]
    ]
    headline, held_out = markdown.means(rows).splitlines()[2:]
    assert headline.startswith("| 0.05 | 2.00x")
    assert held_out.startswith("| 0.05, held out | 4.00x")
