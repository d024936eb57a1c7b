"""The questions that a rule may ask about a model."""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats import dialect_of
from graphfit.graph import dims, walk
from graphfit.graph.facts import UNKNOWN, Fact, Facts


class View:
    """Each answer is certain, or None. Each takes None for an optional input that is left out."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.dialect = dialect_of(model)
        self.opset = self.dialect.opset
        self.kind = self.dialect.rule_kind
        self.facts = Facts(model, self.dialect)

    def fact(self, value: ir.Value | None) -> Fact:
        return UNKNOWN if value is None else self.facts[value]

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return self.fact(value).dtype

    def is_float(self, value: ir.Value | None) -> bool:
        dtype = self.dtype(value)
        return dtype is not None and dtype.is_floating_point()

    def shape(self, value: ir.Value | None) -> dims.Shape | None:
        """Each size is an int or a `dims.Sym`. Sizes that compare equal are equal at run time."""
        return self.fact(value).shape

    def rank(self, value: ir.Value | None) -> int | None:
        shape = self.fact(value).shape
        return None if shape is None else len(shape)

    def constant_tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """An initializer that is also an input is a default, which callers may override, and no constant."""
        if value is None or value.is_graph_input():
            return None
        producer = value.producer()
        return value.const_value if producer is None else self.dialect.constant_of(producer)

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """The elements of a numeric constant. The array is shared, and must not be changed."""
        tensor = self.constant_tensor(value)
        return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.numpy()

    def scalar(self, value: ir.Value | None) -> Any:
        """The element of a constant that has just one. Its rank may be any, and can widen a result."""
        array = self.constant(value)
        return array.item() if array is not None and array.size == 1 else None

    def producer(self, value: ir.Value | None, *kinds: str) -> ir.Node | None:
        """The node that makes `value`, if it is of one of `kinds`."""
        node = None if value is None else value.producer()
        return node if node is not None and self.kind(node) in kinds else None

    def has_one_reader(self, value: ir.Value | None) -> bool:
        """Whether exactly one node input reads `value`, and it is no graph output."""
        return value is not None and walk.use_count(value) == 1 and not value.is_graph_output()

    def sole_reader(self, value: ir.Value, *kinds: str) -> ir.Node | None:
        """The one node that needs `value`, if it is of one of `kinds` and in the same graph."""
        if not self.has_one_reader(value):
            return None
        (reader,) = value.consumers()
        return reader if self.kind(reader) in kinds and reader.graph is value.graph else None

    def attribute(self, node: ir.Node, name: str, default: Any = None) -> Any:
        return self.dialect.attribute(node, name, default)

    def ints(self, node: ir.Node, name: str, default: Any = None) -> list[int] | None:
        """An argument such as "axes", be it an attribute or an input in this opset.

        Gives `default` if it is left out, and None if it is not constant.
        """
        index = self.dialect.argument_index(self.kind(node), name)
        if index is None:
            value = self.attribute(node, name, default)
            return None if value is None else list(value)
        if index >= len(node.inputs) or node.inputs[index] is None:
            return None if default is None else list(default)
        array = self.constant(node.inputs[index])
        return None if array is None else array.ravel().tolist()
