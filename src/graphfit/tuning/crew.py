"""The work of a search that needs no timing, and so can go to other machines of the same kind."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.graph.layers import Site
from graphfit.measure.budget import Judge, SampleErrors
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.plan.schema import Route
from graphfit.precision.calibration import Calibration, calibrate


class Crew:
    """This machine alone."""

    def calibrate(
        self,
        model: ir.Model,
        sites: Sequence[Site],
        feeds: Sequence[Feed],
        with_outputs: bool,
        seed: int,
        clock: Clock,
    ) -> Calibration:
        return calibrate(model, sites, feeds, with_outputs, seed, clock)

    def errors(
        self, lab: Lab, judge: Judge, route: Route, samples: Sequence[int]
    ) -> Iterator[tuple[int, SampleErrors]]:
        """Each sample with its errors, in any order."""
        for sample, results in zip(samples, lab.against_original(route, samples), strict=True):
            yield sample, judge.compare(*results)
