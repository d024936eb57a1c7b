"""A model's `config.pbtxt`, for Triton's `onnxruntime` and `openvino` backends."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from graphfit.engines.contract import engine
from graphfit.errors import InputError
from graphfit.plan.executor import settings_of
from graphfit.plan.exportable import FORMATS
from graphfit.plan.schema import Dim, Manifest, Port, Route, Stage

CONFIG = "config.pbtxt"
VERSION = "1"  # The folder that holds the model file.

_TYPES = {
    "object": "STRING",
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind}{bits}".upper() for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_LEVELS = {"ORT_ENABLE_BASIC": -1, "ORT_ENABLE_ALL": 0, "ORT_ENABLE_EXTENDED": 1, "ORT_DISABLE_ALL": 2}
# From an engine's setting to the backend's parameter.
_PARAMETERS = {
    "intra_op_num_threads": "intra_op_thread_count",
    "INFERENCE_PRECISION_HINT": "HINT_BF16",
    **{key: key for key in ("INFERENCE_NUM_THREADS", "NUM_STREAMS", "PERFORMANCE_HINT")},
}


def stated_settings(stage: Stage) -> dict[str, str]:
    """Those that the backend hands to the engine, in the engine's words."""
    settings = engine(stage.engine).configuration(settings_of(stage))
    return {
        key: value for key, value in settings.items() if key in (*_PARAMETERS, "graph_optimization_level")
    }


def _output_shapes(stage: Stage, model: Path) -> dict[str, Sequence[Dim] | None]:
    """A backend refuses a configuration unless its outputs have exactly the sizes that the engine infers."""
    if stage.engine == "ort":
        from graphfit.engines.ort import reference_session

        return {each.name: each.shape for each in reference_session(model, optimized=True).get_outputs()}
    import openvino

    shapes = map(openvino.Core().read_model(model).output, stage.outputs)
    return {
        name: [size.get_length() if size.is_static else None for size in shape]
        if shape.rank.is_static
        else None
        for name, shape in zip(stage.outputs, (port.get_partial_shape() for port in shapes), strict=True)
    }


def _tensor(side: str, port: Port, shape: Sequence[Dim] | None) -> str:
    FORMATS["triton"].require_tensor(port, shape)
    if port.dtype not in _TYPES:
        raise InputError(f"Triton has no type for {port.name!r}, a {port.type}. Export to onnx or openvino.")
    dims = ", ".join(str(size if isinstance(size, int) else -1) for size in shape or ())
    name = json.dumps(port.name, ensure_ascii=False)
    return f"{side} {{ name: {name} data_type: TYPE_{_TYPES[port.dtype]} dims: [{dims}] }}"


def _guarded(port: Port, shapes: Mapping[str, Sequence[int | None]]) -> Sequence[Dim] | None:
    sizes = shapes.get(port.name)
    if sizes is None or port.shape is None:
        return sizes or port.shape
    return [own if size is None else size for own, size in zip(port.shape, sizes, strict=True)]


def configuration(manifest: Manifest, route: Route, model: Path, instances: int) -> str:
    """It has no `name`, so the model is called what its folder is."""
    [stage] = route.stages
    settings, shapes = stated_settings(stage), _output_shapes(stage, model)
    lines = [
        f'backend: "{"onnxruntime" if stage.engine == "ort" else "openvino"}"',
        "# The plan was verified on calls as they come, so Triton must not merge them into batches.",
        "max_batch_size: 0",
        *(_tensor("input", p, _guarded(p, route.guard.shapes)) for p in manifest.inputs if not p.optional),
        *(_tensor("output", port, shapes[port.name]) for port in manifest.outputs),
        f"instance_group {{ kind: KIND_CPU count: {instances} }}",
    ]
    if level := settings.pop("graph_optimization_level", None):
        lines.append(f"optimization {{ graph {{ level: {_LEVELS[level]} }} }}")
    for key, value in settings.items():
        text = json.dumps("YES" if value == "bf16" else value)
        lines.append(f'parameters {{ key: "{_PARAMETERS[key]}" value {{ string_value: {text} }} }}')
    return "\n".join(lines) + "\n"
