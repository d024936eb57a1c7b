"""Copies a branch, a loop body or a function into the graph around it."""

import copy
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphfit.graph.origin import set_origin
from graphfit.rewrite.maker import Maker


def inline(
    rw: Maker,
    caller: ir.Node,
    body: ir.Graph,
    inputs: Sequence[ir.Value | None] = (),
    attributes: Mapping[str, ir.Attr] | None = None,
) -> list[ir.Value | None]:
    """Add a copy of `body` that reads `inputs`, and give its outputs.

    `attributes` are what a function's attribute references stand for; None leaves the references.
    """
    copier = _Copier(caller, attributes)
    copier.values.update(zip(body.inputs, [*inputs, *[None] * len(body.inputs)], strict=False))
    for value in body.initializers.values():
        if value not in copier.values:
            copier.values[value] = rw.tensor(value.const_value)
    for node in body:
        rw.add(copier.node(node))
    return [copier.values.get(value, value) for value in body.outputs]


class _Copier:
    def __init__(self, caller: ir.Node, attributes: Mapping[str, ir.Attr] | None) -> None:
        self.values: dict[ir.Value | None, ir.Value | None] = {}
        self._caller = caller
        self._attributes = attributes

    def node(self, node: ir.Node) -> ir.Node:
        twin = ir.Node(
            node.domain,
            node.op_type,
            [self.values.get(value, value) for value in node.inputs],
            list(filter(None, map(self._attribute, node.attributes.values()))),
            overload=node.overload,
            outputs=[self._value(value) for value in node.outputs],
            name=node.name if self._attributes is None else f"{self._caller.name}/{node.name}",
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        set_origin(twin, [node, self._caller])
        return twin

    def _value(self, value: ir.Value) -> ir.Value:
        twin = ir.Value(name=value.name, type=value.type, const_value=copy.copy(value.const_value))
        twin.shape = value.shape if value.producer() is None else None
        self.values[value] = twin
        return twin

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            if self._attributes is None:
                return attribute
            given = self._attributes.get(attribute.ref_attr_name)
            if given is None:
                return None
            attribute = ir.Attr(attribute.name, given.type, given.value, given.ref_attr_name)
        if attribute.type is ir.AttributeType.GRAPH and attribute.value is not None:
            return ir.AttrGraph(attribute.name, self._graph(attribute.value))
        if attribute.type is ir.AttributeType.GRAPHS and attribute.value is not None:
            return ir.AttrGraphs(attribute.name, [self._graph(graph) for graph in attribute.value])
        return attribute

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        twins = {
            value: self._value(value)
            for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        }
        nodes = [self.node(node) for node in graph]
        return ir.Graph(
            [twins[value] for value in graph.inputs],
            [self.values[value] or value for value in graph.outputs],
            nodes=nodes,
            initializers=[twins[value] for value in graph.initializers.values()],
            name=graph.name,
        )
