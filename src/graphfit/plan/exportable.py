"""The formats that a plan can be exported to, and what each of them cannot express."""

from collections.abc import Sequence
from typing import NamedTuple

from graphfit.errors import InputError
from graphfit.plan.schema import Dim, Port, Route

# Engine settings that Triton can be given. Its OpenVINO reads the group size from the model file.
_TRITON_SETTINGS = {"graph_optimization_level", "NUM_STREAMS", "DYNAMIC_QUANTIZATION_GROUP_SIZE"}


class Format(NamedTuple):
    name: str
    runtime: str  # As its makers call it.
    targets: tuple[str, ...]
    is_server: bool = False  # It loads one model file, with no script around it.

    def refusal(self, target: str, precision: str) -> str | None:
        if target not in self.targets:
            return f"it runs on {target}, and this format is for {' and '.join(self.targets)}"
        if self.is_server and target == "openvino:cpu" and precision != "bfloat16":
            return f"{self.runtime} cannot hold OpenVINO to {precision}"
        return None

    def obstacle(self, route: Route) -> str | None:
        """Why the time or the error measured for `route` would not hold for its export."""
        refusals = (self.refusal(stage.target, stage.precision) for stage in route.all_stages)
        if reason := next(filter(None, refusals), None):
            return reason
        if step := next((stage.step for stage in route.all_stages if stage.step), None):
            return f"it has the host step {step!r}"
        if route.rows:
            return f"it regroups the rows of a batch, which {self.runtime} does not do"
        if not self.is_server:
            return None
        if route.referral:
            return f"it runs close calls a second time, which {self.runtime} does not do"
        if len(route.stages) > 1:
            return f"it has {len(route.stages)} stages, and a model in {self.runtime} is one"
        if route.stages[0].lengths:
            return f"it pads queries to a few lengths, which {self.runtime} does not do"
        lost = sorted(route.stages[0].options.keys() - _TRITON_SETTINGS)
        return f"it needs the setting {lost[0]}, which {self.runtime} lacks" if lost else None

    def require_tensor(self, port: Port, shape: Sequence[Dim] | None) -> None:
        if self.is_server and not (port.dtype and shape):
            kind = "a scalar, or has no known rank" if port.dtype else f"a {port.type}"
            raise InputError(
                f"{port.name!r} is {kind}, and {self.runtime} takes tensors with at least one axis. "
                "Change the model, or export to onnx or openvino."
            )

    def objection(self, route: Route) -> str | None:
        """The obstacle, as the outcome of a candidate in a search."""
        return (reason := self.obstacle(route)) and f"not exportable, since {reason}"


FORMATS = {
    each.name: each
    for each in (
        Format("onnx", "ONNX Runtime", ("ort:cpu",)),
        Format("openvino", "OpenVINO", ("openvino:cpu",)),
        Format("tflite", "LiteRT", ("litert:cpu",)),
        Format("triton", "Triton", ("ort:cpu", "openvino:cpu"), is_server=True),
    )
}


def find_format(name: str) -> Format:
    if (found := FORMATS.get(str(name).strip().lower())) is None:
        raise InputError(f"There is no export format named {name!r}. Use {', '.join(FORMATS)}.")
    return found
