"""OpenVINO's plugins for other devices than the CPU: Intel's GPUs and NPUs."""

import functools

import onnx_ir as ir

from graphfit.engines.contract import device_name, engine
from graphfit.formats.onnx.single_node import single_node_model
from graphfit.targets.openvino import OpenVinoCpu


class OpenVinoDevice(OpenVinoCpu):
    """It reads models as the CPU plugin does, and so has that one's limits besides its own."""

    formats = ("onnx",)
    has_own_host = True

    def __init__(self, device: str) -> None:
        super().__init__()
        self.name, self._device = f"openvino:{device}", device
        self.device = device.partition(".")[0]
        self.dynamic_groups = ()
        self._answers: dict[bytes, bool] = {}

    def describe(self) -> str:
        return f"{super().describe()} on {device_name(self.name)}"

    @functools.cached_property
    def _precisions(self) -> tuple[str, ...]:
        return tuple(each for each in engine("openvino").precisions(self._device) if each != "int8")

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        from graphfit.engines.openvino import takes

        if (reason := super().refusal(node, precision)) or (model := single_node_model(node)) is None:
            return reason
        if model not in self._answers:
            self._answers[model] = takes(model, self._device)
        return None if self._answers[model] else f"{self.name} does not take this {node.op_type}"

    def concurrent_settings(self, threads: int, callers: int) -> tuple[int, dict[str, str]]:
        return threads, {"PERFORMANCE_HINT": "THROUGHPUT", "PERFORMANCE_HINT_NUM_REQUESTS": str(callers)}

    def settings_to_try(self) -> list[dict[str, str]]:
        return []
