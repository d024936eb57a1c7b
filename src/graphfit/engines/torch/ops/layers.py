"""Matrix products and norms."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.reductions import widened
from graphfit.engines.torch.ops.shapes import padded
from graphfit.engines.torch.ops.table import Weights, op


@op("MatMul", floats_only=True)
def matmul(x: Tensor, y: Weights) -> Tensor:
    return torch.matmul(x, y)


@op("Gemm", floats_only=True)
def gemm(
    x: Tensor,
    y: Tensor,
    bias: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    x, y = x.mT if transA and x.ndim > 1 else x, y.T if transB else y
    if bias is not None and x.ndim == 2:
        return torch.addmm(bias, x, y, alpha=alpha, beta=beta)
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if bias is None or not beta else product.add(bias, alpha=beta)


@op("Einsum", floats_only=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int,
) -> tuple[Tensor, ...]:
    sizes = x.shape[axis:]
    if scale.shape == sizes and (bias is None or bias.shape == sizes):
        return torch.native_layer_norm(x, sizes, scale, bias, epsilon)
    y, *statistics = torch.native_layer_norm(x, sizes, None, None, epsilon)
    return y * scale if bias is None else y * scale + bias, *statistics


@op("RMSNormalization")
def rms_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor:
    return functional.rms_norm(x, x.shape[axis:], eps=epsilon).to(scale.dtype) * scale


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
) -> Tensor:
    if len(scale) != x.shape[1]:  # Before opset 21, there is one for each group.
        scale, bias = (each[:, None].expand(-1, x.shape[1] // num_groups).flatten() for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, x / norm)


@op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = padded(widened(x).square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    return (x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta).to(x.dtype)
