"""Dividing sources between tuning and fresh samples."""

from numpy.random import Generator

COUNTS = {"tuning": 128, "fresh": 64}


def split_sources(source_count: int, rng: Generator, counts: dict[str, int] = COUNTS) -> dict[str, list[int]]:
    """The source of each sample of each part. No source serves both, and a source's samples are adjacent."""
    order = rng.permutation(source_count).tolist()
    cut = source_count * counts["tuning"] // sum(counts.values())
    parts = {}
    for (part, count), own in zip(counts.items(), (order[:cut], order[cut:]), strict=True):
        used = min(count, len(own))
        parts[part] = [own[sample * used // count] for sample in range(count)]
    return parts
