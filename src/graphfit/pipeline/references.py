"""Outputs that share storage with an input or another output, or that come back as the next call's input."""

import dataclasses
import re
from typing import Literal

import onnx_ir as ir

from graphfit.graph import kinds
from graphfit.rewrite.view import View

# Words that say on which side of a call a state is, and nothing about which state it is.
_INPUT_WORDS = re.compile(
    r"past_key_values?|past|prev(ious)?|init(ial)?|(?<![a-z])in(put)?(?![a-z])|(?<=[hc])_?0$"
)
_OUTPUT_WORDS = re.compile(
    r"present(_key_values?)?|next|new|final|updated|(?<![a-z])out(put)?(?![a-z])|(?<=^[hc])_?n$|(?<=state)_?n$"
)


@dataclasses.dataclass(frozen=True)
class Reference:
    kind: Literal["alias", "state"]
    source: str  # An input, or for an alias also an earlier output.
    output: str


def find_references(view: View) -> list[Reference]:
    graph = view.model.graph
    inputs = {_stem(_INPUT_WORDS, value): value for value in graph.inputs if not value.is_initializer()}
    holders = {value: value.name or "" for value in graph.inputs}
    references = []
    for output in graph.outputs:
        name, storage = output.name or "", _storage(view, output)
        if storage in holders:
            references.append(Reference("alias", holders[storage], name))
            continue
        holders[storage] = name
        stem = _stem(_OUTPUT_WORDS, output)
        state = (inputs.get(stem) if stem else None) or _grown_input(view, output)
        if state is not None and _can_feed(view, output, state):
            references.append(Reference("state", state.name or "", name))
    return references


def _stem(words: re.Pattern[str], value: ir.Value) -> str:
    return re.sub(r"[\W_]+", " ", words.sub("", (value.name or "").lower())).strip()


def _storage(view: View, value: ir.Value) -> ir.Value:
    while (node := view.producer(value, "Identity", *kinds.RESHAPING)) and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _grown_input(view: View, output: ir.Value) -> ir.Value | None:
    """The input that `output` extends along an axis of free size, as a key-value cache does."""
    concat = view.producer(output, "Concat")
    first = concat and concat.inputs[0]
    if not concat or not first or not first.is_graph_input() or not (shape := view.shape(first)):
        return None
    is_free = not isinstance(shape[view.attribute(concat, "axis")], int)
    return (
        first
        if is_free and not any(value and value.is_graph_input() for value in concat.inputs[1:])
        else None
    )


def _can_feed(view: View, output: ir.Value, state: ir.Value) -> bool:
    given, wanted = view.shape(output), view.shape(state)
    if view.dtype(output) != view.dtype(state):
        return False
    if given is None or wanted is None:
        return True
    sizes = zip(given, wanted, strict=False)
    return len(given) == len(wanted) and all(
        a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in sizes
    )
