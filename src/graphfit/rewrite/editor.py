"""How a rule replaces and drops nodes. Each edit leaves the graph sorted, and its facts true."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from graphfit.graph import dims, walk
from graphfit.graph.dialect import Inexpressible
from graphfit.graph.facts import Fact
from graphfit.graph.origin import has_origin, set_origin
from graphfit.graph.quantization import quantization_of
from graphfit.rewrite.maker import Maker


class Editor(Maker):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.version = 0  # Grows with each change.
        self._touched: list[ir.Node] = []  # Nodes at which a rule may match now that did not before.
        self._can_infer_more = True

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
