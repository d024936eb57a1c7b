"""Run samples through the float model, and keep what rounding needs to know of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.formats import dialect_of
from graphfit.graph.layers import Layer, Site
from graphfit.graph.pieces import exposing
from graphfit.measure.clock import Clock
from graphfit.precision.statistics import FOLDS, Moments, Ranges


@dataclass
class Calibration:
    ranges: dict[tuple[str, int], Ranges]  # By tensor and channel axis.
    moments: dict[Layer, Moments]
    samples: int = 0

    def of_input(self, site: Site) -> Ranges:
        return self.ranges[site.lead.input, site.lead.channel_axis]

    def of_output(self, layer: Layer) -> Ranges | None:
        return self.ranges.get((layer.rectified or layer.output, layer.channel_axis))


def calibrate(
    model: ir.Model, sites: Sequence[Site], feeds: Sequence[Feed], with_outputs: bool, seed: int, clock: Clock
) -> Calibration:
    """Stream `feeds` until they or `clock` run out. `with_outputs` adds convolutions' output ranges."""
    layers = [layer for site in sites for layer in site.layers]
    ranges = {(layer.input, layer.channel_axis): Ranges(layer.channels) for layer in layers}
    for layer in layers:
        if with_outputs and layer.window:
            ranges.setdefault((layer.rectified or layer.output, layer.channel_axis), Ranges(len(layer.bias)))
    # Layers that read one tensor through one window multiply the same numbers.
    views = {layer: (layer.input, layer.channel_axis, layer.window, len(layer.weights)) for layer in layers}
    shared = {view: Moments(layer, len(feeds)) for layer, view in views.items()}
    result = Calibration(ranges, {layer: shared[view] for layer, view in views.items()})
    names = list(dict.fromkeys(name for name, _ in ranges))
    dialect, rng = dialect_of(model), np.random.default_rng(seed)
    run = dialect.runner(exposing(model, names))
    # A fold is one stretch of the feeds, and so tends to have its own sources. The folds take turns.
    folds = np.array_split(np.arange(len(feeds)), FOLDS)
    for _, fold, index in sorted(
        (n, fold, i) for fold, each in enumerate(folds) for n, i in enumerate(rng.permutation(each))
    ):
        if clock.left < 0 and result.samples >= 2 * FOLDS:
            break
        values = {name: finite(x) for name, x in zip(names, run(feeds[index]), strict=True)}
        for (name, axis), reach in ranges.items():
            reach.add(values[name], axis, fold)
        for moments in shared.values():
            moments.add(values[moments.layer.input], rng)
        result.samples += 1
    return result


def finite(x: np.ndarray) -> np.ndarray:
    """A masked or overflowing element says nothing about the range that is worth covering."""
    return x if np.isfinite(x.sum()) else np.nan_to_num(x, nan=0, posinf=0, neginf=0)
