import numpy as np
import pytest

from graphfit.formats import dialect_of
from graphfit.passes.device import REWRITES
from graphfit.rewrite import Rewriter
from graphfit.rewrite.testing import assert_declines, assert_rewrites, op_types, parse
from tests.models import model_of, weights

ARRAYS = {
    "w": weights(4, 3),
    "wt": weights(3, 4),
    "b": weights(3),
    "k": weights(3, 2, 3, 3),
    "k1": weights(3, 2, 3),
    "s": np.abs(weights(4)) + 1,
    "two": np.array(2, np.float32),
    "half": np.array(0.5, np.float32),
    "zero": np.array(0, np.float32),
    "last": np.array(-1),
    "hw": np.array([2, -1]),
    "one": np.array([1]),
    "three": np.array([3]),
    "parts": np.array([1, 3]),
    "s16": np.ones(4, np.float16),
    "wi": np.ones((4, 3), np.int32),
    "wd": np.ones((4, 3)),
    "wq": (weights(4, 3) * 50).astype(np.int8),
    "ws": np.array([0.1, 0.2, 0.3], np.float32),
}


def graph(inputs, body, outputs="float[?,?] y", opset=20):
    used = {name: array for name, array in ARRAYS.items() if name in body.translate(SPACES).split()}
    return model_of(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **used)


SPACES = str.maketrans("(),", "   ")
M, IMAGE = "float[2,4] x", "float[1,2,5,5] x"
RANK_3, RANK_4 = "float[?,?,?] y", "float[?,?,?,?] y"
TWO = "float[?,?] y, float[?,?] z"
ERF = "Max Min Mul Mul" + " Add Mul" * 6 + " Tanh"

CASES = [
    ("split_to_slices", graph(M, "y, z = Split<axis = -1, num_outputs = 2>(x)", TWO), "Slice Slice"),
    ("uneven_split_to_slices", graph(M, "y, z = Split<axis = 1>(x, parts)", TWO), "Slice Slice"),
    ("slice_in_rank_4", graph(M, "y = Slice(x, one, three, one)"), "Reshape Slice Reshape"),
    ("concat_in_rank_4", graph(M, "y = Concat<axis = -1>(x, x)"), "Reshape Reshape Concat Reshape"),
    ("as_reshape", graph("float[N,4] x", "y = Unsqueeze(x, one)", RANK_3), "Reshape"),
    ("gather_to_slice", graph(M, "y = Gather<axis = 1>(x, last)", "float[2] y"), "Slice Squeeze"),
    ("sub_to_add", graph(M + ", float[4] v", "y = Sub(x, v)"), "Mul Add"),
    ("sub_to_add", graph(M, "y = Sub(x, s)"), "Add"),
    ("sub_to_add", graph("int32[2,4] x", "y = Neg(x)", "int32[2,4] y"), "Mul"),
    ("power_to_product", graph(M, "y = Pow(x, two)"), "Mul"),
    ("div_to_mul", graph(M, "y = Div(x, s)"), "Mul"),
    ("reciprocal_to_div", graph(M, "y = Reciprocal(x)"), "Div"),
    ("sum_to_adds", graph(M, "y = Sum(x, s, two)"), "Add Add"),
    ("sum_to_mean", graph(M, "y = ReduceSum(x, one)"), "ReduceMean Mul"),
    ("sum_to_mean", graph(M, "y = ReduceSum(x)"), "ReduceMean Mul"),
    (
        "expand_layer_norm",
        graph(M, "y = LayerNormalization(x, s, s)"),
        "ReduceMean Sub Mul ReduceMean Add Sqrt Div Mul Add",
    ),
    (
        "expand_batch_norm",
        graph("float[2,4,3] x", "y = BatchNormalization(x, s, s, s, s)", RANK_3),
        "Mul Add",
    ),
    ("erf_to_tanh", graph(M, "y = Erf(x)"), ERF),
    ("expand_gelu", graph(M, "y = Gelu(x)"), "Mul Erf Mul Add Mul"),
    ("expand_gelu", graph(M, 'y = Gelu<approximate = "tanh">(x)'), "Mul Mul Mul Add Mul Tanh Mul Add Mul"),
    ("expand_hard_activation", graph(M, "y = HardSigmoid<alpha = 0.9>(x)"), "Mul Add Max Min"),
    ("expand_hard_activation", graph(M, "y = HardSwish(x)"), "Mul Add Max Min Mul"),
    ("relu_to_max", graph(M, "y = Relu(x)"), "Max"),
    ("relu_to_max", graph(M, "y = LeakyRelu<alpha = 2.0>(x)"), "Mul Min"),
    ("clip_to_bounds", graph(M, "y = Clip(x, zero, two)"), "Max Min"),
    ("clip_to_bounds", graph(M, "y = Clip<max = 0.5>(x)", opset=10), "Min"),
    ("expand_sigmoid", graph(M, "y = Sigmoid(x)"), "Mul Exp Add Div"),
    ("expand_softmax", graph(IMAGE, "y = Softmax(x)", RANK_4, opset=11), "ReduceMax Sub Exp ReduceSum Div"),
    ("expand_softmax", graph(M, "y = LogSoftmax<axis = 0>(x)"), "ReduceMax Sub Exp ReduceSum Log Sub"),
    ("add_conv_bias", graph(IMAGE, "y = Conv(x, k)", RANK_4), "Conv"),
    ("dense_to_conv", graph("float[1,4] x", "y = Gemm<transB = 1>(x, wt, b)"), "Reshape Conv Reshape"),
    (
        "dense_to_conv",
        graph("float[2,5,4] x", "y = MatMul(x, w)", RANK_3),
        "Reshape Transpose Conv Transpose Reshape",
    ),
    (
        "dense_to_conv",
        graph("float[1,4] x", "v = DequantizeLinear(wq, ws)  y = MatMul(x, v)"),
        "DequantizeLinear Reshape Conv Reshape",
    ),
    ("split_gemm", graph(M, "y = Gemm<transB = 1, alpha = 2.0>(x, wt, b)"), "MatMul Mul Add"),
    (
        "conv_in_2d",
        graph("float[N,2,9] x", "y = Conv<pads = [1, 2], strides = [2]>(x, k1, b)", RANK_3),
        "Unsqueeze Conv Squeeze",
    ),
    ("mean_to_pool", graph(IMAGE, "y = ReduceMean(x, hw)", RANK_4), "AveragePool"),
    ("mean_to_pool", graph(IMAGE, "y = ReduceMean<keepdims = 0>(x, hw)"), "AveragePool Reshape"),
    ("expand_global_pool", graph(IMAGE, "y = GlobalAveragePool(x)", RANK_4), "ReduceMean"),
    ("expand_global_pool", graph(IMAGE, "y = GlobalMaxPool(x)", RANK_4), "MaxPool"),
    (
        "unroll_matmul",
        graph("float[2,3,3] x", "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)", RANK_3),
        "Transpose Reshape Split Reshape Split MatMul MatMul Concat Reshape",
    ),
]
RESCALING_MEAN = graph(
    "int8[1,2,5,5] x",
    "f = DequantizeLinear(x, two)  m = ReduceMean(f, hw)  y = QuantizeLinear(m, half)",
    "uint8[1,2,1,1] y",
)
REFUSALS = [
    (
        "split_to_slices",
        graph("float[2,N] x", "y, z = Split<axis = 1, num_outputs = 2>(x)", TWO),
        "not fixed",
    ),
    ("slice_in_rank_4", graph("float[N,4] x", "y = Slice(x, one, three, one)"), "not fixed"),
    ("slice_in_rank_4", graph(M + ", int64[1] e", "y = Slice(x, one, e)"), "not constant"),
    ("concat_in_rank_4", graph("float[N,4] x", "y = Concat<axis = 1>(x, x)"), "not fixed"),
    ("as_reshape", graph("float[N,M] x", "y = Unsqueeze(x, one)", RANK_3), "not fixed"),
    ("sub_to_add", graph("uint8[2,4] x", "y = Sub(x, x)", "uint8[2,4] y"), "no negative"),
    ("div_to_mul", graph(M, "y = Div(x, zero)"), "no inverse"),
    ("sum_to_mean", graph("float[2,N] x", "y = ReduceSum(x, one)"), "not fixed"),
    ("sum_to_mean", graph("float16[2,70000] x", "y = ReduceSum(x, one)", "float16[2,1] y"), "narrower"),
    (
        "expand_batch_norm",
        graph("float16[2,4] x", "y = BatchNormalization(x, s16, s16, s16, s16)", "float16[2,4] y"),
        "narrower",
    ),
    ("relu_to_max", graph(M, "y = Relu(x)", opset=7), "broadcast"),
    ("clip_to_bounds", graph(M, "y = Clip<max = 0.5>(x)", opset=7), "broadcast"),
    ("expand_hard_activation", graph(M, "y = HardSigmoid(x)", opset=7), "broadcast"),
    ("dense_to_conv", graph("int32[2,4] x", "y = MatMul(x, wi)", "int32[2,3] y"), "this type"),
    ("dense_to_conv", graph("double[2,4] x", "y = MatMul(x, wd)", "double[2,3] y"), "this type"),
    ("mean_to_pool", graph("double[1,2,5,5] x", "y = ReduceMean(x, hw)", "double[1,2,1,1] y"), "this type"),
    ("expand_layer_norm", graph(M, "y, z = LayerNormalization(x, s)", TWO), "statistics"),
    ("erf_to_tanh", graph("float16[2,4] x", "y = Erf(x)", "float16[2,4] y"), "float32"),
    ("add_conv_bias", graph(IMAGE + ", float[C,2,1,1] f", "y = Conv(x, f)", RANK_4), "channels"),
    ("dense_to_conv", graph("float[N,4] x", "y = MatMul(x, w)"), "not fixed"),
    ("dense_to_conv", graph(M, "y = Gemm<alpha = 2.0>(x, w)"), "more than"),
    ("dense_to_conv", graph(M + ", float[4,3] v", "y = MatMul(x, v)"), "not constant"),
    ("mean_to_pool", graph("float[1,2,H,5] x", "y = ReduceMean(x, hw)", RANK_4), "not fixed"),
    ("mean_to_pool", graph(IMAGE, "y = ReduceMean(x, one)", RANK_4), None),
    ("mean_to_pool", RESCALING_MEAN, "quantization"),
]


@pytest.mark.parametrize(("name", "before", "after"), CASES, ids=[case[0] for case in CASES])
def test_a_rewrite_keeps_the_results(name, before, after):
    assert_rewrites(REWRITES[name].rule, before, after.split())


@pytest.mark.parametrize(("name", "model", "because"), REFUSALS, ids=[case[0] for case in REFUSALS])
def test_a_rewrite_says_why_it_is_unsafe(name, model, because):
    assert_declines(REWRITES[name].rule, model, because)


def results(name, source, x):
    original, rw = parse(source), Rewriter(parse(source))
    rw.run("test", [REWRITES[name].rule])
    models = original, rw.finish()
    return *(dialect_of(model).runner(model)({"x": x})[0] for model in models), op_types(rw.model)


@pytest.mark.parametrize(("name", "tolerance"), [("erf_to_tanh", 1e-6), ("approximate_erf", 1e-3)])
def test_erf_is_close_everywhere(name, tolerance):
    x = np.concatenate([np.linspace(-9, 9, 4001), [1e-20, np.inf, -np.inf, np.nan]]).astype(np.float32)
    expected, got, _ = results(name, graph("float[N] x", "y = Erf(x)", "float[N] y"), x)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=1e-30)


def test_a_mean_at_its_input_scale_is_off_by_half_a_step_of_that():
    x = np.random.default_rng(0).integers(0, 60, (1, 2, 5, 5), np.int8)
    expected, got, ops = results("requantize_after_mean", RESCALING_MEAN, x)
    assert ops == ["DequantizeLinear", "ReduceMean", "QuantizeLinear", "DequantizeLinear", "QuantizeLinear"]
    assert 0 < np.abs(got.astype(int) - expected).max() <= 2
    assert REWRITES["requantize_after_mean"].lossy
