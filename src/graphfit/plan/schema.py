"""The content of `plan.json`. Stored plans must open for ever: add fields with defaults, and change none."""

from typing import Annotated, Any, Literal

import msgspec

from graphfit.plan.lengths import Lengths
from graphfit.plan.rows import Rows

FORMAT_VERSION = 1

Dim = int | str | None  # A fixed size, a named one, or an unknown one.
FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]  # No path can lead out of the folder.
Positive = Annotated[int, msgspec.Meta(ge=1)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Port(Record, frozen=True):
    """An input or output, with the attributes of `onnxruntime.NodeArg`."""

    name: str
    type: str  # As ONNX spells it: "tensor(float)".
    shape: list[Dim] | None = None
    dtype: str | None = None  # As numpy spells it; absent for sequences, maps and optionals.
    optional: bool = False  # The model holds a default for it.


class Stage(Record, frozen=True):
    target: str
    inputs: list[str]
    outputs: list[str]
    file: FileName | None = None
    step: str | None = None  # A built-in host step, in place of a file.
    precision: Literal["float32", "bfloat16", "float16"] = "float32"  # Of all that is not int8 in the file.
    threads: Positive = 1
    options: dict[str, str] = {}  # The engine's own settings, or the step's.
    shapes: dict[str, list[int | None]] = {}  # Input sizes that the route's guard makes certain.
    lengths: Lengths | None = None

    def __post_init__(self) -> None:
        if (self.file is None) == (self.step is None):
            raise ValueError("a stage has either a file or a step")


class Guard(Record, frozen=True):
    """The feeds that a route is right for. The empty guard admits all."""

    shapes: dict[str, list[int | None]] = {}  # Input -> its sizes; null is any size.
    max_elements: int | None = None  # Of all inputs together.
    unfed: list[str] = []  # Optional inputs whose defaults the route has built in.
    int32: list[str] = []  # 64-bit inputs that the route narrows, so their values must fit.


class Referral(Record, frozen=True):
    """A call whose `output` has a row shorter than `min_norm` is run again, by `stages`."""

    output: str
    min_norm: float
    stages: Annotated[list[Stage], msgspec.Meta(min_length=1)]


class Route(Record, frozen=True):
    stages: Annotated[list[Stage], msgspec.Meta(min_length=1)]  # Each reads only inputs and earlier stages.
    guard: Guard = Guard()
    rows: Rows | None = None
    referral: Referral | None = None

    @property
    def all_stages(self) -> list[Stage]:
        return self.stages + (self.referral.stages if self.referral else [])


class Machine(Record, frozen=True):
    cpu: str
    architecture: str
    features: list[str]
    engines: dict[str, str]  # Engine -> version.
    instruction_cap: str | None = None


class Variant(Record, frozen=True):
    routes: Annotated[list[Route], msgspec.Meta(min_length=1)]  # The first whose guard admits a feed runs it.
    machines: list[Machine] = []  # Where it was verified.
    exact: bool = False  # Right on any machine.
    measured: dict[str, Any] = {}  # What the search saw. For people: nothing runs on it.


class Budget(Record, frozen=True):
    metric: str
    max_error: float
    aggregate: str = "rms"
    outputs: dict[str, float] = {}  # Budgets that differ from `max_error`.
    mask: str | None = None  # The input whose zeros mark output positions that are of no interest.


class File(Record, frozen=True):
    size: int
    crc32: int


class Manifest(Record, frozen=True):
    format_version: int
    written_by: str
    model_name: str
    model_sha256: str
    inputs: list[Port]
    outputs: list[Port]
    budget: Budget
    variants: Annotated[list[Variant], msgspec.Meta(min_length=1)]  # The tuned one first.
    files: dict[FileName, File]
    metadata: dict[str, str] = {}

    def __post_init__(self) -> None:
        for route in (route for variant in self.variants for route in variant.routes):
            self._check(route.stages)
            if route.referral:
                self._check(route.referral.stages)
                if route.referral.output not in {port.name for port in self.outputs}:
                    raise ValueError(f"a referral reads {route.referral.output!r}, which is no output")

    def _check(self, stages: list[Stage]) -> None:
        known = {port.name for port in self.inputs}
        for stage in stages:
            if stage.file is not None and stage.file not in self.files:
                raise ValueError(f"the file {stage.file!r} is not listed")
            if missing := set(stage.inputs) - known:
                raise ValueError(f"a stage reads {min(missing)!r} before any stage makes it")
            known.update(stage.outputs)
        if missing := {port.name for port in self.outputs} - known:
            raise ValueError(f"no stage makes the output {min(missing)!r}")
