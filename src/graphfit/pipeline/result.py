"""An optimized model, and what was done to it."""

import dataclasses
import os
from typing import Literal

import onnx
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats import dialect_of, write_model
from graphfit.pipeline.references import Reference
from graphfit.pipeline.toggles import Conflict, Toggles


@dataclasses.dataclass
class Refusal:
    rule: str
    reason: str
    nodes: list[str]


@dataclasses.dataclass
class PassRecord:
    """What one pass, or one target's hooks in one phase, did over all its runs."""

    name: str
    seconds: float = 0.0
    node_change: int = 0
    applied: dict[str, int] = dataclasses.field(default_factory=dict)
    declined: list[Refusal] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Rollback:
    """A rule or pass whose work was undone. The result was made without it."""

    owner: str
    rule: str | None
    node: str | None
    reason: str

    def __str__(self) -> str:
        what = f"the pass {self.owner}" if self.rule is None else f"{self.rule} of {self.owner}"
        return f"Left out {what}: {self.reason}" + (f" (at node {self.node!r})." if self.node else ".")


@dataclasses.dataclass
class Verification:
    status: Literal["verified", "not verified", "off"]
    detail: str
    error: float | None = None  # Measured against the original; the worst sample and output.
    tolerance: float | None = None


@dataclasses.dataclass
class Report:
    nodes_before: int
    nodes_after: int
    passes: list[PassRecord]
    rolled_back: list[Rollback]
    verification: Verification
    references: list[Reference]
    conflicts: list[Conflict]
    notes: list[str]
    lossy_error: float | None = None  # Measured on samples that the lossy passes did not see.
    seconds: float = 0.0


@dataclasses.dataclass
class Optimized:
    model: ir.Model
    report: Report
    toggles: Toggles

    def __repr__(self) -> str:
        report = self.report
        return f"Optimized({report.nodes_before} -> {report.nodes_after} nodes, {report.verification.status})"

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(self.model, path)

    def to_proto(self) -> onnx.ModelProto:
        if dialect_of(self.model).name != "onnx":
            raise InputError("A TFLite model has no ONNX form. Write it with `save`.")
        return onnx.ModelProto.FromString(dialect_of(self.model).serialize(self.model))
