"""The facts of a placement by estimated costs, as `plan.json` stores them, and their wording."""

import msgspec

from graphfit.measure.budget import Verdict
from graphfit.report.summary import spell_error, spell_time
from graphfit.report.text import Table


class Part(msgspec.Struct):
    """A stage."""

    target: str
    precisions: list[str]
    first_node: str
    last_node: str
    ops: int
    cost: float  # Of its ops alone.


class Boundary(msgspec.Struct):
    """Why `stage` does not run with the one before it: `target` does not take `node`."""

    stage: int  # Counted from 1.
    node: str
    op: str
    target: str
    reason: str
    saving: float | None  # That of the obstacle with this reason. None where only costs or memory decide.


class Obstacle(msgspec.Struct):
    """The ops that a target refuses for one reason, and what supporting them all would save."""

    target: str
    reason: str
    op: str
    ops: int
    first_node: str
    saving: float
    is_lower_bound: bool  # There was no time to place the model again.


class Summary(msgspec.Struct):
    """All costs are estimates, in `unit`."""

    model: str
    unit: str
    cost_sources: dict[str, str]
    cost: float
    compute: float
    transfer_and_conversion: float
    launch: float
    bound: float  # No placement within the limits costs less.
    gap: float
    cost_on_cpu: float | None
    stages: list[Part]
    boundaries: list[Boundary]
    obstacles: list[Obstacle]
    rewrites: dict[str, int]
    check: str  # How an exact placement was checked.
    verdict: Verdict | None  # The measured error of one that is not exact.
    notes: list[str]


def _is_time(unit: str) -> bool:
    from graphfit.targets.described.schema import MICROSECONDS  # Slow, and a tuned plan needs none of it.

    return unit == MICROSECONDS


def spell_cost(cost: float, unit: str) -> str:
    return spell_time(cost / 1e6) if _is_time(unit) else f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}"


def _with_unit(cost: float, unit: str) -> str:
    return spell_cost(cost, unit) + f" {unit} units" * (not _is_time(unit))


def headline(summary: Summary) -> str:
    count, cost = len(summary.stages), _with_unit(summary.cost, summary.unit)
    text = f"{summary.model}: an estimated {cost} in {count} stage{'s' * (count != 1)}"
    if summary.cost_on_cpu is not None and summary.cost:
        on_cpu = spell_cost(summary.cost_on_cpu, summary.unit)
        text += f", against {on_cpu} on the CPU alone ({summary.cost_on_cpu / summary.cost:.2f}x)"
    return text + "."


def findings(summary: Summary) -> list[str]:
    terms = summary.compute, summary.transfer_and_conversion, summary.launch
    compute, edges, launch = (spell_cost(each, summary.unit) for each in terms)
    proof = (
        f"The best placement is at most {summary.gap:.2%} cheaper"
        if summary.gap > 1e-6
        else f"No {'' if summary.verdict else 'exact '}placement is cheaper"
    )
    proof += " at this estimated error" * bool(summary.verdict)
    sources = ", ".join(f"{name}: {source}" for name, source in summary.cost_sources.items())
    lines = [f"Estimated compute {compute}, transfer and conversion {edges}, launch {launch}. {proof}."]
    if summary.rewrites:
        lines.append(f"Rewrites: {', '.join(f'{name} on {n}' for name, n in summary.rewrites.items())}.")
    if verdict := summary.verdict:
        error = f"Error {spell_error(verdict.error)} on {verdict.samples} confirming samples"
        lines.append(f"{error}, in simulation. The budget is {verdict.limit:g}.")
    lines += [summary.check] * bool(summary.check)
    lines.append(
        f"Nothing was timed. The costs are described ({sources}), and the plan is simulated on the CPU."
    )
    return lines + summary.notes


def tables(summary: Summary) -> dict[str, Table]:
    """By heading, those that have rows."""
    unit = summary.unit
    stages = [
        [
            str(n),
            p.target,
            ", ".join(p.precisions),
            f"{p.ops}: {p.first_node} to {p.last_node}",
            spell_cost(p.cost, unit),
        ]
        for n, p in enumerate(summary.stages, 1)
    ]
    boundaries = [
        [
            str(b.stage),
            f"{b.node} ({b.op})",
            f"{b.target}: {b.reason}",
            "-" if b.saving is None else spell_cost(b.saving, unit),
        ]
        for b in summary.boundaries
    ]
    obstacles = [
        [
            o.target,
            o.reason,
            f"{o.ops}, from {o.first_node}",
            "at least " * o.is_lower_bound + spell_cost(o.saving, unit),
        ]
        for o in summary.obstacles
    ]
    found = {
        "What runs where": (["Stage", "Target", "Types", "Ops", "Estimated compute"], stages),
        "Why it is cut there": (["Before stage", "Caused by", "Reason", "Estimated saving"], boundaries),
        "What more support would save": (["Target", "Refuses", "Ops", "Estimated saving"], obstacles),
    }
    return {heading: table for heading, table in found.items() if table[1]}
