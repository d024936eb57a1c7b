"""The options and constant arguments of TFLite's ops, by the names that ONNX has for them."""

from typing import Any

import onnx_ir as ir

from graphfit.formats.tflite.records import DOMAIN

TO_THE_END = 2**31 - 1
ACTIVATIONS = ("", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")  # By their numbers in the schema.
ACTIVATION_OPTION = "fused_activation_function"
CLIPS = {"RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0), "RELU_0_TO_1": (0.0, 1.0)}
WEIGHT_AXES = {"CONV_2D": (0, 3, 1, 2), "DEPTHWISE_CONV_2D": (3, 0, 1, 2), "TRANSPOSE_CONV": (3, 0, 1, 2)}
SAME, VALID = 0, 1
_REDUCTIONS = ("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")


def op_of(node: ir.Node) -> str:
    """The name of a builtin op, or "" for a custom one."""
    return node.op_type if node.domain == DOMAIN else ""


def option(node: ir.Node, name: str, default: Any = 0) -> Any:
    attribute = node.attributes.data.get(name)
    return default if attribute is None else attribute.value


def activation(node: ir.Node) -> str:
    number = option(node, ACTIVATION_OPTION)
    return ACTIVATIONS[number] if 0 <= number < len(ACTIVATIONS) else str(number)


def weight_axes(node: ir.Node) -> tuple[int, ...] | None:
    return WEIGHT_AXES.get(op_of(node))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    view = _VIEWS.get(op_of(node), {}).get(name)
    value = option(node, name, None) if view is None else view(node) if callable(view) else view
    return default if value is None else value


def input_ints(node: ir.Node, index: int) -> list[int] | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else value.const_value
    return None if tensor is None or not tensor.dtype.is_integer() else tensor.numpy().ravel().tolist()


def input_sizes(node: ir.Node, index: int) -> list[Any]:
    value = node.inputs[index] if index < len(node.inputs) else None
    return [] if value is None else list(value.shape or ())


def cuts(node: ir.Node) -> tuple[list[int], list[int], list[int]] | None:
    """The starts, ends and steps of a slice with constant arguments."""
    begin, second = input_ints(node, 1), input_ints(node, 2)
    steps = input_ints(node, 3) if node.op_type == "STRIDED_SLICE" else [1] * len(begin or ())
    if begin is None or second is None or steps is None or not len(begin) == len(second) == len(steps):
        return None
    if node.op_type == "SLICE":
        return begin, [TO_THE_END if n < 0 else at + n for at, n in zip(begin, second, strict=True)], steps
    if 0 in steps or any(option(node, name) for name in ("ellipsis_mask", "new_axis_mask", "offset")):
        return None
    for axis, step in enumerate(steps):
        if option(node, "begin_mask") >> axis & 1:
            begin[axis] = 0 if step > 0 else -1
        if option(node, "shrink_axis_mask") >> axis & 1:
            second[axis], steps[axis] = begin[axis] + 1 or TO_THE_END, 1
        elif option(node, "end_mask") >> axis & 1:
            second[axis] = TO_THE_END if step > 0 else -TO_THE_END
    return begin, second, steps


def _groups(node: ir.Node) -> int:
    channels, stored = input_sizes(node, 0)[-1:], input_sizes(node, 1)[-1:]
    if not (channels and stored and isinstance(channels[0], int) and isinstance(stored[0], int)):
        return 1
    return max(1, channels[0] if node.op_type == "DEPTHWISE_CONV_2D" else channels[0] // max(stored[0], 1))


def _pads(node: ir.Node) -> list[int] | None:
    pairs = input_ints(node, 1)
    return None if pairs is None else pairs[0::2] + pairs[1::2]


def _perm(node: ir.Node) -> list[int] | None:
    perm = input_ints(node, 1)
    return perm and [axis % len(perm) for axis in perm]


_WINDOW = {
    "strides": lambda node: [option(node, "stride_h"), option(node, "stride_w")],
    "dilations": lambda node: [option(node, "dilation_h_factor", 1), option(node, "dilation_w_factor", 1)],
    "auto_pad": lambda node: "VALID" if option(node, "padding") == VALID else "SAME_UPPER",
}
_CONVOLUTION = _WINDOW | {"kernel_shape": lambda node: input_sizes(node, 1)[1:3] or None, "group": _groups}
_POOL = _WINDOW | {"kernel_shape": lambda node: [option(node, "filter_height"), option(node, "filter_width")]}
_SLICE = {
    name: lambda node, index=index: (found := cuts(node)) and found[index]
    for index, name in enumerate(("starts", "ends", "steps"))
} | {"axes": lambda node: (found := cuts(node)) and list(range(len(found[0])))}
_REDUCTION = {
    "axes": lambda node: input_ints(node, 1),
    "keepdims": lambda node: option(node, "keep_dims"),
    "noop_with_empty_axes": 1,
}
_RESIZE = {
    "coordinate_transformation_mode": lambda node: (
        "align_corners"
        if option(node, "align_corners")
        else "half_pixel"
        if option(node, "half_pixel_centers")
        else "asymmetric"
    )
}
# By op: each attribute's value, or the function that finds it.
_VIEWS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], _CONVOLUTION),
    **dict.fromkeys(["AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"], _POOL),
    **dict.fromkeys(["SLICE", "STRIDED_SLICE"], _SLICE),
    **dict.fromkeys(_REDUCTIONS, _REDUCTION),
    **{op: {"pads": _pads} for op in ("PAD", "PADV2")},
    **{
        op: {"blocksize": lambda node: option(node, "block_size")}
        for op in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
    },
    **{op: {"axis": -1} for op in ("LOG_SOFTMAX", "SOFTMAX")},
    **{op: {"min": low, "max": high} for op, (low, high) in CLIPS.items()},
    "BATCH_MATMUL": {
        "transA": lambda node: option(node, "adj_x"),
        "transB": lambda node: option(node, "adj_y"),
    },
    "CAST": {"to": lambda node: node.outputs[0].dtype and node.outputs[0].dtype.value},
    "EXPAND_DIMS": {"axes": lambda node: input_ints(node, 1)},
    "FULLY_CONNECTED": {"transB": 1},
    "GELU": {"approximate": lambda node: "tanh" if option(node, "approximate") else "none"},
    "MIRROR_PAD": {"pads": _pads, "mode": lambda node: "symmetric" if option(node, "mode") else "reflect"},
    "RESHAPE": {"allowzero": 1},
    "RESIZE_BILINEAR": _RESIZE | {"mode": "linear"},
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE | {"mode": "nearest"},
    "SPLIT": {"axis": lambda node: min(input_ints(node, 1) or (), default=None)},
    "SPLIT_V": {
        "axis": lambda node: min(input_ints(node, 2) or (), default=None),
        "split": lambda node: input_ints(node, 1),
    },
    "SQUEEZE": {"axes": lambda node: list(option(node, "squeeze_dims", ())) or None},
    "TRANSPOSE": {"perm": _perm},
    "TRANSPOSE_CONV": _CONVOLUTION | {"group": 1},
}


def attribute_names(node: ir.Node) -> list[str]:
    """Those that the file keeps under other names, or in inputs."""
    return list(_VIEWS.get(op_of(node), ()))


def same_padding(size: int, kernel: int, stride: int, dilation: int = 1) -> tuple[int, int]:
    total = max(0, (-(-size // stride) - 1) * stride + (kernel - 1) * dilation + 1 - size)
    return total // 2, total - total // 2
