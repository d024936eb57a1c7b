"""What every target answers."""

import abc
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphfit.graph.quantized import Int8Style
from graphfit.targets.phases import Hook, Phase


class Target(abc.ABC):
    name: str
    device: str
    priority: int = 0  # In a phase, the hooks of higher priority run first.

    @abc.abstractmethod
    def precisions(self) -> tuple[str, ...]:
        """Out of float32, bfloat16, float16 and int8: those that this machine's device has."""

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        """Why the target cannot run `node` at this precision, or None if it can. Shapes are inferred."""
        if precision not in self.precisions():
            return f"{self.name} has no {precision} on this machine"
        if precision == "int8" and node.op_type not in ("Conv", "Gemm", "MatMul"):
            return f"{node.op_type} has no int8 form"
        return None

    def hooks(self) -> Mapping[Phase, Sequence[Hook]]:
        """The target's own rewrites, by the phase in which they run."""
        return {}

    def describe(self) -> str:
        return ""


class EngineTarget(Target):
    """An installed runtime on one device, named `engine:device`. Its costs are measured."""

    # Sizes of the groups in which it can round a matrix product's input at run time.
    dynamic_groups: tuple[int, ...] = ()
    gains_from_static_shapes = False
    narrows_int64 = False

    @abc.abstractmethod
    def int8_style(self) -> Int8Style: ...

    def dynamic_options(self, group: int) -> dict[str, str]:
        """The engine settings that a stage with dynamically quantized layers needs."""
        return {}

    def concurrent_settings(self, threads: int, callers: int) -> tuple[int, dict[str, str]]:
        """The threads and settings with which `callers` calls at once share `threads` threads."""
        return max(1, threads // callers), {}

    def settings_to_try(self) -> list[dict[str, str]]:
        """Engine settings that are faster on some models and machines."""
        return []

    def float_precisions(self) -> list[str]:
        return [precision for precision in self.precisions() if precision != "int8"]
