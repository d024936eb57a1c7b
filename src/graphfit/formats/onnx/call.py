"""The arguments of one node, as shape rules and kernels read them."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from graphfit.graph.facts import Fact


class Unknown(Exception):
    """Something that inference or a kernel needs is known only at run time."""


class Call:
    """One node, with the facts of its inputs."""

    __slots__ = ("inputs", "node")

    def __init__(self, node: ir.Node, inputs: Sequence[Fact | None]) -> None:
        self.node = node
        self.inputs = inputs

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.data.get(name)
        return default if attribute is None else attribute.value

    def fact(self, index: int) -> Fact:
        fact = self.inputs[index]
        if fact is None:
            raise Unknown
        return fact

    def shape(self, index: int) -> tuple:
        shape = self.fact(index).shape
        if shape is None:
            raise Unknown
        return shape

    def data(self, index: int) -> Any:
        data = self.fact(index).data
        if data is None:
            raise Unknown
        return data

    def elements(self, index: int, name: str = "") -> list | None:
        """An argument that older opsets hold in the attribute `name`; None if it is left out.

        Each element is a number, a symbol, or None for unknown.
        """
        if (stated := self.attribute(name)) is not None:
            return list(stated)
        fact = self.inputs[index] if index < len(self.inputs) else None
        if fact is None:
            return None
        if fact.data is not None and fact.data.dtype.kind in "iO":
            return fact.data.ravel().tolist()
        if fact.shape is not None and len(fact.shape) == 1 and fact.shape[0] in range(65):
            return [None] * fact.shape[0]  # type: ignore[operator]
        raise Unknown

    def ints(self, index: int, name: str = "") -> list[int] | None:
        """Like `elements`, for an argument that must be constant."""
        elements = self.elements(index, name)
        if elements is not None and not all(isinstance(element, int) for element in elements):
            raise Unknown
        return elements


def positive_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unknown
    return axis % rank
