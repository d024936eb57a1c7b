"""Settings that fit a plan to the shapes of its calls: fixed sizes, regrouped batches and padded queries."""

import itertools
from collections.abc import Sequence
from functools import cached_property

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
_LENGTH_QUANTILES = (0.35, 0.6, 0.8, 0.95)
_LENGTH_STEP = 8
_STUDIED = 64


class Shaping:
    def __init__(self, request: Request, frozen_model: ir.Model) -> None:
        self._request, self._model = request, frozen_model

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
        padding = proof_of(self._model, self._request.options.mask).padding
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
        steps = np.ceil(np.quantile(seen, _LENGTH_QUANTILES) / _LENGTH_STEP)
        # A length that no sample reaches may be past the end of the model's table of positions.
        sizes = {int(min(step * _LENGTH_STEP, max(seen))) for step in steps}
        return Lengths(padding.mask, sorted(sizes), padding.outputs)

    def unseen_shapes(self, indices: Sequence[int]) -> list[Feed]:
        """Rows of these samples, batched as no sample is."""
        has_free_batch = all(
            port.shape and not isinstance(port.shape[0], int)
            for port in self._request.inputs
            if not port.optional
        )
        if not (self._request.has_samples and has_free_batch):
            return []
        return rebatched(self._model, list(self._feeds(indices, 9)))
