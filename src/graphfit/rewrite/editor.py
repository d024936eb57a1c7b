"""The edits that a rule may make. Each leaves the graph sorted, its names unique and its facts true."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import dims, walk
from graphfit.graph.dialect import Inexpressible
from graphfit.graph.facts import Fact
from graphfit.graph.origin import has_origin, set_origin
from graphfit.graph.quantization import quantization_of
from graphfit.rewrite.names import Names
from graphfit.rewrite.view import View


class Editor(View):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.version = 0  # Grows with each change.
        self._names = Names(model)
        self._function_bodies = set(walk.root_graphs(model)[1:])
        self._cursor: tuple[ir.Graph, ir.Node | None, bool] | None = None  # Graph, anchor, whether after it.
        self._new_nodes: dict[ir.Node, ir.Node | None] = {}  # Each with the node that it is a copy of.
        self._new_constants: list[ir.Value] = []
        self._unattributed: list[ir.Node] = []
        self._touched: list[ir.Node] = []  # Nodes at which a rule may match now that did not before.
        self._can_infer_more = True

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
            elements = ir.Tensor(np.asarray(elements, None if dtype is None else dtype.numpy()))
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

    def replace(self, node: ir.Node, values: ir.Value | Sequence[ir.Value | None]) -> bool:
        """Make the readers of `node` read `values`, and drop what nothing needs then. False if none moved."""
        pairs = zip(node.outputs, [values] if isinstance(values, ir.Value) else values, strict=False)
        moves = [
            (old, new) for old, new in pairs if new is not None and new is not old and walk.is_needed(old)
        ]
        for old, new in moves:
            # What a rule has made stands for the same numbers, unless it states a scale of its own.
            if quantization_of(new) != quantization_of(old) and (
                quantization_of(new) or not self._is_new(new)
            ):
                raise Inexpressible("the result would be on another scale")
        if not any([self._redirect(old, new) for old, new in moves]):  # noqa: C419
            return False
        removed = self._remove_unneeded([node])
        self._attribute(node, removed, [new for _, new in moves])
        return True

    def replace_constant(self, old: ir.Value, new: ir.Value) -> None:
        """Make the readers of the initializer `old` read `new`, which must be in scope wherever `old` is."""
        self._move_readers(old, new)
        self._drop_constant(old)

    def discard(self, value: ir.Value | None) -> list[ir.Node]:
        """Drop `value` if nothing needs it, and then whatever only it needed. Gives the nodes that went."""
        producer = None if value is None else value.producer()
        if value is not None and producer is None:
            self._drop_constant(value)
        return [] if producer is None else self._remove_unneeded([producer])

    def move(self, node: ir.Node, before: ir.Node) -> None:
        """Put `node` just before another, which may be in an outer graph."""
        assert before.graph is not None
        walk.unlink(node)
        before.graph.insert_before(before, node)
        self.version += 1

    def _redirect(self, old: ir.Value, new: ir.Value) -> bool:
        known, found = self.facts[old], self.facts[new]
        _check_fit(old, known, found)
        version = self.version
        if new.producer() in self._new_nodes and known.shape is not None and found.constant is None:
            self.facts[new] = _merged(known, found)
        self._can_infer_more = self._can_infer_more or _tells_more(found, known)
        if self._is_new(new):
            new.meta.update({key: item for key, item in old.meta.items() if key not in new.meta})
        if old.is_graph_output():
            self._redirect_output(old, new)
        if walk.use_count(old):
            self._move_readers(old, new)
        if self._is_new(new) and not walk.is_needed(old) and old.name and not new.is_graph_output():
            old.name, new.name = None, old.name
        return self.version != version

    def _is_new(self, value: ir.Value) -> bool:
        return value.producer() in self._new_nodes or value in self._new_constants[-8:]

    def _redirect_output(self, old: ir.Value, new: ir.Value) -> None:
        graph, maker = old.graph, old.producer()
        assert graph is not None
        assert maker is not None
        tensor = self.constant_tensor(new) if new.is_initializer() else None
        if tensor is not None and graph is self.model.graph:
            with self.before(maker):
                new = self.tensor(tensor)
            new.meta.update(old.meta)
        elif new.producer() is None or new.graph is not graph or new.is_graph_output():
            if self.kind(maker) == "Identity" and (maker.inputs[0] is new or tensor is not None):
                return  # An output needs a name of its own, and this Identity is what gives it one.
            if not self.dialect.supports("Identity"):
                return
            with self.before(maker):
                new = self.op("Identity", new)
        for index in [index for index, value in enumerate(graph.outputs) if value is old]:
            graph.outputs[index] = new
        old.name, new.name = self._names.value("replaced"), old.name
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        self.version += 1

    def _move_readers(self, old: ir.Value, new: ir.Value) -> None:
        for reader, index in old.uses():
            reader.replace_input_with(index, new)
            self._touched.append(reader)
        self.version += 1

    def _remove_unneeded(self, candidates: list[ir.Node]) -> list[ir.Node]:
        removed = []
        while candidates:
            node = candidates.pop()
            if node.graph is None or not node.outputs or any(map(walk.is_needed, node.outputs)):
                continue
            if self.dialect.has_effects(node):
                continue
            inputs: list[ir.Value | None] = []
            for part in (node, *itertools.chain.from_iterable(map(walk.nested_nodes, walk.subgraphs(node)))):
                inputs += part.inputs
                walk.detach_inputs(part)
                walk.unlink(part)
                for value in part.outputs:
                    self.facts.forget(value)
            removed.append(node)
            for value in filter(None, inputs):
                if walk.use_count(value) == 1:
                    self._touched += value.consumers()
                elif (producer := value.producer()) is not None:
                    candidates.append(producer)
                else:
                    self._drop_constant(value)
        self.version += bool(removed)
        return removed

    def _drop_constant(self, value: ir.Value) -> None:
        if value.is_initializer() and not walk.is_needed(value) and not value.is_graph_input():
            assert value.graph is not None
            del value.graph.initializers[value.name or ""]
            value.const_value = None  # Frees the weight now; the value itself waits for the collector.
            self.facts.forget(value)
            self.version += 1

    def _attribute(self, root: ir.Node, removed: list[ir.Node], results: list[ir.Value]) -> None:
        """Give each new node its origin. One that takes over from a node of its kind also takes its name."""
        added, self._unattributed = self._unattributed, []
        self._touched += added
        orphans = [node for node in removed if self.kind(node) != "Constant"]
        heirs: dict[ir.Node, ir.Node] = {}
        for node in reversed(added):
            same = (old for old in orphans if old.op_type == node.op_type)
            if (old := self._new_nodes[node] or next(same, None)) is not None:
                heirs[node] = old
                if old in orphans:
                    orphans.remove(old)
                    node.name, node.doc_string = old.name, old.doc_string
                    node.metadata_props.update(old.metadata_props)
        for node in added:
            if node in heirs:
                set_origin(node, [heirs[node], *(orphans if len(heirs) == len(added) else ())])
            elif not has_origin(node):
                set_origin(node, orphans or [root])
        for producer in () if added else [value.producer() for value in results]:
            if producer is not None and producer in self._new_nodes:
                set_origin(producer, [producer, *orphans])

    def _settle(self) -> None:
        """End a rewrite: take back what it built and did not use."""
        version, touched = self.version, len(self._touched)
        self._remove_unneeded(list(self._new_nodes))
        for value in self._new_constants:
            self._drop_constant(value)
        self._new_nodes, self._new_constants, self._unattributed = {}, [], []
        self.version = version
        del self._touched[touched:]


_TENSORS = (ir.Tensor, ir.StringTensor, ir.PackedTensor, ir.LazyTensor)


def _check_fit(old: ir.Value, known: Fact, found: Fact) -> None:
    fits = known.dtype == found.dtype or known.dtype is None or found.dtype is None
    if known.shape != found.shape and known.shape is not None and found.shape is not None:
        fits = fits and len(known.shape) == len(found.shape)
        sizes = zip(known.shape, found.shape, strict=False)
        fits = fits and all(a == b or dims.Sym in (type(a), type(b)) for a, b in sizes)
    if not fits:
        raise ValueError(
            f"{old.name!r} is {known.dtype} {known.shape}, its replacement {found.dtype} {found.shape}"
        )


def _merged(known: Fact, found: Fact) -> Fact:
    """Keeps the old symbols, which the facts further on are stated in."""
    if found.shape is None or known.shape is None:
        return known
    shape = tuple(b if isinstance(b, int) else a for a, b in zip(known.shape, found.shape, strict=True))
    return Fact(found.dtype or known.dtype, shape, known.data if found.data is None else found.data)


def _tells_more(found: Fact, known: Fact) -> bool:
    if found.constant is not None and known.constant is None:
        return True
    if found.shape is None or found.shape == known.shape:
        return False
    named = [[isinstance(size, int) or size.is_named for size in fact.shape or ()] for fact in (found, known)]
    return known.shape is None or sum(named[0]) > sum(named[1])
