"""Whether a graph is well formed."""

import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.graph import walk


def check_and_sort(model: ir.Model) -> None:
    """Put each node after those that it reads. A cycle or an undefined value raises InputError."""
    for graph in walk.root_graphs(model):
        if _is_sorted(graph, set()):
            continue
        try:
            graph.sort()
        except ValueError as error:
            raise InputError("its graph has a cycle. Export it again") from error
        _is_sorted(graph, set())  # Looks for undefined values past the first node that was out of order.


def _is_sorted(graph: ir.Graph, defined: set[ir.Value | None]) -> bool:
    defined.update(graph.inputs, graph.initializers.values(), [None])
    for node in graph:
        for value in node.inputs:
            if value in defined or value is None:
                continue
            if value.producer() is None or value.graph is None:
                raise InputError(
                    f"node {node.name!r} reads {value.name!r}, which is undefined. Export it again"
                )
            return False
        if not all(_is_sorted(inner, defined) for inner in walk.subgraphs(node)):
            return False
        defined.update(node.outputs)
    for value in graph.outputs:
        if value not in defined:
            raise InputError(f"its output {value.name!r} is undefined. Export it again")
    return True
