"""TFLite's schema objects, and their counterparts in the IR."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.errors import InputError

try:
    from ai_edge_litert import schema_py_generated as tfl
except ImportError as error:
    raise InputError("TFLite models need the extra 'tflite'. Run: pip install ai-edge-litert") from error

# Attributes that are no field of the op's options.
OPTIONS, OP_VERSION, CUSTOM_OPTIONS, MUTATING = "options", "op_version", "custom_options", "mutating_inputs"
_SUBGRAPH_FIELD = re.compile(r"subgraph|called_computations")
_UNKNOWN_OP = "BUILTIN_"
_RENAMED_TYPES = {
    "FLOAT32": "FLOAT",
    "FLOAT64": "DOUBLE",
    "FLOAT8_E4M3FN": "FLOAT8E4M3FN",
    "FLOAT8_E5M2": "FLOAT8E5M2",
}
# The IR has these ops' data first, as all other ops have it: the places of two inputs are swapped.
_SWAPPED = {"SPLIT": (0, 1), "TRANSPOSE_CONV": (0, 2)}


def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


_OP_NAMES = _names(tfl.BuiltinOperator)
DTYPES = {
    number: dtype
    for number, name in _names(tfl.TensorType).items()
    if (dtype := ir.DataType.__members__.get(_RENAMED_TYPES.get(name, name)))
}
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def op_name(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return _OP_NAMES.get(number, f"{_UNKNOWN_OP}{number}")


def op_number(name: str) -> int:
    if name.startswith(_UNKNOWN_OP):
        return int(name.removeprefix(_UNKNOWN_OP))
    return getattr(tfl.BuiltinOperator, name)


def swapped(op: str, inputs: list) -> list:
    """From the file's order of inputs to the IR's, or back."""
    first, second = _SWAPPED.get(op, (0, 0))
    if first < second < len(inputs):
        inputs[first], inputs[second] = inputs[second], inputs[first]
    return inputs


@functools.cache
def _fields(options: str) -> dict[str, str]:
    """The fields of an options table, by the names of their attributes."""
    names = vars(getattr(tfl, f"{options}T")())
    return {re.sub(r"(?=[A-Z])", "_", name).lower(): name for name in names}


def names_subgraphs(attribute: str) -> bool:
    return _SUBGRAPH_FIELD.search(attribute) is not None


def attributes_of(op: Any, version: int) -> Iterator[ir.Attr]:
    yield ir.AttrInt64(OP_VERSION, version)
    for number, options, known in (
        (op.builtinOptionsType, op.builtinOptions, tfl.BuiltinOptions),
        (op.builtinOptions2Type, op.builtinOptions2, tfl.BuiltinOptions2),
    ):
        if options is not None:
            name = type(options).__name__.removesuffix("T")
            yield ir.AttrString(OPTIONS, name)
            fields = ((key, getattr(options, field)) for key, field in _fields(name).items())
            yield from (attribute(key, value) for key, value in fields if value is not None)
        elif number not in _names(known):
            raise InputError("an op has options that are newer than this LiteRT. Upgrade ai-edge-litert")
    if op.customOptions is not None:
        yield ir.AttrTensor(CUSTOM_OPTIONS, ir.Tensor(np.asarray(op.customOptions, np.uint8)))
    if op.mutatingVariableInputs is not None:
        yield attribute(MUTATING, op.mutatingVariableInputs)


def attribute(name: str, value: Any) -> ir.Attr:
    if isinstance(value, bytes | str):
        return ir.AttrString(name, value.decode("latin-1") if isinstance(value, bytes) else value)
    array = np.asarray(value)
    if array.dtype.kind == "f" and array.size:
        return (ir.AttrFloat32s if array.ndim else ir.AttrFloat32)(name, array.tolist())
    return (ir.AttrInt64s if array.ndim else ir.AttrInt64)(name, array.astype(np.int64).tolist())


def operator(values: Mapping[str, Any]) -> Any:
    """An op with the options that these values of attributes give."""
    op = tfl.OperatorT()
    if name := values.get(OPTIONS):
        options = getattr(tfl, f"{name}T")()
        for key, field in _fields(name).items():
            if (value := values.get(key)) is not None:
                setattr(options, field, value.encode("latin-1") if isinstance(value, str) else value)
        if hasattr(tfl.BuiltinOptions, name):
            op.builtinOptionsType, op.builtinOptions = getattr(tfl.BuiltinOptions, name), options
        else:
            op.builtinOptions2Type, op.builtinOptions2 = getattr(tfl.BuiltinOptions2, name), options
    if CUSTOM_OPTIONS in values:
        op.customOptions = values[CUSTOM_OPTIONS].numpy()
    op.mutatingVariableInputs = values.get(MUTATING)
    return op
