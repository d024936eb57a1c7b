"""Runs a model in a worker process, so that an engine that crashes on it takes nothing else along."""

from typing import Any

import onnx_ir as ir

from graphfit.engines import cpu
from graphfit.engines.contract import Feed
from graphfit.files import Scratch
from graphfit.formats import dialect_of
from graphfit.graph import walk
from graphfit.graph.dialect import EndlessLoop
from graphfit.measure import bench
from graphfit.measure.worker import Worker, WorkerTimeout
from graphfit.plan.schema import Route, Stage


class IsolatedRunner:
    """Stands for a dialect's `runner`. The worker lets go of the model that it held before."""

    def __init__(self, worker: Worker, model: ir.Model, loop_seconds: float | None = None) -> None:
        dialect, graph = dialect_of(model), model.graph
        self._worker, self._seconds = worker, loop_seconds if walk.has_loop(model) else None
        self._folder = Scratch()
        inputs, outputs = ([str(value.name) for value in side] for side in (graph.inputs, graph.outputs))
        self._place = bench.Workplace(self._folder.path, inputs, outputs)
        dialect.write_reference(model, self._place.folder / (file := f"model{dialect.suffix}"))
        options, threads = dialect.reference_options(), cpu.usable_threads()
        self._route = Route(
            [Stage(dialect.reference_target, inputs, outputs, file, threads=threads, options=options)]
        )
        worker.call(None, bench.load_alone, self._place, self._route)

    def __call__(self, feed: Feed) -> list[Any]:
        try:
            return self._worker.call(self._seconds, bench.run, self._place, self._route, dict(feed))
        except WorkerTimeout as error:
            raise EndlessLoop(f"a loop did not end within {self._seconds:g} s") from error
