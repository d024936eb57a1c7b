"""How far a model's outputs are from the original's, and how sure that figure is."""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from graphfit.errors import InputError

# (original, candidate) -> a distance, or one for each row, for one floating-point output of one sample.
Distance = Callable[[np.ndarray, np.ndarray], float | np.ndarray]

DEFAULT_METRIC = "relative-l2"
# What float rounding alone may cost on the default metric, by the model's narrowest float type.
ROUNDING = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The budget must hold on a fresh batch as small as this.
FRESH_SAMPLES = 48
# Samples next to each other often share a source, such as crops of one photo, and then count for less.
NEIGHBOURS = 4
_FLUSHED = 1e-37  # Engines flush float32 to zero somewhere below this.


def rounding_of(type_names: Container[str]) -> float:
    """What rounding may cost in a model that has these types, and never less than in float32."""
    return max(bound for name, bound in ROUNDING.items() if name in type_names or name == "float32")


def is_blank(output: Any) -> bool:
    """Whether it holds no finite number and no text, so that agreeing with it proves nothing."""
    if isinstance(output, list):
        return all(map(is_blank, output))
    if not isinstance(output, np.ndarray):
        return output is None
    return output.size == 0 or (output.dtype.kind == "f" and not np.isfinite(output).any())


def relative_l2(original: np.ndarray, candidate: np.ndarray) -> float:
    gap, size = math.sqrt(np.square(candidate - original).sum()), math.sqrt(np.square(original).sum())
    return gap / size if size else (math.inf if gap else 0.0)


def cosine(original: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """One minus the cosine, for each row along the last axis."""
    original, candidate = np.atleast_2d(original, candidate)
    sizes = np.linalg.norm(original, axis=-1) * np.linalg.norm(candidate, axis=-1)
    cosines = (original * candidate).sum(axis=-1) / np.where(sizes > 0, sizes, 1)
    return np.where((original == candidate).all(axis=-1), 0, 1 - cosines).clip(0)


def top1(original: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """1 for each row along the last axis whose largest element moved, else 0."""
    original, candidate = np.atleast_2d(original, candidate)
    if original.shape[-1] == 1:
        raise InputError(
            "An output has one element in each row, so the metric top1 would pass anything. Use another."
        )
    return original.argmax(axis=-1) != candidate.argmax(axis=-1)


def max_abs(original: np.ndarray, candidate: np.ndarray) -> float:
    return float(np.abs(candidate - original).max())


METRICS: dict[str, Distance] = {
    DEFAULT_METRIC: relative_l2,
    "cosine": cosine,
    "top1": top1,
    "max-abs": max_abs,
}


def find_metric(metric: str | Distance) -> Distance:
    if callable(metric):
        return metric
    if metric.lower() not in METRICS:
        raise InputError(f"There is no metric named {metric!r}. Known metrics: {', '.join(METRICS)}.")
    return METRICS[metric.lower()]


def _errors(original: Any, candidate: Any, distance: Distance) -> Any:
    if original is None or candidate is None:
        return 0.0 if original is candidate else math.inf
    if isinstance(original, dict):
        if not isinstance(candidate, dict) or original.keys() != candidate.keys():
            return math.inf
        return _errors(np.array([*original.values()]), np.array([candidate[k] for k in original]), distance)
    if isinstance(original, list):
        if not isinstance(candidate, list) or len(original) != len(candidate):
            return math.inf
        return max(
            (output_error(*pair, distance) for pair in zip(original, candidate, strict=True)), default=0
        )
    original, candidate = np.asarray(original), np.asarray(candidate)
    if original.shape != candidate.shape or original.dtype != candidate.dtype:
        return math.inf
    if original.size == 0:
        return 0.0
    if original.dtype.kind in "biuOSU":
        return (original != candidate).mean()
    if original.dtype == np.float32:
        with np.errstate(all="ignore"):
            candidate = np.where(np.abs(candidate - original) < _FLUSHED, original, candidate)
    original, candidate = original.astype(np.float64), candidate.astype(np.float64)
    if not (np.isfinite(original).all() and np.isfinite(candidate).all()):
        special = ~(np.isfinite(original) & np.isfinite(candidate))
        if not np.array_equal(original[special], candidate[special], equal_nan=True):
            return math.inf
        original, candidate = np.where(special, 0, original), np.where(special, 0, candidate)
    return distance(original, candidate)


def row_errors(original: Any, candidate: Any, distance: Distance = relative_l2) -> np.ndarray:
    """The errors of one output on one sample. A changed shape, or a new NaN or Inf, is an infinite error."""
    errors = np.abs(np.array(_errors(original, candidate, distance), np.float64)).reshape(-1)
    return np.where(np.isnan(errors), math.inf, errors)


def typical(errors: Any, distance: Distance = relative_l2) -> Any:
    """Along the first axis: the root mean square of distances, or the share of changed answers."""
    return np.mean(errors, axis=0) if distance is top1 else np.sqrt(np.mean(np.square(errors), axis=0))


def output_error(original: Any, candidate: Any, distance: Distance = relative_l2) -> float:
    return float(typical(row_errors(original, candidate, distance), distance))


def sample_errors(
    original: Sequence[Any], candidate: Sequence[Any], distance: Distance = relative_l2
) -> list[float]:
    """The error of each output on one sample."""
    return [output_error(*pair, distance) for pair in zip(original, candidate, strict=True)]


def overall_error(errors: Sequence[Sequence[float]], distance: Distance = relative_l2) -> float:
    """`errors[sample][output]`, aggregated over samples, for the worst output."""
    return float(typical(errors, distance).max())


def error_bound(errors: Any, distance: Distance = relative_l2) -> float:
    """What `overall_error` may come to on fresh samples, judging by these.

    This is a one-sided 97.5% prediction interval for the mean square, taken on its logarithm because errors
    lean to the right. So the margin grows when samples are few, and when a few hold most of the error.
    Under a heavy tail it holds less often, so an int8 plan must pass it on each part of the samples.
    """
    terms = np.array(errors) if distance is top1 else np.square(errors)
    count = len(terms)
    if count < 2 or not np.isfinite(terms).all():
        return math.inf
    mean, variance = terms.mean(axis=0), terms.var(axis=0, ddof=1)
    if count >= 4 * NEIGHBOURS:
        runs = terms[: count - count % NEIGHBOURS].reshape(-1, NEIGHBOURS, terms.shape[1]).mean(axis=1)
        variance = np.maximum(variance, NEIGHBOURS * runs.var(axis=0, ddof=1))
    student = 1.96 + 2.4 / (count - 1) + 4.6 / (count - 1) ** 2
    spread = student * np.sqrt(variance * (1 / count + 1 / FRESH_SAMPLES))
    if distance is top1:
        # An answer that no sample changed can still change on the next.
        return float((mean + spread + 1 / count).max())
    relative = spread / np.maximum(mean, 1e-300)
    # A handful of samples that miss the tail understate the variance along with the mean.
    return float(np.sqrt(mean * np.exp(relative + np.minimum(relative**2, 4 / count))).max())
