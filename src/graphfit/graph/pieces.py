"""Runs of a graph's nodes as models of their own. In a sorted graph every run is convex."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from graphfit.graph import walk


def spans(graph: ir.Graph) -> dict[ir.Value, tuple[int, int]]:
    """For each computed value: the position of the node that makes it, and of the last that reads it."""
    found: dict[ir.Value, tuple[int, int]] = {}
    for position, node in enumerate(graph):
        for value in walk.values_read(node):
            if value in found:
                found[value] = found[value][0], position
        found.update(dict.fromkeys(node.outputs, (position, position)))
    return found


@walk.collector_paused()
def extract(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """A model that computes `nodes`, with its own copies of the constants that they read."""
    if len(nodes) == len(model.graph):
        return model.clone()
    inside = set(nodes)
    read = dict.fromkeys(v for node in nodes for v in walk.values_read(node) if v.producer() not in inside)
    held = {inner for node in nodes for graph in walk.subgraphs(node) for inner in walk.nested_nodes(graph)}
    held |= inside
    read_outside = {
        value for node in nodes for value in node.outputs if not held.issuperset(value.consumers())
    }
    view = ir.GraphView(
        [value for value in read if value.is_graph_input() or not value.is_initializer()],
        [v for node in nodes for v in node.outputs if v in read_outside or v.is_graph_output()],
        nodes=nodes,
        initializers=[value for value in read if value.is_initializer()],
        opset_imports=dict(model.opset_imports),
        name=model.graph.name,
    )
    piece = copy.copy(model)
    piece.graph = view.clone()
    return piece


@walk.collector_paused()
def exposing(model: ir.Model, names: Iterable[str]) -> ir.Model:
    """A copy whose outputs are the named values."""
    exposed = model.clone()
    values = ir.convenience.create_value_mapping(exposed.graph, include_subgraphs=False)
    exposed.graph.outputs[:] = [values[name] for name in names]
    return exposed


@walk.collector_paused()
def with_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | None]]) -> ir.Model:
    """A copy whose inputs have these sizes. None leaves a size as it is."""
    fixed = model.clone()
    for value in fixed.graph.inputs:
        if value.name in shapes:
            sizes = shapes[str(value.name)]
            declared = [None] * len(sizes) if value.shape is None else list(value.shape)
            value.shape = ir.Shape(
                old if new is None else new for old, new in zip(declared, sizes, strict=True)
            )
    return fixed
