"""A stage in OpenVINO's own format, IR."""

from pathlib import Path

from graphfit.engines.contract import engine
from graphfit.errors import InputError, first_line
from graphfit.plan.executor import settings_of
from graphfit.plan.schema import Stage

# OpenVINO takes these from the file, unless a caller states them. Its defaults would lower the precision.
STORED_SETTINGS = ("DYNAMIC_QUANTIZATION_GROUP_SIZE", "KV_CACHE_PRECISION")


def write_ir(source: Path, stage: Stage, path: Path, fix_shapes: bool) -> None:
    """`path` ends in .xml, and the weights go beside it."""
    settings = engine("openvino").configuration(settings_of(stage))
    import openvino

    try:
        model = openvino.Core().read_model(source)
        if fix_shapes and stage.shapes:
            model.reshape({k: [-1 if n is None else n for n in v] for k, v in stage.shapes.items()})
        for key in STORED_SETTINGS:
            model.set_rt_info(settings[key], ["runtime_options", key])
        # A port also has the names of what was folded into it, and servers show any one of them.
        for ports, names in ((model.inputs, stage.inputs), (model.outputs, stage.outputs)):
            for port in ports:
                port.get_tensor().set_names(port.get_names() & {*names, *stage.inputs})
        openvino.save_model(model, path, compress_to_fp16=False)
    except Exception as error:  # Its front ends raise several unrelated classes.
        raise InputError(f"OpenVINO could not write this model as IR: {first_line(error)}") from error
