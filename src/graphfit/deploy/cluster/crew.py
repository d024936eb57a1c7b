"""The other nodes of a kind take shares of calibration and of error checks. Losing one loses no result."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import ray
from ray.exceptions import RayError

from graphfit.deploy.cluster.job import Job, Node, Parcel, ShippedModel, pack, unpack
from graphfit.engines.contract import Feed
from graphfit.files import Scratch
from graphfit.formats import dialect_of, read_model
from graphfit.graph.layers import Site
from graphfit.measure.budget import Judge, SampleErrors
from graphfit.measure.clock import Clock
from graphfit.measure.lab import Lab
from graphfit.measure.worker import Worker
from graphfit.placement.merge import files_of, remove_files
from graphfit.plan.schema import Route
from graphfit.precision.calibration import Calibration, calibrate
from graphfit.precision.statistics import FOLDS, Moments, Ranges
from graphfit.tuning.crew import Crew
from graphfit.tuning.search import Search

_log = logging.getLogger("graphfit")
_MAX_HELPERS = 7  # With more, a share is a sample or two, and not worth a compile.
_LEAST_CHECKED, _LEAST_CALIBRATED = 6, 2 * FOLDS  # Samples in a share.
_GRACE_SECONDS = 10

# The ranges, each layer input's mean, covariance and rows, and the number of samples.
_Statistics = tuple[dict[tuple[str, int], Ranges], list[tuple[np.ndarray, np.ndarray, int]], int]


def _distinct_moments(calibration: Calibration) -> list[Moments]:
    return list(dict.fromkeys(calibration.moments.values()))


def _statistics(found: Calibration) -> _Statistics:
    moments = [(*each.mean_and_covariance(), each.rows) for each in _distinct_moments(found)]
    return found.ranges, moments, found.samples


class _Helper:
    """An actor with a lab of its own, set up as that of the search is."""

    def __init__(self, job: Job, node: Node) -> None:
        self._inputs, self._work, worker = Scratch(), Scratch(), Worker()
        self._search = Search(job.request(node, self._inputs.path, worker), worker, self._work.path, Clock())

    def errors(self, files: Parcel, route: Route, samples: Sequence[int]) -> list[tuple[int, SampleErrors]]:
        remove_files(self._work.path, [route])
        unpack(files, self._work.path)
        return list(Crew().errors(self._search.lab, self._search.request.judge, route, samples))

    def calibrate(
        self,
        shipped: ShippedModel,
        sites: Sequence[Site],
        feeds: Sequence[Feed],
        with_outputs: bool,
        seed: int,
        seconds: float,
    ) -> _Statistics:
        clock = Clock(seconds)
        with Scratch() as folder:
            model = read_model(shipped.unpacked(folder))
            dialect_of(model).infer_shapes(model)
            return _statistics(calibrate(model, sites, feeds, with_outputs, seed, clock))


def _is_done(task: ray.ObjectRef) -> bool:
    return bool(ray.wait([task], timeout=0, fetch_local=False)[0])


class RayCrew(Crew):
    """`taken` counts the samples that helpers took, by kind of work."""

    def __init__(self, job: Job, nodes: Sequence[Node]) -> None:
        self._samples, self.taken = job.sample_count, Counter[str]()
        helpers: list[Any] = [
            ray.remote(_Helper).options(**node.whole()).remote(job, node) for node in nodes[:_MAX_HELPERS]
        ]
        self.latest: dict[Any, ray.ObjectRef] = {helper: helper.__ray_ready__.remote() for helper in helpers}
        self._files: Parcel = {}

    def _idle(self, samples: int, least: int) -> list[Any]:
        return [helper for helper, task in self.latest.items() if _is_done(task)][
            : max(0, samples // least - 1)
        ]

    def _answer(self, helper: Any, timeout: float | None = None) -> Any:
        """None where the search must do the work itself. It then meets a candidate's failure first hand."""
        try:
            return ray.get(self.latest[helper], timeout=timeout)
        except RayError as error:
            if isinstance(error, ray.exceptions.RayActorError):
                _log.info("Lost a node that took shares of the work")
                del self.latest[helper]
            return None

    def errors(
        self, lab: Lab, judge: Judge, route: Route, samples: Sequence[int]
    ) -> Iterator[tuple[int, SampleErrors]]:
        """Never waits: when its own share is done, this node goes on with those that are still open."""
        known = [sample for sample in samples if sample < self._samples]  # Others were made up here.
        helpers = self._idle(len(known), _LEAST_CHECKED)
        shares = {helper: known[index :: len(helpers) + 1] for index, helper in enumerate(helpers, 1)}
        if helpers:
            paths = files_of(lab.place.folder, [route])
            held = self._files | pack(path for path in paths if path.name not in self._files)
            self._files = {path.name: held[path.name] for path in paths}
        for helper, share in shares.items():
            self.latest[helper] = helper.errors.remote(self._files, route, share)
        given = [sample for share in shares.values() for sample in share]
        waiting = dict.fromkeys([*(sample for sample in samples if sample not in given), *given])
        while waiting:
            waiting.pop(sample := next(iter(waiting)))
            yield from super().errors(lab, judge, route, [sample])
            for helper in [each for each in shares if _is_done(self.latest[each])]:
                del shares[helper]
                for sample, errors in self._answer(helper) or ():
                    if sample in waiting:
                        del waiting[sample]
                        self.taken["error checks"] += 1
                        yield sample, errors

    def calibrate(
        self,
        model: ir.Model,
        sites: Sequence[Site],
        feeds: Sequence[Feed],
        with_outputs: bool,
        seed: int,
        clock: Clock,
    ) -> Calibration:
        helpers = self._idle(len(feeds), _LEAST_CALIBRATED)
        # Every n-th feed, so that each share's folds are the same stretches of the whole.
        own, *shares = (feeds[start :: len(helpers) + 1] for start in range(len(helpers) + 1))
        shipped = ShippedModel(model, "model") if helpers else None
        for helper, share in zip(helpers, shares, strict=True):
            arguments = shipped, sites, [dict(feed) for feed in share], with_outputs, seed
            self.latest[helper] = helper.calibrate.remote(*arguments, clock.left)
        result = calibrate(model, sites, own, with_outputs, seed, clock)
        for helper, share in zip(helpers, shares, strict=True):
            patience = None if clock.left == float("inf") else max(0, clock.left + _GRACE_SECONDS)
            if answer := self._answer(helper, patience):
                self.taken["calibration samples"] += answer[2]
            ranges, moments, count = answer or _statistics(
                calibrate(model, sites, share, with_outputs, seed, clock)
            )
            for key, reach in ranges.items():
                result.ranges[key].absorb(reach)
            for ours, theirs in zip(_distinct_moments(result), moments, strict=True):
                ours.absorb(*theirs)
            result.samples += count
        return result

    def close(self) -> None:
        for helper in self.latest:
            ray.kill(helper)
        if self.taken:
            _log.info("Other nodes took %s", " and ".join(f"{n} {work}" for work, n in self.taken.items()))
