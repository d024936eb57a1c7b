"""From times and errors to scores."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

EXACT_ERROR = 1e-4
SHORTLIST_MARGIN = 1.3


@dataclass(frozen=True)
class Result:
    """A plan's or a peer's time for a call, and its error on the fresh samples."""

    name: str
    ms: float
    error: float
    plain: bool = False
    float32: bool = False


@dataclass(frozen=True)
class Row:
    """One model at one budget. A rival is None where no peer of its class meets the budget."""

    model: str
    budget: str
    plan: Result | None
    rivals: dict[str, Result | None]
    tune_seconds: float | None = None
    tune_peak_mb: float | None = None
    tune_cached: bool = False

    def ratio(self, rival_class: str = "best") -> float | None:
        """How many times as fast the plan is as that rival; 0 if it is missing or breaks its budget."""
        if self.plan is None or not self.plan.error <= max_error(self.budget):
            return 0.0
        rival = self.rivals[rival_class]
        return rival.ms / self.plan.ms if rival else None


def max_error(budget: str) -> float:
    return EXACT_ERROR if budget == "exact" else float(budget)


def rivals(peers: list[Result], budget: str) -> dict[str, Result | None]:
    """The fastest peer of each class."""
    return {
        name: min(members, key=lambda peer: peer.ms, default=None)
        for name, members in _classes(peers, budget).items()
    }


def shortlist(peers: list[Result], budgets: list[str]) -> set[str]:
    """The peers that, by rough times, could be the fastest of a class at one of the budgets."""
    return {
        peer.name
        for budget in budgets
        for members in _classes(peers, budget).values()
        for peer in members
        if peer.ms <= SHORTLIST_MARGIN * min(member.ms for member in members)
    }


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    """One broken plan makes it 0."""
    known = [ratio for ratio in ratios if ratio is not None]
    return math.prod(known) ** (1 / len(known)) if known else None


def _classes(peers: list[Result], budget: str) -> dict[str, list[Result]]:
    within = [peer for peer in peers if peer.error <= max_error(budget)]
    return {
        "best": within,
        "plain": [peer for peer in within if peer.plain],
        "float32": [peer for peer in peers if peer.float32],
    }
