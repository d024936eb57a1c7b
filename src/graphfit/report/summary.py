"""The facts of a search, as `plan.json` stores them, and their wording."""

import msgspec

from graphfit.measure.budget import Verdict
from graphfit.plan.schema import Budget
from graphfit.report.text import Table


class Baseline(msgspec.Struct):
    """The user's model, unchanged, on one engine at one precision."""

    name: str
    seconds: float | None = None
    error: float | None = None
    within_budget: bool = False
    failure: str | None = None


class Part(msgspec.Struct):
    """A stage of the plan."""

    target: str
    precision: str
    first_node: str
    last_node: str
    nodes: int
    layers: int
    int8_layers: int
    boundary: str | None = None  # Why it does not run with the stage before it, where a target forces that.


class Attempt(msgspec.Struct):
    name: str
    seconds: float | None
    error: float | None
    outcome: str


class Summary(msgspec.Struct):
    model: str
    cpu: str
    threads: int
    objective: str
    budget: Budget
    exact: bool  # No budget was given.
    seconds: float
    interval: tuple[float, float]
    verdict: Verdict
    baselines: list[Baseline]  # The first is what the user starts from.
    parts: list[Part]
    int8_share: float  # Of the multiply-adds.
    attempts: list[Attempt]
    estimated_curve: list[tuple[float, float]]  # (error on the default metric, seconds), from the solver.
    notes: list[str]
    size: int
    search_seconds: float
    todays: Baseline | None = None  # The model that the user runs today, where that is another one.

    @property
    def best_baseline(self) -> Baseline | None:
        usable = [each for each in self.baselines if each.within_budget and each.seconds]
        return min(usable, key=lambda each: each.seconds or 0, default=None)


def spell_time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def spell_span(first: str, last: str) -> str:
    """TensorFlow's converter names a fused op after all its parts, with semicolons between them."""
    return " to ".join(name.partition(";")[0] for name in (first, last))


def spell_error(error: float | None) -> str:
    return "-" if error is None else f"{error:.3g}"


def headline(summary: Summary) -> str:
    before, best = summary.baselines[0], summary.best_baseline
    text = f"{summary.model}: {spell_time(summary.seconds)} a call"
    if before.seconds:
        text += (
            f", from {spell_time(before.seconds)} on {before.name} ({before.seconds / summary.seconds:.2f}x)"
        )
    if best and best.seconds and best is not before:
        text += f"; {best.seconds / summary.seconds:.2f}x the best single engine within the budget"
    if (todays := summary.todays) and todays.seconds:
        text += f"; {todays.seconds / summary.seconds:.2f}x {todays.name}"
    return text + "."


def measured_error(verdict: Verdict, budget: Budget, samples: str) -> str:
    error = f"{spell_error(verdict.error)} ({budget.metric}, {budget.aggregate})"
    return f"Error {error} on {verdict.samples} {samples}"


def findings(summary: Summary) -> list[str]:
    verdict = summary.verdict
    if summary.exact:
        measured = measured_error(verdict, summary.budget, "feeds")
        lines = [f"{measured}. The plan is exact: at most {verdict.limit:g}."]
    else:
        measured = measured_error(verdict, summary.budget, "samples that the search did not use")
        unit = "rows" if summary.budget.metric in ("cosine", "top1") else "them"
        beyond = f"{verdict.share_beyond:.0%} of {unit} are beyond it"
        lines = [f"{measured}. The budget is {verdict.limit:g}, and {beyond}."]
    if summary.int8_share:
        lines.append(f"{summary.int8_share:.0%} of the multiply-adds are in int8 layers.")
    low, high = map(spell_time, summary.interval)
    threads = f"{summary.threads} thread{'s' * (summary.threads != 1)}"
    lines.append(
        f"Timed for {summary.objective} on {summary.cpu} with {threads} (90% interval: {low} to {high}). "
        f"The search took {summary.search_seconds:.0f} s, and the plan is {summary.size / 1e6:.1f} MB."
    )
    return lines + summary.notes


def _standing(baseline: Baseline, limit: float) -> str:
    if baseline.failure or baseline.error is None:
        return f"failed: {baseline.failure}" if baseline.failure else "not checked"
    if baseline.within_budget:
        return "yes"
    return "not with a safe margin" if baseline.error <= limit else "no"


def comparison_table(summary: Summary) -> Table:
    def row(name: str, seconds: float | None, error: float | None, status: str) -> list[str]:
        speed = f"{seconds / summary.seconds:.2f}x" if seconds else "-"
        return [name, spell_time(seconds), speed, spell_error(error), status]

    rows = [row("plan", summary.seconds, summary.verdict.error, "yes")]
    for each in filter(None, [summary.todays, *summary.baselines]):
        rows.append(row(each.name, each.seconds, each.error, _standing(each, summary.verdict.limit)))
    return ["Runner", "Time", "Plan's gain", "Error", "Within budget"], rows


def parts_table(summary: Summary) -> Table:
    rows = []
    for index, part in enumerate(summary.parts, 1):
        precision = part.precision
        if part.int8_layers:
            precision = f"int8 in {part.int8_layers} of {part.layers} layers, else {precision}"
        nodes = f"{part.nodes}: {spell_span(part.first_node, part.last_node)}"
        rows.append(
            [str(index), part.target, precision, nodes + (f" ({part.boundary})" if part.boundary else "")]
        )
    return ["Stage", "Target", "Precision", "Nodes"], rows


def curve_table(summary: Summary) -> Table:
    """Time against error: the measured candidates that no other beats in both, and the solver's estimates."""
    measured = sorted(
        (each.error, each.seconds) for each in summary.attempts if each.error is not None and each.seconds
    )
    front = [
        point
        for index, point in enumerate(measured)
        if all(point[1] < other[1] for other in measured[:index])
    ]
    rows = [
        [spell_error(error), spell_time(seconds), f"measured, {summary.budget.metric}"]
        for error, seconds in front
    ]
    rows += [
        [spell_error(error), spell_time(seconds), "estimated, relative-l2, without margin"]
        for error, seconds in summary.estimated_curve
    ]
    return ["Error", "Time", "Source"], rows
