"""Reads a TFLite model, and refuses a broken one with the cause."""

import dataclasses
import io
import math
import struct
import zipfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.formats.tflite import limits, records, schema, vocabulary, weights
from graphfit.formats.tflite.records import RECORD, TensorRecord
from graphfit.formats.tflite.schema import tfl
from graphfit.graph.check import check_and_sort
from graphfit.graph.quantization import Quantization, set_quantization

_ZIP_ENTRY = b"PK\x03\x04"
_DAMAGE = (struct.error, IndexError, KeyError, ValueError, TypeError, AttributeError, OverflowError)


def read_tflite(data: bytes) -> ir.Model:
    """Weights are views of `data`. The message of an InputError continues "Cannot read the file: "."""
    if data[4:8] != records.IDENTIFIER:
        raise InputError("it is not a TFLite model. Export or download it again")
    try:
        model = _File(data).model()
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError("it is cut off or damaged. Export or download it again") from error
    check_and_sort(model)
    return model


def _at(items: Sequence[Any], index: int) -> Any:
    if index < 0:
        raise IndexError(index)
    return items[index]


def _listed(vector: Any) -> list:
    return [] if vector is None else vector.tolist() if isinstance(vector, np.ndarray) else vector


class _File:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.allowance = limits.Allowance(data)
        self.root = tfl.ModelT.InitFromPackedBuf(data, 0)
        if self.root.version != records.VERSION or not self.root.subgraphs:
            raise InputError("it is not a TFLite model of version 3 with a graph. Export it again")
        if self.root.externalBuffers:
            raise InputError("its weights are in other files. Export it with the weights inside")
        self.buffers = [self.stretch(b.offset, b.size, b.data) for b in _listed(self.root.buffers)] or [None]
        self._read: set[int] = set()

    def stretch(self, offset: int, size: int, inline: np.ndarray | None) -> np.ndarray | None:
        """Large models keep their weights behind the flatbuffer."""
        if offset > 1:
            return np.frombuffer(self._data, np.uint8, size, offset)
        return inline if inline is not None and inline.size else None

    def graph(self, index: int, callers: tuple[int, ...] = ()) -> ir.Graph:
        stated = _at(self.root.subgraphs, index)
        self.allowance.add_call(index, callers, len(_listed(stated.operators)), len(_listed(stated.tensors)))
        self._read.add(index)
        return _Subgraph(self, index, (*callers, index)).graph()

    def model(self) -> ir.Model:
        root, graph = self.root, self.graph(0)
        if not graph.outputs:
            raise InputError("it has no outputs. Export it again")
        uncalled = [self.graph(index) for index in range(len(root.subgraphs)) if index not in self._read]
        metadata = [(each.name, self.buffers[each.buffer]) for each in _listed(root.metadata)]
        envelope = records.Envelope(
            records.interface_of(graph),
            root.description,
            [entry for entry in metadata if entry[0] != records.PRODUCER_METADATA],
            [_at(self.buffers, index) for index in _listed(root.metadataBuffer)],
            [self._signature(each) for each in _listed(root.signatureDefs)],
            uncalled,
            self._appended(),
        )
        graph.meta[RECORD] = dataclasses.replace(graph.meta[RECORD], envelope=envelope)
        producer = dict(metadata).get(records.PRODUCER_METADATA)
        return ir.Model(
            graph, ir_version=10, producer_name=None if producer is None else schema.text(producer.tobytes())
        )

    def _signature(self, stated: Any) -> records.Signature:
        subgraph = self.root.subgraphs[stated.subgraphIndex]
        inputs, outputs = (
            [(each.name, _listed(ports).index(each.tensorIndex)) for each in _listed(named)]
            for named, ports in ((stated.inputs, subgraph.inputs), (stated.outputs, subgraph.outputs))
        )
        return records.Signature(stated.signatureKey, stated.subgraphIndex, inputs, outputs)

    def _end_of_buffers(self) -> int:
        start = np.frombuffer(self._data, np.uint8).ctypes.data
        return max((b.ctypes.data - start + b.size for b in self.buffers if b is not None), default=0)

    def _appended(self) -> bytes | None:
        try:
            given = zipfile.ZipFile(io.BytesIO(self._data))
        except (zipfile.BadZipFile, NotImplementedError):
            if self._data.find(_ZIP_ENTRY, self._end_of_buffers()) >= 0:
                raise InputError("the files that are appended to it are cut off. Download it again") from None
            return None
        self.allowance.add_bytes(sum(entry.file_size for entry in given.infolist()))
        archive = io.BytesIO()
        try:
            copy_files(given, archive)
        except Exception as error:  # For a damaged archive, zipfile and zlib raise a dozen classes.
            raise InputError("the files that are appended to it are damaged. Download it again") from error
        return archive.getvalue()


def copy_files(source: zipfile.ZipFile, file: io.BytesIO) -> None:
    """Append an archive to `file`. It is made anew, since it states its places from the start of the file."""
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = source.comment
        for entry in source.infolist():
            archive.writestr(entry, source.read(entry))


class _Subgraph:
    def __init__(self, file: _File, index: int, callers: tuple[int, ...]) -> None:
        self._file, self._index, self._callers = file, index, callers
        self._stated = stated = _at(file.root.subgraphs, index)
        self._tensors, self._ops = _listed(stated.tensors), _listed(stated.operators)
        self._ports = [*_listed(stated.inputs), *_listed(stated.outputs)]
        self._reads = Counter([*self._ports, *(i for op in self._ops for i in _listed(op.inputs))])
        self._filled = {*_listed(stated.inputs), *(i for op in self._ops for i in _listed(op.outputs))}
        self._names = self._unique_names()
        self._values: dict[int, ir.Value] = {}
        self._seen: set[int] = set()

    def _unique_names(self) -> dict[int, str]:
        names, taken = {}, {""}
        for index in dict.fromkeys([*self._ports, *range(len(self._tensors))]):
            name = schema.text(_at(self._tensors, index).name).partition("\0")[0]  # As LiteRT reads it.
            while name in taken:
                name = f"{name or 'tensor'}_{index}"
            names[index] = name
            taken.add(name)
        return names

    def _record(self, index: int, with_parts: bool = True) -> TensorRecord:
        tensor = _at(self._tensors, index)
        self._seen.add(index)
        details = (
            vars(tensor.quantization.details) if tensor.quantization and tensor.quantization.details else {}
        )
        parts = tuple(
            (field, self._record(details[field], with_parts=False))
            for field in ("scales", "zeroPoints")
            if with_parts and details.get(field, -1) >= 0
        )
        return TensorRecord(tensor, index, self._names[index], self._file.buffers[tensor.buffer], parts=parts)

    def _value(self, index: int) -> ir.Value:
        if index in self._values:
            return self._values[index]
        record = self._record(index)
        tensor, dtype = record.tensor, schema.DTYPES.get(record.tensor.type)
        if len(record.shape) > limits.MAX_RANK:
            raise InputError(f"its tensor {record.name!r} has over {limits.MAX_RANK} axes. Export it again")
        if min(record.shape, default=0) < 0:
            raise InputError(f"its tensor {record.name!r} has a negative size. Export it again")
        value = ir.val(record.name, dtype, ir.Shape(record.signature))
        is_empty = record.data is None and math.prod(record.shape) == 0
        is_written = tensor.isVariable or index in self._filled
        if dtype and (record.data is not None or is_empty) and not is_written:
            data = np.empty(0, np.uint8) if record.data is None else record.data
            if tensor.sparsity is not None or dtype == ir.DataType.STRING:
                self._file.allowance.add_bytes(4 * math.prod(record.shape))
            value.const_value = weights.decode(tensor, dtype, record.shape, data)
            record = dataclasses.replace(record, decoded=value.const_value.raw)
        value.meta[RECORD] = record
        set_quantization(value, _quantization(tensor.quantization) if dtype and dtype.is_integer() else None)
        self._values[index] = value
        return value

    def _node(self, position: int, op: Any) -> ir.Node:
        code = self._file.root.operatorCodes[op.opcodeIndex]
        name, domain = schema.op_name(code), records.DOMAIN
        if name == "CUSTOM":
            name, domain = schema.text(code.customCode), records.CUSTOM_DOMAIN
        op.customOptions = self._file.stretch(
            op.largeCustomOptionsOffset, op.largeCustomOptionsSize, op.customOptions
        )
        inputs = [None if index == -1 else self._value(index) for index in _listed(op.inputs)]
        outputs = [self._value(index) for index in _listed(op.outputs)]
        if len(set(outputs)) < len(outputs) or any(v.producer() or v in self._inputs for v in outputs):
            raise InputError(f"its tensor {outputs[0].name!r} is written twice. Export it again")
        node = ir.Node(
            domain,
            name,
            schema.swapped(name, inputs) if domain == records.DOMAIN else inputs,
            [self._with_subgraphs(each) for each in schema.attributes_of(op, code.version)],
            outputs=outputs,
            name=outputs[0].name if outputs else f"{name}_{position}",
        )
        inner = None if op.intermediates is None else tuple(map(self._record, _listed(op.intermediates)))
        node.meta[RECORD] = records.OpRecord(position, inner, op.debugMetadataIndex)
        if fault := vocabulary.fault(node):
            raise InputError(f"its {name} op {node.name!r} {fault}. Export it again")
        return node

    def _with_subgraphs(self, attribute: ir.Attr) -> ir.Attr:
        if not schema.names_subgraphs(attribute.name):
            return attribute
        if attribute.type is ir.AttributeType.INT:
            return ir.AttrGraph(attribute.name, self._file.graph(attribute.value, self._callers))
        return ir.AttrGraphs(attribute.name, [self._file.graph(i, self._callers) for i in attribute.value])

    def _absorb(self, node: ir.Node) -> bool:
        """Make the result of an op that only expands stored weights a constant, which rules can see."""
        if node.domain != records.DOMAIN or node.op_type not in ("DENSIFY", "DEQUANTIZE"):
            return False
        source, result = node.inputs[0], node.outputs[0]
        if source is None or source.const_value is None or result.dtype is None:
            return False
        stored, record = source.meta[RECORD], result.meta[RECORD]
        is_lossless = node.op_type == "DENSIFY" or source.dtype == ir.DataType.FLOAT16
        if not is_lossless or self._reads[stored.index] > 1 or record.index in self._ports:
            return False
        self._file.allowance.add_bytes(4 * source.const_value.size * (source.dtype != result.dtype))
        array = source.const_value.numpy().astype(result.dtype.numpy(), copy=False)
        array.flags.writeable = False
        op = ir.Node(node.domain, node.op_type, [], node.attributes.values(), num_outputs=0)
        op.meta[RECORD] = node.meta[RECORD]
        constant = ir.Value(name=result.name, type=result.type, shape=ir.Shape(array.shape))
        constant.const_value = ir.Tensor(array)
        constant.meta.update(result.meta)
        constant.meta[RECORD] = dataclasses.replace(record, decoded=array, expansion=(op, stored))
        result.replace_all_uses_with(constant)
        self._values[record.index] = constant
        del self._values[stored.index]
        return True

    def _with_target(self, node: ir.Node) -> ir.Value | None:
        """A Reshape may hold its target as an option. Rules find it in the second input."""
        target = node.attributes.get_ints("new_shape") if node.op_type == "RESHAPE" else None
        if target is None or len(node.inputs) > 1:
            return None
        sizes = ir.Tensor(np.array([] if list(target) == [0] else target, np.int32))  # [0] means a scalar.
        value = ir.val(f"{node.name}/{node.meta[RECORD].position}/shape", sizes.dtype, sizes.shape)
        value.const_value, value.meta[records.IMPLICIT] = sizes, True
        node.resize_inputs(2)
        node.replace_input_with(1, value)
        return value

    def graph(self) -> ir.Graph:
        inputs = [self._value(index) for index in _listed(self._stated.inputs)]
        self._inputs = set(inputs)
        made = (self._node(position, op) for position, op in enumerate(self._ops))
        nodes = [node for node in made if not self._absorb(node)]
        outputs = [self._value(index) for index in _listed(self._stated.outputs)]
        given = [
            value for value in self._values.values() if not value.producer() and value not in self._inputs
        ]
        variables = [
            ir.Node(records.DOMAIN, records.VARIABLE, [], outputs=[value], name=value.name)
            for value in given
            if value.const_value is None
        ]
        constants = [value for value in given if value.const_value is not None]
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=[*variables, *nodes],
            initializers=[*constants, *filter(None, map(self._with_target, nodes))],
            opset_imports={records.DOMAIN: records.VERSION},
            name=None if self._stated.name is None else schema.text(self._stated.name),
        )
        unused = [self._record(index) for index in range(len(self._tensors)) if index not in self._seen]
        graph.meta[RECORD] = records.GraphRecord(
            self._index, len(self._ops), len(self._tensors), unused, self._stated.debugMetadataIndex
        )
        return graph


def _quantization(stated: Any) -> Quantization | None:
    if stated is not None and stated.details is not None:
        return Quantization((), (), id(stated))  # Its scales are a tensor of their own, and like no others.
    if stated is None or not (scale := _listed(stated.scale)):
        return None
    zero_point = _listed(stated.zeroPoint) or [0]
    return Quantization(tuple(scale), tuple(zero_point), stated.quantizedDimension if len(scale) > 1 else 0)
