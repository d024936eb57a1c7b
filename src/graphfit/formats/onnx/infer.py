"""The facts of a node's outputs, from those of its inputs."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.formats.onnx import kernels, shapes
from graphfit.formats.onnx.call import Call, Unknown
from graphfit.graph import dims, walk
from graphfit.graph.facts import MAX_TRACKED_ELEMENTS, UNKNOWN, Fact, Facts, declared_type, tensor_fact
from graphfit.graph.identity import attributes_key

_CONSTANT_TYPES = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}
# Only since opset 22 does `onnx` drop a last window that starts in the padding, as the engines always did.
_POOLS_FIXED_IN = {"AveragePool": 22, "LpPool": 22, "MaxPool": 22}
# Ops that read the elements of an input other than an index tensor to find their output's shape.
_SIZED_BY_FLOATS = ("OneHot", "Range", "Resize", "Upsample")


@functools.cache
def schema_of(domain: str, op_type: str, version: int | None) -> onnx.defs.OpSchema | None:
    if version is None or not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """What a Constant node holds, unless it is strings in a list attribute."""
    for name, attribute in node.attributes.data.items():
        if name == "value":
            return attribute.value
        if name in _CONSTANT_TYPES:
            return ir.Tensor(np.array(attribute.value, _CONSTANT_TYPES[name]))
    return None


class Inference:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._answers: dict[Hashable, list[Fact]] = {}

    def infer(self, kind: str, node: ir.Node, facts: Facts) -> Sequence[Fact]:
        if kind == "Constant":
            tensor = constant_tensor(node)
            return [] if tensor is None else [tensor_fact(tensor)]
        call = Call(node, [None if value is None else facts[value] for value in node.inputs])
        if kind not in shapes.SHAPE_RULES and (graphs := walk.subgraphs(node)):
            return _infer_control_flow(kind, call, graphs, facts)
        results = self.describe(kind, call)
        if kind in kernels.KERNELS and results and _is_small(results[0].shape):
            data = kernels.compute(kind, call, results[0])
            return [Fact(results[0].dtype, results[0].shape, data)]
        return results

    def describe(self, kind: str, call: Call) -> Sequence[Fact]:
        """Types and shapes, for a node that has no subgraph."""
        if kind == "Identity":
            return [call.inputs[0] or UNKNOWN] if call.inputs else []
        rule = shapes.SHAPE_RULES.get(kind)
        if rule is None:
            return self._ask_onnx(kind, call)
        dtype = None
        try:
            dtype = shapes.result_type(kind, call)
            return [Fact(dtype, rule(call))]
        except (Unknown, IndexError, ValueError, TypeError):  # The last three: the node is malformed.
            return [Fact(dtype)]

    def _ask_onnx(self, kind: str, call: Call) -> list[Fact]:
        node = call.node
        version = self._opsets.get(node.domain)
        if kind in _POOLS_FIXED_IN and call.attribute("ceil_mode"):
            version = max(version or 0, _POOLS_FIXED_IN[kind])
        schema = schema_of(node.domain, node.op_type, version)
        untyped = any(fact and fact.dtype is None and fact.container is None for fact in call.inputs)
        if schema is None or untyped or any(a.is_ref() for a in node.attributes.data.values()):
            return []
        inputs = [fact and _with_telling_data(kind, index, fact) for index, fact in enumerate(call.inputs)]
        key = (
            schema,
            attributes_key(node),
            tuple(bool(value.name) for value in node.outputs),
            *(
                f and (f.dtype, f.shape, str(f.container), f.data is not None and f.data.tobytes())
                for f in inputs
            ),
        )
        if key not in self._answers:
            self._answers[key] = _run_onnx_inference(schema, node, inputs, self._opsets)
        results = [_with_fresh_symbols(fact) for fact in self._answers[key]]
        if kind in shapes.WINDOWED and results and not dims.is_static(results[0].shape):
            shape = shapes.windowed_shape(call, results[0].shape)
            return [Fact(fact.dtype, shape) for fact in results]
        return _with_resize_sizes(call, results) if kind == "Resize" else results


def _is_small(shape: dims.Shape | None) -> bool:
    return (
        shape is not None and dims.is_static(shape) and dims.product(shape) in range(MAX_TRACKED_ELEMENTS + 1)
    )


def _with_telling_data(kind: str, index: int, fact: Fact) -> Fact:
    """Drops elements that cannot bear on a shape, so that layers with different weights share one answer."""
    if fact.data is None:
        return fact
    if (kind, index) == ("Pad", 3) and fact.data.dtype == np.int32:  # `onnx` reads only int64 axes.
        return Fact(ir.DataType.INT64, fact.shape, fact.data.astype(np.int64))
    telling = fact.data.dtype.kind in "iub" or (kind in _SIZED_BY_FLOATS and fact.data.dtype != object)
    return fact if telling else Fact(fact.dtype, fact.shape)


def _with_fresh_symbols(fact: Fact) -> Fact:
    if fact.shape is None or None not in fact.shape:
        return fact
    return Fact(fact.dtype, tuple(dims.fresh() if size is None else size for size in fact.shape))


def _with_resize_sizes(call: Call, results: list[Fact]) -> list[Fact]:
    sizes = call.inputs[3] if len(call.inputs) == 4 else None
    exact = call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch" and not call.attribute("axes")
    if (
        not results
        or not exact
        or sizes is None
        or sizes.dtype != ir.DataType.INT64
        or sizes.data is None
        or not sizes.data.size
    ):
        return results
    return [_with_fresh_symbols(Fact(results[0].dtype, tuple(sizes.data.ravel().tolist())))]


def _run_onnx_inference(
    schema: onnx.defs.OpSchema, node: ir.Node, inputs: Sequence[Fact | None], opsets: dict[str, int]
) -> list[Fact]:
    """The answer's shapes hold None for sizes that differ from node to node."""
    proto = standalone_node(node)
    names: dict[dims.Sym, str] = {}
    types, data = {}, {}
    for name, fact in zip(proto.input, inputs, strict=True):
        if fact is None:
            continue
        if fact.container is not None or fact.dtype is None:
            types[name] = onnx.TypeProto()
            ir.serde.serialize_type_into(types[name], fact.container)  # type: ignore[arg-type]
            continue
        shape: Any = fact.shape and [
            names.setdefault(size, f"s{len(names)}") if isinstance(size, dims.Sym) else size
            for size in fact.shape
        ]
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, shape)
        if fact.data is not None:
            data[name] = onnx.numpy_helper.from_array(fact.data)
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    try:
        answer = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        RuntimeError,
        IndexError,
    ):
        return []
    symbols = {name: size for size, name in names.items()}
    return [_from_type(answer[name], symbols) if name in answer else UNKNOWN for name in proto.output]


def standalone_node(node: ir.Node) -> onnx.NodeProto:
    """`node` with inputs i0, i1, ... and outputs o0, o1, ..."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"i{index}" for index, value in enumerate(node.inputs))
    proto.output.extend("" if value.name == "" else f"o{index}" for index, value in enumerate(node.outputs))
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    return proto


def _from_type(proto: onnx.TypeProto, symbols: dict[str, dims.Sym]) -> Fact:
    if proto.HasField("sequence_type") or proto.HasField("optional_type"):
        try:
            return Fact(container=ir.serde.deserialize_type_proto_for_type(proto))
        except ir.serde.SerdeError:  # It holds maps, or elements of no known type.
            return UNKNOWN
    tensor = proto.tensor_type
    if not tensor.elem_type:
        return UNKNOWN
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else symbols.get(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Fact(ir.DataType(tensor.elem_type), shape if tensor.HasField("shape") else None)  # type: ignore[arg-type]


def _infer_control_flow(kind: str, call: Call, graphs: list[ir.Graph], facts: Facts) -> list[Fact]:
    if kind == "Loop":
        # A carried value may change its shape on each turn, so only its type goes in.
        for value, fact in zip(graphs[0].inputs[2:], call.inputs[2:], strict=False):
            known = fact is not None and value.type is None
            facts[value] = (
                Fact(fact.dtype, container=fact.container) if fact and known else declared_type(value)
            )
    for graph in graphs:
        facts.infer_graph(graph)
    outputs = [[facts[value] for value in graph.outputs] for graph in graphs]
    if kind == "If" and len(graphs) == 2:
        return [_either(a, b) for a, b in zip(*outputs, strict=False)]
    if kind in ("Loop", "Scan"):
        return [Fact(fact.dtype) for fact in outputs[0][kind == "Loop" :]]
    return []


def _either(a: Fact, b: Fact) -> Fact:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Fact(a.dtype or b.dtype, container=a.container or b.container)
    return Fact(a.dtype, tuple(x if x == y else dims.fresh() for x, y in zip(a.shape, b.shape, strict=True)))
