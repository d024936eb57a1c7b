"""Follow one axis of the inputs, the batch or the length, through a graph.

The claim for each value: leave out some indices along that axis of the inputs, and the value loses the same
indices at each of its `places` and is otherwise unchanged. Any rows may be left out or reordered; positions
only from the end, where the mask is zero.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from graphfit.graph import dims
from graphfit.graph.dialect import Dialect
from graphfit.graph.facts import Facts
from graphfit.graph.rows import elements
from graphfit.graph.rows.elements import Choices

BATCH = dims.symbol("(batch)")
LENGTH = dims.symbol("(length)")


class Unproven(Exception):
    """The message completes a sentence about a node."""


class Place(NamedTuple):
    """Where the followed axis lies. The length in [batch * length, width] is at Place(0, batch)."""

    axis: int
    outer: dims.Dim = 1


class Marks(NamedTuple):
    """The elements at positions where the mask is zero, and where it is one."""

    off: Choices
    on: Choices


class State(NamedTuple):
    places: Mapping[Place, Marks] = {}
    choices: Choices = elements.ORDINARY  # For any element.
    is_size: bool = False  # Computed from the size of the followed axis, and so good only for shapes.


def unmarked(places: Iterable[Place], choices: Choices = elements.ORDINARY) -> State:
    return State(dict.fromkeys(places, Marks(choices, choices)), choices)


def mentions(size: Any, symbol: dims.Sym) -> bool:
    """Whether a size, or a part of the formula of one, may change with `symbol`."""
    if isinstance(size, tuple | frozenset):
        return any(mentions(part, symbol) for part in size)
    if not isinstance(size, dims.Sym):
        return False
    (name,) = next(iter(symbol.terms))
    if size.formula[:1] == ("div",):
        parts = tuple(dims.quotient(part, symbol) for part in size.formula[1:])
        return mentions(size.formula if None in parts else parts, symbol)
    return any(name in factors for factors in size.terms) or mentions(size.formula, symbol)


class Trace:
    def __init__(self, dialect: Dialect, facts: Facts, symbol: dims.Sym) -> None:
        self.dialect, self.facts, self.symbol = dialect, facts, symbol
        self.is_length = symbol == LENGTH
        self.noun = "positions" if self.is_length else "rows"
        self.states: dict[ir.Value, State] = {}  # Constants are left out.
        self.relies_on_mask = False
        # A table cut to the length has that length: past the table's end, the model fails anyway.
        self.aliases: dict[dims.Dim, dims.Dim] = {}


class Step:
    """One node of a trace. Inputs are named by their index, and None is the first output."""

    def __init__(self, trace: Trace, node: ir.Node) -> None:
        self.trace, self.node = trace, node
        self.kind = trace.dialect.rule_kind(node)
        self.given = [index for index, value in enumerate(node.inputs) if value is not None]

    def value(self, index: int | None) -> ir.Value:
        value = self.node.outputs[0] if index is None else self.node.inputs[index]
        assert value is not None
        return value

    def state(self, index: int) -> State:
        return self.trace.states.get(self.value(index)) or State()

    def places(self, index: int) -> Mapping[Place, Marks]:
        return self.state(index).places

    def choices(self, index: int) -> Choices:
        value = self.value(index)
        if value in self.trace.states or value.const_value is None or value.is_graph_input():
            return self.state(index).choices
        return elements.of_constant(value.const_value.numpy())

    def shape(self, index: int | None) -> dims.Shape:
        return self.shape_of(self.value(index))

    def shape_of(self, value: ir.Value) -> dims.Shape:
        shape = self.trace.facts[value].shape
        if shape is None:
            raise Unproven("works on a tensor of unknown shape")
        return tuple(self.trace.aliases.get(size, size) for size in shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.trace.dialect.attribute(self.node, name, default)

    def argument(self, name: str, default: Any = None) -> Any:
        """The elements of an argument such as "axes", be it an attribute or an input in this opset."""
        index = self.trace.dialect.argument_index(self.kind, name)
        if index is None or index not in self.given:
            return self.attribute(name, default)
        fact = self.trace.facts[self.value(index)]
        data = fact.data if name in ("starts", "ends") else fact.constant  # Only these may be sizes.
        if data is None or None in data.ravel().tolist():
            raise Unproven(f"gets its {name} only at run time")
        return data.ravel().tolist()

    def axis(self, default: int) -> int:
        return self.attribute("axis", default) % len(self.shape(0))

    def is_whole_axis(self, index: int, place: Place) -> bool:
        return self.shape(index)[place.axis] == self.trace.symbol

    def avoid(self, axes: Collection[int], verb: str, index: int = 0) -> None:
        """Refuse if the followed axis lies in one of these axes of an input."""
        if any(place.axis in axes for place in self.places(index)):
            raise Unproven(f"{verb} {self.trace.noun}")

    def require_fixed(self, first: int = 1) -> None:
        """Refuse if the inputs from `first` on vary along the followed axis."""
        if any(self.places(index) for index in self.given if index >= first):
            raise Unproven(f"has an argument that is computed from the {self.trace.noun}")

    def require_masked(self, index: int, place: Place, is_masked: bool, verb: str) -> None:
        """Refuse unless the op combines positions only, and the masked ones are known not to count."""
        if not self.trace.is_length:
            raise Unproven(f"{verb} rows")
        if not is_masked or not self.is_whole_axis(index, place):
            raise Unproven(f"{verb} positions, and the masked ones may count")
        self.trace.relies_on_mask = True

    def moved(self, places: Mapping[Place, Place]) -> State:
        """The elements of the first input, with each of its places that is left mapped to a new one."""
        return State({new: self.places(0)[old] for old, new in places.items()}, self.choices(0))

    def kept(self) -> State:
        return State(self.places(0), self.choices(0))
