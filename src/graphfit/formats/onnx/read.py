"""Reads an ONNX model, and refuses a broken one with the cause."""

import copy
import logging
import mmap
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from graphfit.errors import InputError, first_line
from graphfit.formats.onnx import draws, limits, maps, weights, wire
from graphfit.formats.onnx.conformance import check_nodes
from graphfit.formats.onnx.write import root_cause
from graphfit.graph import walk
from graphfit.graph.check import check_and_sort

# It warns, at length, of faults that are raised below.
logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)


def read_onnx(source: str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model) -> ir.Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        with walk.collector_paused():
            model = _read_file(path) if path is not None else _read_object(source)
            check_and_sort(model)
            loader = weights.WeightLoader(path)
            for graph in walk.all_graphs(model):
                _load_weights(graph, loader)
                _name_nodes(graph)
                check_nodes(graph, graph.opset_imports or model.opset_imports)
                draws.label_draws(graph, model.opset_imports.get("", 0))
            for function in model.functions.values():
                _load_attributes(function.attributes.data, loader)
    except InputError as error:
        raise InputError(f"Cannot read {path or 'the model'}: {error}.") from error
    _make_initializers_constant(model)
    return model


def _read_file(path: Path) -> ir.Model:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise InputError("the file is empty. Export or download it again")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                proto, spans = _parse(data)
            model = _from_proto(proto)
            # Copied, not mapped: the caller may write a result over this file while the model is in use.
            for index, (start, end) in spans.items():
                value = model.graph.initializers.get(proto.graph.initializer[index].name)
                if value is not None and value.const_value is not None:
                    raw = np.empty(end - start, np.uint8)
                    file.seek(start)
                    file.readinto(raw.data)
                    value.const_value = weights.from_bytes(value.const_value, raw)
            return model
    except OSError as error:
        raise InputError(f"{error.strerror}. Give the path of a model file") from error


def _read_object(source: object) -> ir.Model:
    if isinstance(source, onnx.ModelProto):
        return _from_proto(source)
    if isinstance(source, bytes):
        try:
            return _from_proto(onnx.ModelProto.FromString(source))
        except DecodeError as error:
            raise _not_onnx(source, error) from error
    if not isinstance(source, ir.Model):
        raise InputError(f"a {type(source).__name__} is not a model. Pass a path or an onnx.ModelProto")
    try:
        return source.clone()
    except RuntimeError as error:
        raise InputError("a node reads a value that is undefined or made later. Sort the graph") from error


def _parse(data: mmap.mmap) -> tuple[onnx.ModelProto, dict[int, tuple[int, int]]]:
    try:
        skeleton, spans = wire.split_weights(data)
        return onnx.ModelProto.FromString(skeleton), spans
    except InputError:
        raise
    except (ValueError, IndexError, DecodeError) as error:
        raise _not_onnx(data[:64], error) from error


def _not_onnx(start: bytes, error: Exception) -> InputError:
    if "MaxDepth" in str(error):
        return limits.too_deep()
    if start.startswith(b"version https://git-lfs"):
        return InputError("it is a Git LFS pointer. Run `git lfs pull`")
    return InputError("it is not an ONNX model, or it is cut off. Export or download it again")


def _from_proto(proto: onnx.ModelProto) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        raise InputError("it is not an ONNX model with a graph, outputs and an opset. Export it again")
    limits.check_size(proto)
    try:
        if proto.graph.sparse_initializer or maps.has_maps(proto.graph):
            proto = copy.deepcopy(proto)
            proto.graph.initializer.extend(weights.densify(proto.graph))
            maps.hide_maps(proto.graph)
        model = ir.serde.deserialize_model(proto)
    except InputError:
        raise
    except (ir.serde.SerdeError, ValueError, IndexError, TypeError) as error:
        raise InputError(f"its graph is invalid or unsupported ({first_line(root_cause(error))})") from error
    for info, value in zip(proto.graph.input, model.graph.inputs, strict=True):
        if value.is_graph_output():  # What the output states, which may be less, was read last.
            ir.serde.deserialize_value_info_proto(info, value)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    for function in model.functions.values():
        if any(each.type is ir.AttributeType.GRAPH and each.value for each in function.attributes.values()):
            raise InputError(
                f"its function {function.name!r} has a graph as a default. Pass that in each call"
            )
        if "" in function.opset_imports:
            model.opset_imports.setdefault("", function.opset_imports[""])
    return model


def _load_weights(graph: ir.Graph, loader: weights.WeightLoader) -> None:
    for value in graph.initializers.values():
        if value.const_value is None:
            raise InputError(f"the weight {value.name!r} holds no data")
        value.const_value = loader.load(value.const_value)
    for node in graph:
        if node.attributes.data:
            _load_attributes(node.attributes.data, loader)


def _load_attributes(attributes: dict[str, ir.Attr], loader: weights.WeightLoader) -> None:
    for name, attribute in attributes.items():
        if attribute.type is ir.AttributeType.TENSOR and attribute.value is not None:
            attributes[name] = ir.AttrTensor(name, loader.load(attribute.value))
        elif attribute.type is ir.AttributeType.TENSORS and attribute.value is not None:
            attributes[name] = ir.AttrTensors(name, [loader.load(each) for each in attribute.value])


def _name_nodes(graph: ir.Graph) -> None:
    """Reports speak of nodes by name. The name of its output is how a user finds one that has none."""
    for node in graph:
        if not node.name:
            node.name = f"{node.op_type}_{next((value.name for value in node.outputs if value.name), '')}"


def _make_initializers_constant(model: ir.Model) -> None:
    """Before IR version 4, every initializer had to be listed as an input, and none could be overridden."""
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in walk.all_graphs(model):
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
                if value.const_value is not None:
                    value.shape = ir.Shape(value.const_value.shape.numpy())
