"""The nodes around an op that hold its constants and mark it as quantized, and do no work of their own."""

import onnx_ir as ir

from graphfit.graph import walk
from graphfit.graph.dialect import Dialect
from graphfit.graph.quantization import quantization_of

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def holds_constant(node: ir.Node, dialect: Dialect) -> bool:
    """Whether `node` gives a constant, or the quantized or dequantized form of one."""
    kind = dialect.kind(node)
    if kind in (QUANTIZE, DEQUANTIZE):
        return all(is_constant(value, dialect) for value in node.inputs if value is not None)
    return kind in ("Constant", "Variable")  # An op's own state stays with it, as its weights do.


def is_constant(value: ir.Value, dialect: Dialect) -> bool:
    producer = value.producer()
    return not value.is_graph_input() if producer is None else holds_constant(producer, dialect)


def dequantizer(value: ir.Value | None, dialect: Dialect) -> ir.Node | None:
    """The node that makes `value` from integers."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and dialect.kind(producer) == DEQUANTIZE else None


def sole_reader(value: ir.Value, dialect: Dialect, *kinds: str) -> ir.Node | None:
    """The one node that needs `value`, if it is of one of `kinds` and takes it as its first input."""
    if walk.use_count(value) != 1 or value.is_graph_output():
        return None
    (reader,) = value.consumers()
    fits = dialect.kind(reader) in kinds and reader.graph is value.graph and reader.inputs[0] is value
    return reader if fits else None


def _grid(converter: ir.Node | None) -> object:
    if converter is None:
        return None
    return [
        v if v is None or v.const_value is None else v.const_value.tobytes() for v in converter.inputs[1:]
    ]


def rescales(node: ir.Node, dialect: Dialect) -> bool:
    """Whether the first input and the first output are quantized, and differently."""
    if not (node.inputs and node.outputs):
        return False
    x, y = node.inputs[0], node.outputs[0]
    before = quantization_of(x) or _grid(dequantizer(x, dialect))
    after = before and (quantization_of(y) or _grid(sole_reader(y, dialect, QUANTIZE)))
    return bool(after) and before != after
