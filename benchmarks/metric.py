"""The default error metric. It shares no code with graphfit's, so that it can check it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

Outputs = Sequence[np.ndarray]


def error(results: Iterable[Outputs], references: Iterable[Outputs]) -> float:
    """Each sample's distance, then the root mean square over samples, then the worst output."""
    distances = []
    for result, reference in zip(results, references, strict=True):
        if len(result) != len(reference):
            return math.inf
        distances.append(list(map(_distance, result, reference)))
    return float(np.sqrt(np.square(distances).mean(axis=0)).max())


def _distance(result: np.ndarray, reference: np.ndarray) -> float:
    if result.shape != reference.shape:
        return math.inf
    if np.array_equal(result, reference, equal_nan=True):
        return 0.0
    if reference.dtype.kind != "f":
        return float(np.mean(result != reference))
    finite = np.isfinite(reference)
    if not np.isfinite(result[finite]).all():
        return math.inf
    if not np.array_equal(result[~finite], reference[~finite], equal_nan=True):
        return math.inf
    result, reference = result[finite].astype(np.float64), reference[finite].astype(np.float64)
    # Plain sums, because a BLAS norm would leave its threads spinning beside the engines.
    size = np.square(reference).sum()
    return math.sqrt(np.square(result - reference).sum() / size) if size else math.inf


def cosines(embeddings: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Of each row with its reference."""
    a, b = embeddings.astype(np.float64), references.astype(np.float64)
    return (a * b).sum(1) / np.sqrt(np.square(a).sum(1) * np.square(b).sum(1))
