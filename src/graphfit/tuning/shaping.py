"""Settings that fit a plan to the shapes of its calls: fixed sizes, regrouped batches and padded queries."""

import itertools
import math
from collections.abc import Sequence
from functools import cache, cached_property, partial

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call, Feed
from graphfit.graph.rows import Padding
from graphfit.placement.merge import Sizes
from graphfit.plan.lengths import Lengths
from graphfit.plan.rows import Rows, needed_lengths
from graphfit.tuning.request import Request
from graphfit.tuning.rows import proof_of, rebatched, row_policies

# Each length is compiled at load time, and holds its own copy of the packed weights.
_LENGTHS = 5
_COVERED = 0.97  # Of the queries. Longer ones run with free sizes.
_STUDIED = 64


def least_padding(lengths: Sequence[int]) -> list[int]:
    """The sizes that these lengths take the fewest positions to be padded to."""
    longest = int(np.quantile(lengths, _COVERED, method="higher"))
    step = 4 * math.ceil(longest / 96)  # Sizes that fit the samples more closely fit other calls no better.
    # A size that no sample reaches may be past the end of the model's table of positions.
    rounded = np.minimum(np.ceil(np.minimum(lengths, longest) / step) * step, max(lengths)).astype(int)
    *shorter, last = np.unique(rounded).tolist()
    choices = ([*each, last] for each in itertools.combinations(shorter, min(len(shorter), _LENGTHS - 1)))
    return min(choices, key=lambda sizes: np.take(sizes, np.searchsorted(sizes, rounded)).sum())


class Shaping:
    def __init__(self, request: Request, frozen_model: ir.Model) -> None:
        self._request, self._model = request, frozen_model
        self._prove = cache(partial(proof_of, frozen_model))

    def _feeds(self, indices: Sequence[int], count: int) -> Sequence[Feed]:
        return self._request.samples.take(self._request.traffic.spread(indices, count))

    def fixed_sizes(self) -> Sizes:
        request = self._request
        if request.has_samples:
            return request.traffic.fixed_sizes()
        return tuple((name, tuple(map(int, sizes))) for name, sizes in request.options.shapes.items())

    def row_policies(self, exact: Call, threads: int) -> list[Rows]:
        """`threads` may run groups of rows at once. The reasons for refusals go to the request's notes."""
        request = self._request
        if not request.has_samples:
            return []
        feeds = list(self._feeds(list(request.traffic.sizes), 8))
        policies, refusals = row_policies(
            self._model,
            self._prove,
            exact,
            feeds,
            mask=request.options.mask,
            threads=threads,
            tolerance=request.rounding * (10 if request.is_lossy else 1),
        )
        request.notes += refusals
        return policies

    @cached_property
    def _padding(self) -> Padding | None:
        ports = [port for port in self._request.inputs if not port.optional]
        if not all(
            port.shape and len(port.shape) == 2 and not isinstance(port.shape[1], int) for port in ports
        ):
            return None
        padding = self._prove(self._request.options.mask).padding
        return padding if padding and len(padding.inputs) == len(self._model.graph.inputs) else None

    @cached_property
    def lengths(self) -> Lengths | None:
        """The lengths to pad single queries to, going by the rows of the samples."""
        if not self._request.has_samples or (padding := self._padding) is None:
            return None
        masks = (feed[padding.mask] for feed in self._feeds(list(self._request.traffic.sizes), _STUDIED))
        seen = list(itertools.chain.from_iterable(needed_lengths(mask) for mask in masks if mask.size))
        if len(set(seen)) < 2:
            return None
        return Lengths(padding.mask, least_padding(seen), padding.outputs)

    def unseen_shapes(self, indices: Sequence[int]) -> list[Feed]:
        """Rows of these samples, batched as no sample is."""
        has_free_batch = all(
            port.shape and not isinstance(port.shape[0], int)
            for port in self._request.inputs
            if not port.optional
        )
        if not (self._request.has_samples and has_free_batch):
            return []
        return rebatched(self._model, self._prove(None), list(self._feeds(indices, 9)))
