"""A plan whose random draws are pinned, so that its results can be held against another's."""

from pathlib import Path

import msgspec

from graphfit.formats import dialect_of, read_model, write_model
from graphfit.formats.onnx.draws import may_draw
from graphfit.plan.folder import Plan, describe_file
from graphfit.tuning.packing import in_temporary_folder


def with_pinned_draws(plan: Plan) -> Plan:
    """A temporary copy, or the plan itself if it draws nothing."""
    routes = (route for variant in plan.manifest.variants for route in variant.routes)
    names = {stage.file for route in routes for stage in route.all_stages if stage.file}
    plan.require_intact(*names)
    if not any(may_draw(plan.folder / name) for name in names):
        return plan

    def write(folder: Path) -> Plan:
        for name in names:
            model = read_model(plan.folder / name)
            write_model(dialect_of(model).pinned(model), folder / name)
        files = {path.name: describe_file(path) for path in folder.iterdir()}
        return Plan(msgspec.structs.replace(plan.manifest, files=files), folder)

    return in_temporary_folder(write)
