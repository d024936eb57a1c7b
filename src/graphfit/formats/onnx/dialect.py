"""The dialect of ONNX models."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.engines.contract import Call as Runner
from graphfit.formats.onnx import draws, execute, kernels, obstacles, write
from graphfit.formats.onnx.call import Call
from graphfit.formats.onnx.infer import Inference, constant_tensor, schema_of
from graphfit.formats.onnx.layers import find_layers
from graphfit.formats.onnx.opset import with_opset
from graphfit.formats.onnx.quantized import write_quantized, write_reweighed
from graphfit.graph import dims, kinds, walk
from graphfit.graph.dialect import Dialect
from graphfit.graph.facts import Fact, Facts
from graphfit.graph.layers import Layer
from graphfit.graph.quantized import Int8Style, QuantizedLayer

_PER_CHANNEL_OPSET = 13
_FUSED_NORM_OPSET = 17


class OnnxDialect(Dialect):
    name = "onnx"
    suffix = ".onnx"
    engine = "ort"
    has_grouped_scales = True

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._opsets = model.opset_imports
        self.opset = self._opsets.get("", 0)
        self.title = f"opset {self.opset}"
        self._kinds = _kinds_of(self.opset)
        self._inference = Inference(self._opsets)
        self._nodes = execute.NodeRunner(self._opsets)

    def reference_options(self) -> dict[str, str]:
        return execute.reference_options(self._model)

    def kind(self, node: ir.Node) -> str:
        if node.domain or node.op_type not in self._kinds:
            return ""
        # In a function, an attribute may stand for whatever each call passes.
        if self._model.functions and any(a.is_ref() for a in node.attributes.data.values()):
            return ""
        return node.op_type

    def is_pure(self, node: ir.Node) -> bool:
        if self._draws(node) or self._schema(node) is None:
            return False
        return all(self.is_pure(inner) for graph in walk.subgraphs(node) for inner in graph)

    def is_random(self, node: ir.Node) -> bool:
        return any(map(self._draws, self._reached(node)))

    def is_unrepeatable(self, node: ir.Node) -> bool:
        return any(self._draws(each) and not draws.is_pinnable(each) for each in self._reached(node))

    def pinned(self, model: ir.Model) -> ir.Model:
        if not draws.pinnable_nodes(model):
            return model
        model = model.clone()
        self.infer_shapes(model)
        draws.pin_draws(model)
        return model

    def obstacle(self, model: ir.Model) -> str | None:
        return obstacles.obstacle(model)

    def _reached(self, node: ir.Node) -> Iterator[ir.Node]:
        """The node, and all that it holds or calls."""
        pending, called = [node], set()
        while pending:
            yield (node := pending.pop())
            pending += [inner for graph in walk.subgraphs(node) for inner in graph]
            function = self._model.functions.get(node.op_identifier())
            if function is not None and function not in called:
                called.add(function)
                pending += function

    def _draws(self, node: ir.Node) -> bool:
        if node.op_type != "Dropout":
            return node.op_type in kinds.RANDOM
        training = node.inputs[2] if len(node.inputs) > 2 else None
        if training is None:
            return False
        return (
            training.const_value is None
            or training.is_graph_input()
            or bool(training.const_value.numpy().any())
        )

    def infer(self, node: ir.Node, facts: Facts) -> Sequence[Fact]:
        return self._inference.infer(self.kind(node), node, facts)

    def infer_shapes(self, model: ir.Model) -> Facts:
        return super().infer_shapes(model) if model is self._model else OnnxDialect(model).infer_shapes(model)

    def constant_of(self, node: ir.Node) -> ir.TensorProtocol | None:
        return constant_tensor(node) if self.kind(node) == "Constant" else None

    def evaluate(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
        kind = self.kind(node)
        if any(array is not None and array.dtype.kind in "OSU" for array in inputs):
            return None
        if kind in kernels.KERNELS:
            call = Call(
                node, [a if a is None else Fact(ir.DataType.from_numpy(a.dtype), a.shape, a) for a in inputs]
            )
            for result in self._inference.describe(kind, call):
                array = kernels.compute(kind, call, result) if dims.is_static(result.shape) else None
                if array is not None:
                    return [array]
        return self._nodes.run(node, inputs)

    def argument_index(self, kind: str, name: str) -> int | None:
        return _input_indices(kind, self.opset).get(name)

    def supports(self, kind: str, dtype: ir.DataType | None = None) -> bool:
        schema = schema_of("", kind, self.opset)
        if schema is None or schema.deprecated:
            return False
        return dtype is None or f"tensor({dtype.name.lower()})" in schema.inputs[0].types

    def build(
        self, kind: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], outputs: int = 1
    ) -> ir.Node:
        schema = schema_of("", kind, self.opset)
        if schema is None:
            raise ValueError(f"opset {self.opset} has no {kind}")
        built = [
            value if isinstance(value, ir.Attr) else _attribute(name, schema.attributes[name].type, value)
            for name, value in attributes.items()
        ]
        return ir.Node("", kind, inputs, built, num_outputs=outputs)

    def layers(self, model: ir.Model) -> list[Layer]:
        return find_layers(model)

    def quantize(self, model: ir.Model, layers: Sequence[QuantizedLayer], style: Int8Style) -> None:
        write_quantized(model, layers, style)

    def reweigh(self, model: ir.Model, layers: Sequence[Layer]) -> None:
        write_reweighed(model, layers)

    @property
    def can_quantize(self) -> bool:
        return self.opset >= _PER_CHANNEL_OPSET

    def modernized(self, model: ir.Model) -> ir.Model:
        if self.opset >= _FUSED_NORM_OPSET:
            return model
        # Without ranks, the converter wraps each Softmax in reshapes, and engines then fuse no attention.
        shaped = model.clone()
        self.infer_shapes(shaped)
        newer = (opset for opset in (_FUSED_NORM_OPSET, _PER_CHANNEL_OPSET) if opset > self.opset)
        return next(filter(None, (with_opset(shaped, opset) for opset in newer)), model)

    def serialize(self, model: ir.Model) -> bytes:
        return write.serialize(model)

    def write(self, model: ir.Model, path: Path) -> None:
        write.write(model, path)

    def write_reference(self, model: ir.Model, path: Path) -> None:
        execute.write_mappable(self.pinned(model), path)

    def runner(self, model: ir.Model, loop_seconds: float | None = None) -> Runner:
        return execute.ModelRunner(self.pinned(model), loop_seconds)

    def _schema(self, node: ir.Node) -> object:
        return schema_of(node.domain, node.op_type, self._opsets.get(node.domain))


def _attribute(name: str, schema_type: Any, value: Any) -> ir.Attr:
    if isinstance(value, np.ndarray) and int(schema_type) == ir.AttributeType.TENSOR:
        value = ir.Tensor(value)
    return ir.Attr(name, ir.AttributeType(int(schema_type)), value)


@functools.cache
def _kinds_of(opset: int) -> frozenset[str]:
    """Engines put ops of their own into the standard domain, such as LayerNormalization before opset 17."""
    if opset < obstacles.OLDEST_OPSET:
        return frozenset(("Constant", "Identity"))
    return frozenset(name for name in _standard_names() if onnx.defs.has(name, opset))


@functools.cache
def _standard_names() -> list[str]:
    return [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]


@functools.cache
def _input_indices(kind: str, opset: int) -> dict[str, int]:
    schema = schema_of("", kind, opset)
    return {} if schema is None else {formal.name: index for index, formal in enumerate(schema.inputs)}
