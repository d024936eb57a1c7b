import numpy as np
import pytest

import graphfit
from benchmarks.placement.legality import illegal_ops
from graphfit.targets.registry import shipped
from tests.models import convnet, error_against, model_of, perceptron, samples, weights
from tests.placing.devices import CPU, device, layout, placed
from tests.targets.described.test_descriptions import EXAMPLE, target

GRIDS = {
    "s": np.array(0.03, np.float32),
    "fine": np.array(0.01, np.float32),
    "z": np.array(0, np.int8),
    "low": np.array(-128, np.int8),
}
# The first product's grid starts at zero, which is how quantizers write a Relu.
QUANTIZED = model_of(
    """g (float[8,16] x) => (float[8,16] y) {
        xq = QuantizeLinear(x, s, z)  xf = DequantizeLinear(xq, s, z)  wf = DequantizeLinear(w, fine, z)
        a = MatMul(xf, wf)  aq = QuantizeLinear(a, s, low)  af = DequantizeLinear(aq, s, low)
        b = MatMul(af, wf)  bq = QuantizeLinear(b, s, z)  bf = DequantizeLinear(bq, s, z)
        c = Add(bf, af)  cq = QuantizeLinear(c, s, z)  y = DequantizeLinear(cq, s, z)
    }""",
    w=(weights(16, 16) * 100).astype(np.int8),
    **GRIDS,
)
FEEDS = samples(24, 8, 16)


def types(plan, *kinds):
    pairs = zip(plan.model.graph, plan.assignments, strict=True)
    return [(each.device, each.precision) for node, each in pairs if node.op_type in kinds]


def test_a_quantized_op_moves_with_its_marks_and_integers_cross():
    plan = placed(
        QUANTIZED, device("npu", 'MatMul.dtypes = ["int8"]', "op = 1; transfer_per_byte = 0.01"), CPU
    )
    assert types(plan, "MatMul", "Add") == [("npu", "int8"), ("npu", "int8"), ("cpu", "int8")]
    assert plan.summary.transfer_and_conversion == pytest.approx(3 * 1.28)
    assert error_against(QUANTIZED, graphfit.load(plan), FEEDS) == 0


def int8_npu(ops):
    return device("npu", ops, "op = 1", 'limits.dtypes = ["int8"]')


def quantized(shape, body, **arrays):
    """`body` makes b of a. The two have different grids."""
    return model_of(
        f"""g (float{shape} x) => (float[] y) {{
            xq = QuantizeLinear(x, s, z)  a = DequantizeLinear(xq, s, z)  {body}
            bq = QuantizeLinear(b, fine, low)  y = DequantizeLinear(bq, fine, low) }}""",
        **GRIDS,
        **arrays,
    )


def integers(*shape):
    return (weights(*shape, fan_in=1) * 30).astype(np.int8)


@pytest.mark.parametrize(
    ("shape", "body", "w"),
    [
        ([2, 4], "v = DequantizeLinear(w, fine)  b = MatMul(a, v)", integers(4, 3)),
        ([2, 4], "v = DequantizeLinear(w, fine)  c = MatMul(a, v)  b = Relu(c)", integers(4, 3)),
        ([1, 2, 9], "v = DequantizeLinear(w, fine)  b = Conv(a, v)", integers(3, 2, 3)),
        (
            [2, 4],
            "q = QuantizeLinear(x, s, w)  v = DequantizeLinear(q, s, w)  b = Concat<axis = 1>(a, v)",
            GRIDS["low"],
        ),
        ([2, 4], "b = Gather<axis = 1>(a, w)", np.array(-1)),
    ],
)
def test_the_parts_of_a_rewritten_quantized_op_are_quantized_too(shape, body, w):
    npu = int8_npu("Conv.min_rank = 4; Concat.min_rank = 4; Reshape = true; Transpose = true; Slice = true")
    model = quantized(shape, body, w=w)
    plan = placed(model, npu, CPU)
    assert plan.summary.rewrites
    assert error_against(model, graphfit.load(plan), samples(4, *shape)) == 0


def test_no_rewrite_for_floats_is_used_on_sixteen_bits():
    model = model_of(
        """g (uint16[4] x) => (uint16[4] y) {
            a = DequantizeLinear(x, s)  b = Neg(a)  y = QuantizeLinear(b, s, zero) }""",
        21,
        s=GRIDS["s"],
        zero=np.array(30000, np.uint16),
    )
    assert graphfit.place(model, [device("npu", "Mul = true", "op = 1"), CPU]).summary.rewrites == {}


def test_the_example_npu_fuses_a_quantized_activation(tmp_path):
    model = quantized(
        [1, 32, 32, 32],
        """v = DequantizeLinear(w, fine)  c = Conv(a, v)
        cq = QuantizeLinear(c, s, z)  d = DequantizeLinear(cq, s, z)  b = Relu(d)""",
        w=integers(32, 32, 3, 3),
    )
    assert types(placed(model, target(tmp_path, EXAMPLE)), "Conv", "Relu") == [("example-npu", "int8")] * 2


def test_the_example_npu_takes_the_layers_of_a_float_model(tmp_path):
    npu, options = target(tmp_path, EXAMPLE), {"shapes": {"x": [64, 256]}}
    plan = placed(model := perceptron(256), npu, samples=samples(16, 64, 256), max_error=0.1, **options)
    assert plan.summary.rewrites == {"split_gemm": 2}
    assert illegal_ops(plan, {npu.name: npu, "host": shipped("host")}) == []
    assert error_against(model, graphfit.load(plan), samples(4, 64, 256, seed=1)) < 0.1
    [coverage] = graphfit.inspect(convnet(), npu, shapes={"x": [1, 3, 8, 8]}).targets
    assert [(each.needs_budget, each.unsupported) for each in coverage.ops if each.op == "Relu"] == [(2, 1)]


@pytest.mark.parametrize(
    ("body", "ops"),
    [
        ("y = MatMul(x, w)", "Conv = true; Reshape = true; Transpose = true"),
        ("y = HardSwish(x)", "Mul = true; Add = true; Max.same_quantization = true; Min = true"),
        ("y = ReduceMax<axes = [1]>(x)", "ReduceMax.same_quantization = true"),
    ],
)
def test_a_float_op_in_eight_bits_is_legal_as_it_is_written(body, ops):
    model, npu = (
        model_of(f"g (float[8,16] x) => (float[?,?] y) {{ {body} }}", w=weights(16, 4)),
        int8_npu(ops),
    )
    plan = placed(model, npu, CPU, samples=FEEDS, max_error=0.5)
    assert {(each.device, each.precision) for each in plan.assignments} == {("npu", "int8")}
    assert illegal_ops(plan, {"npu": npu}) == []


def test_floats_that_stand_for_sizes_are_not_rounded():
    model = model_of(
        """g (float[N,16] x) => (float[?,?] y) {
            s = Shape(x)  f = Cast<to = 1>(s)  d = Mul(f, factors)  i = Cast<to = 7>(d)
            a = Tanh(x)  y = Reshape(a, i) }""",
        factors=np.array([2, 0.5], np.float32),
    )
    plan = placed(model, int8_npu('"*" = true'), CPU, samples=FEEDS, max_error=0.2)
    assert types(plan, "Mul") + types(plan, "Tanh") == [("cpu", "float32"), ("npu", "int8")]


def test_inference_types():
    model = model_of(
        """g (float[1,16] x, uint8[1,16] u) => (float[1,16] y, int32[1,16] v) {
            wf = DequantizeLinear(w, fine, z)  a = MatMul(x, wf)  y = Tanh(a)  v = MatMulInteger(u, w) }""",
        w=np.ones((16, 16), np.int8),
        **GRIDS,
    )
    found = graphfit.inspect(model, "gpu")
    assert (found.inference_types, found.multiply_adds) == ({"hybrid": 1, "float32": 1, "uint8": 1}, 512)


def test_a_float_form_needs_a_budget_and_pays_for_its_conversions():
    gpu = device(
        "gpu", 'MatMul.dtypes = ["float32"]; Add.dtypes = ["float32"]', "op = 1; convert_per_element = 0.1"
    )
    assert {each.device for each in placed(QUANTIZED, gpu, CPU).assignments} == {"cpu"}
    plan = placed(QUANTIZED, gpu, CPU, samples=FEEDS, max_error=0.05)
    assert types(plan, "MatMul", "Add") == [("gpu", "float32")] * 3
    assert layout(plan)[1].count(" QuantizeLinear") == 1
    assert layout(plan)[1].count("DequantizeLinear") == 1  # The weights are floats.
    assert plan.summary.transfer_and_conversion == pytest.approx(2 * 12.8)
    assert 0 < error_against(QUANTIZED, graphfit.load(plan), samples(24, 8, 16, seed=1)) < 0.05
    assert not plan.manifest.variants[0].exact
    assert (
        error_against(
            QUANTIZED, graphfit.load(placed(QUANTIZED, gpu, CPU, samples=FEEDS, max_error=1e-5)), FEEDS
        )
        == 0
    )


def test_a_mean_is_requantized_only_within_a_budget():
    model = model_of(
        """g (float[1,8,4,4] x) => (float[1,8,1,1] y) {
            xq = QuantizeLinear(x, s, z)  xf = DequantizeLinear(xq, s, z)  m = ReduceMean<axes = [2, 3]>(xf)
            mq = QuantizeLinear(m, fine, z)  y = DequantizeLinear(mq, fine, z) }""",
        **GRIDS,
    )
    npu = device("npu", 'AveragePool.dtypes = ["int8"]', "op = 1")
    assert placed(model, npu, CPU).summary.rewrites == {}
    plan = placed(model, npu, CPU, samples=samples(24, 1, 8, 4, 4), max_error=0.2)
    assert plan.summary.rewrites == {"requantize_after_mean": 1, "mean_to_pool": 1}
    assert 0 < plan.summary.verdict.error < 0.2


def test_a_float_model_reaches_an_integer_npu_as_far_as_the_budget_allows():
    feeds, fresh = samples(32, 1, 3, 32, 32), samples(16, 1, 3, 32, 32, seed=1)
    options = {"samples": feeds, "shapes": {"x": [1, 3, 32, 32]}}
    assert {each.device for each in placed(convnet(), "ethos-u55", **options).assignments} == {"host"}
    costs = []
    for budget in (0.1, 0.004):
        plan = placed(convnet(), "ethos-u55", max_error=budget, **options)
        assert error_against(convnet(), graphfit.load(plan), fresh) <= budget
        assert illegal_ops(plan, {name: shipped(name) for name in ("ethos-u55", "host")}) == []
        assert budget < 0.1 or set(types(plan, "Conv")) == {("ethos-u55", "int8")}
        costs.append(plan.summary.cost)
    assert all("budget" in each.reason for each in plan.summary.boundaries)
    assert costs[0] < costs[1] <= plan.summary.cost_on_cpu
