"""The search's side of the worker process: every measurement of a candidate goes through here."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from graphfit.engines.contract import Feed, Kernel
from graphfit.errors import DeviceError, EngineError, InputError
from graphfit.files import replacing
from graphfit.measure import bench
from graphfit.measure.bench import Workplace
from graphfit.measure.clock import Clock, OutOfTime
from graphfit.measure.timing import Timing
from graphfit.measure.worker import Worker, WorkerCrash, WorkerTimeout
from graphfit.plan.schema import Route

_Result = TypeVar("_Result")


class Lab:
    """Calls raise EngineError if a candidate fails, crashes or hangs, and OutOfTime when `clock` ends."""

    def __init__(self, worker: Worker, place: Workplace, samples: Sequence[Feed], reference: Route) -> None:
        self.place, self.samples, self._reference = place, samples, reference
        self._worker = worker
        self.clock = Clock()
        self.patience = float("inf")  # After this many seconds, one call counts as hung.

    def _call(self, function: Callable[..., _Result], *args: Any) -> _Result:
        # An earlier candidate may have damaged the process or filled its memory, so a fresh one decides.
        with contextlib.suppress(WorkerCrash):
            return self._attempt(function, *args)
        return self._attempt(function, *args)

    def _attempt(self, function: Callable[..., _Result], *args: Any) -> _Result:
        self.clock.check()
        timeout = min(self.patience, self.clock.left)
        try:
            return self._worker.call(
                None if timeout == float("inf") else timeout, function, self.place, *args
            )
        except DeviceError:
            self._worker.close()  # A device that failed stays unusable for its process.
            raise
        except WorkerTimeout:
            if timeout < self.patience:
                raise OutOfTime from None
            raise

    def run(self, route: Route, feed: Feed) -> list[Any]:
        return self._call(bench.run, route, feed)

    def run_original(self, feed: Feed) -> list[Any]:
        return self.run(self._reference, feed)

    def original_outputs(self, sample: int) -> list[Any]:
        """Computed once, and kept on disk so that memory does not grow with the samples."""
        path = self.place.folder / f"original-{sample}.pickle"
        if not path.exists():
            try:
                outputs = self.run_original(self.samples[sample])
            except EngineError as error:
                raise InputError(
                    f"The original model does not run on sample {sample}, so there is nothing to check a "
                    f"plan against. {error}. Check the model, and that the samples suit it."
                ) from error
            with replacing(path) as scratch:
                scratch.write_bytes(pickle.dumps(outputs))
        return pickle.loads(path.read_bytes())

    def against_original(
        self, route: Route, samples: Sequence[int]
    ) -> Iterator[tuple[Feed, list[Any], list[Any]]]:
        """For each sample: its feed, the original's outputs, and the route's."""
        for sample in samples:
            feed = self.samples[sample]
            yield feed, self.original_outputs(sample), self.run(route, feed)

    def time(
        self, routes: Sequence[Route], feeds: Sequence[Feed], seconds: float, callers: int = 1
    ) -> list[Timing]:
        return self._call(bench.time_routes, routes, feeds, seconds, callers)

    def time_stages(
        self, routes: Sequence[Route], feeds: Sequence[Feed], seconds: float
    ) -> list[list[float]]:
        return self._call(bench.time_stages, routes, feeds, seconds)

    def profile(self, route: Route, feeds: Sequence[Feed]) -> list[Kernel]:
        return self._call(bench.profile, route, feeds)
