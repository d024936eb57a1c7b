"""What the samples say about the calls that a plan will get, and which samples serve which purpose."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError
from graphfit.measure.copies import apart_from, digest_of
from graphfit.measure.error import NEIGHBOURS
from graphfit.placement.merge import Sizes
from graphfit.plan.feeds import count_elements, shape_fits, spell_shape
from graphfit.plan.schema import Port

MIN_SAMPLES = 16  # For a budget: four to search on and four to confirm on are the least that give a margin.
MAX_CALIBRATION = 256
MAX_JUDGED = 128  # In each of the two other parts.
_GROUP_GAP = 4  # Samples this many times apart in size, with none between, are different kinds of call.


class Parts(NamedTuple):
    """Indices of samples. No sample is in two parts."""

    calibration: list[int]
    search: list[int]
    confirmation: list[int]


def evenly_spaced(ordered: Sequence[int], count: int) -> list[int]:
    count = min(count, len(ordered))
    return [ordered[(2 * step + 1) * len(ordered) // (2 * count)] for step in range(count)]


class Traffic:
    """Reads each sample once, so that a bad one is refused before any long work."""

    def __init__(
        self, samples: Sequence[Feed], inputs: Sequence[Port], wanted: Mapping[str, Sequence[int]]
    ) -> None:
        self._samples, self._inputs = samples, inputs
        self.shapes: dict[int, dict[str, tuple[int, ...]]] = {}  # Of the distinct samples that are tuned for.
        self.sizes: dict[int, int] = {}
        self.others: list[int] = []  # Distinct samples of another shape than the one asked for.
        self.fed: set[str] = set()
        digests: dict[bytes, int] = {}
        for index, feed in enumerate(samples):
            if (digest := digest_of(feed)) in digests:
                continue  # A copy in another part would make that part look unseen.
            digests[digest] = index
            self.fed.update(feed)
            shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
            if all(shape_fits(shapes.get(name, ()), sizes) for name, sizes in wanted.items()):
                self.shapes[index], self.sizes[index] = shapes, count_elements(feed)
            else:
                self.others.append(index)
        if not self.shapes:
            asked = ", ".join(f"{name} {spell_shape(sizes)}" for name, sizes in wanted.items())
            raise InputError(
                f"No sample has the shape given with --shape ({asked}). Leave one of the two out."
            )
        self.digest = hashlib.sha256(repr(digests).encode()).hexdigest()

    @property
    def has_single_rows(self) -> bool:
        """Whether most calls have a batch of one."""
        firsts = [next(iter(shapes.values()), ())[:1] for shapes in self.shapes.values()]
        return 2 * firsts.count((1,)) > len(firsts)

    def split(self, seed: int) -> Parts:
        """Half to calibrate on, a quarter to search on, and a quarter to confirm on."""
        indices = list(self.shapes)
        if len(indices) < MIN_SAMPLES:
            raise InputError(
                f"An error budget needs at least {MIN_SAMPLES} distinct samples, and there are "
                f"{len(indices)}. Give more (100 or so work well), or leave out --max-error."
            )
        rng = np.random.default_rng(seed)
        placed: list[list[tuple[float, list[int]]]] = [[], [], []]
        for group in self.groups():
            # Each part is one stretch. Samples near each other often share a source, such as a recording, and
            # ranges that were calibrated on a source look far safer on it than they are on a new one.
            turned = np.roll(group, rng.integers(len(group)))
            for runs, stretch in zip(
                placed, np.split(turned, [len(group) // 2, 3 * len(group) // 4]), strict=True
            ):
                starts = rng.permutation(range(0, len(stretch), NEIGHBOURS))
                runs += [
                    (n / len(starts), stretch[at : at + NEIGHBOURS].tolist()) for n, at in enumerate(starts)
                ]
        # The groups are interleaved, so that a part still holds each when a limit cuts it short.
        ordered = ([index for _, run in sorted(runs) for index in run] for runs in placed)
        limits = MAX_CALIBRATION, MAX_JUDGED, MAX_JUDGED
        *fitted, confirmation = (part[:limit] for part, limit in zip(ordered, limits, strict=True))
        calibration, search = apart_from(confirmation, fitted, self._samples)
        return Parts(calibration, search, confirmation)

    def groups(self) -> list[list[int]]:
        """The samples by kind of call, such as single queries and batches, smallest first."""
        ordered = sorted(self.sizes, key=self.sizes.__getitem__)
        groups = [[ordered[0]]]
        for previous, index in itertools.pairwise(ordered):
            if self.sizes[index] >= _GROUP_GAP * self.sizes[previous] and len(groups[-1]) >= 2 * NEIGHBOURS:
                groups.append([])
            groups[-1].append(index)
        return [sorted(group) for group in groups]

    def spread(self, indices: Sequence[int], count: int) -> list[int]:
        """Up to `count` of these samples, evenly spaced by size."""
        return evenly_spaced(sorted(indices, key=self.sizes.__getitem__), count)

    def fixed_sizes(self) -> Sizes:
        """The sizes that the model leaves free but all samples share. Empty if there are none."""
        fixed = []
        for port in self._inputs:
            seen = [shapes.get(port.name) for shapes in self.shapes.values()]
            if None in seen or len({len(shape or ()) for shape in seen}) > 1:
                continue
            sizes = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*seen, strict=True))
            declared = port.shape or [None] * len(sizes)
            if any(
                size is not None and not isinstance(old, int)
                for size, old in zip(sizes, declared, strict=True)
            ):
                fixed.append((port.name, sizes))
        return tuple(fixed)
