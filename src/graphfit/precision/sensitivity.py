"""How much the rounding at each site disturbs the model's outputs, found by feeding it in as noise.

This only ranks the sites. Whether a plan keeps its budget is settled on the real engine.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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
from graphfit.precision.grids import rounding_noise

# (feed, original outputs, disturbed outputs) -> the error.
OutputError = Callable[[Feed, list[Any], list[Any]], float]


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


def _with_noise_inputs(model: ir.Model, sites: Sequence[Site]) -> tuple[ir.Model, list[ir.Value]]:
    """A copy with one more input for each site, which is added to what that site's layers read."""
    noisy = model.clone()
    dialect, nodes = dialect_of(noisy), {node.name: node for node in noisy.graph}
    for site in sites:
        first = nodes[site.lead.node]
        x = first.inputs[0]
        assert x is not None and x.shape is not None
        noisy.graph.inputs.append(ir.val(f"{first.name}/noise", ir.DataType.FLOAT, [None] * len(x.shape)))
        add = dialect.build("Add", [x, noisy.graph.inputs[-1]], {})
        add.outputs[0].name = f"{first.name}/noisy"
        noisy.graph.insert_before(first, add)
        for layer in site.layers:
            nodes[layer.node].replace_input_with(0, add.outputs[0])
    return noisy, list(noisy.graph.inputs[len(model.graph.inputs) :])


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
        self._sites, self._distance = sites, distance

    def observe(self, feed: Feed) -> tuple[list[Any], list[np.ndarray]]:
        """The outputs, and each site's tensor."""
        values = dict(zip(self._names, self._run({**feed, **self._silence}), strict=True))
        return [values[name] for name in self._outputs], [
            finite(values[site.lead.input]) for site in self._sites
        ]

    def squared_error(self, feed: Feed, outputs: list[Any], noise: Mapping[int, np.ndarray]) -> float:
        fed = {self._noise_inputs[index]: array for index, array in noise.items()}
        disturbed = self._run({**feed, **self._silence, **fed})[: len(outputs)]
        return self._distance(feed, outputs, disturbed) ** 2

    def gains(
        self,
        grids: Sequence[Grid],
        feeds: Sequence[Feed],
        clock: Clock,
        observer: Callable[[int, np.ndarray], None],
    ) -> np.ndarray:
        """Each site's squared error at the outputs, per unit of local error. `observer` sees each tensor."""
        count = len(self._sites)
        effects, errors = np.zeros((len(feeds), count)), np.zeros(count)
        for done, feed in enumerate(feeds):
            watch = Clock()
            outputs, tensors = self.observe(feed)
            # Where even one sample for each site would take too long, neighbours share a run.
            together = 1 if done else math.ceil(count * watch.elapsed / max(clock.left, 4 * watch.elapsed))
            for start in range(0, count, together):
                chunk = range(start, min(start + together, count))
                noise = {
                    index: rounding_noise(self._sites[index], tensors[index], grids[index]) for index in chunk
                }
                effects[done, chunk] = self.squared_error(feed, outputs, noise) / len(chunk)
                for index in chunk:
                    errors[index] += local_error(self._sites[index], noise[index])
                    observer(index, tensors[index])
            if clock.left < watch.elapsed:
                break
        summed = steady_mean(effects[: done + 1]) * (done + 1)
        # An output such as a class index may not move at all, but no site is harmless.
        return (summed + 1e-3 * summed.mean() + 1e-12) / np.maximum(errors, 1e-30)
