"""Lets a residual read the int8 form of its tensor, so that the float form need never be written."""

import numpy as np
import onnx_ir as ir

from graphfit.rewrite import Replacement, Rewriter, rule


def _rounded_copy(rw: Rewriter, x: ir.Value | None) -> tuple[ir.Value, np.ndarray] | None:
    """What an int8 layer reads in place of `x`, and the factor by which it is scaled."""
    for scaling in x.consumers() if x is not None and rw.constant(x) is None else ():
        if (
            rw.kind(scaling) != "Mul"
            or (factor := rw.constant(scaling.inputs[1])) is None
            or not factor.all()
        ):
            continue
        quantize = rw.sole_reader(scaling.outputs[0], "QuantizeLinear")
        dequantize = quantize and rw.sole_reader(quantize.outputs[0], "DequantizeLinear")
        if dequantize and rw.shape(x) is not None and rw.shape(scaling.outputs[0]) == rw.shape(x):
            return dequantize.outputs[0], factor
    return None


def _is_computed_from(value: ir.Value | None, source: ir.Value, patience: int = 256) -> bool:
    """Looks only at the nearest ancestors. A yes also means that `source` comes earlier in the graph."""
    ancestors = [value]
    for each in ancestors:
        if each is source or len(ancestors) > patience:
            break
        if each is not None and (producer := each.producer()):
            ancestors += [parent for parent in producer.inputs if parent not in ancestors]
    return source in ancestors


@rule(root="Add", bit_exact=False)
def carry_residual(node: ir.Node, rw: Rewriter) -> Replacement:
    """x + f(rounded x) -> rounded x + f(rounded x)."""
    for shortcut, branch in (node.inputs, node.inputs[::-1]):
        copy = _rounded_copy(rw, shortcut)
        if copy and _is_computed_from(branch, copy[0]):
            return rw.op("Add", branch, rw.op("Mul", copy[0], rw.tensor(1 / copy[1])))
    return None
