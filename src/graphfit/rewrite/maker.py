"""How a rule adds nodes and constants. Each gets a unique name, its place in the order, and its facts."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import walk
from graphfit.graph.storage import Store
from graphfit.rewrite.names import Names
from graphfit.rewrite.view import View

_TENSORS = (ir.Tensor, ir.StringTensor, ir.PackedTensor, ir.LazyTensor)


class Maker(View):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._names = Names(model)
        self._store = Store()
        self._function_bodies = set(walk.root_graphs(model)[1:])
        self._cursor: tuple[ir.Graph, ir.Node | None, bool] | None = None  # Graph, anchor, whether after it.
        self._new_nodes: dict[ir.Node, ir.Node | None] = {}  # Each with the node that it is a copy of.
        self._new_constants: list[ir.Value] = []
        self._unattributed: list[ir.Node] = []

    @contextlib.contextmanager
    def before(self, node: ir.Node) -> Iterator[None]:
        """Put new nodes just before `node`. A rule starts so, at its root."""
        assert node.graph is not None
        yield from self._at((node.graph, node, False))

    @contextlib.contextmanager
    def after(self, value: ir.Value) -> Iterator[None]:
        """Put new nodes right behind the place where `value` is made, ahead of all its readers."""
        graph, producer = value.graph, value.producer()
        assert graph is not None
        yield from self._at((graph, producer or next(iter(graph), None), producer is not None))

    def _at(self, cursor: tuple[ir.Graph, ir.Node | None, bool]) -> Iterator[None]:
        previous, self._cursor = self._cursor, cursor
        yield
        self._cursor = previous

    def tensor(self, elements: Any, dtype: ir.DataType | None = None) -> ir.Value:
        """A new constant. Python ints become int64; give `dtype` for floats that are no array yet."""
        if not isinstance(elements, _TENSORS):
            elements = ir.Tensor(
                self._store.keep(np.asarray(elements, None if dtype is None else dtype.numpy()))
            )
        assert self._cursor is not None, "say where new nodes go, with `before` or `after`"
        graph = self._cursor[0]
        if graph in self._function_bodies:  # Functions cannot hold initializers.
            return self.add(self.dialect.build("Constant", [], {"value": elements})).outputs[0]
        tensor = copy.copy(elements)
        value = ir.Value(type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        return self._adopt(value, graph)

    def _adopt(self, constant: ir.Value, graph: ir.Graph) -> ir.Value:
        constant.name = self._names.value("const")
        graph.initializers.add(constant)
        self._new_constants.append(constant)
        return constant

    def op(self, kind: str, *inputs: ir.Value | None, **arguments: Any) -> ir.Value:
        """The output of a new node. An argument such as `axes=[0]` goes where this opset wants it."""
        return self.node(kind, *inputs, **arguments).outputs[0]

    def node(self, kind: str, *inputs: ir.Value | None, outputs: int = 1, **arguments: Any) -> ir.Node:
        """Like `op`, for any number of outputs. Arguments that are None are left out."""
        return self.add(self.dialect.build(kind, *self._operands(kind, inputs, arguments), outputs))

    def _operands(
        self, kind: str, inputs: Sequence[ir.Value | None], arguments: dict[str, Any]
    ) -> tuple[list[ir.Value | None], dict[str, Any]]:
        operands, attributes = list(inputs), {}
        for name, argument in arguments.items():
            index = self.dialect.argument_index(kind, name)
            if argument is None:
                continue
            if index is None:
                attributes[name] = argument
                continue
            operands += [None] * (index + 1 - len(operands))
            if isinstance(argument, list | tuple | range):
                argument = np.array(argument, np.int64)
            operands[index] = argument if isinstance(argument, ir.Value) else self.tensor(argument)
        return operands, attributes

    def like(self, node: ir.Node, *inputs: ir.Value | None, **arguments: Any) -> ir.Node:
        """A copy of `node` with other inputs, and with its attributes unless `arguments` override them."""
        operands = self._operands(self.kind(node), inputs, {**node.attributes, **arguments})
        twin = self.add(self.dialect.copy(node, *operands))
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            if old.name == "":
                new.name = ""
        self._new_nodes[twin] = node
        return twin

    def add(self, node: ir.Node) -> ir.Node:
        """Put in a node that was built by hand. It gets unique names, as does all that it holds."""
        assert self._cursor is not None, "say where new nodes go, with `before` or `after`"
        graph, anchor, is_after = self._cursor
        self._names.claim(node)
        for value in node.inputs:
            if value is not None and value.const_value is not None and value.graph is None:
                self._adopt(value, graph)
        if anchor is None:
            graph.append(node)
        elif is_after:
            graph.insert_after(anchor, node)
            self._cursor = graph, node, True
        else:
            graph.insert_before(anchor, node)
        self._new_nodes[node] = None
        self._unattributed.append(node)
        self.facts.infer(node)
        for value in node.outputs:
            self.facts.publish(value)
        return node
