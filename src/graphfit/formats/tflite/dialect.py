"""The dialect of TFLite models."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call
from graphfit.errors import EngineError
from graphfit.files import replacing
from graphfit.formats.onnx.kernels import is_plain
from graphfit.formats.tflite import attributes, build, execute, infer, records, vocabulary, write
from graphfit.formats.tflite.layers import find_layers
from graphfit.formats.tflite.quantized import write_quantized, write_reweighed
from graphfit.graph import walk
from graphfit.graph.dialect import Dialect
from graphfit.graph.facts import Fact, Facts


class TfliteDialect(Dialect):
    name = "tflite"
    title = "TFLite"
    suffix = ".tflite"
    engine = "litert"
    opset = 20
    channel_axis = -1
    softmax_has_axis = False
    has_scaled_tensors = True
    can_quantize = True

    kind = staticmethod(vocabulary.kind)
    rule_kind = staticmethod(vocabulary.rule_kind)
    attribute = staticmethod(attributes.attribute)
    activation = staticmethod(attributes.activation)
    weight_axes = staticmethod(attributes.weight_axes)
    has_effects = staticmethod(vocabulary.has_effects)
    is_pure = staticmethod(vocabulary.is_pure)
    is_random = staticmethod(vocabulary.is_random)
    infer = staticmethod(infer.infer)
    copy = staticmethod(build.copy)
    supports = staticmethod(build.supports)
    layers = staticmethod(find_layers)
    quantize = staticmethod(write_quantized)
    reweigh = staticmethod(write_reweighed)
    build = staticmethod(build.build)

    def default_shapes(self, model: ir.Model) -> dict[str, list[int]]:
        free = (value for value in model.graph.inputs if value.shape is not None and value.shape.is_dynamic())
        return {str(value.name): records.default_shape(value) for value in free}

    def constant_of(self, node: ir.Node) -> ir.TensorProtocol | None:
        return None

    def evaluate(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
        if not all(array is None or is_plain(array) for array in inputs):
            return None
        facts = [a if a is None else Fact(ir.DataType.from_numpy(a.dtype), a.shape, a) for a in inputs]
        for result in infer.describe(node, facts, math.inf):
            if result.constant is not None:
                return [result.constant]
        try:
            return self.runner(execute.alone(node, inputs))({})
        except EngineError:
            return None

    def argument_index(self, kind: str, name: str) -> int | None:
        return 1 if name == "shape" and kind in ("Expand", "Reshape") else None

    def modernized(self, model: ir.Model) -> ir.Model:
        return model

    def _inference(self, model: ir.Model) -> write.Inference:
        def infer_given(given: Mapping[ir.Value, Fact]) -> Facts:
            facts = Facts(model, self)
            for value, fact in given.items():
                facts[value] = fact
            facts.infer_model()
            return facts

        return infer_given

    def written_ops(self, model: ir.Model) -> list[list[ir.Node]]:
        return write.written_ops(model, self._inference(model))

    def serialize(self, model: ir.Model) -> bytes:
        return write.serialize(model, self._inference(model))

    def write(self, model: ir.Model, path: Path) -> None:
        with replacing(path) as scratch:
            scratch.write_bytes(self.serialize(model))

    def runner(self, model: ir.Model, loop_seconds: float | None = None) -> Call:
        has_loop = any(node.op_type.endswith("WHILE") for node in walk.nested_nodes(model.graph))
        outputs = [str(value.name) for value in model.graph.outputs]
        return execute.ModelRunner(self.serialize(model), outputs, loop_seconds if has_loop else None)
