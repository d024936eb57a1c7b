"""Writes a TFLite model. Whatever no rewrite touched comes out as it was read."""

import copy
import io
import math
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import flatbuffers
import numpy as np
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats.tflite import records, schema, weights
from graphfit.formats.tflite.read import copy_files
from graphfit.formats.tflite.records import RECORD, TensorRecord, tensor_record
from graphfit.formats.tflite.schema import tfl
from graphfit.graph import walk
from graphfit.graph.facts import Fact, Facts
from graphfit.graph.quantization import quantization_of

MAX_INLINE_BYTES = 2**31 - 2**27  # A flatbuffer's limit, less room for the graph.
_ALIGNMENT = 16
# These name tensors or ops by their places, or else describe the inputs and outputs.
_OF_THE_GRAPH = (b"OfflineMemoryAllocation", b"model_control_dependencies", b"debug_metadata")
_OF_THE_INTERFACE = (b"TFLITE_METADATA",)

Inference = Callable[[Mapping[ir.Value, Fact]], Facts]  # The model's facts, given those of some inputs.


class _Buffer(tfl.BufferT):
    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(_ALIGNMENT, self.data.size)  # Kernels read weights in place.
        return super().Pack(builder)


class _Shapes:
    """A file states each tensor's sizes twice: as they are by default, and with -1 for the free ones."""

    def __init__(self, graph: ir.Graph, infer: Inference) -> None:
        self._graph, self._infer = graph, infer
        self._facts: list[Facts] = []
        self._is_resized = not all(map(self._is_as_read, graph.inputs))

    @staticmethod
    def _is_as_read(value: ir.Value) -> bool:
        record = tensor_record(value)
        sizes = tuple(size if isinstance(size, int) else None for size in value.shape or ())
        return record is not None and record.signature == sizes

    def state(self, value: ir.Value, tensor: Any) -> None:
        record = tensor_record(value)
        if record is not None and not self._is_resized:
            return
        if not self._facts:
            sized = {v: Fact(v.dtype, tuple(records.default_shape(v))) for v in self._graph.inputs}
            self._facts = [self._infer({}), self._infer(sized)]
        free, default = (facts[value] for facts in self._facts)
        if record is None:
            tensor.type = schema.TYPE_NUMBERS[free.dtype or value.dtype or ir.DataType.FLOAT]
        if default.shape is None:
            return
        stated = (
            record.shape if record and len(record.shape) == len(default.shape) else [1] * len(default.shape)
        )
        tensor.shape = [a if isinstance(a, int) else b for a, b in zip(default.shape, stated, strict=True)]
        signature = [size if isinstance(size, int) else -1 for size in free.shape or ()]
        tensor.shapeSignature = signature if -1 in signature else None
        tensor.hasRank = True


class _File:
    def __init__(self, model: ir.Model, infer: Inference) -> None:
        self.main, self.shapes = model.graph, _Shapes(model.graph, infer)
        self.root = tfl.ModelT()
        self.root.version, self.root.buffers, self.root.operatorCodes = records.VERSION, [_Buffer()], []
        self._buffers: dict[int, int] = {}
        self._codes: dict[tuple[str, str, int], int] = {}
        own = model.graph.meta.get(RECORD)
        envelope: records.Envelope | None = own and own.envelope
        is_whole = envelope is not None and envelope.interface == records.interface_of(model.graph)
        self._graphs = self._numbered([model.graph, *(envelope.uncalled if envelope and is_whole else ())])
        self.subgraphs = written = [_Subgraph(self, graph) for graph in self._graphs.values()]
        self.root.subgraphs = [each.stated for each in written]
        self.appended = envelope.appended if envelope and is_whole else None
        metadata: list[tuple[bytes | None, np.ndarray | None]] = []
        if envelope is not None:
            stale = _OF_THE_GRAPH * (not all(each.is_as_read for each in written))
            stale += _OF_THE_INTERFACE * (not is_whole)
            metadata = [entry for entry in envelope.metadata if entry[0] not in stale]
            self.root.description = envelope.description
            self.root.metadataBuffer = [self.buffer(data) for data in envelope.unnamed_metadata] or None
            self.root.signatureDefs = [self._signature(each) for each in envelope.signatures if is_whole]
        if model.producer_name:
            metadata.append(
                (records.PRODUCER_METADATA, np.frombuffer(model.producer_name.encode(), np.uint8))
            )
        self.root.metadata = [tfl.MetadataT(name, self.buffer(data)) for name, data in metadata] or None

    def _numbered(self, graphs: list[ir.Graph]) -> dict[int, ir.Graph]:
        """By their old numbers. A subgraph that several ops call is written once."""
        for graph in graphs:
            graphs += [inner for node in graph for inner in walk.subgraphs(node)]
        return dict(sorted({self._old_number(graph): graph for graph in reversed(graphs)}.items()))

    def _old_number(self, graph: ir.Graph) -> int:
        return 0 if graph is self.main else graph.meta[RECORD].index

    def number(self, graph: ir.Graph) -> int:
        return list(self._graphs).index(self._old_number(graph))

    def _signature(self, signature: records.Signature) -> Any:
        number = list(self._graphs).index(signature.subgraph)
        subgraph = self.root.subgraphs[number]
        inputs, outputs = (
            [tfl.TensorMapT(name, ports[place]) for name, place in named]
            for named, ports in ((signature.inputs, subgraph.inputs), (signature.outputs, subgraph.outputs))
        )
        return tfl.SignatureDefT(inputs, outputs, signature.key, number)

    def buffer(self, data: np.ndarray | None) -> int:
        if data is None:
            return 0
        if id(data) not in self._buffers:
            self._buffers[id(data)] = len(self.root.buffers)
            self.root.buffers.append(_Buffer(data))
        return self._buffers[id(data)]

    def code(self, node: ir.Node) -> int:
        key = node.domain, node.op_type, node.attributes.get_int(schema.OP_VERSION, 1)
        if key not in self._codes:
            if node.domain not in records.DOMAINS:
                raise InputError(f"A TFLite file cannot hold the {node.op_type} node {node.name!r}.")
            is_custom = node.domain == records.CUSTOM_DOMAIN
            number = schema.op_number("CUSTOM" if is_custom else node.op_type)
            old_number = min(number, tfl.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
            self._codes[key] = len(self._codes)
            self.root.operatorCodes.append(
                tfl.OperatorCodeT(old_number, node.op_type if is_custom else None, key[2], number)
            )
        return self._codes[key]


class _Subgraph:
    """Ops and tensors first name each other by value or record, and get their numbers when all are known."""

    def __init__(self, file: _File, graph: ir.Graph) -> None:
        self._file, self._is_main, self._ports = file, graph is file.main, {*graph.inputs, *graph.outputs}
        self._tensors: dict[Any, tuple[float, Any, TensorRecord | None]] = {}
        self._ops: list[tuple[ir.Node, list, list]] = []
        for value in graph.inputs:
            self._add_value(value)
        for node in graph:
            self._add_node(node)
        for value in graph.outputs:
            self._add_value(value)

        own: records.GraphRecord | None = graph.meta.get(RECORD)
        positions = [node.meta[RECORD].position for node, _, _ in self._ops if RECORD in node.meta]
        real = [node.meta[RECORD].position for node in graph if RECORD in node.meta]
        old_tensors = {place for place, _, _ in self._tensors.values()}
        self.is_as_read = (
            own is not None
            and len(self._ops) == len(positions) == own.op_count
            and real == sorted(real)
            and old_tensors | {record.index for record in own.unused} == set(range(own.tensor_count))
        )
        if own is not None and self.is_as_read:
            self._ops.sort(key=lambda op: op[0].meta[RECORD].position)
            for record in own.unused:
                self._add_stored(record, record)
        self.nodes = [node for node, _, _ in self._ops]
        self._places = {
            key: i for i, key in enumerate(sorted(self._tensors, key=lambda k: self._tensors[k][0]))
        }
        self.stated = tfl.SubGraphT(
            [self._tensor(key) for key in self._places],
            self._numbers(graph.inputs),
            self._numbers(graph.outputs),
            [self._operator(*op) for op in self._ops],
            graph.name,
            own.debug_index if own and self.is_as_read else -1,
        )

    def _numbers(self, keys: Any) -> list[int]:
        return [-1 if key is None else self._places[key] for key in keys]

    def _add_node(self, node: ir.Node) -> None:
        inputs = list(node.inputs)
        if node.op_type == "RESHAPE" and "new_shape" in node.attributes:
            inputs = [value for value in inputs if not (value and value.meta.get(records.IMPLICIT))]
        for value in (*inputs, *node.outputs):
            self._add_value(value)
        for record in (node.meta[RECORD].intermediates or ()) if RECORD in node.meta else ():
            self._add_stored(record, record)
        if node.domain != records.DOMAIN:
            self._ops.append((node, inputs, list(node.outputs)))
        elif node.op_type != records.VARIABLE:
            self._ops.append((node, schema.swapped(node.op_type, inputs), list(node.outputs)))

    def _add_stored(self, key: Any, record: TensorRecord) -> Any:
        if key not in self._tensors:
            tensor = copy.copy(record.tensor)
            tensor.buffer = self._file.buffer(record.data)
            self._tensors[key] = record.index, tensor, record
            for _, part in record.parts:
                self._add_stored(("part", part.index), part)
            if record.expansion is not None:
                op, source = record.expansion
                self._add_stored(source, source)
                self._ops.append((op, [source], [key]))
        return self._tensors[key][1]

    def _add_value(self, value: ir.Value | None) -> None:
        if value is None or value in self._tensors:
            return
        record, constant = tensor_record(value), value.const_value
        if record is not None and (constant is None or getattr(constant, "raw", None) is record.decoded):
            tensor = self._add_stored(value, record)
            if self._is_main and (value in self._ports or value.name != record.name):
                tensor.name = value.name
        else:
            record, tensor = None, tfl.TensorT(name=value.name, hasRank=constant is not None)
            self._tensors[value] = math.inf, tensor, None
            if quantization := quantization_of(value):
                scale, zero_point, axis = quantization
                tensor.quantization = tfl.QuantizationParametersT(
                    scale=scale, zeroPoint=zero_point, quantizedDimension=axis
                )
        if constant is None:
            self._file.shapes.state(value, tensor)
        elif record is None:
            tensor.type, tensor.shape = schema.TYPE_NUMBERS[constant.dtype], list(constant.shape.numpy())
            tensor.buffer = self._file.buffer(weights.encode(constant) if constant.size else None)

    def _tensor(self, key: Any) -> Any:
        _, tensor, record = self._tensors[key]
        if record is not None and record.parts:
            tensor.quantization = copy.deepcopy(tensor.quantization)
            for field, part in record.parts:
                setattr(tensor.quantization.details, field, self._places["part", part.index])
        return tensor

    def _operator(self, node: ir.Node, inputs: list, outputs: list) -> Any:
        values = {name: attribute.value for name, attribute in node.attributes.items()}
        for name in filter(schema.names_subgraphs, values):
            called, number = values[name], self._file.number
            values[name] = number(called) if isinstance(called, ir.Graph) else [*map(number, called)]
        op = schema.operator(values)
        op.opcodeIndex, op.inputs, op.outputs = self._file.code(node), *map(self._numbers, (inputs, outputs))
        if record := node.meta.get(RECORD):
            op.intermediates = None if record.intermediates is None else self._numbers(record.intermediates)
            op.debugMetadataIndex = record.debug_index if self.is_as_read else -1
        return op


def _packed(root: Any, size: int) -> bytearray:
    builder = flatbuffers.Builder(size + (1 << 16))
    builder.Finish(root.Pack(builder), records.IDENTIFIER)
    return builder.Output()


def _with_weights_behind(root: Any) -> bytearray:
    large = [(buffer, buffer.data) for buffer in root.buffers if buffer.data is not None]
    for buffer, data in large:
        buffer.data, buffer.offset, buffer.size = None, 1, data.size  # Any offset but 0 takes the same room.
    end = len(_packed(root, 0))
    for buffer, data in large:
        buffer.offset = end + -end % _ALIGNMENT
        end = buffer.offset + data.size
    packed = _packed(root, 0)
    for buffer, data in large:
        packed += bytes(buffer.offset - len(packed))
        packed += data.data
    return packed


def serialize(model: ir.Model, infer: Inference) -> bytes:
    with walk.collector_paused():
        file = _File(model, infer)
        size = sum(buffer.data.size for buffer in file.root.buffers if buffer.data is not None)
        packed = _packed(file.root, size) if size <= MAX_INLINE_BYTES else _with_weights_behind(file.root)
    if file.appended is None:
        return bytes(packed)
    whole = io.BytesIO(packed)
    copy_files(zipfile.ZipFile(io.BytesIO(file.appended)), whole)
    return whole.getvalue()


def written_ops(model: ir.Model, infer: Inference) -> list[list[ir.Node]]:
    """The node behind each op of each subgraph of the file, with stand-ins for those that expand weights."""
    return [each.nodes for each in _File(model, infer).subgraphs]
