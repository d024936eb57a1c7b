"""What a node needs to set up the same search as the driver would, carried by Ray's object store."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from graphfit.files import Scratch, writing
from graphfit.formats import ModelSource, dialect_of, read_model, write_model
from graphfit.measure.worker import Worker
from graphfit.tuning.request import Options, Request, name_of

Parcel = dict[str, ray.ObjectRef]  # The content of files, by name.


class Node(NamedTuple):
    id: str
    address: str
    cpus: float
    gpus: float

    def whole(self) -> dict[str, Any]:
        """The options that give a task or an actor this node to itself."""
        strategy = NodeAffinitySchedulingStrategy(self.id, soft=False)
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": strategy}


def pack(paths: Iterable[Path]) -> Parcel:
    return {path.name: ray.put(np.asarray(np.memmap(path, mode="r"))) for path in paths}


def unpack(parcel: Mapping[str, ray.ObjectRef], folder: Path) -> None:
    for name, content in parcel.items():
        if not (path := folder / name).exists():
            with writing(path):
                path.write_bytes(ray.get(content).data)


class ShippedModel:
    def __init__(self, model: ir.Model, name: str) -> None:
        self._file = Path(name).stem + dialect_of(model).suffix
        with Scratch() as folder:
            write_model(model, folder / self._file)
            self._parcel = pack(folder.iterdir())

    @staticmethod
    def of(source: ModelSource) -> "ShippedModel":
        return ShippedModel(read_model(source), name_of(source))

    def unpacked(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        unpack(self._parcel, folder)
        return folder / self._file


class Job:
    def __init__(self, model: ModelSource, options: Options, request: Request) -> None:
        """`request` is the driver's own, which has checked all that the user gave."""
        self._model, self._name, self._digest = ShippedModel.of(model), request.name, request.digest
        self._baseline = None if options.baseline is None else ShippedModel.of(options.baseline)
        self._samples = [ray.put(dict(feed)) for feed in request.samples] if request.has_samples else None
        self.sample_count = len(self._samples or ())
        self._options = dataclasses.replace(options, samples=None, baseline=None)

    def request(self, node: Node, folder: Path, worker: Worker) -> Request:
        options = dataclasses.replace(
            self._options,
            samples=map(ray.get, self._samples) if self._samples else None,
            baseline=self._baseline.unpacked(folder / "baseline") if self._baseline else None,
            threads=min(self._options.threads or int(node.cpus), int(node.cpus)),
        )
        request = Request(self._model.unpacked(folder / "model"), options, worker)
        request.name, request.digest = self._name, self._digest  # Writing a model reorders its weights.
        return request
