"""What `tune` and `place` share in making a plan: its temporary folder, and its manifest."""

import weakref
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import onnx_ir as ir

from graphfit.files import Scratch
from graphfit.graph.ports import ports
from graphfit.plan.folder import Plan, describe_file
from graphfit.plan.schema import FORMAT_VERSION, Budget, Manifest, Pooling, Variant

_Plan = TypeVar("_Plan", bound=Plan)


def in_temporary_folder(make: Callable[[Path], _Plan]) -> _Plan:
    """The plan that `make` writes into a new folder, which lasts for as long as that plan does."""
    scratch = Scratch()
    try:
        plan = make(scratch.path)
    except BaseException:
        scratch.close()
        raise
    weakref.finalize(plan, scratch.close)
    return plan


def manifest_of(
    folder: Path,
    model: ir.Model,
    name: str,
    digest: str,
    budget: Budget,
    variants: list[Variant],
    pooling: Pooling | None = None,
) -> Manifest:
    """For a plan of `model`. `folder` holds the files of its stages, and nothing else yet."""
    return Manifest(
        format_version=FORMAT_VERSION,
        written_by=f"graphfit {metadata.version('graphfit')}",
        model_name=name,
        model_sha256=digest,
        inputs=ports(model.graph.inputs),
        outputs=ports(model.graph.outputs),
        budget=budget,
        variants=variants,
        files={path.name: describe_file(path) for path in sorted(folder.iterdir())},
        pooling=pooling,
        metadata=dict(model.metadata_props),
    )
