"""Which nodes of the user's model a node stands for."""

from collections.abc import Iterable

import onnx_ir as ir

_KEY = "graphfit.origin"


def origin(node: ir.Node) -> tuple[str, ...]:
    """The names of the user's nodes that `node` came from. An untouched node gives its own name."""
    names: dict[str, None] = {}
    seen = set()
    stack = [_lineage(node)]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            names[item] = None
        elif id(item) not in seen:
            seen.add(id(item))
            stack.extend(reversed(item))
    return tuple(names)


def set_origin(node: ir.Node, sources: Iterable[ir.Node]) -> None:
    """Record that `node` stands for `sources`, which may include itself."""
    # Nested, not flattened: merging a chain of n nodes one by one would otherwise cost n squared.
    node.meta[_KEY] = tuple(_lineage(source) for source in sources)


def _lineage(node: ir.Node) -> tuple | str:
    return node.meta.get(_KEY) or node.name or node.op_type


def has_origin(node: ir.Node) -> bool:
    """Whether an origin was recorded, as it is for every node that a rewrite makes."""
    return _KEY in node.meta
