"""Writes an ONNX model, streaming each weight straight from its array."""

import copy
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.errors import InputError, first_line
from graphfit.files import replacing, replacing_pair
from graphfit.formats.onnx import maps, wire
from graphfit.formats.onnx.infer import schema_of
from graphfit.formats.onnx.weights import weight_files
from graphfit.graph import walk

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's limit.
_PAGE_BYTES = 4096  # Runtimes map external weights instead of copying them if they are aligned.

Chunks: TypeAlias = list[bytes | ir.TensorProtocol]


def serialize(model: ir.Model) -> bytes:
    chunks = _inline_chunks(*_lean_skeleton(model))
    if _size(chunks) > MAX_FILE_BYTES:
        raise InputError("The model is over 2 GB, and cannot be held in one ONNX file. Save it to a path.")
    return b"".join(map(_buffer, chunks))


def write(model: ir.Model, path: Path, max_file_bytes: int = MAX_FILE_BYTES) -> None:
    """Write one file, or past `max_file_bytes` a second one for the weights, named `<path>.data`."""
    proto, large = _lean_skeleton(model)
    chunks = _inline_chunks(proto, large)
    if _size(chunks) <= max_file_bytes or not large:
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(map(_buffer, chunks))
        return
    beside = path.with_name(f"{path.name}.data")
    # A model that was copied or renamed still names the weights of its old path.
    for other in path.parent.glob("*.[oO][nN][nN][xX]") if beside.exists() else ():
        if beside.resolve() in weight_files(other) and not (path.exists() and path.samefile(other)):
            raise InputError(f"{beside} holds the weights of {other}. Choose another output path.")
    with replacing_pair(path, beside) as (scratch, data_scratch), data_scratch.open("wb") as data:
        proto.graph.initializer.extend(_write_external(*item, data, beside.name) for item in large.items())
        scratch.write_bytes(proto.SerializeToString())


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model without the large initializers of its main graph, and those."""
    graph = model.graph
    large, small = {}, []
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes > wire.LARGE_BYTES:
            large[name] = tensor
        else:
            small.append(value)
    view = ir.GraphView(
        graph.inputs,
        graph.outputs,
        nodes=graph,
        initializers=small,
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        name=graph.name or "main",
        metadata_props=graph.metadata_props,
    )
    shell = copy.copy(model)
    shell.graph = view  # type: ignore[assignment]
    try:
        with walk.collector_paused():
            proto = ir.serde.serialize_model(shell)
    except ir.serde.SerdeError as error:
        raise InputError(
            f"The model is damaged and cannot be written ({first_line(root_cause(error))})."
        ) from error
    maps.restore_maps(proto.graph)
    return proto, large


def _lean_skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Keeps the type and shape of an inner value only where a runtime cannot work them out.

    Given more, ONNX Runtime fuses Add and LayerNormalization into a kernel that is slower on a CPU.
    """
    (proto, large), opsets = skeleton(model), model.opset_imports
    unknown = (
        node for node in model.graph if not schema_of(node.domain, node.op_type, opsets.get(node.domain))
    )
    needed = {value.name for node in unknown for value in node.outputs}
    kept = [
        info.SerializeToString()
        for info in proto.graph.value_info
        if info.name in needed or info.doc_string or info.metadata_props
    ]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(map(onnx.ValueInfoProto.FromString, kept))
    return proto, large


def root_cause(error: BaseException) -> BaseException:
    """`onnx_ir` wraps an error once for each level of the model that it passes."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _inline_chunks(proto: onnx.ModelProto, large: dict[str, ir.TensorProtocol]) -> Chunks:
    graph: Chunks = [proto.graph.SerializeToString()]
    for name, tensor in large.items():
        head = _description(name, tensor).SerializeToString() + wire.header(
            wire.TENSOR_RAW_DATA, tensor.nbytes
        )
        graph += [wire.header(wire.GRAPH_INITIALIZER, len(head) + tensor.nbytes) + head, tensor]
    # In the order of their numbers: OpenVINO refuses a file whose first few fields repeat, as opsets do.
    before = onnx.ModelProto(
        **{f.name: value for f, value in proto.ListFields() if f.number < wire.MODEL_GRAPH}
    )
    after = onnx.ModelProto(
        **{f.name: value for f, value in proto.ListFields() if f.number > wire.MODEL_GRAPH}
    )
    return [
        before.SerializeToString(),
        wire.header(wire.MODEL_GRAPH, _size(graph)),
        *graph,
        after.SerializeToString(),
    ]


def _write_external(name: str, tensor: ir.TensorProtocol, data: IO[bytes], location: str) -> onnx.TensorProto:
    data.write(bytes(-data.tell() % _PAGE_BYTES))
    proto = _description(name, tensor)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": data.tell(), "length": tensor.nbytes}.items():
        proto.external_data.add(key=key, value=str(value))
    data.write(_buffer(tensor))
    return proto


def _description(name: str, tensor: ir.TensorProtocol) -> onnx.TensorProto:
    proto = onnx.TensorProto(name=name, data_type=tensor.dtype.value, dims=tensor.shape.numpy())
    if tensor.doc_string:
        proto.doc_string = tensor.doc_string
    for key, value in tensor.metadata_props.items():
        proto.metadata_props.add(key=key, value=value)
    return proto


def _size(chunks: Chunks) -> int:
    return sum(len(chunk) if isinstance(chunk, bytes) else chunk.nbytes for chunk in chunks)


def _buffer(chunk: bytes | ir.TensorProtocol) -> bytes | memoryview:
    if isinstance(chunk, bytes):
        return chunk
    if chunk.dtype.bitwidth < 8:
        return chunk.tobytes()
    return np.ascontiguousarray(chunk.numpy()).reshape(-1).view(np.uint8).data
