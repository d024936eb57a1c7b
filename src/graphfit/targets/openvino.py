"""OpenVINO's CPU plugin."""

import functools

import onnx_ir as ir

from graphfit.engines import cpu
from graphfit.engines.contract import engine
from graphfit.formats import kind_of, single_node_model
from graphfit.graph import kinds, walk
from graphfit.graph.integers import carries_data
from graphfit.graph.quantized import Int8Style
from graphfit.plan.feeds import fits_int32
from graphfit.targets.contract import EngineTarget

_T = ir.DataType
_FAITHFUL_TYPES = {_T.FLOAT, _T.FLOAT16, _T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16, _T.INT32, _T.INT64}
_OVERFLOWING = {"Mul", "Div", "Mod", "Pow", "BitShift", "MatMul", "ReduceProd"}


def _integer_fault(node: ir.Node) -> str | None:
    for value in node.inputs:
        if value is None or value.dtype is None or not value.dtype.is_integer():
            continue
        if value.const_value is None:
            if kind_of(node) in _OVERFLOWING and carries_data(value):
                return f"OpenVINO computes an integer {node.op_type} in 32 bits, and rounds it its own way"
        elif (
            node.op_type != "Slice" and value.dtype == _T.INT64 and not fits_int32(value.const_value.numpy())
        ):
            return "OpenVINO cuts integer constants down to 32 bits"
    return None


def _is_dynamic_point_convolution(node: ir.Node) -> bool:
    shape = node.outputs[0].shape
    return node.op_type == "Conv" and shape is not None and shape.is_dynamic() and set(shape[2:]) == {1}


class OpenVinoCpu(EngineTarget):
    name = "openvino:cpu"
    device = "cpu"
    formats: tuple[str, ...] = ("onnx", "tflite")
    gains_from_static_shapes = True
    narrows_int64 = True

    def __init__(self) -> None:
        # Under a cap, its dynamic kernels give garbage or crash. On a CPU that really is older, they work.
        self.dynamic_groups = () if cpu.instruction_cap() else (32, 128)
        self._read_faults: dict[tuple[object, ...], str | None] = {}

    def describe(self) -> str:
        return f"OpenVINO {engine('openvino').version()}"

    @functools.cached_property
    def _precisions(self) -> tuple[str, ...]:
        return engine("openvino").precisions(self.device)

    def precisions(self) -> tuple[str, ...]:
        return self._precisions

    def refusal(self, node: ir.Node, precision: str) -> str | None:
        if reason := super().refusal(node, precision):
            return reason
        for value in (*walk.values_read(node), *node.outputs):
            if value.type is not None and not isinstance(value.type, ir.TensorType):
                return "OpenVINO takes no sequences or optionals"
            if value.dtype is not None and value.dtype not in _FAITHFUL_TYPES:
                return f"OpenVINO does not compute in {value.dtype.name.lower()}"
            if value.is_graph_input() and value.is_initializer():
                return "OpenVINO takes no input that has a default"
        if kind_of(node) in kinds.RANDOM:
            return "OpenVINO's random numbers repeat"
        if precision == "int8" and _is_dynamic_point_convolution(node):
            return "with dynamic shapes, OpenVINO gets an int8 Conv over one position wrong"
        if graphs := walk.subgraphs(node):
            # Whether it can read the control flow itself shows when a piece is compiled.
            inner = (self.refusal(each, precision) for graph in graphs for each in graph)
            return next(filter(None, inner), None)
        return _integer_fault(node) or self._read_fault(node)

    def _read_fault(self, node: ir.Node) -> str | None:
        """Ask the runtime itself, once for each op and way of using it."""
        from graphfit.engines.openvino import refusal

        inputs = tuple(value and (value.dtype, value.const_value is None) for value in node.inputs)
        modes = tuple(a.value for a in node.attributes.values() if a.type == ir.AttributeType.STRING)
        key = node.domain, node.op_type, inputs, modes
        if key not in self._read_faults:
            model = single_node_model(node)
            fault = model and refusal(model)
            self._read_faults[key] = f"OpenVINO cannot read this {node.op_type}: {fault}" if fault else None
        return self._read_faults[key]

    def int8_style(self) -> Int8Style:
        # Without VNNI, signed activations would cost the weights yet another bit.
        saturates = cpu.int8_can_saturate()
        return Int8Style(integer_ops=False, unsigned=saturates, weight_bits=7 if saturates else 8)

    def dynamic_options(self, group: int) -> dict[str, str]:
        return {"DYNAMIC_QUANTIZATION_GROUP_SIZE": str(group)}

    def concurrent_settings(self, threads: int, callers: int) -> tuple[int, dict[str, str]]:
        return threads, {"NUM_STREAMS": str(callers)}

    def settings_to_try(self) -> list[dict[str, str]]:
        return [
            {"TBB_PARTITIONER": "AUTO"},  # Evens out products whose rows fill their blocks badly.
            {"SNIPPETS_MODE": "DISABLE"},
            {"ENABLE_CPU_PINNING": "NO"},
            {"CPU_DENORMALS_OPTIMIZATION": "YES"},
        ]
