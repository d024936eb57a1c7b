"""Names that are unique in the whole model, so that a node can move between graphs without a clash."""

import itertools

import onnx_ir as ir

from graphfit.graph import walk
from graphfit.graph.origin import set_origin


class Names:
    def __init__(self, model: ir.Model) -> None:
        """Renames the inner one of any two values, and the later of any two nodes, that share a name."""
        self._values: set[str] = set()
        self._nodes: set[str] = set()
        self._serial = itertools.count()
        clashing_values, clashing_nodes = [], []
        for graph in walk.all_graphs(model):
            for value in _values_of(graph):
                if value.name in self._values:
                    clashing_values.append(value)
                elif value.name:
                    self._values.add(value.name)
            for node in graph:
                if not node.name or node.name in self._nodes:
                    clashing_nodes.append(node)
                self._nodes.add(node.name or "")
        for value in clashing_values:
            value.name = self.value(value.name or "")
        for node in clashing_nodes:
            if node.name:
                set_origin(node, [node])
            node.name = self._unique(node.name or node.op_type, self._nodes)

    def value(self, stem: str) -> str:
        return self._unique(stem, self._values)

    def claim(self, node: ir.Node) -> None:
        """Name a new node and all that it holds."""
        node.name = self._unique(node.name or node.op_type, self._nodes)
        for value in node.outputs:
            if value.name != "":
                value.name = self.value(value.name or f"{node.name}_out")
        for graph in walk.subgraphs(node):
            for value in dict.fromkeys([*graph.inputs, *graph.initializers.values()]):
                value.name = self.value(value.name or "value")
            for inner in graph:
                self.claim(inner)

    def _unique(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            name = f"{stem}_{next(self._serial)}"
        taken.add(name)
        return name


def _values_of(graph: ir.Graph) -> list[ir.Value]:
    values = list(dict.fromkeys([*graph.inputs, *graph.initializers.values()]))
    for node in graph:
        values += node.outputs
    return values
