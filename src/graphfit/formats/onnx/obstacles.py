"""Why ONNX Runtime cannot run a model, in plain words and without loading its weights."""

import functools

import onnx
import onnx_ir as ir
from onnx import helper

from graphfit.errors import EngineError
from graphfit.formats.onnx import execute
from graphfit.formats.onnx.infer import schema_of
from graphfit.graph import walk

OLDEST_OPSET = 7  # Before this, ops broadcast by other rules, and ONNX Runtime lacks most kernels.
_UNREGISTERED = ("not a registered function/op", "No Op registered")


def obstacle(model: ir.Model) -> str | None:
    return _version_fault(model) or _port_fault(model) or _unknown_op(model)


@functools.cache
def _load_fault(ir_version: int, opset: int, op: tuple[str, int, str] | None = None) -> str:
    """What the engine says to a model of one node: a Constant, or an op by its domain, version and name."""
    domain, version, name = op or ("", opset, "Constant")
    attributes = {} if op else {"value": helper.make_tensor("", onnx.TensorProto.FLOAT, [], [0])}
    node = helper.make_node(name, [], ["y"], domain=domain, **attributes)
    graph = helper.make_graph([node], "probe", [], [onnx.ValueInfoProto(name="y")])
    imports = [helper.make_opsetid(*item) for item in {"": opset, domain: version}.items()]
    try:
        execute.open_session(
            helper.make_model(graph, opset_imports=imports, ir_version=ir_version).SerializeToString()
        )
    except EngineError as error:
        return str(error)
    return ""


def _version_fault(model: ir.Model) -> str | None:
    opset = model.opset_imports.get("", OLDEST_OPSET)
    if opset < OLDEST_OPSET:
        try:
            execute.ModelRunner(model, None)
        except EngineError:
            return (
                f"its opset, {opset}, is too old for ONNX Runtime. Export it again, or move it to opset "
                f"{OLDEST_OPSET} or later with onnx.version_converter"
            )
    elif _load_fault(model.ir_version, opset):
        what = f"opset {opset}" if _load_fault(4, opset) else f"IR version {model.ir_version}"
        return f"its {what} is too new for this ONNX Runtime. Upgrade onnxruntime, or export for an older one"
    return None


def _port_fault(model: ir.Model) -> str | None:
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype and not value.is_initializer() and value.dtype.numpy().isbuiltin != 1:
            return (
                f"{value.name!r} is {value.dtype.name.lower()}, which ONNX Runtime cannot exchange with "
                "numpy. Export it with float32 inputs and outputs"
            )
    return None


def _unknown_op(model: ir.Model) -> str | None:
    for graph in walk.all_graphs(model):
        opsets = {**model.opset_imports, **graph.opset_imports}
        for (domain, name, overload), node in {node.op_identifier(): node for node in graph}.items():
            if (domain, name, overload) in model.functions or schema_of(domain, name, opsets.get(domain)):
                continue
            op = domain, opsets.get(domain, 1), name
            if any(words in _load_fault(4, opsets.get("", OLDEST_OPSET), op) for words in _UNREGISTERED):
                return (
                    f"node {node.name!r} is the custom op {f'{domain}.{name}'.lstrip('.')}, and graphfit "
                    "loads no op library. Export the model without it, or keep the part before it with "
                    "`graphfit optimize --outputs`"
                )
    return None
