"""Walks and edits whose cost does not depend on the size of the graph or on a value's number of readers.

`onnx_ir` copies all uses of a value, and all outputs of a graph, in the public forms of these calls. That
makes rewriting quadratic, so this file, and no other, reaches for its private fields.
"""

import contextlib
import gc
from collections.abc import Iterator

import onnx_ir as ir

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def use_count(value: ir.Value) -> int:
    """How many node inputs read `value`. Being a graph output does not count."""
    return len(value._uses)


def is_needed(value: ir.Value) -> bool:
    return bool(value._uses) or value._is_graph_output


def unlink(node: ir.Node) -> None:
    """Take `node` out of its graph. It still reads its inputs, so it can be put in elsewhere."""
    assert node.graph is not None
    node.graph._nodes.remove(node)
    node.graph = None


def detach_inputs(node: ir.Node) -> None:
    """Make `node` read nothing."""
    for index, value in enumerate(node.inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches or the body that `node` holds."""
    graphs = []
    for attribute in node.attributes.data.values():
        if attribute.type is _GRAPH and attribute.value is not None:
            graphs.append(attribute.value)
        elif attribute.type is _GRAPHS and attribute.value is not None:
            graphs.extend(attribute.value)
    return graphs


def nested_nodes(graph: ir.Graph) -> list[ir.Node]:
    """All nodes in order, each followed by those of its subgraphs."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if node.attributes.data:
            for inner in subgraphs(node):
                nodes += nested_nodes(inner)
    return nodes


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the bodies of the model's functions."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> list[ir.Graph]:
    """The root graphs and all subgraphs, outer ones first."""
    graphs = root_graphs(model)
    for graph in graphs:
        for node in graph:
            if node.attributes.data:
                graphs += subgraphs(node)
    return graphs


def has_loop(model: ir.Model) -> bool:
    return any(node.op_type in ("Loop", "WHILE") for graph in all_graphs(model) for node in graph)


def values_read(node: ir.Node) -> list[ir.Value]:
    """The inputs of `node`, and the outer values that its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        values += [value for inner in graph for value in values_read(inner) if value.graph is not graph]
    return values


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Building a graph makes many objects and no garbage; scanning them again and again doubles its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
