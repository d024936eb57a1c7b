"""Ops that work element by element."""

import functools
from collections.abc import Callable
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from graphfit.engines.torch.ops.table import DTYPES, Operand, op

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Floor IsNaN Log Neg Reciprocal Relu Round"
)
_UNARY: dict[str, Callable[..., Tensor]] = {
    kind: getattr(torch, kind.lower()) for kind in f"{_SAME_NAME} Sigmoid Sin Sinh Sqrt Tan Tanh".split()
} | {
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
}
_WITH_SCALAR: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Mul": torch.mul,
    "Sub": torch.sub,
}
_FOLDS: dict[str, Callable[..., Tensor]] = {
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Or": torch.logical_or,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}


def _unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def _with_scalar(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def binary(x: Tensor, y: Operand) -> Tensor:
        return function(x, y)

    return binary


def _fold(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(function, operands)


for _family, _adapt in ((_UNARY, _unary), (_WITH_SCALAR, _with_scalar), (_FOLDS, _fold)):
    for _kind, _function in _family.items():
        op(_kind)(_adapt(_function))


@op("Erf", floats_only=True)
def erf(x: Tensor) -> Tensor:
    return torch.erf(x)


@op("Sign")
def sign(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, x.sign())


@op("Mean")
def mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@op("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    # By a Python number, CUDA would multiply by the inverse, and 49 / 49 would fall short of 1.
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


@op("Mod")
def modulo(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(x, y) if fmod else torch.remainder(x, y)


@op("Pow")
def power(x: Tensor, y: Operand) -> Tensor:
    is_whole = isinstance(y, int) and y >= 0
    return torch.pow(x if x.is_floating_point() or is_whole else x.double(), y).to(x.dtype)


@op("Where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.where(condition, x, y)


@op("Clip")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if x.is_floating_point():  # Exporters write "no limit" as the largest float32, which a half cannot hold.
        limits = torch.finfo(x.dtype)
        min = None if isinstance(min, float) and min < limits.min else min
        max = None if isinstance(max, float) and max > limits.max else max
    if isinstance(min, int | float) and isinstance(max, int | float):
        return x.clamp(min, max)
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


@op("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(DTYPES[ir.DataType(to)])  # The other attributes concern 8-bit floats.


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("Dropout", declines=lambda node: "Dropout may be set to train" if any(node.inputs[2:]) else None)
def dropout(x: Tensor, ratio: Operand | None = None, training: None = None, *, seed: int = 0) -> Tensor:
    return x


@op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-6 and beta == 0.5:
        return functional.hardsigmoid(x)
    return (x * alpha + beta).clamp(0, 1)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return gamma * functional.elu(x, alpha)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@op("Shrink", floats_only=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0))
