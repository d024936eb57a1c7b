import pytest

import graphfit
from graphfit import InputError
from graphfit.targets.described import read_description
from tests.models import convnet, model_of, weights
from tests.placing.devices import device

MODEL = model_of(
    "g (float[2,8] x) => (float[2,4] y) "
    "{ [one] a = MatMul(x, w)  [two] b = Tanh(a)  [three] y = MatMul(b, v) }",
    w=weights(8, 16),
    v=weights(16, 4),
)


def table(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "times.csv").write_text(text, encoding)
    return path


def test_rates_are_recovered_from_a_table_of_counts(tmp_path):
    rows = [f"Conv,{5 + 2e-3 * n},{n},0" for n in range(1000, 9000, 1000)]
    rows += [f"Softmax,{1 + 0.5 * n},,{n}" for n in range(10, 90, 10)]
    result = graphfit.fit(timings=table(tmp_path, "\n".join(["op,us,multiply_adds,output_elements", *rows])))
    ops = result.description.ops
    assert (ops["Conv"].cost.fixed, ops["Conv"].cost.per_operation) == pytest.approx((5, 1e-3))
    assert (ops["Softmax"].cost.fixed, ops["Softmax"].cost.per_output_element) == pytest.approx((1, 0.5))
    assert ops["Gemm"].cost == ops["Conv"].cost
    assert max(result.error, result.held_out_error) < 1e-3


@pytest.mark.parametrize(
    ("column", "op", "body", "elements"),
    [
        ("output_elements", "Conv", "Conv(x, w)", 2 * 6 * 6),
        ("output_elements", "MaxPool", "MaxPool<kernel_shape = [3, 3]>(x)", 4 * 6 * 6),
        ("output_elements", "ReduceMax", "ReduceMax<axes = [1]>(x)", 8 * 8),
        ("input_elements", "Softmax", "Softmax(x)", 4 * 8 * 8),
    ],
)
def test_counted_elements_mean_the_same_in_a_model(tmp_path, column, op, body, elements):
    result = graphfit.fit(timings=table(tmp_path, f"op,us,{column}\n{op},10,1000\n{op},20,2000"), name="cpu")
    model = model_of(f"g (float[1,4,8,8] x) => (float[1,?,?,?] y) {{ y = {body} }}", w=weights(2, 4, 3, 3))
    assert graphfit.place(model, result.target).summary.cost == pytest.approx(elements / 100)


def test_an_op_unlike_all_that_were_timed_is_not_free(tmp_path):
    result = graphfit.fit(timings=table(tmp_path, "op,us,multiply_adds\nGemm,2,1000\nGemm,4,2000"))
    assert result.description.cost.op.per_operation == pytest.approx(1e-3)


def test_a_timed_kind_of_convolution_gets_an_entry_like_that_of_all(tmp_path):
    times = table(tmp_path, "op,us,multiply_adds\nDepthwiseConv,2,1000\nDepthwiseConv,4,2000")
    ops = graphfit.fit(timings=times, base=device("npu", "Conv.max_stride = 2", "op = 1")).description.ops
    assert (ops["DepthwiseConv"].max_stride, ops["DepthwiseConv"].cost.per_operation) == (2, 1e-3)


def test_a_table_without_counts_is_pointed_out(tmp_path, caplog):
    graphfit.fit(timings=table(tmp_path, "op,us,macs\nGemm,2,1000"))
    assert "none of the columns multiply_adds" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("node,us\none,1500\nthree,750\n", "utf-8"),
        ("Node;Time (ms)\r\none;1,500\r\n\r\nthree; 0,75", "utf-8-sig"),
        ("\n\tnode\tus\n0\tone\t1500\n1\tthree\t750", "utf-8"),
    ],
)
def test_times_of_nodes_keep_the_limits_of_the_base(tmp_path, text, encoding):
    base = device("npu", "MatMul.max_rank = 2; Sin.cost = 7", "op = 1; launch_us = 3")
    result = graphfit.fit(MODEL, timings=table(tmp_path, text, encoding), base=base)
    result.save(tmp_path / "npu.toml")
    description = read_description(tmp_path / "npu.toml")
    assert description == result.description
    assert (description.ops["MatMul"].max_rank, description.ops["Sin"].cost) == (2, 7)
    summary = graphfit.place(MODEL, tmp_path / "npu.toml", filters=[{"op": "MatMul", "pin": "npu"}]).summary
    assert [stage.cost for stage in summary.stages[::2]] == pytest.approx([1500, 750], rel=1e-2)
    assert summary.cost_sources["npu"] == "measured"


def test_a_fit_to_an_engine_estimates_what_place_then_reports():
    shapes = {"x": [1, 3, 32, 32]}
    result = graphfit.fit(convnet(), target="ort:cpu", shapes=shapes, threads=1)
    [(_, measured, estimated)] = result.models
    summary = graphfit.place(convnet(), result.target, shapes=shapes).summary
    assert measured > 0
    assert summary.cost == pytest.approx(estimated)
    assert [stage.target for stage in summary.stages] == ["fitted-ort-cpu"]


def test_a_model_with_an_engines_own_op_is_timed():
    model = model_of("g (float[4] x) => (float[4] y) { a = com.microsoft.Gelu(x)  y = Sin(a) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert "com.microsoft::Gelu" in graphfit.fit(model, threads=1).description.ops


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        ("node,time\none,1", "needs a header"),
        ("node,us\nonee,1", "row 2: .* Perhaps: one"),
        ("node,us\none,fast", "row 2, us: 'fast' is no number"),
        ('node,us\none,"1,500"', "without separators"),
        ("node,us\none,-1", "no number from 0 up"),
        ("node,us\none,1,5", "more cells"),
        ("node,us\none,1e-320", "out of range"),
        ("node,seconds\none,1e308", "out of range"),
        ("node,us,ms\none,1,2", "one time"),
        ("node,us,node\none,1,two", "two columns named 'node'"),
        pytest.param('node,us\n"' + "one,1\n" * 30000, "quote that is not closed", id="open quote"),
        ("node,us\none,0", "no time above zero"),
    ],
)
def test_bad_tables(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        graphfit.fit(MODEL, timings=table(tmp_path, text))
