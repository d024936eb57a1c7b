"""Which ops that compute keep the followed axis apart, or combine it only under the mask."""

from collections.abc import Sequence

import numpy as np

from graphfit.graph import kinds
from graphfit.graph.rows import elements
from graphfit.graph.rows.elements import ORDINARY, ZERO, Choices
from graphfit.graph.rows.layout import follows, shifted
from graphfit.graph.rows.trace import Marks, Place, State, Step, Unproven, unmarked

_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
# Op kind -> the first axis along which it combines elements. It keeps the axes before that one.
_MIXES_FROM = {
    **dict.fromkeys(
        ["Conv", "ConvTranspose", "DepthToSpace", "GroupNormalization", "LRN", "SpaceToDepth"], 1
    ),
    **dict.fromkeys(["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LpPool", "MaxPool"], 2),
    "InstanceNormalization": 2,
    "Resize": 1,
}


@follows(*kinds.ELEMENTWISE)
def _elementwise(step: Step) -> State:
    rank = len(step.shape(None))
    wholes = [step.choices(index) for index in step.given]
    operands = [
        {shifted(place, rank - len(step.shape(index))): marks for place, marks in step.places(index).items()}
        for index in step.given
    ]
    to = step.trace.facts[step.value(None)].dtype
    kind = "Identity" if step.kind == "Cast" and to is not None and to.is_floating_point() else step.kind

    def result(choices: Sequence[Choices]) -> Choices:
        return elements.combined(kind, choices, lambda numbers: _compute(step, numbers))

    places = {}
    for place in (place for operand in operands for place in operand):
        marks = [o.get(place) or Marks(whole, whole) for o, whole in zip(operands, wholes, strict=True)]
        places[place] = Marks(result([m.off for m in marks]), result([m.on for m in marks]))
    return State(places, result(wholes))


def _compute(step: Step, numbers: Sequence[float]) -> Choices:
    arrays: list[np.ndarray | None] = [None] * len(step.node.inputs)
    for index, number in zip(step.given, numbers, strict=True):
        dtype = step.trace.facts[step.value(index)].dtype
        if dtype is None:
            return elements.ANYTHING
        arrays[index] = np.array(number).astype(dtype.numpy())
    results = step.trace.dialect.evaluate(step.node, arrays)
    return elements.of_constant(results[0]) if results else elements.ANYTHING


@follows("Identity", "Dropout")
def _identity(step: Step) -> State:
    return step.kept()


@follows("BatchNormalization", "DequantizeLinear", "QuantizeLinear")
def _by_channel(step: Step) -> State:
    step.require_fixed()
    if step.attribute("training_mode") or len(step.node.outputs) > 1:
        raise Unproven("takes statistics of the batch")
    if any(size != 1 for size in step.shape(1)):
        step.avoid([step.axis(1)], "has parameters for each of the")
    return unmarked(step.places(0), elements.blurred(list(step.choices(0))))


@follows(*_MIXES_FROM)
def _windowed(step: Step) -> State:
    step.require_fixed()
    first = _MIXES_FROM[step.kind] if step.trace.dialect.channel_axis == 1 else 1
    step.avoid(range(first, len(step.shape(0))), "mixes")
    if step.shape(None)[0] != step.shape(0)[0]:
        step.avoid([0], "may resize the")
    if any(value.uses() or value.is_graph_output() for value in step.node.outputs[1:]):
        raise Unproven("gives indices into the whole batch")
    return unmarked(step.places(0))


@follows("LayerNormalization", "RMSNormalization")
def _normalize(step: Step) -> State:
    step.require_fixed()
    step.avoid(range(step.axis(-1), len(step.shape(0))), "normalizes over")
    return unmarked(step.places(0))


@follows("Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK")
def _along_axis(step: Step) -> State:
    step.require_fixed()
    flattens = step.kind.endswith("max") and step.trace.dialect.opset < 13
    axes = range(step.axis(1), len(step.shape(0))) if flattens else [step.axis(-1)]
    if step.kind != "Softmax":
        step.avoid(axes, "mixes")
    places = dict(unmarked(step.places(0)).places)
    for place, marks in step.places(0).items():
        if place.axis in axes:
            step.require_masked(0, place, _is_suppressed(marks), "mixes")
            places[place] = Marks(ZERO, ORDINARY)
    return State(places)


def _is_suppressed(marks: Marks) -> bool:
    return all(map(elements.is_low, marks.off)) and all(map(elements.is_ordinary, marks.on))


@follows("CumSum")
def _cumulative(step: Step) -> State:
    step.require_fixed()
    (axis,) = step.argument("axis")
    axis %= len(step.shape(0))
    if not step.trace.is_length or step.attribute("reverse") or not step.is_whole_axis(0, Place(axis)):
        step.avoid([axis], "sums over")
    return unmarked(step.places(0), elements.blurred(list(step.choices(0))))


@follows(*kinds.REDUCTIONS, "ArgMax", "ArgMin")
def _reduce(step: Step) -> State:
    step.require_fixed()
    rank = len(step.shape(0))
    named = [step.axis(0)] if step.kind.startswith("Arg") else step.argument("axes")
    axes = {axis % rank for axis in named or ([] if step.attribute("noop_with_empty_axes") else range(rank))}
    dropped = () if step.attribute("keepdims", 1) else axes
    places, choices = [], step.choices(0)
    for place, marks in step.places(0).items():
        if place.axis not in axes:
            places.append(shifted(place, -sum(axis < place.axis for axis in dropped)))
            continue
        is_masked = _is_suppressed(marks) if step.kind == "ReduceMax" else marks.off == ZERO
        step.require_masked(0, place, is_masked and step.kind in (*_SUMS, "ReduceMax"), "reduces over")
        choices = marks.on
    return unmarked(places, elements.blurred(list(choices)))


@follows("Gemm", "MatMul")
def _product(step: Step) -> State:
    ranks = [len(step.shape(0)), len(step.shape(1))]
    rank = len(step.shape(None))
    places: list[Place] = []
    summed: list[dict[Place, Marks]] = [{}, {}]
    for side, transposed in enumerate([step.attribute("transA", 0), step.attribute("transB", 0)]):
        inner = max(0, ranks[side] - 1 - (side ^ bool(transposed)))
        for place, marks in step.places(side).items():
            if place.axis == inner:
                summed[side][place] = marks
            elif ranks[1 - side] == 1:
                places.append(shifted(place, -(place.axis > inner)))
            elif place.axis < ranks[side] - 2:
                places.append(shifted(place, rank - ranks[side]))
            else:
                places.append(place._replace(axis=rank - 2 + side))
    is_masked = all(summed) and any(marks.off == ZERO for side in summed for marks in side.values())
    for side in (0, 1):
        for place in summed[side]:
            step.require_masked(side, place, is_masked, "sums over")
    if 2 not in step.given:
        return unmarked(places)
    places += [shifted(place, rank - len(step.shape(2))) for place in step.places(2)]
    return unmarked(places, elements.blurred(list(step.choices(2))))
