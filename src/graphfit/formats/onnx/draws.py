"""Pins random draws, so that two forms of a model that makes them can be compared.

A pinned draw gives the same numbers on each call and each engine. They follow from a label that the node gets
when its model is read, and that it keeps through every rewrite and file.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.graph import walk

_LABEL = "graphfit.draw"
_PINNABLE = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANGE_OPSET = 11
_PERIOD = 65_537  # A prime, so that the numbers do not repeat in step with an axis.


def label_draws(graph: ir.Graph, opset: int) -> None:
    for node in graph if opset >= _RANGE_OPSET else ():
        if (
            node.op_type in _PINNABLE
            and not node.domain
            and not any(a.is_ref() for a in node.attributes.values())
        ):
            node.metadata_props.setdefault(_LABEL, str(zlib.crc32(str(node.name).encode())))


def may_draw(path: Path) -> bool:
    """Whether a file names a pinnable op. That is far quicker to see than its graph is to read."""
    content = path.read_bytes() if path.suffix == ".onnx" else b""
    return b"RandomNormal" in content or b"RandomUniform" in content


def is_pinnable(node: ir.Node) -> bool:
    return node.op_type in _PINNABLE and _LABEL in node.metadata_props


def pinnable_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for graph in walk.all_graphs(model) for node in graph if is_pinnable(node)]


def pin_draws(model: ir.Model) -> None:
    """The types of values must be inferred."""
    for index, node in enumerate(pinnable_nodes(model)):
        _pin(node, f"graphfit_pin{index}")


def _numbers(node: ir.Node) -> np.ndarray:
    random, given = np.random.default_rng(list(node.metadata_props[_LABEL].encode())), node.attributes
    if "Normal" in node.op_type:
        return given.get_float("mean", 0.0) + given.get_float("scale", 1.0) * random.normal(size=_PERIOD)
    low = given.get_float("low", 0.0)
    return low + (given.get_float("high", 1.0) - low) * random.uniform(size=_PERIOD)


def _pin(node: ir.Node, prefix: str) -> None:
    """The draw itself stays and is cancelled, so that it still takes its time."""
    assert node.graph is not None
    drawn, added = node.outputs[0], list[ir.Node]()

    def op(kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        added.append(ir.node(kind, inputs, attributes, name=f"{prefix}_{len(added)}"))
        added[-1].outputs[0].name = added[-1].name
        return added[-1].outputs[0]

    def constant(elements: Any, dtype: Any = np.int64) -> ir.Value:
        return op("Constant", value=ir.Tensor(np.asarray(elements, dtype)))

    twin = op(node.op_type, *filter(None, node.inputs), **node.attributes)
    places = op("Mod", op("Range", constant(0), op("Size", twin), constant(1)), constant(_PERIOD))
    numbers = constant(_numbers(node), (drawn.dtype or ir.DataType.FLOAT).numpy())
    pinned = op("Add", op("Sub", twin, twin), op("Reshape", op("Gather", numbers, places), op("Shape", twin)))
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], added, [drawn], [pinned])
