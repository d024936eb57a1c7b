"""ONNX Runtime's execution providers for other devices than the CPU."""

import contextlib
import weakref

import onnx_ir as ir

from graphfit.engines import ort
from graphfit.errors import EngineError
from graphfit.files import Scratch
from graphfit.formats import write_model
from graphfit.graph import walk
from graphfit.graph.sizes import is_host_arithmetic
from graphfit.measure.worker import Worker
from graphfit.targets.contract import EngineTarget

_PATIENCE_SECONDS = 120
_NPUS = ("qnn", "vitisai", "vsinpu", "cann")


class OrtProvider(EngineTarget):
    has_own_host = True

    def __init__(self, device: str) -> None:
        self.name, self._device = f"ort:{device}", device
        self.device = "npu" if device in _NPUS else "gpu"
        self._refusals = weakref.WeakKeyDictionary[ir.Graph, dict[str | None, str]]()

    def describe(self) -> str:
        return f"ONNX Runtime {ort.version()} on {ort.device_name(self._device)}"

    def precisions(self) -> tuple[str, ...]:
        return ort.precisions(self._device)

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        assert node.graph is not None
        if reason := super().refusal(node, precision):
            return reason
        if walk.subgraphs(node):
            return "control flow stays on the CPU"
        if node.graph not in self._refusals:
            self._refusals[node.graph] = self._ask(node.graph)
        return self._refusals[node.graph].get(node.outputs[0].name)

    def _ask(self, graph: ir.Graph) -> dict[str | None, str]:
        """By each refused node's first output. Providers go by a node's weights and neighbours too."""
        numbered = graph.clone()
        for position, node in enumerate(numbered):
            node.name = str(position)
        # In another process, since a driver may crash.
        with Scratch() as folder, contextlib.closing(Worker()) as worker:
            write_model(ir.Model(numbered, ir_version=10), path := folder / "model.onnx")
            try:
                left = worker.call(_PATIENCE_SECONDS, ort.left_to_cpu, path, self._device)
            except EngineError as error:
                return {node.outputs[0].name: f"{self.name} cannot open the model: {error}" for node in graph}
        return {
            node.outputs[0].name: f"ONNX Runtime would run this {node.op_type} on the CPU"
            for position, node in enumerate(graph)
            if str(position) in left and not is_host_arithmetic(node)
        }
