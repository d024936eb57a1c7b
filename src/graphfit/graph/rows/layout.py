"""Where the followed axis goes in ops that move elements."""

from collections.abc import Callable

from graphfit.graph import dims, kinds
from graphfit.graph.rows import elements
from graphfit.graph.rows.trace import Marks, Place, State, Step, Unproven, mentions, unmarked

Rule = Callable[[Step], State]
RULES: dict[str, Rule] = {}
# Op kind -> its first input that may be computed from the size of the followed axis.
SIZE_ARGUMENTS = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Resize": 3, "Slice": 2}


def follows(*op_kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_kinds, rule))
        return rule

    return register


def shifted(place: Place, by: int) -> Place:
    return place._replace(axis=place.axis + by)


@follows("Transpose")
def _transpose(step: Step) -> State:
    perm = list(step.attribute("perm") or reversed(range(len(step.shape(0)))))
    return step.moved({place: place._replace(axis=perm.index(place.axis)) for place in step.places(0)})


@follows(*kinds.RESHAPING)
def _reshape(step: Step) -> State:
    step.require_fixed()
    source, target = step.shape(0), step.shape(None)

    def find(place: Place) -> Place:
        ahead = dims.product(source[: place.axis]) * place.outer
        for axis, size in enumerate(target):
            outer = dims.quotient(ahead, dims.product(target[:axis]))
            if outer is not None and dims.quotient(size, outer * step.trace.symbol) is not None:
                return Place(axis, outer)
        raise Unproven(f"may move elements between {step.trace.noun}")

    return step.moved({place: find(place) for place in step.places(0)})


def _new_places(step: Step) -> list[Place]:
    return [Place(axis) for axis, size in enumerate(step.shape(None)) if size == step.trace.symbol]


@follows("Expand")
def _expand(step: Step) -> State:
    step.require_fixed()
    added = len(step.shape(None)) - len(step.shape(0))
    old = step.moved({place: shifted(place, added) for place in step.places(0)})
    source = (1,) * added + step.shape(0)
    new = unmarked([place for place in _new_places(step) if source[place.axis] == 1], old.choices)
    return old._replace(places={**new.places, **old.places})


@follows("ConstantOfShape")
def _fill(step: Step) -> State:
    step.require_fixed(0)
    fill = step.attribute("value")
    return unmarked(_new_places(step), elements.ZERO if fill is None else elements.of_constant(fill.numpy()))


@follows("Range")
def _range(step: Step) -> State:
    step.require_fixed(0)
    if not step.trace.is_length:
        raise Unproven("numbers the rows")
    if step.state(2).is_size:
        raise Unproven("steps by a size that padding changes")
    return unmarked(_new_places(step))


@follows("Slice")
def _slice(step: Step) -> State:
    step.require_fixed()
    trace, source, result = step.trace, step.shape(0), step.shape(None)
    starts, ends = step.argument("starts"), step.argument("ends")
    axes, strides = step.argument("axes", range(len(starts))), step.argument("steps", [1] * len(starts))
    places, choices = dict(step.places(0)), step.choices(0)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        axis %= len(source)
        if any(place.axis == axis for place in places):
            if (start, stride, result[axis]) != (0, 1, source[axis]):
                _require_first(step, axis, (start, end, stride) == (0, 1, 1))
                del places[Place(axis)]
        elif mentions(end, trace.symbol):
            if (
                not trace.is_length
                or stride != 1
                or not dims.at_least(start, 0)
                or end - start != trace.symbol
            ):
                raise Unproven(f"cuts by the number of {trace.noun}")
            trace.aliases[result[axis]] = trace.symbol
            places[Place(axis)] = Marks(choices, choices)
    return State(places, choices)


def _require_first(step: Step, axis: int, is_first: bool) -> None:
    if not step.trace.is_length:
        raise Unproven("picks among the rows")
    if not is_first or not step.is_whole_axis(0, Place(axis)):
        raise Unproven("reads another position than the first")


@follows("Gather")
def _gather(step: Step) -> State:
    axis, added = step.axis(0), len(step.shape(1)) - 1
    if any(place.axis == axis for place in step.places(0)):
        indices = step.trace.facts[step.value(1)].constant
        _require_first(step, axis, indices is not None and not indices.any())
    moves = {p: shifted(p, added if p.axis > axis else 0) for p in step.places(0) if p.axis != axis}
    if not step.places(1):
        return step.moved(moves)
    return unmarked([*moves.values(), *(shifted(place, axis) for place in step.places(1))])


@follows("GatherElements")
def _gather_elements(step: Step) -> State:
    axis = step.axis(0)
    step.avoid([axis], "picks among the")
    if set(step.places(0)) != {place for place in step.places(1) if place.axis != axis}:
        raise Unproven(f"pairs the {step.trace.noun} with a fixed table")
    return unmarked(step.places(1), step.choices(0))


@follows("Concat")
def _concat(step: Step) -> State:
    for index in step.given:
        step.avoid([step.axis(0)], "joins", index)
        if step.places(index).keys() != step.places(0).keys():
            raise Unproven(f"joins tensors that differ in their {step.trace.noun}")
    return unmarked(step.places(0), elements.blurred([e for i in step.given for e in step.choices(i)]))


@follows("Split")
def _split(step: Step) -> State:
    step.require_fixed()
    step.avoid([step.axis(0)], "splits the")
    return step.kept()


@follows("Tile")
def _tile(step: Step) -> State:
    step.require_fixed()
    step.avoid([axis for axis, times in enumerate(step.argument("repeats")) if times != 1], "repeats the")
    return step.kept()


@follows("Pad")
def _pad(step: Step) -> State:
    step.require_fixed()
    rank, pads = len(step.shape(0)), step.argument("pads")
    axes = step.argument("axes", range(rank))
    step.avoid([axis % rank for axis, pad in zip([*axes, *axes], pads, strict=True) if pad != 0], "pads the")
    return unmarked(step.places(0), elements.blurred([e for i in step.given for e in step.choices(i)]))
