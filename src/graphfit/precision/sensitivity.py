"""How much the rounding at each site disturbs the model's outputs, found by feeding it in as noise.

This only ranks the sites. Whether a plan keeps its budget is settled on the real engine.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.formats import dialect_of
from graphfit.graph.layers import Site
from graphfit.graph.pieces import exposing
from graphfit.graph.quantized import Grid
from graphfit.measure.clock import Clock
from graphfit.precision.calibration import finite
from graphfit.precision.centring import add_to_input
from graphfit.precision.grids import rounding_noise

# (feed, original outputs, disturbed outputs) -> the error.
OutputError = Callable[[Feed, list[Any], list[Any]], float]
_STRETCHES = 8


def local_error(site: Site, noise: np.ndarray) -> float:
    """The squared error that `noise` causes at the site's own outputs, for each position."""
    rows = site.channel_rows(noise)
    return float(np.einsum("pc,pc->c", rows, rows) @ site.channel_gain) / max(len(rows), 1)


def steady_mean(squared_errors: np.ndarray) -> np.ndarray:
    """The mean over samples of `[sample, part]`, with the same total, but shared out by the typical samples.

    Where one sample holds most of the error, a plain mean would rank the parts by one random draw each.
    """
    totals = squared_errors.sum(axis=1, keepdims=True)
    capped = (squared_errors * np.minimum(1, 3 * np.median(totals) / np.maximum(totals, 1e-300))).sum(axis=0)
    return capped * totals.mean() / capped.sum() if capped.any() else squared_errors.mean(axis=0)


def leaning_to_hard(totals: np.ndarray, hard: Iterable[Sequence[float]]) -> np.ndarray:
    """Each part's squared error, from its `totals` and from `hard[sample][part]`.

    The hard samples decide a plan's margin, so they have half the say in sharing out the error.
    """
    shares = [np.divide(row, sum(row)) for row in hard if 0 < sum(row) < math.inf]
    return (totals + totals.sum() * np.mean(shares, axis=0)) / 2 if shares else totals


def _with_noise_inputs(model: ir.Model, sites: Sequence[Site]) -> tuple[ir.Model, list[ir.Value]]:
    """A copy with one more input for each site, which is added to what that site's layers read."""
    noisy = model.clone()
    nodes = {node.name: node for node in noisy.graph}
    for site in sites:
        layers = [nodes[layer.node] for layer in site.layers]
        x = layers[0].inputs[0]
        assert x is not None and x.shape is not None
        noisy.graph.inputs.append(ir.val(f"{site.lead.node}/noise", ir.DataType.FLOAT, [None] * len(x.shape)))
        add_to_input(noisy, layers, noisy.graph.inputs[-1])
    return noisy, list(noisy.graph.inputs[len(model.graph.inputs) :])


def _stretches(count: int) -> list[np.ndarray]:
    """Runs of sites. The first are the shortest: samples differ most in what noise near the input does."""
    starts = np.unique(np.ceil(count * (np.arange(_STRETCHES) / _STRETCHES) ** 2).clip(max=count - 1))
    return np.split(np.arange(count), starts[1:].astype(int))


class Probe:
    """The float model, with a way to see and to disturb what each site reads."""

    def __init__(self, model: ir.Model, sites: Sequence[Site], distance: OutputError) -> None:
        noisy, added = _with_noise_inputs(model, sites)
        self._noise_inputs = [str(value.name) for value in added]
        self._outputs = [str(value.name) for value in model.graph.outputs]
        self._names = list(dict.fromkeys([*self._outputs, *(site.lead.input for site in sites)]))
        self._run = dialect_of(noisy).runner(exposing(noisy, self._names))
        self._silence = {
            str(value.name): np.zeros([1] * len(value.shape or ()), np.float32) for value in added
        }
        self._sites, self._distance, self._stretches = sites, distance, _stretches(len(sites))

    def observe(self, feed: Feed) -> tuple[list[Any], list[np.ndarray]]:
        """The outputs, and each site's tensor."""
        values = dict(zip(self._names, self._run({**feed, **self._silence}), strict=True))
        return [values[name] for name in self._outputs], [
            finite(values[site.lead.input]) for site in self._sites
        ]

    def _noise(self, tensors: Sequence[np.ndarray], grids: Sequence[Grid]) -> list[np.ndarray]:
        return [*map(rounding_noise, self._sites, tensors, grids)]

    def _squared_error(
        self, feed: Feed, outputs: list[Any], noise: Sequence[np.ndarray], disturbed: Iterable[int]
    ) -> float:
        fed = {self._noise_inputs[index]: noise[index] for index in disturbed}
        return self._distance(feed, outputs, self._run({**feed, **self._silence, **fed})[: len(outputs)]) ** 2

    def gains(
        self,
        grids: Sequence[Grid],
        feeds: Sequence[Feed],
        hard_feeds: Sequence[Feed],
        clock: Clock,
        observer: Callable[[int, np.ndarray], None],
    ) -> np.ndarray:
        """Each site's squared error at the outputs, per unit of local error. `observer` sees each tensor."""
        count = len(self._sites)
        effects, errors = np.zeros((len(feeds), count)), np.zeros(count)
        for done, feed in enumerate(feeds, 1):
            watch = Clock()
            outputs, tensors = self.observe(feed)
            # Where even one sample for each site would take too long, neighbours share a run.
            runs = count if done > 1 else min(count, int(max(clock.left / watch.elapsed, 4)))
            noise = self._noise(tensors, grids)
            for chunk in np.array_split(np.arange(count), runs):
                effects[done - 1, chunk] = self._squared_error(feed, outputs, noise, chunk) / len(chunk)
            errors += [*map(local_error, self._sites, noise)]
            for index, tensor in enumerate(tensors):
                observer(index, tensor)
            # The time that is kept back shows how the other samples differ.
            kept_back = min(
                clock.limit / 2, (len(feeds) + len(hard_feeds) - done) * watch.elapsed * _STRETCHES / count
            )
            if clock.left - kept_back < watch.elapsed:
                break
        more, hard = (
            itertools.takewhile(lambda _: clock.left > 0, each) for each in (feeds[done:], hard_feeds)
        )
        summed = self._revised(effects[:done], grids, more, hard) * done
        # An output such as a class index may not move at all, but no site is harmless.
        return (summed + 1e-3 * summed.mean() + 1e-12) / np.maximum(errors, 1e-30)

    def _by_stretch(self, feeds: Iterable[Feed], grids: Sequence[Grid]) -> Iterator[list[float]]:
        """For each sample, the squared error that each stretch of sites causes."""
        for feed in feeds:
            outputs, tensors = self.observe(feed)
            noise = self._noise(tensors, grids)
            yield [self._squared_error(feed, outputs, noise, each) for each in self._stretches]

    def _revised(
        self, effects: np.ndarray, grids: Sequence[Grid], feeds: Iterable[Feed], hard: Iterable[Feed]
    ) -> np.ndarray:
        """The mean of `effects[sample, site]`, corrected on more samples."""
        of_hard = list(self._by_stretch(hard, grids))  # These first, in case that time runs out.
        rows = [[sample[each].sum() for each in self._stretches] for sample in effects]
        totals = leaning_to_hard(steady_mean(np.array([*rows, *self._by_stretch(feeds, grids)])), of_hard)
        means = steady_mean(effects) + 1e-30
        for stretch, total in zip(self._stretches, totals, strict=True):
            means[stretch] *= total / means[stretch].sum()
        return means
