"""The scoreboard as Markdown."""

from benchmarks.scoreboard.contest import Outcome
from benchmarks.scoreboard.scores import Result, Row, geometric_mean

CLASSES = {"best": "Score", "plain": "Against plain engines", "float32": "Against float32"}


def scores(rows: list[Row]) -> str:
    header = ["Model", "Budget", "Plan, ms (error)", "Best peer", "Peer, ms (error)", *CLASSES.values()]
    lines = []
    for row in rows:
        best = row.rivals["best"]
        lines.append(
            [row.model, row.budget, _result(row.plan), best.name if best else "none", _result(best)]
            + [_ratio(row.ratio(name)) for name in CLASSES]
            + ["-" if cost is None else f"{cost:.0f}" for cost in (row.tune_seconds, row.tune_peak_mb)]
        )
    return _table([*header, "Tune, s", "Tune, MB"], lines)


def means(rows: list[Row]) -> str:
    """The lossy budgets together come first: they are the headline."""
    budgets = list(dict.fromkeys(row.budget for row in rows))
    lossy = [budget for budget in budgets if budget != "exact"]
    groups = ([lossy] if len(lossy) > 1 else []) + [[budget] for budget in budgets]
    lines = []
    for group in groups:
        members = [row for row in rows if row.budget in group]
        worst = min((row for row in members if row.ratio() is not None), key=Row.ratio, default=None)
        lines.append(
            [" and ".join(group)]
            + [_ratio(geometric_mean(row.ratio(name) for row in members)) for name in CLASSES]
            + [f"{worst.model} at {worst.budget}, {_ratio(worst.ratio())}" if worst else "-"]
        )
    return _table(["Geometric mean at", *CLASSES.values(), "Worst score"], lines)


def peers(outcomes: list[Outcome]) -> str:
    columns = [{peer.name: peer for peer in outcome.peers} for outcome in outcomes]
    names = dict.fromkeys(name for column in columns for name in column)
    lines = [[name, *(_result(column.get(name)) for column in columns)] for name in names]
    return _table(["Peer, ms (error)", *(outcome.model for outcome in outcomes)], lines)


def footer(outcomes: list[Outcome], machine: dict[str, str], threads: int) -> str:
    failures = [
        f"- {outcome.model}, {name}: {cause[:200]}"
        for outcome in outcomes
        for name, cause in outcome.failures.items()
    ]
    versions = ", ".join(f"{name} {version}" for name, version in machine.items() if name != "cpu")
    failed = "\n".join(["Failed:\n", *failures]) if failures else "Nothing failed to build or load."
    return f"{failed}\n\n{machine['cpu']}, {threads} threads; {versions}."


def _result(result: Result | None) -> str:
    return f"{result.ms:.2f} ({result.error:.3g})" if result else "-"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])
