"""A plan whose random draws are pinned, so that its results can be held against another's."""

import weakref

import msgspec

from graphfit.files import Scratch
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.formats.onnx.draws import may_draw
from graphfit.plan.folder import Plan, describe_file


def with_pinned_draws(plan: Plan) -> Plan:
    """A temporary copy, or the plan itself if it draws nothing."""
    routes = (route for variant in plan.manifest.variants for route in variant.routes)
    names = {stage.file for route in routes for stage in route.all_stages if stage.file}
    plan.require_intact(*names)
    if not any(may_draw(plan.folder / name) for name in names):
        return plan
    scratch = Scratch()
    for name in names:
        model = read_model(plan.folder / name)
        write_model(dialect_of(model).pinned(model), scratch.path / name)
    files = {path.name: describe_file(path) for path in scratch.path.iterdir()}
    pinned = Plan(msgspec.structs.replace(plan.manifest, files=files), scratch.path)
    weakref.finalize(pinned, scratch.close)
    return pinned
