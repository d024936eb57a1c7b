"""What is certain about each value before the model runs: its type, its shape and, if small, its elements."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, walk

if TYPE_CHECKING:
    from graphfit.graph.dialect import Dialect

MAX_TRACKED_ELEMENTS = 256
_PLACEHOLDER_NAMES = {"", "?", "None", "-1"}


class Fact(NamedTuple):
    """None means unknown. `data` has dtype object where some elements are symbols, or None for unknown."""

    dtype: ir.DataType | None = None
    shape: dims.Shape | None = None
    data: np.ndarray | None = None
    container: ir.TypeProtocol | None = None  # The type of a sequence or an optional.

    @property
    def constant(self) -> np.ndarray | None:
        return self.data if self.data is not None and self.data.dtype != object else None


UNKNOWN = Fact()


def tensor_fact(tensor: ir.TensorProtocol) -> Fact:
    shape = tuple(tensor.shape.numpy())
    tracked = math.prod(shape) <= MAX_TRACKED_ELEMENTS and tensor.dtype != ir.DataType.STRING
    return Fact(tensor.dtype, shape, tensor.numpy() if tracked else None)


def declared_type(value: ir.Value) -> Fact:
    """The type that the model states for `value`, without the shape."""
    if value.type is None or isinstance(value.type, ir.TensorType):
        return Fact(value.dtype)
    return Fact(container=value.type)


class Facts:
    """The facts of one model.

    Only the shapes of the main graph's inputs are taken on trust. Those stored for other values are
    often left over from before someone made the model dynamic.
    """

    def __init__(self, model: ir.Model, dialect: "Dialect") -> None:
        self._model = model
        self._dialect = dialect
        self._trusted_names = _trusted_names(model.graph)
        self._known: dict[ir.Value, Fact] = {}

    def __getitem__(self, value: ir.Value) -> Fact:
        fact = self._known.get(value)
        if fact is None:
            if value.const_value is not None and not value.is_graph_input():
                fact = tensor_fact(value.const_value)
            elif value.is_graph_input() and value.graph is self._model.graph:
                fact = _input_fact(value, self._trusted_names)
            else:
                fact = declared_type(value)
            self._known[value] = fact
        return fact

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact

    def forget(self, value: ir.Value) -> None:
        self._known.pop(value, None)

    def infer_model(self) -> None:
        for graph in walk.root_graphs(self._model):
            self.infer_graph(graph)

    def infer_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            self.infer(node)

    def infer(self, node: ir.Node) -> None:
        """Work out the outputs of `node` from its inputs."""
        inferred: Sequence[Fact] = self._dialect.infer(node, self)
        for index, value in enumerate(node.outputs):
            fact = inferred[index] if index < len(inferred) else UNKNOWN
            if fact.dtype is None and fact.container is None and value.type is not None:
                fact = declared_type(value)._replace(shape=fact.shape)
            self._known[value] = fact

    def publish(self, value: ir.Value) -> None:
        """Store what is known in `value.type` and `value.shape`. A graph output keeps what it states."""
        fact = self[value]
        stated = value.is_graph_output()
        if fact.dtype is not None and not (stated and value.type is not None):
            value.type = ir.TensorType(fact.dtype)
        elif fact.container is not None and value.type is None:
            value.type = fact.container
        if fact.shape is not None and not (stated and value.shape is not None):
            value.shape = _stored_shape(fact.shape)

    def publish_model(self) -> None:
        for graph in walk.all_graphs(self._model):
            for node in graph:
                for value in node.outputs:
                    self.publish(value)


def _trusted_names(graph: ir.Graph) -> set[str]:
    """Some exporters give all free sizes of an input one name, and no runtime holds them to it."""
    names: set[str] = set()
    for value in graph.inputs:
        stated = [dim.value or "" for dim in value.shape or () if not isinstance(dim, int)]
        names.update(name for name in stated if stated.count(name) == 1)
    return names - _PLACEHOLDER_NAMES


def _input_fact(value: ir.Value, trusted: set[str]) -> Fact:
    fact = declared_type(value)
    if value.shape is None or fact.container is not None:
        return fact
    shape: list[dims.Dim] = []
    for dim in value.shape:
        if isinstance(dim, int):
            shape.append(dim if dim >= 0 else dims.fresh())
        else:
            shape.append(dims.symbol(dim.value) if dim.value in trusted else dims.fresh())
    return fact._replace(shape=tuple(shape))


@functools.lru_cache(maxsize=4096)
def _stored_shape(shape: dims.Shape) -> ir.Shape:
    stored = [dim if not isinstance(dim, dims.Sym) else str(dim) if dim.is_named else None for dim in shape]
    return ir.Shape(stored, frozen=True)
