"""A candidate's errors with the luck of its own draw averaged out.

Rounding is noise, and on a sample that magnifies it, each candidate draws another error. Among several of
about equal noise, the one that passes is then the one that was lucky on the hardest samples.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

_ALIKE = 1.5  # The most by which a sibling's noise differs.


def with_siblings(
    own: Mapping[int, float], others: Iterable[Mapping[int, float]], shared: Sequence[int]
) -> dict[int, float]:
    """By sample, the root mean square over all candidates of like noise, each scaled to this one's.

    A candidate's noise is its median error on the `shared` samples. Equal noises count once.
    """

    def noise(errors: Mapping[int, float]) -> float:
        return float(np.median([errors[sample] for sample in shared]))

    level, candidates = noise(own), {noise(each): each for each in others if each.keys() >= {*shared}}
    alike = {each: errors for each, errors in candidates.items() if level / _ALIKE < each < level * _ALIKE}
    draws = {sample: [error] for sample, error in own.items()}
    for each, errors in alike.items():
        for sample in draws.keys() & errors.keys() if each != level else ():
            if np.isfinite(errors[sample]):
                draws[sample].append(errors[sample] * level / each)
    return {sample: float(np.sqrt(np.mean(np.square(errors)))) for sample, errors in draws.items()}
