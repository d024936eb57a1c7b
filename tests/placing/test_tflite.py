import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
import flatbuffers
from ai_edge_litert import schema_py_generated as tfl
from typer.testing import CliRunner

import graphfit
from graphfit.cli import app
from graphfit.engines import litert
from graphfit.formats import dialect_of, read_model
from graphfit.measure.error import output_error
from graphfit.placing.filters import filter_from_flag
from graphfit.targets.described import read_description
from graphfit.targets.described.files import is_op_name
from tests.formats.tflite.test_read_write import (
    can_run,
    counter,
    described,
    loop,
    recurrent,
    sparse_and_float16,
)
from tests.placing.devices import CPU, device
from tests.tflite_models import (
    REAL_MODELS,
    RELU,
    SAME,
    Net,
    assert_same_outputs,
    contents,
    ints,
    mobile_net,
    ops_of,
    quantized_net,
    weights,
)


def placed(file, targets, tmp_path, **options):
    plan = graphfit.place(file, targets, **options)
    plan.save_model(tmp_path / "placed.tflite")
    return plan, (tmp_path / "placed.tflite").read_bytes()


def read_metadata(path):
    """The devices, and for each subgraph each entry's op, device and costs."""
    data, types = path.read_bytes(), flatbuffers.number_types

    def tables(table, slot):
        start = table.Vector(offset := table.Offset(4 + 2 * slot))
        places = range(start, start + 4 * table.VectorLen(offset), 4)
        return [(place, flatbuffers.Table(data, table.Indirect(place))) for place in places]

    def entry(op):
        costs = op.GetVectorAsNumpy(types.Float32Flags, op.Offset(8)).tolist()
        return op.GetSlot(4, 0, types.Int32Flags), names[op.GetSlot(6, 0, types.Uint8Flags)], costs

    root = flatbuffers.Table(data, int.from_bytes(data[:4], "little"))
    hardware = flatbuffers.Table(data, root.Indirect(root.Pos + root.Offset(4)))
    names = [hardware.String(place).decode() for place, _ in tables(hardware, 0)]
    return names, [[entry(op) for _, op in tables(subgraph, 0)] for _, subgraph in tables(root, 1)]


@pytest.mark.parametrize("path", REAL_MODELS, ids=lambda path: path.name)
def test_real_models_keep_their_outputs(path, tmp_path):
    for targets in ("GPU,CPU", "NNAPI", "ethos-u55"):
        plan, after = placed(path, targets, tmp_path)
        if can_run(path.read_bytes()):
            assert "exact, verified" in plan.summary.check
            assert_same_outputs(path.read_bytes(), after)


def test_as_tac_is_called(tmp_path):
    net, product = sparse_and_float16()
    x = net.same("SUB", net.same("TANH", product), weights(4), options=tfl.SubOptionsT(RELU))
    file = net.file(
        net.same("ROUND", net.same("TANH", net.same("SUB", x, product, options=tfl.SubOptionsT())))
    )
    (tmp_path / "in.tflite").write_bytes(file)
    arguments = ["place", "in.tflite", "--device-specs", "GPU,CPU", "-o", "out.tflite"]
    done = subprocess.run(
        [sys.executable, "-m", "graphfit", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert "Wrote out.tflite, out.rtmeta." in done.stdout, done.stderr
    after = (tmp_path / "out.tflite").read_bytes()
    assert_same_outputs(file, after)
    names, [entries] = read_metadata(tmp_path / "out.rtmeta")
    ops = ops_of(after)
    assert names == ["CPU", "GPU"] and "SUB" not in ops
    assert [ops[index] for index, _, _ in entries] == [
        op for op in ops if op not in ("DENSIFY", "DEQUANTIZE")
    ]
    assert {
        ops[index]: (device, costs) for index, device, costs in entries if ops[index] in ("TANH", "ROUND")
    } == {
        "TANH": ("GPU", [1e6, 0]),
        "ROUND": ("CPU", [1e6, -1]),
    }


def test_the_stages_of_a_plan_run_on_litert(tmp_path):
    file = mobile_net(custom=True)
    plan = graphfit.place(file, "GPU", filters=[{"op": "DEPTHWISE_CONV_2D", "pin": "CPU"}])
    stages = plan.manifest.variants[0].routes[0].stages
    assert len(stages) > 2 and {stage.simulated_on for stage in stages} == {"litert:cpu"}
    feed, model = {"image": weights(1, 16, 16, 3)}, read_model(file)
    assert (
        output_error(dialect_of(model).runner(model)(feed)[0], graphfit.load(plan).run(None, feed)[0]) < 1e-5
    )


def test_a_description_can_name_every_builtin_op():
    assert [name for name in vars(tfl.BuiltinOperator) if name.isupper() and not is_op_name(name)] == []


def test_costs_fitted_to_an_op_that_onnx_lacks_can_be_read_again(tmp_path):
    net = Net()
    file = net.file(net.same("FLOOR_DIV", net.input(8), weights(8)))
    (tmp_path / "times.csv").write_text(f"node,us\n{read_model(file).graph[0].name},5")
    graphfit.fit(file, timings=tmp_path / "times.csv").save(tmp_path / "fitted.toml")
    assert "FLOOR_DIV" in read_description(tmp_path / "fitted.toml").ops


def constant_output():
    net = Net()
    return net.file(net.same("ROUND", net.same("TANH", net.input(3))), net.constant(weights(2)))


@pytest.mark.parametrize("make", [constant_output, counter, described, loop, recurrent])
def test_state_control_flow_and_metadata_survive(make, tmp_path):
    _, after = placed(make(), "GPU,CPU", tmp_path)
    assert_same_outputs(make(), after, calls=3)
    assert contents(after).get("appended") == contents(make()).get("appended")
    assert len(read_metadata(tmp_path / "placed.rtmeta")[1]) == len(contents(after)["subgraphs"])


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantized_model_reaches_a_float_device_only_within_a_budget(dtype, tmp_path):
    file, rng = quantized_net(dtype), np.random.default_rng(0)
    exact, after = placed(file, "GPU,CPU", tmp_path)
    assert {each.device for each in exact.assignments} == {"CPU"}
    samples = [{"x": rng.integers(100, size=(1, 8, 8, 4)).astype(dtype)} for _ in range(48)]
    plan, after = placed(file, "GPU,CPU", tmp_path, samples=samples, max_error=0.2)
    assert "GPU" in {each.device for each in plan.assignments} and plan.summary.verdict.error < 0.1
    assert ops_of(after).count("DEQUANTIZE") == ops_of(after).count("QUANTIZE") == 1


def branching_net():
    net = Net()
    x = net.conv(net.input(1, 32, 32, 8, name="image"), 16, 3)
    x = net.same("PRELU", net.conv(x, None, 3), np.abs(weights(1, 1, 16)))
    pooled = net.op("MAX_POOL_2D", [x], (1, 16, 16, 16), tfl.Pool2DOptionsT(SAME, 2, 2, 2, 2))
    parts = [pooled, net.same("LOGISTIC", net.conv(x, 16, 3, 2))]
    x = net.conv(net.op("CONCATENATION", parts, (1, 16, 16, 32), tfl.ConcatenationOptionsT(3)), 16, 3)
    x = net.op(
        "MEAN",
        [net.same("ADD", x, pooled, options=tfl.AddOptionsT(RELU)), ints(1, 2)],
        (1, 16),
        tfl.ReducerOptionsT(),
    )
    return net.file(
        net.op("FULLY_CONNECTED", [x, weights(10, 16), weights(10)], (1, 10), tfl.FullyConnectedOptionsT())
    )


def test_a_rewritten_float_op_reaches_an_integer_device(tmp_path):
    net = Net()
    operands = [net.input(2, 16, name="x"), weights(10, 16), weights(10)]
    file = net.file(net.op("FULLY_CONNECTED", operands, (2, 10), tfl.FullyConnectedOptionsT()))
    npu = device("npu", "Conv = true; Reshape = true", "op = 1", 'limits.dtypes = ["int8"]')
    samples = [{"x": weights(2, 16, seed=seed)} for seed in range(24)]
    _, after = placed(file, [npu, CPU], tmp_path, samples=samples, max_error=0.2)
    assert ops_of(after) == ["QUANTIZE", "RESHAPE", "CONV_2D", "RESHAPE", "DEQUANTIZE"]


def test_a_float_model_reaches_an_integer_device_within_a_budget(tmp_path):
    samples = [{"image": weights(1, 32, 32, 8, seed=seed)} for seed in range(48)]
    plan, after = placed(branching_net(), "ethos-u55", tmp_path, samples=samples, max_error=0.1)
    on_npu = {
        node.op_type
        for node, each in zip(plan.model.graph, plan.assignments, strict=True)
        if each.precision == "int8"
    }
    assert on_npu >= {
        "ADD",
        "CONCATENATION",
        "CONV_2D",
        "DEPTHWISE_CONV_2D",
        "LOGISTIC",
        "MAX_POOL_2D",
        "PRELU",
    }
    assert ops_of(after).count("DEQUANTIZE") == 1
    assert 0 < plan.summary.verdict.error < 0.05


def test_custom_ops_keep_their_order(tmp_path):
    net = Net()
    x = net.input(1, 4, 4, 2)
    first = net.op("CUSTOM", [net.conv(net.same("ROUND", net.conv(x, 2)), 2)], (1, 4, 4, 2), custom="Write")
    second = net.conv(net.op("CUSTOM", [x], (1, 4, 4, 2), custom="Read"), 2)
    filters = [filter_from_flag("pin", "op:CONV_2D=GPU")]
    _, after = placed(net.file(first, second), "GPU,CPU", tmp_path, filters=filters)
    order = [node.op_type for node in read_model(after).graph]
    assert order.index("Write") < order.index("Read")


def test_a_variable_is_read_after_it_is_written_in_a_later_stage(tmp_path):
    net = Net()
    handle = net.op("VAR_HANDLE", [], (), tfl.VarHandleOptionsT("", "state"), dtype="resource")
    x = net.conv(net.same("ROUND", net.conv(net.input(1, 4, 4, 2), 2)), 2)
    net.op("ASSIGN_VARIABLE", [handle, x], [])
    file = net.file(net.conv(net.op("READ_VARIABLE", [handle], net.shape(x)), 2))
    plan, after = placed(file, "GPU,CPU", tmp_path, filters=[filter_from_flag("pin", "op:CONV_2D=GPU")])
    assert_same_outputs(file, after, calls=2)
    assert "share a state" in plan.summary.notes[-1]
    assert_same_calls(file, plan)


def assert_same_calls(file, plan):
    model, session = read_model(file), graphfit.load(plan)
    run, [port] = dialect_of(model).runner(model), model.graph.inputs
    for seed in range(3):
        feed = {port.name: weights(*port.shape, seed=seed)}
        assert output_error(run(feed)[0], session.run(None, feed)[0]) < 1e-5


def test_a_plan_keeps_a_state_between_calls_across_a_cut():
    plan = graphfit.place(counter(), "GPU,CPU", filters=[filter_from_flag("pin", "op:ADD=GPU")])
    assert len(plan.summary.stages) == 3
    assert_same_calls(counter(), plan)


def test_the_file_that_is_written_is_the_one_that_was_run(tmp_path, monkeypatch):
    net = Net()
    x = net.input(1, 4, 4, 2)
    branches = [net.same("ROUND", net.conv(x, 2)) for _ in range(2)]
    file = net.file(net.same("ADD", *branches, options=tfl.AddOptionsT()))
    loaded, load = [], litert.Interpreter
    monkeypatch.setattr(
        litert, "Interpreter", lambda **given: loaded.append(given["model_content"]) or load(**given)
    )
    _, after = placed(file, "GPU,CPU", tmp_path, filters=[filter_from_flag("pin", "op:CONV_2D=GPU")])
    assert ops_of(after)[:2] == ["CONV_2D", "CONV_2D"]
    assert after == loaded[-1]


@pytest.mark.parametrize(
    ("name", "output"), [("m.lite", "p.lite"), ("m.onnx", "p.tflite"), ("m", "p.tflite")]
)
def test_a_model_is_told_by_its_content_and_not_its_name(tmp_path, monkeypatch, name, output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(counter())
    result = CliRunner().invoke(app, ["place", name, "--targets", "gpu", "-o", output, "--no-verify"])
    assert f"Wrote {output}, p.rtmeta." in result.stdout
    assert_same_outputs(counter(), (tmp_path / output).read_bytes(), calls=2)
    wrong = CliRunner().invoke(app, ["place", name, "--targets", "gpu", "-o", "p.onnx"])
    assert "no name for a TFLite file" in str(wrong.exception)
