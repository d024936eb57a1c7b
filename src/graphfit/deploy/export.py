"""A plan as one standard model file."""

import os
from pathlib import Path

import msgspec

from graphfit.engines.contract import engine
from graphfit.errors import InputError
from graphfit.formats import read_model, write_model
from graphfit.plan.executor import settings_of
from graphfit.plan.folder import Plan


class Export(msgspec.Struct):
    """The plan's time and error hold for this file only on `target`, with `settings`."""

    path: str
    target: str
    settings: dict[str, str]
    notes: list[str]


def _require_destination(path: Path, plan: Plan, suffix: str) -> None:
    if plan.folder.resolve() in path.resolve().parents:
        raise InputError(f"{path} lies inside the plan. Choose a path outside it.")
    if path.suffix.lower() != suffix or path.is_dir():
        raise InputError(f"{path} is no name for this plan's model. Choose one that ends in {suffix}.")
    if path.exists():
        try:
            is_ours = read_model(path).producer_name == "graphfit"
        except InputError:
            is_ours = False
        if not is_ours:
            raise InputError(
                f"{path} holds something that graphfit did not export. Choose another path, or remove it."
            )


def export(plan: Plan | str | os.PathLike[str], path: str | os.PathLike[str]) -> Export:
    """Write the tuned model of a one-stage plan. It replaces only an earlier export."""
    plan = plan if isinstance(plan, Plan) else Plan.open(plan)
    routes = plan.manifest.variants[0].routes
    route = next((route for route in routes if route.guard.max_elements is None), routes[0])
    stage = route.stages[0]
    if len(route.all_stages) > 1 or stage.file is None:
        parts = ", ".join(f"{each.target} {each.precision}" for each in route.all_stages)
        way_out = "Place again with --model-out" if stage.simulated_on else "Tune again with --single-stage"
        raise InputError(
            f"This plan has {len(route.all_stages)} stages ({parts}), and one file runs on one engine at one "
            f"precision. {way_out}."
        )
    _require_destination(Path(path), plan, Path(stage.file).suffix)
    plan.require_intact(stage.file)
    model = read_model(plan.folder / stage.file)
    model.producer_name, model.producer_version = "graphfit", plan.manifest.written_by.rpartition(" ")[2]
    write_model(model, path)
    notes = []
    if route.guard.shapes:
        notes.append(
            f"The plan's figures are for the input sizes {route.guard.shapes}; the file leaves them free."
        )
    if route.guard.max_elements is not None:
        notes.append(f"The plan's figures are for feeds of up to {route.guard.max_elements} elements.")
    if route.guard.int32:
        notes.append(f"The values of these inputs must fit into 32 bits: {', '.join(route.guard.int32)}.")
    if route.rows or stage.lengths:
        notes.append("The plan also pads or regroups rows, which a file cannot: its time may be longer.")
    if route.guard.unfed:
        notes.append(f"These inputs are fixed to their defaults: {', '.join(route.guard.unfed)}.")
    settings = engine(stage.engine).configuration(settings_of(stage))
    return Export(str(path), stage.simulated_on or stage.target, settings, notes)
