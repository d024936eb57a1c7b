"""The scoreboard as Markdown."""

from benchmarks import machine
from benchmarks.corpus import HELD_OUT, TFLITE
from benchmarks.scoreboard.contest import Outcome
from benchmarks.scoreboard.scores import Result, Row, geometric_mean

CLASSES = {"best": "Score", "plain": "Against plain engines", "float32": "Against float32"}


def scores(rows: list[Row]) -> str:
    header = ["Model", "Budget", "Plan, ms (error)", "Best peer", "Peer, ms (error)", *CLASSES.values()]
    lines = []
    for row in rows:
        best = row.rivals["best"]
        lines.append(
            [row.model, row.budget, result(row.plan), best.name if best else "none", result(best)]
            + [ratio(row.ratio(name)) for name in CLASSES]
            + [tune_time(row.tune_seconds, row.tune_cached)]
            + ["-" if row.tune_peak_mb is None else f"{row.tune_peak_mb:.0f}"]
        )
    return table([*header, "Tune, s", "Tune, MB"], lines)


def means(rows: list[Row]) -> str:
    """The lossy budgets together come first: they are the headline. Other models count apart."""
    held_out = [row for row in rows if row.model in HELD_OUT]
    tflite = [row for row in rows if row.model in TFLITE]
    lines = _means([row for row in rows if row not in held_out + tflite], "")
    lines += _means(tflite, ", TFLite") + _means(held_out, ", held out")
    return table(["Geometric mean at", *CLASSES.values(), "Worst score"], lines)


def _means(rows: list[Row], suffix: str) -> list[list[str]]:
    budgets = list(dict.fromkeys(row.budget for row in rows))
    lossy = [budget for budget in budgets if budget != "exact"]
    groups = ([lossy] if len(lossy) > 1 else []) + [[budget] for budget in budgets]
    lines = []
    for group in groups:
        members = [row for row in rows if row.budget in group]
        worst = min((row for row in members if row.ratio() is not None), key=Row.ratio, default=None)
        lines.append(
            [" and ".join(group) + suffix]
            + [ratio(geometric_mean(row.ratio(name) for row in members)) for name in CLASSES]
            + [f"{worst.model} at {worst.budget}, {ratio(worst.ratio())}" if worst else "-"]
        )
    return lines


def peers(outcomes: list[Outcome]) -> str:
    columns = [{peer.name: peer for peer in outcome.peers} for outcome in outcomes]
    names = dict.fromkeys(name for column in columns for name in column)
    lines = [[name, *(result(column.get(name)) for column in columns)] for name in names]
    return table(["Peer, ms (error)", *(outcome.model for outcome in outcomes)], lines)


def footer(outcomes: list[Outcome], threads: int) -> str:
    failures = [
        f"- {outcome.model}, {name}: {cause[:200]}"
        for outcome in outcomes
        for name, cause in outcome.failures.items()
    ]
    failed = "\n".join(["Failed:\n", *failures]) if failures else "Nothing failed to build or load."
    return f"{failed}\n\n{machine.caption(threads)}"


def result(measured: Result | None) -> str:
    return f"{measured.ms:.2f} ({measured.error:.3g})" if measured else "-"


def tune_time(seconds: float | None, cached: bool) -> str:
    return "-" if seconds is None else f"{seconds:.0f}{' (cached)' * cached}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *lines])
