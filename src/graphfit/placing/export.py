"""A placed model as one standard file, with the device and the costs of each op."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from graphfit.files import replacing_pair
from graphfit.formats import dialect_of, require_model_name, write_model
from graphfit.graph.pieces import extract

DOMAIN = "graphfit"
_SMALL_CONSTANT = 64  # Elements. Axes, shapes and scales stay in a function, where rewrites can see them.
_IR_WITH_NODE_METADATA = 10


class Assignment(NamedTuple):
    """Where a node of the placed model runs. Nodes that were made of one op carry that op's costs."""

    device: str
    precision: str
    stage: int
    costs: dict[str, float | None]  # By target. None where the op is not supported.


def annotated(model: ir.Model, assignments: Sequence[Assignment]) -> ir.Model:
    result = model.clone()
    result.ir_version = max(result.ir_version, _IR_WITH_NODE_METADATA)
    for node, assignment in zip(result.graph, assignments, strict=True):
        node.metadata_props.update(
            {
                "graphfit.device": assignment.device,
                "graphfit.inference_type": assignment.precision,
                "graphfit.stage": str(assignment.stage),
                "graphfit.costs": json.dumps(assignment.costs),
            }
        )
    return result


def write_with_runtime_metadata(model: ir.Model, assignments: Sequence[Assignment], path: Path) -> list[Path]:
    """A TFLite file has no room for notes on its ops, so they go beside it, in TAC's format."""
    from graphfit.formats.tflite.dialect import TfliteDialect
    from graphfit.formats.tflite.runtime_metadata import runtime_metadata

    require_model_name(path, TfliteDialect.suffix)
    advice = {node: (each.device, each.costs) for node, each in zip(model.graph, assignments, strict=True)}
    listed = [[advice.get(node) for node in nodes] for nodes in TfliteDialect().written_ops(model)]
    with replacing_pair(path, beside := path.with_suffix(".rtmeta")) as (new, new_beside):
        new_beside.write_bytes(runtime_metadata(listed))
        write_model(model, new)
    return [path, beside]


def _as_function(piece: ir.Model, name: str) -> ir.Function:
    body, dialect = piece.graph, dialect_of(piece)
    for value in list(body.initializers.values()):
        tensor, is_input = value.const_value, value.is_graph_input()
        assert tensor is not None
        del body.initializers[str(value.name)]
        value.const_value = None
        is_small = tensor.size <= _SMALL_CONSTANT and tensor.dtype != ir.DataType.STRING
        if is_small and not is_input and dialect.opset >= 9:
            holder = dialect.build("Constant", [], {"value": ir.Tensor(tensor.numpy())})
            holder.name = holder.outputs[0].name = value.name
            body.insert_before(body[0], holder)
            value.replace_all_uses_with(holder.outputs[0])
        elif not is_input:
            body.inputs.append(value)
    body.outputs[:] = [value for value in dict.fromkeys(body.outputs) if value.producer()]
    return ir.Function(DOMAIN, name, graph=body, attributes=[])


def with_stage_functions(model: ir.Model, assignments: Sequence[Assignment]) -> ir.Model:
    """A model whose graph only calls one function for each stage."""
    result = annotated(model, assignments)
    graph, stages = result.graph, dict[tuple[int, str], list[ir.Node]]()
    for node, assignment in zip(graph, assignments, strict=True):
        stages.setdefault((assignment.stage, assignment.device), []).append(node)
    functions = [
        (
            device,
            _as_function(
                extract(result, stages[stage, device]), re.sub(r"\W", "_", f"stage_{stage}_{device}")
            ),
        )
        for stage, device in sorted(stages)
    ]
    values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    graph.remove(list(graph))
    for device, function in functions:
        outputs = [ir.Value(name=each.name, type=each.type, shape=each.shape) for each in function.outputs]
        inputs = [values[each.name] for each in function.inputs]
        properties = {"graphfit.device": device}
        graph.append(
            ir.Node(
                DOMAIN, function.name, inputs, outputs=outputs, name=function.name, metadata_props=properties
            )
        )
        values |= {each.name: each for each in outputs}
        result.functions[function.identifier()] = function
    graph.outputs[:] = [values[each.name] for each in graph.outputs]
    needed = {value for node in graph for value in node.inputs} | {*graph.inputs, *graph.outputs}
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
    result.opset_imports[DOMAIN] = 1
    return result
