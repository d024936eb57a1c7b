"""Where the chart of time against error puts its points, ticks and labels."""

import math
from typing import NamedTuple

from graphfit.measure.error import DEFAULT_METRIC
from graphfit.report.summary import Summary, spell_error, spell_time

WIDTH, HEIGHT = 960, 380
LEFT, RIGHT, TOP, BOTTOM = 76, WIDTH - 24, 28, HEIGHT - 46
_LINEAR_RANGE = 8  # Times that differ by more get a logarithmic axis.
_LETTER, _LINE = 6.4, 16  # The room that a label takes.


class Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float
    ticks: list[float]

    def __call__(self, value: float) -> float:
        """A value beyond an end lies on it. An axis that does not start at zero is logarithmic."""
        value = min(max(value, self.low), self.high)
        share = math.log(value / self.low, self.high / self.low) if self.low else value / self.high
        return round(self.start + share * (self.end - self.start), 1)


class Point(NamedTuple):
    x: float
    y: float
    role: str  # "plan", "baseline" or "candidate".
    text: str


class Label(NamedTuple):
    x: float
    y: float
    text: str


class Chart(NamedTuple):
    errors: list[tuple[float, str]]  # Ticks.
    times: list[tuple[float, str]]
    budget: float
    points: list[Point]
    labels: list[Label]
    curve: list[tuple[float, float]]  # The solver's estimates.
    unplotted: int


def _logarithmic(low: float, high: float, start: float, end: float) -> Axis:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = [factor * 10.0**power for power in powers for factor in ((1,) if len(powers) > 4 else (1, 2, 5))]
    first = max((step for step in steps if step <= low), default=steps[0])
    last = min((step for step in steps if step >= high), default=steps[-1])
    ticks = [step for step in steps if first <= step <= last]
    return Axis(ticks[0], ticks[-1], start, end, ticks)


def _time_axis(times: list[float]) -> Axis:
    if max(times) > _LINEAR_RANGE * min(times):
        return _logarithmic(min(times), max(times), BOTTOM, TOP)
    power = 10.0 ** math.floor(math.log10(max(times) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if max(times) <= 5.5 * power * factor)
    ticks = [step * index for index in range(math.ceil(1.02 * max(times) / step) + 1)]
    return Axis(0, ticks[-1], BOTTOM, TOP, ticks)


def _label(point: Point, text: str, taken: list[Label]) -> Label:
    """Beside its point, and moved down until it is clear of the others. Little beats the plan on its left."""
    width, y = _LETTER * len(text), point.y
    is_left = point.x + 12 + width > RIGHT or (point.role == "plan" and point.x - 12 - width > LEFT)
    x = point.x - 12 - width if is_left else point.x + 12
    for other in sorted(taken, key=lambda each: each.y):
        if other.x - width < x < other.x + _LETTER * len(other.text) and abs(other.y - y) < _LINE:
            y = other.y + _LINE
    return Label(round(x, 1), y, text)


def chart_of(summary: Summary) -> Chart | None:
    """None if nothing was timed, or no axis could hold the figures."""
    others = [each for each in summary.attempts if each.outcome != "chosen"]
    baselines = {(each.seconds, each.error) for each in summary.baselines}
    runners = [
        *(("candidate", f"{a.name}: {a.outcome}", a.seconds, a.error) for a in others),
        *(("baseline", b.name, b.seconds, b.error) for b in [summary.todays, *summary.baselines] if b),
        ("plan", "This plan", summary.seconds, summary.verdict.error),
    ]
    runners = [each for each in runners if each[0] != "candidate" or each[2:] not in baselines]
    known = [(role, name, t, e) for role, name, t, e in runners if t and 0 < t < 1e9 and e is not None]
    limit = summary.verdict.limit
    if not known or not 1e-30 < limit < 1e30:
        return None
    worst = min(max(error for *_, error in known), 100 * limit)
    x = _logarithmic(limit / (1e4 if summary.exact else 100), max(worst, 1.5 * limit), LEFT + 24, RIGHT)
    estimates = summary.estimated_curve if summary.budget.metric == DEFAULT_METRIC else []
    y = _time_axis(
        [seconds for _, _, seconds, _ in known] + [time for _, time in estimates if 0 < time < 1e9]
    )
    points = [
        Point(x(error), y(seconds), role, f"{spell_time(seconds)}, error {spell_error(error)}. {name}")
        for role, name, seconds, error in known
    ]
    labels: list[Label] = []
    for point, (role, name, *_) in sorted(zip(points, known, strict=True), key=lambda pair: pair[0].y):
        if role != "candidate":
            labels.append(_label(point, name, labels))
    return Chart(
        [(x(tick), "≤ " * (tick == x.low) + f"{tick:g}") for tick in x.ticks],
        [(y(tick), spell_time(tick) if tick else "0") for tick in y.ticks],
        x(limit),
        points,
        labels,
        [(x(error), y(seconds)) for error, seconds in sorted(estimates)],
        len(runners) - len(known),
    )
