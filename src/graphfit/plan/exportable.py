"""The formats that a plan can be exported to, and what each of them cannot express."""

from typing import NamedTuple

from graphfit.errors import InputError
from graphfit.plan.schema import Route, Stage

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
        """Why an export could not compute what `route` does, in the way that it does."""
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
        return None

    def lost_settings(self, stage: Stage) -> list[str]:
        """The engine settings that an export has to leave out. They were chosen for their speed."""
        return sorted(stage.options.keys() - _TRITON_SETTINGS) if self.is_server else []

    def objection(self, route: Route) -> str | None:
        """Why the time or the error measured for `route` would not hold for its export."""
        lost = [key for stage in route.all_stages for key in self.lost_settings(stage)]
        reason = self.obstacle(route) or (lost and f"{self.runtime} has no setting {lost[0]}")
        return f"not exportable, since {reason}" if reason else None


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
