"""Add the step that turns a model's token vectors into one embedding for each row."""

import onnx_ir as ir

from graphfit.errors import InputError
from graphfit.graph import dims
from graphfit.graph.rows import required_inputs
from graphfit.rewrite import Rewriter
from graphfit.rewrite.names import Names
from graphfit.tuning.rows import mask_input, proof_of

OUTPUT = "embedding"
_SMALLEST_NORM = 1e-12


def add_pooling(model: ir.Model, pool: str | None, normalize: bool, mask: str | None) -> None:
    """Replace the first output, [batch, length, width], by `embedding`, [batch, width].

    `pool` is "mean" (over the positions that the mask keeps), "cls" (position 0), or None for an output
    that is pooled already. A row with no position kept, or of norm zero, gives zeros.
    """
    if pool not in ("mean", "cls", None):
        raise InputError(f"There is no pooling named {pool!r}. Use --pool mean or --pool cls.")
    if pool is None and not normalize:
        return
    rw = Rewriter(model)
    rw.update_facts()
    source = model.graph.outputs[0]
    _require_fit(rw, source, pool)
    weights = _find_mask(rw, source, mask) if pool == "mean" else None
    with rw.after(source):
        # Sums of squares overflow in 16 bits.
        dtype = rw.dtype(source)
        wide = dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
        x = rw.op("Gather", source, rw.tensor(0), axis=1) if pool == "cls" else source
        x = _cast(rw, x, wide)
        if pool == "mean":
            x = _mean(rw, x, weights)
        if normalize:
            norm = rw.op("ReduceL2", x, axes=[1], keepdims=1)
            x = rw.op("Div", x, rw.op("Max", norm, rw.tensor(_SMALLEST_NORM, wide)))
        x = _cast(rw, x, dtype)
    if namesake := ir.convenience.create_value_mapping(model.graph).get(OUTPUT):
        namesake.name = Names(model).value(OUTPUT)
    x.name = OUTPUT
    model.graph.outputs[0] = x
    if source.shape is not None and len(source.shape) == rw.rank(source):
        x.shape = ir.Shape([source.shape[0], source.shape[-1]])
    rw.finish()


def _require_fit(rw: Rewriter, source: ir.Value, pool: str | None) -> None:
    dtype, rank = rw.dtype(source), rw.rank(source)
    option = f"--pool {pool}" if pool else "--normalize"
    if rw.dialect.name != "onnx":
        raise InputError(f"{option} is for ONNX models. Leave it out, and pool the plan's output yourself.")
    if not rw.dialect.supports("Range"):
        raise InputError(f"{option} needs opset 11 or later, not {rw.opset}. Export the model again.")
    if dtype is None or not dtype.is_floating_point():
        raise InputError(f"{option} needs floats, but the first output, {source.name!r}, holds none.")
    if rank != (3 if pool else 2):
        wanted = "[batch, length, width]" if pool else "[batch, width]"
        found = "an unknown number of axes" if rank is None else f"{rank} axes"
        hints = {2: "It is pooled already: leave out --pool.", 3: "Add --pool mean or --pool cls."}
        hint = hints.get(rank or 0, "Export the model with its token vectors as the first output.")
        raise InputError(
            f"{option} needs {wanted} as the first output, but {source.name!r} has {found}. {hint}"
        )
    graph = rw.model.graph
    if any(value.name == OUTPUT for value in [*graph.inputs, *graph.outputs[1:]]):
        raise InputError(
            f"{option} adds the output {OUTPUT!r}, but the model uses that name. Rename its own."
        )


def _find_mask(rw: Rewriter, source: ir.Value, name: str | None) -> ir.Value | None:
    """None for a model that cannot have a mask, such as one of images."""
    if name is None:
        inputs = required_inputs(rw.model)
        if len(inputs) == 1 or all(rw.rank(value) not in (2, None) for value in inputs):
            return None
        proof = proof_of(rw.model, None)
        if proof.padding is None:
            raise InputError(
                f"--pool mean could not tell which input is the mask, because {proof.reason}. "
                "Name it with --mask INPUT."
            )
        name = proof.padding.mask
    mask = mask_input(rw.model, name)
    sizes = zip(rw.shape(mask) or (), rw.shape(source) or (), strict=False)
    if any(a != b and dims.is_static((a, b)) for a, b in sizes):
        raise InputError(
            f"The mask {name!r} has the shape {mask.shape}, which does not fit the output {source.name!r}. "
            "Name the input that has one element for each of its positions."
        )
    return mask


def _cast(rw: Rewriter, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    return x if rw.dtype(x) == dtype else rw.op("Cast", x, to=dtype)


def _mean(rw: Rewriter, x: ir.Value, mask: ir.Value | None) -> ir.Value:
    if mask is None:
        return rw.op("ReduceMean", x, axes=[1], keepdims=0)
    dtype = rw.dtype(x)
    weights = _cast(rw, mask, dtype)
    total = rw.op("ReduceSum", rw.op("Mul", x, rw.op("Unsqueeze", weights, axes=[2])), axes=[1], keepdims=0)
    count = rw.op("ReduceSum", weights, axes=[1], keepdims=1)
    return rw.op("Div", total, rw.op("Max", count, rw.tensor(_SMALLEST_NORM, dtype)))
