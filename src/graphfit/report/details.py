"""What only the page shows of a plan. It is too large for `plan.json`, so the page itself stores it."""

import base64
import gzip
import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import onnx_ir as ir

from graphfit.graph import walk
from graphfit.graph.origin import origin
from graphfit.pipeline.result import Report
from graphfit.plan.schema import Variant
from graphfit.report.outline import Group, outline
from graphfit.report.text import printable

_STORED = re.compile(r'<script type="text/plain" data-key="(\w+)">([\w+/=]*)</script>')
_MAX_BYTES = 1 << 28


class Node(msgspec.Struct, array_like=True):
    """`html/drawing.js` reads the fields by position."""

    name: str
    op: str
    kind: str  # Target and precision. Empty for the model's inputs and outputs.
    stage: int  # Counted from 1.
    share: float  # Of what `Details.basis` names.
    sources: list[int]
    result: str  # Type and shape.
    merged: list[str] = []  # The user's other nodes that it stands for.
    refusals: list[str] = []


class Layer(msgspec.Struct):
    """Layers that read one tensor, and the estimated errors at the outputs if they alone are rounded."""

    names: list[str]  # Of all the user's nodes that went into them.
    op: str
    precision: str
    added: float | None  # None if the plan does not round them to int8.
    static: float | None
    dynamic: float | None


class Boundary(msgspec.Struct):
    stage: int
    node: str
    reason: str


class Refusal(msgspec.Struct):
    """What a target or a pass left alone, for one reason."""

    by: str
    reason: str
    first_node: str
    nodes: int


class Rival(msgspec.Struct):
    """One way to run a piece, with its estimated costs."""

    first_node: str
    last_node: str
    kind: str
    time: float  # As a multiple of the chosen way's.
    error: float
    outcome: str


class Details(msgspec.Struct, kw_only=True):
    nodes: list[Node]
    outline: Group
    basis: str  # What the nodes' shares are of, and how they were found.
    shapes: dict[str, list[int | None]]  # Of a typical call's inputs.
    optimization: Report | None
    is_optimized: bool = True  # Whether the plan runs the graph that the passes made.
    forms: dict[str, str] = {}  # Name -> what it does.
    layers: list[Layer] = []
    boundaries: list[Boundary] = []
    refusals: list[Refusal] = []
    rivals: list[Rival] = []


class Step(NamedTuple):
    """An op of the graph that was placed. `members` are it and the nodes that only serve it."""

    name: str
    node: ir.Node
    members: Sequence[ir.Node]
    kind: str
    stage: int
    share: float
    refusals: Mapping[str, str]


def _described(values: Sequence[ir.Value]) -> str:
    typed = [value for value in values if value.dtype and value.shape is not None]
    return ", ".join(f"{str(value.dtype).lower()} {value.shape}" for value in typed)


def graph_of(graph: ir.Graph, steps: Sequence[Step]) -> tuple[list[Node], Group]:
    """The steps, followed by the model's inputs and outputs, and how they nest."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    maker = {value: index for index, step in enumerate(steps) for n in step.members for value in n.outputs}
    maker |= {value: index for index, value in enumerate(inputs, len(steps))}

    def sources(values: Sequence[ir.Value], own: int | None = None) -> list[int]:
        return sorted({maker[value] for value in values if value in maker and maker[value] != own})

    nodes = [
        Node(
            printable(step.name),
            printable(step.node.op_type),
            step.kind,
            step.stage,
            round(step.share, 7),
            sources([value for member in step.members for value in walk.values_read(member)], index),
            printable(_described(step.node.outputs)),
            [printable(name) for name in origin(step.node) if name != step.name],
            [printable(f"{target}: {reason}") for target, reason in step.refusals.items()],
        )
        for index, step in enumerate(steps)
    ]
    for op, values in (("Input", inputs), ("Output", graph.outputs)):
        for value in values:
            read = sources([value], len(nodes))
            nodes.append(Node(printable(str(value.name)), op, "", 0, 0, read, printable(_described([value]))))
    return nodes, outline(nodes)


def key_of(variant: Variant) -> str:
    """The same in every plan that the variant is merged into."""
    return hashlib.sha256(msgspec.json.encode(variant.measured, order="sorted")).hexdigest()[:16]


def packed(details: Details) -> str:
    """As text that no name can break out of."""
    return base64.b64encode(gzip.compress(msgspec.json.encode(details), 6, mtime=0)).decode()


def stored_in(page: str) -> dict[str, Details]:
    """By key. A page may be anybody's, so only what fits the types is taken from it."""
    found = {}
    for key, text in _STORED.findall(page):
        try:
            content = zlib.decompressobj(wbits=31).decompress(base64.b64decode(text), _MAX_BYTES)
            found[key] = msgspec.json.decode(content, type=Details)
        except (ValueError, zlib.error, RecursionError):
            continue
    return found
