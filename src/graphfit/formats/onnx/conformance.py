"""Whether each standard node has the inputs and attributes that its op needs. Rules rely on that."""

import functools

import onnx
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats.onnx.infer import schema_of

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def check_nodes(graph: ir.Graph, opsets: dict[str, int]) -> None:
    if not all(0 <= version < 2**31 for version in opsets.values()):
        raise InputError("it names an impossible opset version. Export it again")
    # Protobuf hands over text that is not UTF-8 as bytes.
    texts = [value.name for value in (*graph.inputs, *graph.outputs)]
    texts += [text for node in graph for text in (node.op_type, node.domain, node.name)]
    if bytes in map(type, texts):
        raise InputError("a name in it is not UTF-8, so the file is damaged. Download it again")
    for node in graph:
        fault = _fault(
            schema_of(node.domain, node.op_type, opsets.get(node.domain)),
            tuple([value is not None for value in node.inputs]),
            len(node.outputs),
            tuple([(name, attribute.type) for name, attribute in node.attributes.data.items()]),
        )
        if fault is not None:
            raise InputError(f"its {node.op_type} node {node.name!r} {fault}. Export it again")


@functools.lru_cache(maxsize=4096)
def _fault(
    schema: onnx.defs.OpSchema | None,
    inputs: tuple[bool, ...],
    outputs: int,
    attributes: tuple[tuple[str, ir.AttributeType], ...],
) -> str | None:
    if any(kind is ir.AttributeType.UNDEFINED or not isinstance(name, str) for name, kind in attributes):
        return "has a damaged attribute"
    if schema is None:
        return None
    if not schema.min_input <= len(inputs) <= schema.max_input:
        return f"has {len(inputs)} inputs"
    if not schema.min_output <= outputs <= schema.max_output:
        return f"has {outputs} outputs"
    for index, is_given in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]  # The last may stand for many.
        if not is_given and formal.option != _OPTIONAL:
            return f"lacks its input {formal.name!r}"
    given = dict(attributes)
    for name, formal_attribute in schema.attributes.items():
        if name not in given and formal_attribute.required:
            return f"lacks the attribute {name!r}"
        if name in given and given[name] != int(formal_attribute.type):  # type: ignore[call-overload]
            return f"has an attribute {name!r} of the wrong type"
    return None
