"""The table of op translations. A function's signature says what it takes, and anything else is declined.

Positional parameters are the op's inputs, and any parameter can be given as an attribute of its name, since
opsets turned many attributes into inputs. One annotated `Ints` or `Floats` arrives as a Python list,
`Operand` as a Python number where it is a constant scalar, and `Literal` lists the values that are allowed.
`opset` and `outputs` get the model's opset and the node's number of outputs.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import onnx_ir as ir
import torch
from torch import Tensor

OnHost: TypeAlias = Annotated[Tensor, "host"]
Ints: TypeAlias = Annotated[list[int], "host", "list"]
Floats: TypeAlias = Annotated[list[float], "host", "list"]
Operand: TypeAlias = Annotated[Tensor | float, "scalar"]
Indices: TypeAlias = Annotated[Tensor, "indices"]  # Into the first input. They arrive within its bounds.
Weights: TypeAlias = Annotated[Tensor, "weights"]  # A constant arrives in the layout that kernels prefer.
Mask: TypeAlias = Annotated[Tensor, "mask"]  # Added to attention's scores. It arrives too small to overflow.

DTYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.INT64: torch.int64,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT8: torch.int8,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.BOOL: torch.bool,
}
_OLDEST_OPSET = 7  # Before it, broadcasting had other rules.
_Function = TypeVar("_Function", bound=Callable[..., Any])


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
        for name, attribute in node.attributes.items()
    }


@dataclasses.dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]
    floats_only: bool
    declines: Callable[[ir.Node], str | None] | None

    def roles(self, position: int) -> set[str]:
        """How the input at `position` arrives, by the marks of the aliases above."""
        parameters = list(self.parameters.values())
        annotation = parameters[position].annotation if position < len(parameters) else None
        kinds = (annotation, *get_args(annotation))
        return {role for kind in kinds for role in getattr(kind, "__metadata__", ())}

    def refusal(self, node: ir.Node) -> str | None:
        for name, value in attributes_of(node).items():
            parameter = self.parameters.get(name)
            if parameter is None:
                return f"the attribute {name} of {node.op_type} has no translation"
            if get_origin(parameter.annotation) is Literal and value not in get_args(parameter.annotation):
                return f"{node.op_type} with {name} = {value} has no translation"
        if "outputs" not in self.parameters and any(value.name for value in node.outputs[1:]):
            return f"only the first output of {node.op_type} has a translation"
        first = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
        if self.floats_only and first is not None and not first.is_floating_point():
            return f"{node.op_type} is translated for floats only"
        return self.declines(node) if self.declines else None


TABLE: dict[str, Op] = {}


def op(
    kind: str, floats_only: bool = False, declines: Callable[[ir.Node], str | None] | None = None
) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        TABLE[kind] = Op(function, dict(inspect.signature(function).parameters), floats_only, declines)
        return function

    return register


def refusal(node: ir.Node) -> str | None:
    """Why `node` has no translation, or None if it has one."""
    if node.domain or node.op_type not in TABLE:
        return f"{node.op_type} has no translation"
    if node.graph is not None and node.graph.opset_imports.get("", _OLDEST_OPSET) < _OLDEST_OPSET:
        return f"opsets before {_OLDEST_OPSET} have no translation"
    for value in filter(None, (*node.inputs, *node.outputs)):
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            return "sequences and optionals have no translation"
        if value.dtype is not None and value.dtype not in DTYPES:
            return f"{value.dtype.name.lower()} has no translation"
    return TABLE[node.op_type].refusal(node)
