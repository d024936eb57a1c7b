"""Rewrites that express one op by others, for a device that lacks it or runs it slowly.

Each reads only its own node, that node's constants and its quantization, so that it can be tried on one op
alone. Placement applies one where it makes the op legal or cheaper.
"""

from typing import NamedTuple

from graphfit.passes.device import activations, arithmetic, layers, movement
from graphfit.passes.tflite import products
from graphfit.passes.unrolling import unroll_matmul
from graphfit.rewrite import Rule


class DeviceRewrite(NamedTuple):
    rule: Rule
    suits_integers: bool = False  # It makes no tensor that would need a quantization of its own.
    suits_calibration: bool = False  # What it makes of a float op does well in eight bits, once calibrated.
    lossy: bool = False  # It changes results by more than float rounding.


_PIECEWISE_LINEAR = (
    activations.clip_to_bounds,
    activations.expand_hard_activation,
    activations.relu_to_max,
    arithmetic.div_to_mul,
    arithmetic.sub_to_add,
    layers.split_gemm,
)
REWRITES = {
    each.rule.name: each
    for each in (
        *(DeviceRewrite(rule, suits_integers=True) for rule in (*movement.RULES, *layers.RULES)),
        *(
            DeviceRewrite(rule, suits_calibration=rule in _PIECEWISE_LINEAR)
            for rule in (*arithmetic.RULES, *activations.RULES, layers.split_gemm, unroll_matmul)
        ),
        *map(DeviceRewrite, products.LOWERINGS),
        DeviceRewrite(layers.requantize_after_mean, suits_integers=True, lossy=True),
        DeviceRewrite(activations.approximate_erf, lossy=True),
    )
}
