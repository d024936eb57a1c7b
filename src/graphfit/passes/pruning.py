"""Removes what no output needs."""

from graphfit.graph import walk
from graphfit.passes.registry import Pass
from graphfit.rewrite import Rewriter


def drop_dead_nodes(rw: Rewriter) -> None:
    """Drop the nodes and initializers that no output depends on. Inputs are the interface, and stay."""
    graphs = dict.fromkeys([rw.model.graph])
    for node in reversed(rw.nodes()):
        if node.graph is not None:
            graphs[node.graph] = None
            if node.outputs and not walk.is_needed(node.outputs[0]):
                rw.discard(node.outputs[0])
    for graph in graphs:
        for value in [value for value in graph.initializers.values() if not walk.is_needed(value)]:
            rw.discard(value)


def drop_dead_functions(rw: Rewriter) -> bool:
    """Drop the functions that nothing calls, and the opset imports that only they needed."""
    functions = rw.model.functions
    if not functions:
        return False
    called, graphs, domains = set(), [rw.model.graph], {""}
    for graph in graphs:
        for node in walk.nested_nodes(graph):
            domains.add(node.domain)
            identifier = node.op_identifier()
            if identifier in functions and identifier not in called:
                called.add(identifier)
                graphs.append(functions[identifier].graph)
    dead = [identifier for identifier in functions if identifier not in called]
    for identifier in dead:
        domain = functions.pop(identifier).domain
        if domain not in domains:
            rw.model.opset_imports.pop(domain, None)
    return bool(dead)


_STEPS = [drop_dead_nodes, drop_dead_functions]
PRUNING = Pass(
    "model_pruning",
    "Drop the nodes, weights and functions that no output needs.",
    _STEPS,
    order=10,
    cleanup=_STEPS,
    aliases=["pruning"],
)
