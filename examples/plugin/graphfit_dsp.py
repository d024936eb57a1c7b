"""A plugin for an invented signal processor, which has no divider and little room for code.

Install it with `pip install ./examples/plugin`, and use it with `graphfit optimize --devices dsp`.
"""

import dataclasses

import numpy as np
import onnx_ir as ir

from graphfit.passes import Pass, Plugin
from graphfit.rewrite import Declined, Replacement, Rewriter, rule


@dataclasses.dataclass(frozen=True)
class Options:
    smallest_divisor: float = 1e-6


@rule(root="Div", bit_exact=False)
def multiply_by_inverse(node: ir.Node, rw: Rewriter) -> Replacement:
    """x / c -> x * (1 / c), for a constant c."""
    x, divisor = node.inputs[0], rw.constant(node.inputs[1])
    if divisor is None:
        return None
    if divisor.dtype != np.float32:
        return Declined("only a float32 divisor has a close enough inverse")
    if (np.abs(divisor) < rw.options.smallest_divisor).any():
        return Declined("the divisor is too near zero")
    return rw.op("Mul", x, rw.tensor(1 / divisor))


NO_DIVISION = Pass("dsp_no_division", "Multiply by inverses.", [multiply_by_inverse], options=Options)

# Unrolled loops would not fit into the device's program memory.
PLUGIN = Plugin("dsp", device="dsp", passes=[NO_DIVISION], toggles={"loop_optimization": False})
