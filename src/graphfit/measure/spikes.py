"""What other candidates say about errors so rare that this one may just have missed them.

Some models break a tie deep inside. Any noise then flips an answer now and then, at a rate that follows the
noise, and with an error that does not. Less noise gives clean samples long before it gives a safe plan.

A sample that magnifies every candidate's noise is another matter. It shows in this one's own errors.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from graphfit.measure.error import FRESH_SAMPLES

_LEAST_SAMPLES = 16
_LEAST_RUNS = 3  # Of a sample, to tell how much it magnifies noise.
_USUAL = 0.33  # The quantile that stands for that. It is low, since some runs may have flipped.
_SPIKE = 2.5  # Times the excess over the usual error that nine runs in ten stay below.
_MAX_EXCESS = 4  # More than this comes from flips in over a tenth of the runs.
_RISK = 0.05  # Of a spike among the fresh samples.


def _noise(errors: Mapping[int, float]) -> float:
    return float(np.median([*errors.values()]))


def fatal_error(limit: float) -> float:
    """One sample's error that breaks `limit` all by itself."""
    return limit * math.sqrt(FRESH_SAMPLES)


def spike_load(
    own: Mapping[int, float],
    others: Iterable[Mapping[int, float]],
    limit: float,
    is_spared: Callable[[int], bool] = lambda sample: False,
) -> float:
    """The chance of a fatal error, over the chance that is allowed.

    Errors are by sample. The candidate may run some exactly, and spikes on those do not count.
    """
    # Candidates that differ only in their speed count once.
    by_noise = {_noise(errors): errors for errors in others if len(errors) >= _LEAST_SAMPLES}
    by_noise = {noise: errors for noise, errors in by_noise.items() if 0 < noise < math.inf}
    samples = sorted(set().union(*by_noise.values()))
    if not samples:
        return 0.0
    errors = np.array([[each.get(sample, np.nan) for sample in samples] for each in by_noise.values()])
    noise, is_run = np.array([*by_noise])[:, None], np.isfinite(errors)
    gains = [row[np.isfinite(row)] for row in (errors / noise).T]
    usual = noise * [max(1, np.quantile(each, _USUAL)) if len(each) >= _LEAST_RUNS else 1 for each in gains]
    # Only where a fatal error would be out of the ordinary does a run tell of flips, one way or the other.
    fatal = fatal_error(limit)
    excess = min(np.quantile((errors / usual)[is_run], 0.9), _MAX_EXCESS)
    is_telling = is_run & (_SPIKE * excess * usual < fatal)
    spiked = np.nonzero(is_telling & (errors > fatal))[1]
    spikes = sum(not is_spared(samples[index]) for index in spiked)
    return FRESH_SAMPLES * spikes * _noise(own) / float((noise * is_telling).sum()) / _RISK if spikes else 0.0
