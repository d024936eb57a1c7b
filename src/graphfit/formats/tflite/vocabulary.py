"""TFLite's ops by the names that ONNX has for them."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from graphfit.formats.tflite.attributes import activation, cuts, input_ints, input_sizes, op_of, option
from graphfit.formats.tflite.records import VARIABLE
from graphfit.graph import kinds, walk
from graphfit.graph.quantization import quantization_of


def _pairs(table: str) -> dict[str, str]:
    return dict(entry.split(":") for entry in table.split())


# These ops mean what their kinds do, so rules may work on them. The first for each kind is the one to build.
UNARY = _pairs(
    "ABS:Abs CEIL:Ceil COS:Cos ELU:Elu EXP:Exp FLOOR:Floor GELU:Gelu HARD_SWISH:HardSwish "
    "LEAKY_RELU:LeakyRelu LOG:Log LOGICAL_NOT:Not LOGISTIC:Sigmoid NEG:Neg RELU:Relu ROUND:Round "
    "SIGN:Sign SIN:Sin SQRT:Sqrt TANH:Tanh"
)
BINARY = _pairs(
    "ADD:Add DIV:Div EQUAL:Equal GREATER:Greater GREATER_EQUAL:GreaterOrEqual LESS:Less "
    "LESS_EQUAL:LessOrEqual LOGICAL_AND:And LOGICAL_OR:Or MAXIMUM:Max MINIMUM:Min MUL:Mul POW:Pow "
    "PRELU:PRelu SUB:Sub"
)
REDUCTIONS = _pairs(
    "MEAN:ReduceMean REDUCE_MAX:ReduceMax REDUCE_MIN:ReduceMin REDUCE_PROD:ReduceProd SUM:ReduceSum"
)
_WITH_ONE_INPUT = UNARY | _pairs(
    "ADD_N:Sum AVERAGE_POOL_2D:AveragePool CAST:Cast CONCATENATION:Concat DEPTH_TO_SPACE:DepthToSpace "
    "DEQUANTIZE:DequantizeLinear LOG_SOFTMAX:LogSoftmax MAX_POOL_2D:MaxPool QUANTIZE:QuantizeLinear "
    "RELU6:Clip RELU_0_TO_1:Clip RELU_N1_TO_1:Clip RESHAPE:Reshape SHAPE:Shape SOFTMAX:Softmax "
    "SPACE_TO_DEPTH:SpaceToDepth SQUEEZE:Squeeze PACK:Pack RSQRT:Rsqrt SQUARE:Square UNPACK:Unpack"
)
_WITH_TWO_INPUTS = (BINARY | REDUCTIONS) | _pairs(
    "BATCH_MATMUL:MatMul BROADCAST_TO:Expand CONV_2D:Conv DEPTHWISE_CONV_2D:Conv EXPAND_DIMS:Unsqueeze "
    "FULLY_CONNECTED:Gemm GATHER:Gather MIRROR_PAD:Pad PAD:Pad PADV2:Pad SPLIT:Split TILE:Tile "
    "SQUARED_DIFFERENCE:SquaredDifference TRANSPOSE:Transpose"
)
_WITH_THREE_INPUTS = _pairs("SELECT_V2:Where SLICE:Slice SPLIT_V:Split STRIDED_SLICE:Slice")
SHARED = _WITH_ONE_INPUT | _WITH_TWO_INPUTS | _WITH_THREE_INPUTS
# These do the job of their kinds with other inputs or rules. Targets may count on that, and rules may not.
_KINDS = SHARED | _pairs(
    "ARG_MAX:ArgMax CONV_3D:Conv3D CUMSUM:CumSum FILL:ConstantOfShape GATHER_ND:GatherND L2_POOL_2D:LpPool "
    "LOCAL_RESPONSE_NORMALIZATION:LRN LSTM:LSTM RESIZE_BILINEAR:Resize RESIZE_NEAREST_NEIGHBOR:Resize "
    "SELECT:Where TOPK_V2:TopK TRANSPOSE_CONV:ConvTranspose UNIDIRECTIONAL_SEQUENCE_LSTM:LSTM WHERE:NonZero "
    "WHILE:Loop"
)
# These commute with quantization, where all their tensors have the same.
SCALE_FREE = kinds.RESHAPING.union(
    ["Concat", "Expand", "Gather", "Pack", "Pad", "Slice", "Split", "Tile", "Transpose", "Unpack"],
    ["AveragePool", "DepthToSpace", "MaxPool", "ReduceMax", "ReduceMean", "ReduceMin", "SpaceToDepth"],
)
_LEAST_INPUTS = {
    op: count
    for count, ops in enumerate((_WITH_ONE_INPUT, _WITH_TWO_INPUTS, _WITH_THREE_INPUTS), 1)
    for op in ops
} | {"DENSIFY": 1, "PADV2": 3, "STRIDED_SLICE": 4, "TRANSPOSE_CONV": 3}
_RANDOM = ("MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")
_STATEFUL = ("ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_", "READ_VARIABLE", VARIABLE)
_OPAQUE = ("BUILTIN_", "DELEGATE", "HASHTABLE", "STABLEHLO_CUSTOM_CALL", "VAR_HANDLE")
_NAMED_AS_IN_ONNX = ("LSTM", "RNN")  # With other inputs and outputs than there.


def fault(node: ir.Node) -> str | None:
    """What a node lacks that its op needs. Rules rely on it being there."""
    least = _LEAST_INPUTS.get(op_of(node), 0)
    if len(node.inputs) < least or None in node.inputs[:least]:
        return "lacks an input"
    return "has no output" if least and not node.outputs else None


def kind(node: ir.Node) -> str:
    op = op_of(node)
    if op == "STRIDED_SLICE" and any(
        option(node, f"{m}_mask") for m in ("ellipsis", "new_axis", "shrink_axis")
    ):
        return "StridedSlice"
    return _KINDS.get(op) or op.title().replace("_", "")


def data_inputs(node: ir.Node) -> tuple[ir.Value | None, ...]:
    """The inputs of a scale-free op that hold its elements, and not sizes or indices."""
    return tuple(node.inputs if node.op_type in ("CONCATENATION", "PACK") else node.inputs[:1])


def _keeps_quantization(node: ir.Node, shared: str) -> bool:
    found = {quantization_of(value) for value in (*data_inputs(node), *node.outputs)}
    if found == {None}:
        return not any(map(quantization_of, node.inputs))
    only = found.pop()
    is_one_scale = not found and only is not None and len(only.scale) == 1
    return shared == "Shape" or (shared in SCALE_FREE and is_one_scale and node.op_type != "PADV2")


def _reads_variable(node: ir.Node) -> bool:
    return any(v and (maker := v.producer()) and maker.op_type == VARIABLE for v in node.inputs)


def rule_kind(node: ir.Node) -> str:
    op = op_of(node)
    if op in _NAMED_AS_IN_ONNX or _reads_variable(node):  # Read at another time, a variable may have changed.
        return ""
    shared = SHARED.get(op)
    if shared is None or not _IS_PLAIN.get(op, bool)(node):
        return op
    if shared in ("Conv", "Gemm", *kinds.QUANTIZING):  # Rules ask about their activations and types.
        return shared
    return op if activation(node) or not _keeps_quantization(node, shared) else shared


def is_random(node: ir.Node) -> bool:
    return op_of(node) in _RANDOM or any(is_random(inner) for g in walk.subgraphs(node) for inner in g)


def has_effects(node: ir.Node) -> bool:
    if op_of(node).startswith(_STATEFUL) or _reads_variable(node):
        return True
    return any(has_effects(inner) for graph in walk.subgraphs(node) for inner in graph)


def is_pure(node: ir.Node) -> bool:
    op = op_of(node)
    if not op or op.startswith(_OPAQUE) or op in _RANDOM or has_effects(node):
        return False
    return all(is_pure(inner) for graph in walk.subgraphs(node) for inner in graph)


def _has_constant(index: int) -> Callable[[ir.Node], bool]:
    return lambda node: input_ints(node, index) is not None


def _is_matrix_product(node: ir.Node) -> bool:
    x, weights = input_sizes(node, 0), input_sizes(node, 1)
    return len(x) == len(weights) == 2 and x[1] == weights[1] and not option(node, "weights_format")


def _has_target(node: ir.Node) -> bool:
    """A second input that is no list of sizes is ignored."""
    return len(node.inputs) == 2 and len(input_sizes(node, 1)) == 1


_IS_PLAIN: dict[str, Callable[[ir.Node], Any]] = {
    **dict.fromkeys(
        [*REDUCTIONS, "EXPAND_DIMS", "MIRROR_PAD", "PAD", "PADV2", "SPLIT", "TRANSPOSE"], _has_constant(1)
    ),
    "BATCH_MATMUL": lambda node: not (option(node, "adj_x") or option(node, "adj_y")),
    "CONCATENATION": lambda node: "axis" in node.attributes,
    "FULLY_CONNECTED": _is_matrix_product,
    "GATHER": lambda node: not option(node, "batch_dims"),
    "RESHAPE": _has_target,
    "SLICE": cuts,
    "SOFTMAX": lambda node: option(node, "beta") == 1,
    "SPLIT_V": lambda node: input_ints(node, 2) and input_ints(node, 1),
    "STRIDED_SLICE": lambda node: kind(node) == "Slice" and cuts(node),
}
