"""Which of a plan's routes an export holds, and what it has to leave out."""

from collections.abc import Sequence

from msgspec.structs import replace

from graphfit.deploy.script import condition
from graphfit.errors import InputError
from graphfit.plan.exportable import FORMATS, Format
from graphfit.plan.feeds import spell_shape
from graphfit.plan.schema import Route


def _main(routes: Sequence[Route]) -> Route:
    """Those before it only make small feeds faster."""
    return next((route for route in routes if route.guard.max_elements is None), routes[0])


def _on_one_engine(route: Route) -> Route:
    """Close calls are run again exactly, which the engine that has run the whole model can do too."""
    targets = {stage.target for stage in route.stages}
    if route.referral is None or len(targets) > 1:
        return route
    [target] = targets
    stages = [
        stage if stage.target == target else replace(stage, target=target, options={}, lengths=None)
        for stage in route.referral.stages
    ]
    return replace(route, referral=replace(route.referral, stages=stages))


def _obstacle(routes: Sequence[Route], wanted: Format) -> str | None:
    # Other routes may be left out: the next one takes their feeds, or the export refuses those.
    needed = [_main(routes), *(route for route in routes if route.rows)]
    return next(filter(None, (wanted.obstacle(_on_one_engine(route)) for route in needed)), None)


def _other_formats(routes: Sequence[Route]) -> str:
    """As the end of a sentence that names a first way out."""
    names = [name for name, each in FORMATS.items() if not _obstacle(routes, each)]
    return f", or export it with --format {' or '.join(names)}" if names else ""


def for_folder(routes: Sequence[Route], wanted: Format) -> list[Route]:
    if reason := _obstacle(routes, wanted):
        as_one_file = ", or export one file, without --format" * (len(_main(routes).all_stages) == 1)
        raise InputError(
            f"This plan cannot be exported to {wanted.name}: {reason}. "
            f"Tune again with --exportable-to {wanted.name}{_other_formats(routes) or as_one_file}."
        )
    if wanted.is_server:
        return [_main(routes)]
    kept: list[Route] = []
    for route in map(_on_one_engine, routes):
        if not wanted.obstacle(route) and (not kept or condition(kept[-1].guard)):
            kept.append(route)
    return kept


def for_one_file(routes: Sequence[Route]) -> Route:
    route = _main(routes)
    stage = route.stages[0]
    if len(route.all_stages) > 1 or stage.file is None:
        parts = ", ".join(f"{each.target} {each.precision}" for each in route.all_stages)
        again = "Place again with --model-out" if stage.simulated_on else "Tune again with --single-stage"
        raise InputError(
            f"This plan has {len(route.all_stages)} stages ({parts}), and one file runs on one engine at one "
            f"precision. {again}{_other_formats(routes)}."
        )
    return Route([replace(stage, lengths=None)], route.guard)


def limits(routes: Sequence[Route], kept: Sequence[Route], wanted: Format | None) -> list[str]:
    """What the user of an export has to know. No format stands for one file."""
    notes, guard, main = [], kept[-1].guard, _main(routes)
    if guard.shapes:
        sizes = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in guard.shapes.items())
        others = "the export refuses others" if wanted else "the file leaves them free"
        notes.append(f"The plan's figures are for the input sizes {sizes}; {others}.")
    if guard.max_elements is not None:
        notes.append(f"The plan's figures are for feeds of up to {guard.max_elements} elements.")
    if narrowed := dict.fromkeys(name for route in kept for name in route.guard.int32):
        notes.append(f"The values of these inputs must fit into 32 bits: {', '.join(narrowed)}.")
    if guard.unfed:
        notes.append(f"These inputs are fixed to their defaults: {', '.join(guard.unfed)}.")
    if not wanted and (main.rows or main.stages[0].lengths):
        notes.append("The plan also pads or regroups rows, which a file cannot: its time may be longer.")
    return notes
