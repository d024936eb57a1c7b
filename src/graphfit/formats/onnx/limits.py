"""How large a graph may be. Each limit is far above real models, and is checked before the costly work."""

from collections.abc import Iterator

import onnx

from graphfit.errors import InputError

MAX_NODES = 1_000_000  # With those in subgraphs, and with each call of a function counted as its body.
MAX_NESTING = 30  # Of subgraphs and function calls in each other. Protobuf itself stops soon after.
MAX_DENSIFIED_BYTES = 1 << 30  # Of all sparse initializers together.

_Key = tuple[str, str, str]


def too_many_nodes() -> InputError:
    return InputError(
        f"it has more than {MAX_NODES:,} nodes, counting subgraphs and each call of a function. "
        "Export repeated steps as a Loop, or split the model"
    )


def too_deep() -> InputError:
    return InputError(
        f"its subgraphs and function calls are nested more than {MAX_NESTING} deep. Flatten the control flow"
    )


def check_size(model: onnx.ModelProto) -> None:
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    measured: dict[_Key, tuple[int, int]] = {}

    def measure(body: onnx.GraphProto | onnx.FunctionProto, level: int) -> tuple[int, int]:
        """Its nodes, and how many levels lie below it."""
        count, depth = len(body.node), 0
        if level > MAX_NESTING:
            raise too_deep()
        for node in body.node if count <= MAX_NODES else ():
            for nodes, below in parts_of(node, level + 1) if functions or node.attribute else ():
                count, depth = count + nodes, max(depth, below + 1)
        if count > MAX_NODES:
            raise too_many_nodes()
        if level + depth > MAX_NESTING:
            raise too_deep()
        return count, depth

    def parts_of(node: onnx.NodeProto, level: int) -> Iterator[tuple[int, int]]:
        for attribute in node.attribute:
            if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                yield from (measure(graph, level) for graph in attribute.graphs or [attribute.g])
        if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
            if key not in measured:
                measured[key] = 0, 0  # A function that calls itself is never inlined.
                measured[key] = measure(functions[key], level)
            yield measured[key]

    nodes = measure(model.graph, 0)[0]
    if nodes + sum(measure(each, 0)[0] for key, each in functions.items() if key not in measured) > MAX_NODES:
        raise too_many_nodes()
