"""Whether a candidate keeps the user's error budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import msgspec
import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError
from graphfit.measure import error
from graphfit.measure.error import Distance
from graphfit.plan.schema import Budget, Port

AGGREGATES = ("rms", "p99", "worst")
CUSTOM_METRIC = "custom"
EVERY_OUTPUT = "*"

MaxError = float | Mapping[str, float]
SampleErrors = list[np.ndarray]  # For each output, the errors of its rows.


class Verdict(msgspec.Struct, frozen=True):
    """Of the output that comes closest to its budget."""

    output: str
    error: float  # Measured on the samples.
    bound: float  # Estimated: what fresh samples may show.
    limit: float
    share_beyond: float  # Of rows, or of samples where the metric has no rows.
    samples: int

    @property
    def load(self) -> float:
        """The share of the budget that is used. Up to 1 passes."""
        return self.bound / self.limit


def make_budget(
    max_error: MaxError, metric: str | Distance, aggregate: str, outputs: Sequence[str], rounding: float
) -> Budget:
    """The user's wishes, checked. Outputs that a mapping leaves out may differ by `rounding` only."""
    limits = dict(max_error) if isinstance(max_error, Mapping) else {EVERY_OUTPUT: max_error}
    for name, limit in limits.items():
        if not isinstance(limit, Real) or isinstance(limit, bool) or not 0 < float(limit) < math.inf:
            raise InputError(f"The error budget must be a positive number, such as 0.02, not {limit!r}.")
        if name != EVERY_OUTPUT and name not in outputs:
            raise InputError(
                f"There is a budget for {name!r}, but the outputs are {', '.join(map(repr, outputs))}."
            )
    if aggregate.lower() not in AGGREGATES:
        raise InputError(f"There is no aggregate named {aggregate!r}. Use one of {', '.join(AGGREGATES)}.")
    if error.find_metric(metric) is error.top1 and aggregate.lower() != "rms":
        raise InputError("The metric top1 is a share of all rows, so it takes no aggregate. Leave that out.")
    name = metric.lower() if isinstance(metric, str) else CUSTOM_METRIC
    general = float(limits.pop(EVERY_OUTPUT, rounding))
    return Budget(
        name, general, aggregate.lower(), {output: float(limit) for output, limit in limits.items()}
    )


def _tail_bound(rows: np.ndarray, chance: float) -> float:
    """The error that a fresh row exceeds with this chance, from a power law through the largest ones."""
    ordered = np.sort(rows)[::-1]
    count = min(max(3, round(math.sqrt(len(rows)))), int(np.count_nonzero(rows)) - 1)
    if count < 1:
        return 4 * float(ordered[0])
    steepness = np.log(ordered[:count] / ordered[count]).mean() * (1 + 1 / math.sqrt(count))
    return float(ordered[count] * (count / len(rows) / chance) ** steepness)


@dataclass(frozen=True)
class Judge:
    budget: Budget
    outputs: Sequence[str]
    distance: Distance
    # Blanks the parts of a sample's outputs that the user has no interest in.
    of_interest: Callable[[Feed, list[Any]], list[Any]] = lambda feed, outputs: outputs

    @property
    def limits(self) -> list[float]:
        return [self.budget.outputs.get(name, self.budget.max_error) for name in self.outputs]

    def dequantizing(self, ports: Sequence[Port]) -> "Judge":
        """A judge that compares quantized outputs as the real numbers that they stand for."""
        grids = [port.quantization for port in ports]

        def real(feed: Feed, outputs: list[Any]) -> list[Any]:
            pairs = zip(outputs, grids, strict=True)
            return self.of_interest(feed, [(y.astype(float) - q[1]) * q[0] if q else y for y, q in pairs])

        return replace(self, of_interest=real) if any(grids) else self

    def compare(self, feed: Feed, original: list[Any], candidate: list[Any]) -> SampleErrors:
        pairs = zip(self.of_interest(feed, original), self.of_interest(feed, candidate), strict=True)
        return [self._row_errors(*pair) for pair in pairs]

    def _row_errors(self, original: Any, candidate: Any) -> np.ndarray:
        errors = error.row_errors(original, candidate, self.distance)
        if self.budget.mask is None or not isinstance(original, np.ndarray) or len(errors) == 1:
            return errors
        # Blanked rows have no error, and would water down that of the others.
        kept = original.any(axis=-1).reshape(-1)
        return errors[kept | (errors > 0)] if kept.shape == errors.shape and kept.any() else errors

    def smooth_error(self, feed: Feed, original: list[Any], candidate: list[Any]) -> float:
        """The default metric, in which small errors add in squares. Outputs with more room count for less."""
        pairs = zip(self.of_interest(feed, original), self.of_interest(feed, candidate), strict=True)
        errors = [min(error.output_error(*pair), 10) for pair in pairs]
        return float(np.max(np.divide(errors, self.limits))) * min(self.limits)

    def verdict(self, errors: Sequence[SampleErrors], margin: bool = True) -> Verdict:
        """Without `margin` the bound is the measured error itself."""
        verdicts = [
            self._verdict(name, limit, [sample[index] for sample in errors], margin)
            for index, (name, limit) in enumerate(zip(self.outputs, self.limits, strict=True))
        ]
        return max(verdicts, key=lambda verdict: verdict.load)

    def worst_verdict(
        self, errors: Mapping[int, SampleErrors], groups: Sequence[Sequence[int]], margin: bool = True
    ) -> Verdict:
        """Of all samples together, or of the group of them that comes off worst."""
        grouped = [[errors[sample] for sample in errors if sample in group] for group in map(set, groups)]
        # A handful of samples gives no useful margin, but must still keep the budget.
        verdicts = [self.verdict(group, margin and len(group) >= 4) for group in grouped if group]
        return max([self.verdict([*errors.values()], margin), *verdicts], key=lambda each: each.load)

    def _verdict(self, output: str, limit: float, samples: list[np.ndarray], margin: bool) -> Verdict:
        rows = np.concatenate(samples)
        if np.isinf(rows).any():  # A changed shape or a new NaN is no outlier that a percentile may skip.
            measured = bound = math.inf
        elif self.budget.aggregate == "rms":
            by_sample = [[error.typical(sample, self.distance)] for sample in samples]
            measured = error.overall_error(by_sample, self.distance)
            bound = error.error_bound(by_sample, self.distance)
        elif self.budget.aggregate == "p99":
            measured = float(np.percentile(rows, 99, method="higher"))
            bound = _tail_bound(rows, 0.0025)
        else:
            measured = float(rows.max())
            bound = _tail_bound(rows, 0.05 / max(error.FRESH_SAMPLES, len(rows)))
        bound = max(bound, measured) if margin else measured
        return Verdict(output, measured, bound, limit, float((rows > limit).mean()), len(samples))
