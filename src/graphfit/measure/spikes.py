"""What other candidates say about errors so rare that this one may just have missed them.

Some models break a tie deep inside. Any noise then flips an answer now and then, at a rate that follows the
noise, and with an error that does not. Less noise gives clean samples long before it gives a safe plan.
"""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from graphfit.measure.error import FRESH_SAMPLES

_SPIKE = 20  # Times the median error.
_LEAST_SAMPLES = 16
_NOISIER_RUNS = 400  # Far noisier candidates are left out, since they fail for other reasons too.
_RISK = 0.05  # Of a spike among the fresh samples.


def _noise(errors: Mapping[int, float]) -> float:
    return float(np.median([*errors.values()]))


def spike_load(
    own: Mapping[int, float],
    others: Iterable[Mapping[int, float]],
    limit: float,
    is_spared: Callable[[int], bool] = lambda sample: False,
) -> float:
    """The chance of an error that breaks `limit` all by itself, over the chance that is allowed.

    Errors are by sample. The candidate may run some exactly, and spikes on those do not count.
    """
    own_noise, fatal = _noise(own), limit * math.sqrt(FRESH_SAMPLES)
    # Candidates that differ only in their speed count once.
    by_noise = {_noise(errors): errors for errors in others if len(errors) >= _LEAST_SAMPLES}
    spikes, exposure, noisier_runs = 0, 0.0, 0
    for noise, errors in sorted(by_noise.items()):
        if noise >= limit or noisier_runs >= _NOISIER_RUNS:
            break
        least = max(_SPIKE * noise, fatal)
        spikes += sum(least < error < math.inf and not is_spared(sample) for sample, error in errors.items())
        exposure += noise * len(errors)
        noisier_runs += len(errors) * (noise > own_noise)
    return FRESH_SAMPLES * spikes * own_noise / exposure / _RISK if exposure else 0.0
