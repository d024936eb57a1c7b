"""How far a model's outputs are from the original's, and how sure that figure is."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphfit.errors import InputError

# (original, candidate) -> a distance, for one floating-point output of one sample.
Distance = Callable[[np.ndarray, np.ndarray], float]

DEFAULT_METRIC = "relative-l2"
# What float rounding alone may cost on the default metric, by the model's narrowest float type.
ROUNDING = {"float64": 1e-4, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# The budget must hold on a fresh batch as small as this.
_FRESH_SAMPLES = 48


def relative_l2(original: np.ndarray, candidate: np.ndarray) -> float:
    gap, size = math.sqrt(np.square(candidate - original).sum()), math.sqrt(np.square(original).sum())
    return gap / size if size else (math.inf if gap else 0.0)


def cosine(original: np.ndarray, candidate: np.ndarray) -> float:
    """One minus the cosine of each row along the last axis, as a root mean square over rows."""
    original, candidate = np.atleast_1d(original, candidate)
    sizes = np.linalg.norm(original, axis=-1) * np.linalg.norm(candidate, axis=-1)
    equal = (original == candidate).all(axis=-1)
    cosines = np.divide((original * candidate).sum(axis=-1), sizes, np.array(equal, float), where=sizes > 0)
    return math.sqrt(np.square(1 - cosines).mean())


def top1(original: np.ndarray, candidate: np.ndarray) -> float:
    """The share of rows whose largest element along the last axis moved."""
    original, candidate = np.atleast_1d(original, candidate)
    return float((original.argmax(axis=-1) != candidate.argmax(axis=-1)).mean())


def max_abs(original: np.ndarray, candidate: np.ndarray) -> float:
    return float(np.abs(candidate - original).max())


METRICS: dict[str, Distance] = {DEFAULT_METRIC: relative_l2, "cosine": cosine, "top1": top1, "max-abs": max_abs}


def find_metric(metric: str | Distance) -> Distance:
    if callable(metric):
        return metric
    if metric.lower() not in METRICS:
        raise InputError(f"There is no metric named {metric!r}. Known metrics: {', '.join(METRICS)}.")
    return METRICS[metric.lower()]


def output_error(original: Any, candidate: Any, distance: Distance = relative_l2) -> float:
    """The error of one output on one sample. A changed shape, or a new NaN or Inf, is an infinite error."""
    if original is None or candidate is None:
        return 0.0 if original is candidate else math.inf
    if isinstance(original, dict):
        if not isinstance(candidate, dict) or original.keys() != candidate.keys():
            return math.inf
        return output_error(np.array([*original.values()]), np.array([candidate[k] for k in original]), distance)
    if isinstance(original, list):
        if not isinstance(candidate, list) or len(original) != len(candidate):
            return math.inf
        return max((output_error(*pair, distance) for pair in zip(original, candidate, strict=True)), default=0.0)
    original, candidate = np.asarray(original), np.asarray(candidate)
    if original.shape != candidate.shape or original.dtype != candidate.dtype:
        return math.inf
    if original.size == 0:
        return 0.0
    if original.dtype.kind in "biuOSU":
        return float((original != candidate).mean())
    original, candidate = original.astype(np.float64), candidate.astype(np.float64)
    if not (np.isfinite(original).all() and np.isfinite(candidate).all()):
        special = ~(np.isfinite(original) & np.isfinite(candidate))
        if not np.array_equal(original[special], candidate[special], equal_nan=True):
            return math.inf
        original, candidate = np.where(special, 0, original), np.where(special, 0, candidate)
    error = float(distance(original, candidate))
    return math.inf if math.isnan(error) else error


def sample_errors(original: Sequence[Any], candidate: Sequence[Any], distance: Distance = relative_l2) -> list[float]:
    """The error of each output on one sample."""
    return [output_error(*pair, distance) for pair in zip(original, candidate, strict=True)]


def _power(distance: Distance) -> int:
    # A share of changed answers is averaged; a distance takes its root mean square.
    return 1 if distance is top1 else 2


def error_by_output(errors: Sequence[Sequence[float]], distance: Distance = relative_l2) -> np.ndarray:
    """`errors[sample][output]`, aggregated over samples."""
    power = _power(distance)
    return np.power(errors, power).mean(axis=0) ** (1 / power)


def overall_error(errors: Sequence[Sequence[float]], distance: Distance = relative_l2) -> float:
    """`errors[sample][output]`, aggregated over samples, for the worst output."""
    return float(error_by_output(errors, distance).max())


def error_bound(errors: Sequence[Sequence[float]], distance: Distance = relative_l2) -> float:
    """What `overall_error` may come to on fresh samples, judging by these.

    The margin is a one-sided 97.5% prediction interval for the mean square, plus room for one more sample
    like the worst. So it grows when samples are few, and when a few of them hold most of the error.
    """
    from scipy.special import stdtrit

    power = _power(distance)
    terms = np.power(errors, power)
    count = len(terms)
    if count < 2 or not np.isfinite(terms).all():
        return math.inf
    mean = terms.mean(axis=0)
    spread = terms.std(axis=0, ddof=1) * math.sqrt(1 / count + 1 / _FRESH_SAMPLES)
    # An answer that no sample changed can still change on the next.
    worst = 1.0 if distance is top1 else terms.max(axis=0)
    bound = mean + stdtrit(count - 1, 0.975) * spread + (worst - mean) / count
    return float(bound.max() ** (1 / power))
