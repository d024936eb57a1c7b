"""Builds the TFLite op that does what an op of the shared vocabulary does."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.formats.tflite import attributes, schema, vocabulary
from graphfit.formats.tflite.attributes import SAME, TO_THE_END, VALID
from graphfit.formats.tflite.native import OPTIONS_TABLES, Inputs, constant, first, native, with_quantization
from graphfit.formats.tflite.records import RECORD
from graphfit.graph import kinds
from graphfit.graph.dialect import Inexpressible
from graphfit.graph.quantization import quantization_of, set_quantization

_BUILDERS: dict[str, Callable[..., ir.Node]] = {}


def _sizes(value: ir.Value | None) -> list[int | None]:
    if value is None or value.shape is None:
        raise Inexpressible("TFLite needs the rank of this operand, which is not known")
    return [size if isinstance(size, int) else None for size in value.shape]


def _numbers(value: Any, what: str) -> Any:
    if not isinstance(value, ir.Value):
        return value
    if value.const_value is None:
        raise Inexpressible(f"TFLite needs constant {what} here")
    return value.const_value.numpy().tolist()


def _builds(*op_kinds: str) -> Callable:
    def register(function: Callable) -> Callable:
        _BUILDERS.update(dict.fromkeys(op_kinds, function))
        return function

    return register


@_builds(*vocabulary.UNARY.values(), *vocabulary.BINARY.values(), "Where")
def _elementwise(kind: str, *inputs: ir.Value, alpha: float = 0.01, approximate: str = "none") -> ir.Node:
    op = next(op for op, shared in vocabulary.SHARED.items() if shared == kind)
    if (kind in vocabulary.BINARY.values() and len(inputs) != 2) or (
        kind == "Elu" and alpha not in (0.01, 1)
    ):
        raise Inexpressible(f"TFLite has no such {kind}")
    options: Any = {"LeakyRelu": {"alpha": float(alpha)}, "Gelu": {"approximate": approximate == "tanh"}}
    dtype = ir.DataType.BOOL if kind in kinds.PREDICATES else inputs[-1].dtype
    return native(op, *inputs, dtype=dtype, **options.get(kind, {}))


@_builds("Clip")
def _clip(kind: str, x: ir.Value, *bounds: ir.Value, **named: Any) -> ir.Node:
    limits = tuple(_numbers(bound, "bounds") for bound in bounds or (named.get("min"), named.get("max")))
    op = next((op for op, own in attributes.CLIPS.items() if own == limits), None)
    if op is None or x.dtype != ir.DataType.FLOAT:
        raise Inexpressible("TFLite has no Clip to these bounds")
    return native(op, x)


@_builds("Softmax")
def _softmax(kind: str, x: ir.Value, axis: int = -1) -> ir.Node:
    if axis not in (-1, len(_sizes(x)) - 1):
        raise Inexpressible("TFLite's Softmax works on the last axis only")
    return native("SOFTMAX", x, beta=1.0)


@_builds("Cast")
def _cast(kind: str, x: ir.Value, to: int) -> ir.Node:
    return native("CAST", x, dtype=ir.DataType(to))


def _reshaped(x: ir.Value, sizes: Sequence[int | None]) -> ir.Node:
    target = [-1 if size is None else size for size in sizes]
    if target.count(-1) > 1:
        raise Inexpressible("a constant target of TFLite's Reshape has at most one free size")
    return native("RESHAPE", x, constant(target))


@_builds("Reshape")
def _reshape(kind: str, x: ir.Value, shape: ir.Value, allowzero: int = 0) -> ir.Node:
    if shape.const_value is None and allowzero and shape.dtype == ir.DataType.INT32:
        return native("RESHAPE", x, shape)
    target = _numbers(shape, "sizes")
    return _reshaped(x, [size if size or allowzero else _sizes(x)[axis] for axis, size in enumerate(target)])


# Accelerators take a Reshape more often than its special cases, so those are built only for free sizes.
@_builds("Unsqueeze")
def _unsqueeze(kind: str, x: ir.Value, axes: Sequence[int]) -> ir.Node:
    sizes = _sizes(x)
    if sizes.count(None) > 1 and len(axes) == 1:
        return native("EXPAND_DIMS", x, constant(axes[0]))
    for axis in sorted([axis % (len(sizes) + len(axes)) for axis in axes]):
        sizes.insert(axis, 1)
    return _reshaped(x, sizes)


@_builds("Squeeze")
def _squeeze(kind: str, x: ir.Value, axes: Sequence[int]) -> ir.Node:
    sizes = _sizes(x)
    dropped = sorted(axis % len(sizes) for axis in axes)
    kept = [size for axis, size in enumerate(sizes) if axis not in dropped]
    return native("SQUEEZE", x, squeeze_dims=dropped) if kept.count(None) > 1 else _reshaped(x, kept)


@_builds("Flatten")
def _flatten(kind: str, x: ir.Value, axis: int = 1) -> ir.Node:
    halves: Any = _sizes(x)[:axis], _sizes(x)[axis:]
    return _reshaped(x, [None if None in half else math.prod(half) for half in halves])


@_builds("Transpose")
def _transpose(kind: str, x: ir.Value, *_: ir.Value, perm: Sequence[int]) -> ir.Node:
    return native("TRANSPOSE", x, constant(perm))


@_builds("Concat")
def _concat(kind: str, *parts: ir.Value, axis: int) -> ir.Node:
    return native("CONCATENATION", *parts, axis=axis)


@_builds("Split")
def _split(
    kind: str, x: ir.Value, *_: ir.Value, outputs: int, axis: int = 0, split: Sequence[int] = (), **__: int
) -> ir.Node:
    operands = [constant(split)] * (len(set(split)) > 1)
    op = "SPLIT_V" if operands else "SPLIT"
    return native(op, x, *operands, constant(axis), outputs=outputs, num_splits=outputs)


@_builds("Slice")
def _slice(
    kind: str, x: ir.Value, *_: ir.Value, starts: Any, ends: Any, axes: Any = (), steps: Any = ()
) -> Any:
    sizes = _sizes(x)
    cuts = [(0, TO_THE_END, 1)] * len(sizes)
    for axis, *cut in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True):
        cuts[axis] = tuple(np.clip(cut, -TO_THE_END, TO_THE_END).tolist())
    begin, count = [], []
    for size, (start, end, step) in zip(sizes, cuts, strict=True):
        if step != 1 or (size is None and (start, end) != (0, TO_THE_END)):
            return native("STRIDED_SLICE", x, *map(constant, zip(*cuts, strict=True)))
        kept = range(size or 0)[start:end]
        begin.append(kept.start)
        count.append(-1 if size is None else len(kept))
    return native("SLICE", x, constant(begin), constant(count))


@_builds("Pad")
def _pad(
    kind: str, x: ir.Value, _: Any = None, *fill: ir.Value, pads: Any, mode: str = "constant"
) -> ir.Node:
    pairs = constant(np.reshape(pads, (2, -1)).T)
    if min(pads) < 0 or mode not in ("constant", "reflect", "symmetric"):
        raise Inexpressible("TFLite has no such Pad")
    if mode != "constant":
        return native("MIRROR_PAD", x, pairs, mode=int(mode == "symmetric"))
    return native("PADV2" if any(fill) else "PAD", x, pairs, *filter(None, fill))


@_builds(*vocabulary.REDUCTIONS.values())
def _reduce(
    kind: str, x: ir.Value, *_: ir.Value, axes: Sequence[int], keepdims: int = 1, **__: int
) -> ir.Node:
    op = next(op for op, shared in vocabulary.REDUCTIONS.items() if shared == kind)
    return native(op, x, constant(axes), keep_dims=keepdims)


@_builds("DepthToSpace")
def _depth_to_space(kind: str, x: ir.Value, blocksize: int) -> ir.Node:
    return native("DEPTH_TO_SPACE", x, block_size=blocksize)


def _window(x: ir.Value, kernel: Sequence[Any], given: Mapping[str, Any]) -> dict[str, int]:
    if len(kernel) != 2:
        raise Inexpressible("TFLite's windows have two axes")
    strides, steps = (given.get(name, (1, 1)) for name in ("strides", "dilations"))
    pads, sides = list(given.get("pads", ())), _sizes(x)[1:3]
    if any(pads):
        # With a stride of 1, SAME pads every size alike.
        sizes = [size or (1 if stride == 1 else None) for size, stride in zip(sides, strides, strict=True)]
        same = None not in sizes and map(attributes.same_padding, sizes, kernel, strides, steps)  # type: ignore[arg-type]
        if not same or list(same) != [(pads[0], pads[2]), (pads[1], pads[3])]:
            raise Inexpressible("TFLite pads a window only as SAME does, or not at all")
    is_same = any(pads) or given.get("auto_pad") == "SAME_UPPER"
    return {"padding": SAME if is_same else VALID, "stride_h": strides[0], "stride_w": strides[1]}


@_builds("AveragePool", "MaxPool")
def _pool(kind: str, x: ir.Value, *, kernel_shape: Sequence[int], **given: Any) -> ir.Node:
    if given.get("ceil_mode") or given.get("count_include_pad"):
        raise Inexpressible(f"TFLite has no such {kind}")
    op = "MAX_POOL_2D" if kind == "MaxPool" else "AVERAGE_POOL_2D"
    window = _window(x, kernel_shape, given)
    return native(op, x, filter_height=kernel_shape[0], filter_width=kernel_shape[1], **window)


def _convolution_options(x: ir.Value, weights: ir.Value | None, given: Mapping[str, Any]) -> dict[str, Any]:
    high, wide = given.get("dilations", (1, 1))
    return _window(x, _sizes(weights)[1:-1], given) | {
        "dilation_h_factor": high,
        "dilation_w_factor": wide,
    }


@_builds("Conv")
def _conv(kind: str, x: ir.Value, weights: ir.Value, bias: ir.Value | None = None, **given: Any) -> ir.Node:
    """The weights are laid out as TFLite has them. LiteRT runs no convolution without a bias."""
    bias = bias or constant(np.zeros(_sizes(weights)[0] or 0), np.float32)
    return native("CONV_2D", x, weights, bias, **_convolution_options(x, weights, given))


@_builds("Gemm", "MatMul")
def _product(kind: str, a: ir.Value, b: ir.Value, bias: ir.Value | None = None, **flags: int) -> ir.Node:
    if a.dtype != ir.DataType.FLOAT or flags.get("alpha", 1) != 1 or flags.get("beta", 1) != 1:
        raise Inexpressible("TFLite has no such product")
    if bias is None:
        return native("BATCH_MATMUL", a, b, adj_x=flags.get("transA", 0), adj_y=flags.get("transB", 0))
    if not flags.get("transB") and b.const_value is not None:
        b, flags["transB"] = constant(b.const_value.numpy().T, np.float32), 1
    if flags.get("transA") or not flags.get("transB") or _sizes(bias) != _sizes(b)[:1]:
        raise Inexpressible("TFLite's FullyConnected takes constant weights and a bias for each output")
    return native("FULLY_CONNECTED", a, b, bias)


def supports(kind: str, dtype: ir.DataType | None = None) -> bool:
    return kind in _BUILDERS and (dtype in (None, ir.DataType.FLOAT) or kind in vocabulary.SCALE_FREE)


def _values(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.value if isinstance(each, ir.Attr) else each for name, each in given.items()}


def build(kind: str, inputs: Inputs, given: Mapping[str, Any], outputs: int = 1) -> ir.Node:
    """`kind` may also be the name of a TFLite op, which then takes its own options."""
    if kind.isupper() and hasattr(schema.tfl.BuiltinOperator, kind):
        return native(kind, *inputs, outputs=outputs, **_values(given))
    if kind not in _BUILDERS:
        raise Inexpressible(f"TFLite has no {kind} that could stand here")
    scales = [quantization.scale for quantization in map(quantization_of, inputs) if quantization]
    is_scale_free = kind in vocabulary.SCALE_FREE and all(len(scale) == 1 for scale in scales)
    # Whoever builds a Conv knows its weights, and its scale.
    if scales and not is_scale_free and kind != "Conv":
        raise Inexpressible(f"a quantized {kind} would need a scale for its result")
    counted = {"outputs": outputs} if kind == "Split" else {}
    return _BUILDERS[kind](kind, *inputs, **counted, **_values(given))


def copy(node: ir.Node, inputs: Inputs, given: Mapping[str, Any]) -> ir.Node:
    """`given` hold the node's own options, and any that a rule sets by their shared names."""
    kind, names = vocabulary.kind(node), (*attributes.attribute_names(node), "pads", "transA")
    changed = {name: each for name, each in given.items() if name in names and not isinstance(each, ir.Attr)}
    own = {name: each for name, each in given.items() if name not in changed}
    if changed and kind == "Conv":
        merged = {name: attributes.attribute(node, name) for name in ("strides", "dilations")} | changed
        own |= _convolution_options(first(inputs), inputs[1], merged)
    elif changed:
        if attributes.activation(node):
            raise Inexpressible("the op applies an activation of its own")
        merged = {name: attributes.attribute(node, name) for name in names} | changed
        return build(
            kind, inputs, {name: each for name, each in merged.items() if each is not None}, len(node.outputs)
        )
    if kind == "Reshape" and len(inputs) > 1 and (target := inputs[1]) is not None:
        own.pop("new_shape", None)
        if target.dtype != ir.DataType.INT32:
            inputs = [inputs[0], constant(_numbers(target, "sizes"))]
    built = [
        each if isinstance(each, ir.Attr) else schema.attribute(name, each) for name, each in own.items()
    ]
    if attributes.ACTIVATION_OPTION in own and schema.OPTIONS not in own:
        built.append(schema.attribute(schema.OPTIONS, OPTIONS_TABLES[node.op_type]))
    twin = ir.Node(node.domain, node.op_type, inputs, built, num_outputs=len(node.outputs))
    keeps_type = vocabulary.rule_kind(node) in (*vocabulary.SCALE_FREE, *kinds.UNARY)
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        new.type = first(inputs).type if keeps_type else old.type
        set_quantization(new, None if keeps_type else quantization_of(old))
    if RECORD in node.meta and node.meta[RECORD].intermediates:
        twin.meta[RECORD] = node.meta[RECORD]
    return with_quantization(twin) if keeps_type else twin
