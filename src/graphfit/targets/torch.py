"""PyTorch's devices. Torch is imported only once one of them is asked about a node, or is a GPU."""

import functools
from importlib import metadata

import onnx_ir as ir

from graphfit.engines import cpu
from graphfit.engines.contract import device_name, engine
from graphfit.targets.contract import EngineTarget


class TorchTarget(EngineTarget):
    has_own_host = True

    def __init__(self, device: str) -> None:
        self.name, self._device = f"torch:{device}", device
        self.device = "cpu" if device == "cpu" else "gpu"
        # On the CPU it rarely wins, and importing it costs every search seconds.
        self.by_default = device != "cpu"
        self.gains_from_static_shapes = device == "cuda"

    def describe(self) -> str:
        runtime = f"PyTorch {metadata.version('torch')}"
        return f"{runtime} on {device_name(self.name)}" if self.by_default else f"{runtime}, only when named"

    @functools.cached_property
    def _precisions(self) -> tuple[str, ...]:
        return cpu.float_precisions() if self._device == "cpu" else engine("torch").precisions(self._device)

    def precisions(self) -> tuple[str, ...]:
        return self._precisions

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        from graphfit.engines.torch.ops.table import refusal

        if self._device == "mps" and any(
            v and v.dtype == ir.DataType.DOUBLE for v in (*node.inputs, *node.outputs)
        ):
            return "Apple's GPUs do not compute in double"
        return super().refusal(node, precision) or refusal(node)

    def settings_to_try(self) -> list[dict[str, str]]:
        of_cuda = [{"parallel_copies": "on"}, {"fused_convolution": "off"}] * (self._device == "cuda")
        return [*of_cuda, {"fused_attention": "off"}, {"channels_last": "off"}]

    def final_settings(self) -> list[dict[str, str]]:
        return [{"compile": "on"}] * (self._device == "cuda")
