"""What other candidates say about errors so rare that this one may just have missed them.

Some models break a tie deep inside. Any noise then flips an answer now and then, at a rate that follows the
noise, and with an error that does not. Less noise gives clean samples long before it gives a safe plan.
"""

import math
from collections.abc import Container, Iterable, Mapping

import numpy as np

from graphfit.measure.error import FRESH_SAMPLES

_SPIKE = 20  # Times the median error.
_LEAST_SAMPLES = 16
_RISK = 0.05  # Of a spike among the fresh samples.


def spike_load(
    own: Mapping[int, float], others: Iterable[Mapping[int, float]], limit: float, spared: Container[int] = ()
) -> float:
    """The chance of an error that breaks `limit` all by itself, over the chance that is allowed.

    Errors are by sample. The candidate runs the `spared` samples exactly, so spikes there do not count.
    """
    spikes, exposure = 0, 0.0
    for errors in others:
        noise = float(np.median([*errors.values()])) if len(errors) >= _LEAST_SAMPLES else math.inf
        if noise < limit:
            least = max(_SPIKE * noise, limit * math.sqrt(FRESH_SAMPLES))
            spikes += sum(
                least < error < math.inf for sample, error in errors.items() if sample not in spared
            )
            exposure += noise * len(errors)
    return FRESH_SAMPLES * spikes * float(np.median([*own.values()])) / exposure / _RISK if exposure else 0.0
