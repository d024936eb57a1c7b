"""Trace the batch through a model, then the length under each input that may be its mask."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from graphfit.graph import dims, walk
from graphfit.graph.dialect import Dialect
from graphfit.graph.facts import Facts
from graphfit.graph.origin import origin
from graphfit.graph.rows import arithmetic, elements  # noqa: F401  (It registers its rules.)
from graphfit.graph.rows.layout import RULES, SIZE_ARGUMENTS
from graphfit.graph.rows.trace import (
    BATCH,
    LENGTH,
    Marks,
    Place,
    State,
    Step,
    Trace,
    Unproven,
    mentions,
    unmarked,
)

_MASK = State({Place(1): Marks(elements.ZERO, elements.ONE)}, elements.ZERO | elements.ONE)


class Padding(NamedTuple):
    """In a row whose mask holds zeros and ones and starts with a one, trailing zeros may be cut off."""

    mask: str
    inputs: list[str]  # Those that have the length on axis 1.
    outputs: list[str]  # Likewise. No other output has it.


class RowProof(NamedTuple):
    independent: bool
    padding: Padding | None = None
    reason: str = ""  # Why rows are not proven independent or, if they are, why there is no padding.


class _Refusal(Exception):
    def __init__(self, reason: str, progress: int = -1) -> None:
        self.reason, self.progress = reason, progress


def required_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def prove_rows(model: ir.Model, dialect: Dialect, mask: str | None = None) -> RowProof:
    """What is certain about the leading axis of all required inputs, and about padding.

    Only `mask` is tried if it is given. Otherwise the mask is the input that the proof cannot do without.
    """
    inputs, declared = required_inputs(model), Facts(model, dialect)
    shapes = {value: declared[value].shape or () for value in inputs}
    try:
        _prove_independence(model, dialect, shapes)
    except _Refusal as refusal:
        return RowProof(False, reason=refusal.reason)
    refusals = []
    for value, shape in shapes.items():
        if len(shape) == 2 and mask in (None, value.name):
            try:
                return RowProof(True, _prove_padding(model, dialect, shapes, value, is_named=bool(mask)))
            except _Refusal as refusal:
                refusals.append(refusal)
    if not refusals:
        return RowProof(True, reason="no input is a [batch, length] mask")
    # The real mask gets past the attention layers, so its reason is the telling one.
    return RowProof(True, reason=max(refusals, key=lambda refusal: refusal.progress).reason)


def _prove_independence(model: ir.Model, dialect: Dialect, shapes: Mapping[ir.Value, dims.Shape]) -> None:
    if not shapes:
        raise _Refusal("the model has no inputs")
    for value, shape in shapes.items():
        if not shape or isinstance(shape[0], int):
            raise _Refusal(f"the input {value.name!r} has no leading axis of free size")
    facts = _facts(model, dialect, {value: (BATCH, *shape[1:]) for value, shape in shapes.items()})
    trace = Trace(dialect, facts, BATCH)
    trace.states = dict.fromkeys(shapes, unmarked([Place(0)]))
    _follow(model, trace)
    for value in model.graph.outputs:
        if not _lies_on(trace, value, 0):
            raise _Refusal(f"the output {value.name!r} does not have the batch as its leading axis")


def _prove_padding(
    model: ir.Model, dialect: Dialect, shapes: Mapping[ir.Value, dims.Shape], mask: ir.Value, is_named: bool
) -> Padding:
    length = shapes[mask][1]
    if isinstance(length, int):
        raise _Refusal(f"the input {mask.name!r} has a fixed length")
    padded = [value for value, shape in shapes.items() if shape[1:2] == (length,)]
    if padded == [mask]:  # The exporter did not say which lengths are equal. Each call checks that they are.
        padded = [value for value, shape in shapes.items() if not dims.is_static(shape[1:2])]
    facts = _facts(
        model,
        dialect,
        {
            v: (BATCH, LENGTH, *shape[2:]) if v in padded else (BATCH, *shape[1:])
            for v, shape in shapes.items()
        },
    )
    trace = Trace(dialect, facts, LENGTH)
    trace.states = {**dict.fromkeys(padded, unmarked([Place(1)])), mask: _MASK}
    try:
        _follow(model, trace)
    except _Refusal as refusal:
        raise _Refusal(f"with {mask.name!r} as the mask, {refusal.reason}", refusal.progress) from None
    if not (trace.relies_on_mask or is_named):
        raise _Refusal("the model masks nothing")
    outputs = [value for value in model.graph.outputs if trace.states[value].places]
    for value in outputs:
        if not _lies_on(trace, value, 1):
            raise _Refusal(
                f"the output {value.name!r} has the length elsewhere than on axis 1", len(model.graph)
            )
    return Padding(mask.name or "", _names(padded), _names(outputs))


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]


def _facts(model: ir.Model, dialect: Dialect, shapes: Mapping[ir.Value, dims.Shape]) -> Facts:
    facts = Facts(model, dialect)
    for value, shape in shapes.items():
        facts[value] = facts[value]._replace(shape=shape)
    facts.infer_graph(model.graph)
    return facts


def _lies_on(trace: Trace, value: ir.Value, axis: int) -> bool:
    places, shape = trace.states.get(value, State()).places, trace.facts[value].shape
    return list(places) == [Place(axis)] and shape is not None and shape[axis] == trace.symbol


def _follow(model: ir.Model, trace: Trace) -> None:
    needed, nodes = set(model.graph.outputs), []
    for node in reversed(model.graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(walk.values_read(node))
            nodes.append(node)
    for progress, node in enumerate(reversed(nodes)):
        try:
            trace.states.update(dict.fromkeys(node.outputs, _state_after(Step(trace, node))))
        except Unproven as why:
            raise _Refusal(f"the {node.op_type} node {origin(node)[0]!r} {why}", progress) from None
    for value in model.graph.outputs:
        if trace.states.setdefault(value, State()).is_size:
            raise _Refusal(f"the output {value.name!r} depends on the number of {trace.noun}", len(nodes))


def _state_after(step: Step) -> State:
    trace, node = step.trace, step.node
    if not step.kind or not trace.dialect.is_pure(node):
        raise Unproven("is random" if trace.dialect.is_random(node) else "is an unknown op")
    read = [trace.states.get(value, State()) for value in walk.values_read(node)]
    has_places = any(state.places for state in read)
    if not has_places and not any(state.is_size for state in read):
        return _constant(step)
    if step.kind in ("Shape", "Size") or (not has_places and _is_size_arithmetic(step)):
        return _size(step)
    if step.kind not in RULES:
        raise Unproven(f"is not known to keep {trace.noun} apart")
    for index in (index for index in step.given if step.state(index).is_size):
        data = trace.facts[step.value(index)].data
        if (
            index < SIZE_ARGUMENTS.get(step.kind, len(node.inputs))
            or data is None
            or None in data.ravel().tolist()
        ):
            raise Unproven(f"computes with the number of {trace.noun}")
    state = RULES[step.kind](step)
    for value in node.outputs:
        if value.name != "":
            _check_shape(trace, step.shape_of(value), state)
    return state


def _constant(step: Step) -> State:
    """Of a node that the followed axis does not reach. It may yet make the number that a mask selects."""
    tensor = step.trace.dialect.constant_of(step.node)
    data = step.trace.facts[step.value(None)].constant if tensor is None else tensor.numpy()
    if data is not None:
        return State(choices=elements.of_constant(data))
    return State(choices=elements.blurred([e for index in step.given for e in step.choices(index)]))


def _is_size_arithmetic(step: Step) -> bool:
    return all(dims.is_static(step.trace.facts[value].shape) for value in step.node.outputs)


def _size(step: Step) -> State:
    """Sizes of other axes, picked from a shape, are constants here."""
    data = [step.trace.facts[value].data for value in step.node.outputs]
    sizes = tuple(size for each in data for size in ([None] if each is None else each.ravel().tolist()))
    if None in sizes or mentions(sizes, step.trace.symbol):
        return State(is_size=True)
    return _constant(step) if len(data) == 1 else State()


def _check_shape(trace: Trace, shape: dims.Shape, state: State) -> None:
    """Each axis grows with the followed one exactly as its places say, so that no broadcast is hidden."""
    if not trace.is_length and len(state.places) > 1:
        raise Unproven("pairs each row with the others")
    for axis, size in enumerate(shape):
        rest = dims.quotient(size, dims.product(trace.symbol for place in state.places if place.axis == axis))
        if rest is None or mentions(rest, trace.symbol):
            raise Unproven(f"gives a shape that is not known to follow the number of {trace.noun}")
