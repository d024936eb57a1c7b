"""The content of `plan.json`.

Stored plans must open for ever, and defaults are not written: add fields with defaults, and change none.
"""

from collections.abc import Container, Iterable
from typing import Annotated, Any, Literal

import msgspec

from graphfit.plan.lengths import Lengths
from graphfit.plan.records import Positive, Record
from graphfit.plan.rows import Rows

FORMAT_VERSION = 1

Dim = int | str | None  # A fixed size, a named one, or an unknown one.
FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*\Z")]  # No path can lead out of the folder.
_DTYPES = r"^(bool|object|u?int(2|4|8|16|32|64)|b?float16|float(32|64|[468]_e\dm\d\w*)|complex(64|128))\Z"
DataType = Annotated[str, msgspec.Meta(pattern=_DTYPES)]


def _require_among(names: Iterable[str | None], known: Container[str], what: str) -> None:
    for name in names:
        if name is not None and name not in known:
            raise ValueError(f"{name!r} is not among {what}")


class Port(Record, frozen=True):
    """An input or output, with the attributes of `onnxruntime.NodeArg`."""

    name: str
    type: str  # As ONNX spells it: "tensor(float)".
    shape: list[Dim] | None = None
    dtype: DataType | None = None  # As numpy spells it; absent for sequences, maps and optionals.
    optional: bool = False  # The model holds a default for it.
    quantization: tuple[float, int] | None = None  # Scale and zero point, where the integers stand for reals.


class Stage(Record, frozen=True):
    target: str  # `engine:device`, or the name of a described target.
    inputs: list[str]
    outputs: list[str]
    file: FileName | None = None
    step: str | None = None  # A built-in host step, in place of a file.
    # Of all that is not int8 in the file.
    precision: Literal["float32", "tfloat32", "bfloat16", "float16"] = "float32"
    threads: Positive = 1
    options: dict[str, str] = {}  # The engine's own settings, or the step's.
    shapes: dict[str, list[int | None]] = {}  # Input sizes that the route's guard makes certain.
    lengths: Lengths | None = None
    simulated_on: str | None = None  # The `engine:device` that stands in for a described target.

    @property
    def engine(self) -> str:
        return (self.simulated_on or self.target).partition(":")[0]

    @property
    def device(self) -> str:
        return (self.simulated_on or self.target).partition(":")[2]

    def __post_init__(self) -> None:
        if (self.file is None) == (self.step is None):
            raise ValueError("a stage has either a file or a step")
        _require_among(self.shapes, self.inputs, "the stage's inputs")
        if self.lengths:
            _require_among([self.lengths.mask], self.inputs, "the stage's inputs")
            _require_among(self.lengths.cropped_outputs, self.outputs, "the stage's outputs")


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
    overlap: bool = False  # Neighbouring stages on different targets run at once, where their inputs allow.

    @property
    def all_stages(self) -> list[Stage]:
        return self.stages + (self.referral.stages if self.referral else [])


class Machine(Record, frozen=True):
    cpu: str
    architecture: str
    features: list[str]
    engines: dict[str, str]  # Engine -> version.
    instruction_cap: str | None = None
    devices: dict[str, str] = {}  # Target -> the name of its hardware, for all but the CPU.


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


class Pooling(Record, frozen=True):
    """What was added after the model's first output. The budget holds for the result."""

    pool: Literal["mean", "cls"] | None = None
    normalize: bool = False


class File(Record, frozen=True):
    size: int
    crc32: int
    weights: list[FileName] = []  # The files in which this model keeps weights, which others may share.


class About(Record, frozen=True):
    """The model's own description, with the attributes of `onnxruntime.ModelMetadata`."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0


class Manifest(Record, frozen=True):
    format_version: Positive
    written_by: str
    model_name: str
    model_sha256: str
    inputs: list[Port]
    outputs: Annotated[list[Port], msgspec.Meta(min_length=1)]
    budget: Budget
    variants: Annotated[list[Variant], msgspec.Meta(min_length=1)]  # The tuned ones first.
    files: dict[FileName, File]  # Those named `<a stage's file>.*` belong to that stage.
    metadata: dict[str, str] = {}
    pooling: Pooling | None = None
    about: About = About()

    def __post_init__(self) -> None:
        inputs, outputs = [port.name for port in self.inputs], [port.name for port in self.outputs]
        _require_among([self.budget.mask], inputs, "the inputs")
        _require_among(self.budget.outputs, outputs, "the outputs")
        for file in self.files.values():
            _require_among(file.weights, self.files, "the listed files")
        for route in (route for variant in self.variants for route in variant.routes):
            guard = route.guard
            _require_among([*guard.shapes, *guard.unfed, *guard.int32], inputs, "the inputs")
            self._check(route.stages, inputs, outputs)
            if route.rows:
                _require_among(route.rows.inputs, inputs, "the inputs")
                _require_among(route.rows.trimmed_outputs, outputs, "the outputs")
            if route.referral:
                self._check(route.referral.stages, inputs, outputs)
                _require_among([route.referral.output], outputs, "the outputs")

    def _check(self, stages: list[Stage], inputs: list[str], outputs: list[str]) -> None:
        known = set(inputs)
        for stage in stages:
            _require_among([stage.file], self.files, "the listed files")
            _require_among(stage.inputs, known, "the inputs and what earlier stages make")
            known.update(stage.outputs)
        _require_among(outputs, known, "what the stages make")
