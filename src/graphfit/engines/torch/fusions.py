"""The steps of a graph, with patterns that torch runs as one kernel joined into one step."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.shapes import host_tensor
from graphfit.engines.torch.ops.table import TABLE, Mask, Weights, attributes_of, op


class Step(NamedTuple):
    kind: str
    inputs: list[ir.Value | None]
    attributes: dict[str, Any]
    node: ir.Node  # Whose outputs it makes.


Fusion = Callable[[ir.Node], Step | None]

_ACTIVATIONS: list[Callable[[Tensor], Tensor]] = [
    functional.gelu,
    functools.partial(functional.gelu, approximate="tanh"),
    functional.silu,
    functional.hardswish,
    functional.mish,
]
_SMOOTH = {"Add", "Div", "Erf", "HardSigmoid", "Mul", "Pow", "Sigmoid", "Softplus", "Tanh"}
_LONGEST_ACTIVATION = 9
_PROBE = host_tensor(np.outer(np.logspace(-3, 5, 65), [-1, 1]).flatten(), torch.float64)


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    return None if value is None or value.is_graph_input() else ir.convenience.get_const_tensor(value)


def _number(value: ir.Value | None) -> np.ndarray | None:
    tensor = _constant(value)
    return tensor.numpy() if tensor is not None and tensor.size == 1 else None


def _source(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node of one of these kinds that makes `value` for a single reader."""
    node = value.producer() if value and len(value.uses()) == 1 and not value.is_graph_output() else None
    return node if node is not None and node.op_type in kinds else None


def _either_way(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    yield node.inputs[0], node.inputs[1]
    if node.op_type != "Div":
        yield node.inputs[1], node.inputs[0]


@op("fused Linear")
def _linear(x: Tensor, weights: Weights, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.reshape(-1, len(weights)), weights).reshape(*x.shape[:-1], len(bias))


def linear(node: ir.Node) -> Step | None:
    """x @ W + b"""
    for product, term in _either_way(node) if node.op_type == "Add" else ():
        matmul = _source(product, "MatMul")
        weights, bias = _constant(matmul.inputs[1] if matmul else None), _constant(term)
        if matmul is None or weights is None or bias is None:
            continue
        if len(weights.shape) == 2 and weights.size and tuple(bias.shape) == (weights.shape[1],):
            return Step("fused Linear", [*matmul.inputs, term], {}, node)
    return None


@op("fused Activation")
def _activation(x: Tensor, *, function: Callable[[Tensor], Tensor], rank: int) -> Tensor:
    return function(x)[(None,) * (rank - x.ndim)]


def _on_probe(value: ir.Value | None, x: ir.Value, ranks: list[int], depth: int) -> Tensor | None:
    """What `value` is where `x` is the probe, if it depends on nothing else. Notes its constants' ranks."""
    if value is x:
        return _PROBE
    if (number := _number(value)) is not None:
        ranks.append(number.ndim)
        return host_tensor(number.item(), _PROBE.dtype)
    node = value.producer() if value and depth else None
    if node is None or node.op_type not in _SMOOTH:
        return None
    operands = []
    for each in node.inputs:
        if (operand := _on_probe(each, x, ranks, depth - 1)) is None:
            return None
        operands.append(operand)
    return TABLE[node.op_type].function(*operands, **attributes_of(node))


def activation(node: ir.Node) -> Step | None:
    """Gelu and its kin, in any spelling: they are known by their values."""
    if node.op_type != "Mul":
        return None
    inner = (each for value in node.inputs if (factor := _source(value, "Mul")) for each in factor.inputs)
    for x in filter(None, (*node.inputs, *inner)):
        ranks = [0]
        values = _on_probe(node.outputs[0], x, ranks, _LONGEST_ACTIVATION)
        for function in _ACTIVATIONS:
            if values is not None and torch.allclose(values, function(_PROBE), rtol=1e-5, atol=1e-7):
                return Step("fused Activation", [x], {"function": function, "rank": max(ranks)}, node)
    return None


@op("fused Attention")
def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Mask | None = None,
    *,
    scale: float,
    axis: int | None,
    opset: int,
) -> Tensor:
    operands = queries, keys.transpose(-1, -min(2, keys.ndim)), values
    is_plain = queries.ndim in (3, 4) and all(
        x.shape[:-2] == queries.shape[:-2] and x.numel() for x in operands
    )
    if is_plain and axis in (-1, queries.ndim - 1, *[None] * (opset >= 13)):
        sizes = (*queries.shape[:-1], keys.shape[-1])
        if mask is None or np.broadcast_shapes(tuple(mask.shape), sizes) == sizes:
            mask = None if mask is None else mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, sizes[-1])
            batched = [x[(None,) * (4 - x.ndim)] for x in operands]
            # The fused kernels want each row in one run of memory.
            q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in batched)
            result = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            return result if queries.ndim == 4 else result[0]
    scores = queries @ keys * scale
    return (
        TABLE["Softmax"].function(scores if mask is None else scores + mask, axis=axis, opset=opset) @ values
    )


def _scaled_product(value: ir.Value | None) -> tuple[ir.Node | None, float]:
    step = _source(value, "Div", "Mul")
    for product, factor in _either_way(step) if step else ():
        if step and (number := _number(factor)) is not None and number.ndim == 0 and number > 0:
            return _source(product, "MatMul"), number.item() ** (1 if step.op_type == "Mul" else -1)
    return _source(value, "MatMul"), 1.0


def attention(node: ir.Node) -> Step | None:
    """Softmax(q @ k * scale + mask) @ v"""
    softmax = _source(node.inputs[0], "Softmax") if node.op_type == "MatMul" else None
    if softmax is None:
        return None
    masking = _source(softmax.inputs[0], "Add")
    for scores, mask in _either_way(masking) if masking else [(softmax.inputs[0], None)]:
        product, scale = _scaled_product(scores)
        if product is not None:
            attributes = {"scale": scale, "axis": attributes_of(softmax).get("axis")}
            return Step("fused Attention", [*product.inputs, node.inputs[1], mask], attributes, node)
    return None


def rectified_convolution(node: ir.Node) -> Step | None:
    """Relu(Conv(x) + residual)"""
    if node.op_type != "Relu":
        return None
    add = _source(node.inputs[0], "Add")
    for convolved, residual in _either_way(add) if add else [(node.inputs[0], None)]:
        if conv := _source(convolved, "Conv"):
            inputs = [*conv.inputs, None][:3]
            return Step("Conv", [*inputs, residual], attributes_of(conv) | {"rectified": True}, node)
    return None


def steps_of(graph: ir.Graph, fusions: list[Fusion]) -> list[Step]:
    """In running order, without those that no output needs."""
    needed: set[ir.Value | None] = set(graph.outputs)
    steps = []
    for node in reversed(graph):
        if needed.intersection(node.outputs):
            fused = next(filter(None, (fusion(node) for fusion in fusions)), None)
            steps.append(fused or Step(node.op_type, list(node.inputs), attributes_of(node), node))
            needed.update(steps[-1].inputs)
    return steps[::-1]
