"""Map types, which `onnx_ir` lacks. In a model, each is an opaque type that holds the real one as a note."""

import contextlib
from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

_DOMAIN = "graphfit.map"


def has_maps(graph: onnx.GraphProto) -> bool:
    return any(each.HasField("map_type") for each in _element_types(graph))


def hide_maps(graph: onnx.GraphProto) -> None:
    for each in _element_types(graph):
        if each.HasField("map_type"):
            stand_in = onnx.TypeProto.Opaque(domain=_DOMAIN, name=_spelled(each))
            each.CopyFrom(onnx.TypeProto(opaque_type=stand_in, denotation=each.SerializeToString().hex()))


def restore_maps(graph: onnx.GraphProto) -> None:
    for each in _element_types(graph):
        if each.opaque_type.domain == _DOMAIN:
            with contextlib.suppress(ValueError, DecodeError):  # A file may itself have such a type.
                each.CopyFrom(onnx.TypeProto.FromString(bytes.fromhex(each.denotation)))


def _element_types(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    for info in (*graph.input, *graph.output, *graph.value_info):
        inner = info.type
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        yield inner


def _spelled(proto: onnx.TypeProto) -> str:
    name_of = onnx.TensorProto.DataType.Name
    if proto.HasField("map_type"):
        return f"map({name_of(proto.map_type.key_type).lower()},{_spelled(proto.map_type.value_type)})"
    return f"tensor({name_of(proto.tensor_type.elem_type).lower()})"
