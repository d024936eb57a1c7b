"""What every target answers."""

import abc
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphfit.formats import kind_of
from graphfit.graph.quantized import Int8Style
from graphfit.targets.phases import Hook, Phase


class Target(abc.ABC):
    name: str
    device: str
    priority: int = 0  # In a phase, the hooks of higher priority run first.
    formats: tuple[str, ...] = ("onnx", "tflite")  # The model formats that it takes.

    @abc.abstractmethod
    def precisions(self) -> tuple[str, ...]:
        """Out of float32, tfloat32, bfloat16, float16 and int8: those that this machine's device has."""

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        """Why the target cannot run `node` at this precision, or None if it can. Shapes are inferred."""
        if precision not in self.precisions():
            return f"{self.name} has no {precision} on this machine"
        if precision == "int8" and kind_of(node) not in ("Conv", "Gemm", "MatMul"):
            return f"{kind_of(node)} has no int8 form"
        return None

    def hooks(self) -> Mapping[Phase, Sequence[Hook]]:
        """The target's own rewrites, by the phase in which they run."""
        return {}

    def describe(self) -> str:
        return ""


class EngineTarget(Target):
    """An installed runtime on one device, named `engine:device`. Its costs are measured."""

    formats: tuple[str, ...] = ("onnx",)
    # Sizes of the groups in which it can round a matrix product's input at run time.
    dynamic_groups: tuple[int, ...] = ()
    gains_from_static_shapes = False
    narrows_int64 = False
    by_default = True  # Whether it competes without being named.
    has_own_host = False  # Its engine does a stage's shape arithmetic on the host, so that needs no cut.

    def int8_style(self) -> Int8Style:
        """Asked only of targets that have int8."""
        raise NotImplementedError

    def dynamic_options(self, group: int) -> dict[str, str]:
        """The engine settings that a stage with dynamically quantized layers needs."""
        return {}

    def concurrent_settings(self, threads: int, callers: int) -> tuple[int, dict[str, str]]:
        """The threads and settings with which `callers` calls at once share `threads` threads."""
        return max(1, threads // callers), {}

    def settings_to_try(self) -> list[dict[str, str]]:
        """Engine settings that are faster on some models and machines."""
        return []

    def final_settings(self) -> list[dict[str, str]]:
        """Like `settings_to_try`, for those that take so long to compile that only the winner gets them."""
        return []

    def float_precisions(self) -> list[str]:
        return [precision for precision in self.precisions() if precision != "int8"]
