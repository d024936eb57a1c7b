import dataclasses
import json

import numpy as np
import onnx
import pytest

import graphfit
from benchmarks.placement import baselines
from graphfit import InputError
from graphfit.engines.ort import reference_session
from graphfit.placement.solve import evaluate
from graphfit.placing.placer import WrongResults
from graphfit.placing.search import Options, Search
from graphfit.placing.study import Original
from graphfit.rewrite import rule
from graphfit.targets.described import DescribedTarget
from tests.models import convnet, error_against, model_of, perceptron, samples, weights
from tests.placing.devices import CPU, device, layout, placed

CHAIN = model_of("g (float[4] x) => (float[4] y) { [A] a = Sin(x)  [B] b = Cos(a)  [C] y = Tanh(b) }")
FORK = model_of("g (float[4] x) => (float[4] y, float[4] z) { a = Sin(x)  y = Cos(a)  z = Tanh(a) }")
ENDS = device("npu", "Sin = true; Tanh = true", "op = 1; transfer = 5; launch = 2")


def costs_of_baselines(model, *targets):
    search = Search(Original(model, {}, None), Options(targets), None)
    return [
        evaluate(search.costs, each(search)).cost.seconds for each in (baselines.first_fit, baselines.tac)
    ]


def test_a_chain_on_which_one_step_of_looking_back_is_not_enough():
    cpu = device("cpu", "Sin.cost = 1; Cos.cost = 5; Tanh.cost = 5")
    plan = placed(CHAIN, device("gpu", "Cos.cost = 4; Tanh.cost = 4", "transfer = 10"), cpu)
    assert (plan.summary.cost, layout(plan)) == (11, ["cpu: Sin Cos Tanh"])


def test_consumers_that_disagree_about_their_producer():
    cpu, gpu = (
        device("cpu", "Sin.cost = 2; Cos.cost = 1"),
        device("gpu", "Sin.cost = 8; Tanh.cost = 1", "transfer = 10"),
    )
    plan = placed(FORK, gpu, cpu)
    # 14, and 10 to fetch the GPU's output, which TAC does not count. First-fit's 20 also sends the input.
    assert (plan.summary.cost, layout(plan)) == (14 + 10, ["cpu: Sin Cos", "gpu: Tanh"])
    assert costs_of_baselines(FORK, gpu, cpu) == [20 + 20, 20 + 20]


def test_tacs_picker_moves_a_cluster_that_is_not_worth_its_transfer():
    gpu = device("gpu", "Tanh.cost = 99", "transfer = 10")
    assert costs_of_baselines(CHAIN, gpu, CPU) == [319, 300]


def test_a_tensor_goes_to_a_device_once_and_inputs_and_outputs_are_paid_for():
    summary = placed(FORK, device("npu", "Cos = true; Tanh = true", "op = 1; transfer = 5"), CPU).summary
    assert (summary.compute, summary.transfer_and_conversion, summary.gap) == (102, 15, 0)
    assert placed(CHAIN, device("npu", '"*" = true', "op = 1; transfer = 5"), CPU).summary.cost == 13


@pytest.mark.parametrize("targets", [(ENDS, CPU), (CPU, ENDS)])
def test_a_cut_is_explained_whatever_the_order_of_the_targets(targets):
    plan = placed(CHAIN, *targets)
    assert layout(plan) == ["npu: Sin", "cpu: Cos", "npu: Tanh"]
    # Without the cut: three ops, two transfers and one launch.
    causes = {(each.node, each.reason, each.saving) for each in plan.summary.boundaries}
    assert causes == {("B", "Cos is not supported", 126 - 15)}
    assert [stage.target for stage in plan.manifest.variants[0].routes[0].stages] == ["npu", "cpu", "npu"]
    assert error_against(CHAIN, graphfit.load(plan), samples(2, 4)) < 1e-6


def test_without_time_to_solve_again_a_saving_is_a_lower_bound(monkeypatch):
    monkeypatch.setattr("graphfit.placing.search._EXPLAINING_SECONDS", 0)
    [obstacle] = placed(CHAIN, ENDS, CPU).summary.obstacles
    assert (obstacle.saving, obstacle.is_lower_bound) == (111, True)


@pytest.mark.parametrize(("cap", "cost"), [(1, 300), (2, 213), (3, 126)])
def test_a_cap_on_stages(cap, cost):
    summary = placed(CHAIN, ENDS, CPU, max_stages=cap).summary
    assert (summary.cost, len(summary.stages)) == (cost, cap)


def test_limits_that_cannot_be_met_are_an_error():
    with pytest.raises(InputError, match="No placement"):
        graphfit.place(CHAIN, [ENDS, CPU], max_stages=2, filters=[{"node": "A|C", "pin": "npu"}])


def test_weights_stay_within_the_memory():
    npu = device("npu", '"*" = true', "op = 1; transfer = 1", "memory_mib = 0.05; rewrites = []")
    plan = placed(perceptron(), npu, CPU)
    assert sum(stage.ops for stage in plan.summary.stages if stage.target == "cpu") == 1
    assert {each.reason for each in plan.summary.boundaries} == {"its memory is full"}


def test_a_rewrite_is_applied_where_it_makes_an_op_legal_or_cheaper():
    model = model_of("g (float[4] x, float[4] v) => (float[4] y) { y = Sub(x, v) }")
    for sub, ops in (("false", "Mul Add"), ("{ cost = 3 }", "Mul Add"), ("{ cost = 2 }", "Sub")):
        assert layout(
            placed(model, device("npu", f"Add = true; Mul = true; Sub = {sub}", "op = 1"), CPU)
        ) == [f"npu: {ops}"]
    assert layout(placed(model, device("npu", "Add = true; Mul = true", "op = 1", "rewrites = []"), CPU)) == [
        "cpu: Sub"
    ]


def test_rewrites_build_on_each_other_and_say_why_they_do_not_apply():
    model = model_of("g (float[N,2,3] x, float[N,3,2] v) => (float[N,2,2] y) { y = MatMul(x, v) }")
    plan = placed(model, "gpu", shapes={"x": [2, 2, 3], "v": [2, 3, 2]})
    assert layout(plan) == ["GPU: Reshape Slice Slice Reshape Slice Slice MatMul MatMul Concat Reshape"]
    [obstacle] = placed(model, "gpu").summary.obstacles
    assert obstacle.reason == "BatchMatMul is not supported (unroll_matmul: the sizes are not fixed)"


def test_a_rewrite_makes_only_the_results_that_are_needed():
    model = model_of("""g (float[4] x, float[4] v) => (float[2] a, float[2] c, float[2] d) {
        a, b = Split(x)  c, d = Split(v) }""")
    assert layout(placed(model, device("npu", "Slice = true", "op = 1"), CPU)) == ["npu: Slice Slice Slice"]


def test_strings_as_constants(tmp_path):
    model = model_of("""g (float[2,2] x) => (string[2] y) <string[2] labels = {"cat", "dog"}> {
        i = ArgMax<axis = 1, keepdims = 0>(x)  y = Gather(labels, i) }""")
    placed(model, "gpu").save_model(tmp_path / "model.onnx")
    [names] = reference_session(tmp_path / "model.onnx").run(None, {"x": np.eye(2, dtype=np.float32)})
    assert names.tolist() == ["cat", "dog"]


def test_a_plugin_says_what_fuses():
    class Plugin(DescribedTarget):
        def fuses(self, op, follower):
            return follower.kind == "Cos"

    assert layout(placed(CHAIN, Plugin(ENDS.description), CPU)) == ["npu: Sin Cos Tanh"]


def test_random_results_are_not_called_exact():
    model = model_of("g (float[4] x) => (float[4] y) { y = Bernoulli(x) }")
    assert graphfit.place(model, "gpu").summary.check.startswith("The results are not verified")


def test_weights_that_are_inputs_too_are_pointed_out():
    model = model_of("g (float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", w=weights(4))
    assert "such as 'w', count as data" in graphfit.inspect(model, "gpu").notes[0]


def test_an_activation_is_free_only_behind_the_op_that_fuses_it():
    model = model_of(
        "g (float[1,2,3,3] x) => (float[1,2,3,3] y) { a = Conv(x, w)  b = Relu(a)  c = Sin(b)  y = Relu(c) }",
        w=weights(2, 2, 1, 1),
    )
    plan = placed(model, device("npu", 'Conv.fuses = ["Relu"]; Sin = true', "op = 1"), CPU)
    assert (layout(plan), plan.summary.cost) == (["npu: Conv Relu Sin", "cpu: Relu"], 102)
    assert layout(placed(model, device("npu", 'Conv = { cost = 500, fuses = ["Relu"] }'), CPU))[0].startswith(
        "cpu: Conv Relu"
    )


def test_control_flow_stays_whole():
    model = model_of("""g (bool c, float[4] x) => (float[4] y) { a = Tanh(x)
        y = If(c) <then_branch = t () => (float[4] u) { u = Sin(a) },
                   else_branch = e () => (float[4] v) { v = Cos(a) }> }""")
    plan = placed(model, device("npu", "If = true; Tanh = true; Sin = true", "op = 1"), CPU)
    assert layout(plan) == ["npu: Tanh", "cpu: If"]
    assert plan.summary.boundaries[0].reason == "inside If, Cos is not supported"
    assert layout(placed(model, device("npu", '"*" = true', "op = 1"), CPU)) == ["npu: Tanh If"]


def test_the_default_cpu_competes_only_if_none_is_listed():
    slow = "Sin.cost = 1e9; Tanh.cost = 1e9"
    assert layout(placed(CHAIN, device("npu", slow))) == ["host: Sin Cos Tanh"]
    assert layout(placed(CHAIN, device("my-cpu", slow))) == [
        "my-cpu: Sin",
        "default-cpu: Cos",
        "my-cpu: Tanh",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[4] x) => (float[4] x) { }",
        "g (float[4] x) => (float[4] y, float[4] x, float[4] w) { a = Sin(x)  y = Cos(a) }",
        "g (float[4] x) => (float[4] y, float[4] y, float[4] a) { a = Sin(x)  y = Cos(a) }",
        "g (float[4] x, float[4] w) => (float[4] y) { a = Add(x, w)  b = Sin(a)  y = Mul(b, w) }",
        "g (float[4] x, float[4] unused) => (float[4] a, float[4] y) { a = Sin(x)  y = Add(a, w) }",
    ],
)
def test_odd_inputs_and_outputs(text, tmp_path):
    model = model_of(text, w=weights(4))
    plan = placed(model, ENDS, CPU)
    feeds = [{port.name: weights(4, seed=1) for port in graphfit.load(plan).get_inputs()}]
    assert error_against(model, graphfit.load(plan), feeds) < 1e-6
    plan.save_model(tmp_path / "model.onnx")
    assert error_against(model, reference_session(tmp_path / "model.onnx"), feeds) < 1e-6


@pytest.mark.parametrize("inline", [False, True])
def test_one_file_with_each_ops_device_and_costs(tmp_path, inline):
    npu = device("npu", "Conv = true; Relu = true; Flatten = true", "op = 1")
    plan, path = placed(convnet(), npu, CPU), tmp_path / "placed.onnx"
    plan.save_model(path, inline)
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert error_against(convnet(), reference_session(path), samples(1, 2, 3, 8, 8)) < 1e-5
    assert len(model.functions) == (0 if inline else len(plan.summary.stages))
    nodes = model.graph.node if inline else [node for each in model.functions for node in each.node]
    notes = {node.op_type: {each.key: each.value for each in node.metadata_props} for node in nodes}
    assert (notes["Conv"]["graphfit.device"], notes["Add"]["graphfit.device"]) == ("npu", "cpu")
    assert json.loads(notes["Add"]["graphfit.costs"]) == {"npu": None, "cpu": 100}


def test_a_plugins_rewrite_is_used_and_checked():
    @rule(root="Cos", bit_exact=False)
    def shifted_sine(node, rw):
        return rw.op("Sin", rw.op("Add", node.inputs[0], rw.tensor(np.float32(shift))))

    class Plugin(DescribedTarget):
        def rewrites(self):
            return [shifted_sine]

    npu = Plugin(device("npu", "Sin = true; Add = true; Tanh = true", "op = 1").description)
    shift = np.pi / 2
    assert layout(placed(CHAIN, npu, CPU)) == ["npu: Sin Add Sin Tanh"]
    shift = 1  # A wrong rule is found out, and the model is placed without it.
    assert layout(plan := placed(CHAIN, npu, CPU)) == ["npu: Sin", "cpu: Cos", "npu: Tanh"]
    assert "A first placement failed its check" in plan.summary.notes[0]
    shifted_sine = dataclasses.replace(shifted_sine, bit_exact=True)
    with pytest.raises(WrongResults, match="changes the output 'y'"):
        graphfit.place(CHAIN, [npu, CPU])


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ("ort:cpu", {}, "graphfit fit"),
        ("", {}, "at least one"),
        (None, {}, "at least one"),
        ("gpu,ethos-u55", {}, "one unit"),
        ([CPU, device("CPU", "")], {}, "Two of the targets"),
        ([device("npu", "", top='rewrites = ["sub_to_ad"]')], {}, "npu: rewrites: .* sub_to_add"),
        ("gpu", {"max_error": 0.1}, "--samples"),
        ("gpu", {"max_stages": 0}, "--max-stages"),
        ("gpu", {"time_limit": -1}, "--time-limit"),
        ("gpu", {"shapes": {"v": [4]}}, "'v'"),
    ],
)
def test_bad_requests(targets, options, message):
    with pytest.raises(InputError, match=message):
        graphfit.place(CHAIN, targets, **options)


def test_coverage_by_op_and_by_multiply_adds():
    npu = device("npu", 'MatMul.max_dim = 100; Gemm.dtypes = ["int8"]; Max = true; Add = true', "op = 1")
    found = graphfit.inspect(perceptron(), [npu, "ort:cpu"], disable=["remapping"])
    described, engine = found.targets
    assert (found.ops, found.multiply_adds) == (6, 2 * 64 * 128 + 640)
    assert described.share_of_multiply_adds == 640 / found.multiply_adds
    assert described.share_of_multiply_adds_with_budget == (640 + 64 * 128) / found.multiply_adds
    ops = {each.op: each for each in described.ops}
    assert (ops["Relu"].rewritten, ops["Tanh"].unsupported, ops["Gemm"].needs_budget) == (1, 1, 1)
    assert ops["MatMul"].reasons == ["MatMul size 128 exceeds 100 (dense_to_conv: the sizes are not fixed)"]
    assert engine.share_of_ops == 1
