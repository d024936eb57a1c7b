import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from numpy.testing import assert_allclose, assert_array_equal

import graphfit
from benchmarks.triton_schema import parse_config
from graphfit import InputError
from graphfit.deploy.export import BeyondBudget
from graphfit.plan.lengths import Lengths
from graphfit.plan.machine import this_machine
from graphfit.plan.rows import Rows
from graphfit.plan.schema import Budget, Guard, Referral, Route, Variant
from tests.models import model_of, samples
from tests.plan.plans import exact_plan, one_stage_plan, scaling, stage_of, write_plan

each_format = pytest.mark.parametrize(
    ("format", "target"), [("onnx", "ort:cpu"), ("openvino", "openvino:cpu")]
)


def ones(rows=1, value=1):
    return {"x": np.full((rows, 2), value, np.float32)}


def exported(plan, format, **options):
    result = graphfit.export(plan, plan.folder.with_name("out"), format, **options)
    return runpy.run_path(f"{result.path}/run.py")["run"]


def lossy_plan(folder, factor, **changes):
    """It stands for doubling, within 0.02."""
    tuned = Variant([Route([stage_of(folder, scaling(factor))])], [replace(this_machine(["ort"]), **changes)])
    exact = Variant([Route([stage_of(folder, scaling(2))])], exact=True)
    return write_plan(folder, scaling(2), tuned, exact, budget=Budget("relative-l2", 0.02))


@each_format
def test_stages_routes_and_close_calls_survive(tmp_path, format, target):
    def stage(*arguments, target=target, **fields):
        return stage_of(tmp_path / "plan", scaling(*arguments), target, **fields)

    routes = [
        Route([stage(5)], Guard(max_elements=2)),
        Route(
            [stage(2, "x", "a", shapes={"x": [2, 2]}), stage(3, "a", "y")],
            Guard(shapes={"x": [2, 2]}),
            referral=Referral("y", 1.0, [stage(7, target="ort:cpu")]),
        ),
        Route([stage(11)]),
    ]
    plan = exact_plan(tmp_path / "plan", scaling(1), *routes)
    run, session = exported(plan, format), graphfit.load(plan)
    for feed, factor in [(ones(1), 5), (ones(2), 6), (ones(2, 0.01), 7), (ones(3), 11)]:
        assert_allclose(run(feed), [factor * feed["x"]], rtol=1e-6)
        assert_array_equal(run(feed), session.run(None, feed))


@each_format
def test_a_script_needs_only_its_runtime_whatever_the_names(tmp_path, format, target):
    name, model = 'it\'s "x"\n{{é}}\\', scaling(2)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    graphfit.export(one_stage_plan(tmp_path / "plan", model, target), tmp_path / "out", format.upper())
    code = f"""import sys; sys.modules.update(graphfit=None, onnx=None, onnx_ir=None, msgspec=None)
from run import np, run
print(run({{{name!a}: np.ones((1, 2), "float32")}})[0].tolist())"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "out", capture_output=True, text=True)
    assert done.stdout == "[[2.0, 2.0]]\n", done.stderr
    graphfit.export(tmp_path / "plan", tmp_path / "out", format)  # Python's cache is no file of the user's.


@each_format
def test_threads_and_awkward_arrays_get_their_own_results(tmp_path, format, target):
    run = exported(one_stage_plan(tmp_path / "plan", scaling(2), target), format)
    arrays = [np.broadcast_to(np.float32(n), (n, 2)) for n in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        for x, [y] in zip(arrays, list(pool.map(lambda x: run({"x": x}), arrays)), strict=True):
            assert_array_equal(y, 2 * x)
    with pytest.raises((KeyError, ValueError)):
        run({})


def test_queries_are_padded_as_in_the_plan(tmp_path):
    model = model_of(
        "g (float[B,L] x, float[B,L] mask) => (float[B,L] y, int64[2] n) { y = Mul(x, mask) n = Shape(x) }"
    )
    stage = stage_of(tmp_path / "plan", model, "openvino:cpu", lengths=Lengths("mask", [8, 4], ["y"]))
    run = exported(exact_plan(tmp_path / "plan", model, Route([stage])), "openvino")
    for shape, length in {(1, 3): 4, (1, 5): 8, (1, 9): 9, (2, 3): 3}.items():
        x = np.random.default_rng(0).random(shape, np.float32)
        y, seen = run({"x": x, "mask": np.ones_like(x)})
        assert (y == x).all() and seen[1] == length


def test_feeds_that_another_engine_would_take_are_refused(tmp_path):
    folder = tmp_path / "plan"
    fast = Route([stage_of(folder, scaling(2), "openvino:cpu")], Guard(shapes={"x": [1, None]}))
    run = exported(exact_plan(folder, scaling(2), fast, Route([stage_of(folder, scaling(2))])), "openvino")
    assert run(ones())[0].item(0) == 2
    with pytest.raises(ValueError, match="verified only"):
        run(ones(2))


def test_samples_hold_an_export_to_the_exact_model(tmp_path):
    feeds, path = samples(4, 3, 2), tmp_path / "out"
    check = graphfit.export(lossy_plan(tmp_path / "good", 2.02), path, "onnx", samples=feeds).check
    assert check.against == "exact" and check.verdict.error == pytest.approx(0.01, 1e-3) and check.seconds
    before = (path / "model.onnx").read_bytes()
    for destination, format in [(path, "onnx"), (tmp_path / "out.onnx", None)]:
        with pytest.raises(BeyondBudget, match=r"error of 0\.1 "):
            graphfit.export(lossy_plan(tmp_path / f"bad-{format}", 2.2), destination, format, samples=feeds)
    assert (path / "model.onnx").read_bytes() == before and not (tmp_path / "out.onnx").exists()


def test_random_results_are_not_taken_for_a_broken_budget(tmp_path):
    model = model_of("g (float[N,2] x) => (float[N,2] y) { n = RandomNormalLike(x)  y = Add(x, n) }")
    result = graphfit.export(one_stage_plan(tmp_path / "plan", model), tmp_path / "out", "onnx")
    assert result.check is None and "random numbers" in result.notes[-1]


def test_the_command_exits_with_1_beyond_the_budget(tmp_path):
    lossy_plan(tmp_path / "plan", 2.2)
    np.savez(tmp_path / "samples.npz", x=np.ones((1, 3, 2), np.float32))
    line = "-m graphfit export plan -o out --format onnx --samples samples.npz --json"
    done = subprocess.run([sys.executable, *line.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and not json.loads(done.stdout)["check"]["within_budget"]
    assert "not written" in done.stderr and not (tmp_path / "out").exists()


@pytest.mark.parametrize("changed", ["run.py", "notes.txt"])
def test_a_folder_with_the_user_s_work_is_not_replaced(tmp_path, changed):
    plan = one_stage_plan(tmp_path / "plan", scaling(2))
    graphfit.export(plan, tmp_path / "out", "onnx")
    (tmp_path / "out" / changed).write_text("mine")
    for path in ("out", "plan", ".", "out/run.py", "model.xml"):
        with pytest.raises(InputError, match="Choose"):
            graphfit.export(plan, tmp_path / path, "onnx")
    assert (tmp_path / "out" / changed).read_text() == "mine"


@pytest.mark.parametrize(
    ("format", "targets", "fields", "words"),
    [
        ("onnx", ["openvino:cpu"], {}, "runs on openvino:cpu.*--exportable-to onnx.*--format openvino"),
        ("tflite", ["ort:cpu"], {}, "for litert:cpu"),
        ("openvino", ["openvino:cpu", "ort:cpu"], {}, "runs on ort:cpu"),
        ("onnx", ["ort:cpu"], {"rows": Rows(["x"], replicas=2)}, "regroups.*one file"),
        ("triton", ["openvino:cpu"], {}, "cannot hold OpenVINO to float32"),
        ("triton", ["ort:cpu", "ort:cpu"], {}, "2 stages.*--format onnx"),
        ("tensorrt", ["ort:cpu"], {}, "onnx, openvino, tflite, triton"),
    ],
)
def test_a_refusal_gives_the_cause_and_the_way_out(tmp_path, format, targets, fields, words):
    names = ["x", *["a"] * (len(targets) - 1), "y"]
    stages = [stage_of(tmp_path / "plan", scaling(2, *names[i : i + 2]), t) for i, t in enumerate(targets)]
    plan = exact_plan(tmp_path / "plan", scaling(2), Route(stages, **fields))
    with pytest.raises(InputError, match=words):
        graphfit.export(plan, tmp_path / "out", format)
    assert not (tmp_path / "out").exists()


def triton_config(plan):
    graphfit.export(plan, plan.folder.with_name("served"), "triton")
    try:
        config = parse_config(plan.folder.with_name("served") / "config.pbtxt")
    except subprocess.CalledProcessError:
        pytest.skip("Triton's schema cannot be downloaded")
    return config, {key: value.string_value for key, value in config.parameters.items()}


def test_triton_gets_onnx_runtime_s_settings_in_its_own_words(tmp_path):
    options = {"graph_optimization_level": "ORT_DISABLE_ALL"}
    model = scaling(2)
    model.graph.input[0].name = model.graph.node[0].input[0] = name = 'é "x"\\'
    route = Route([stage_of(tmp_path / "plan", model, threads=2, options=options)], Guard({name: [4, None]}))
    config, parameters = triton_config(exact_plan(tmp_path / "plan", model, route))
    assert (config.backend, config.max_batch_size, config.optimization.graph.level) == ("onnxruntime", 0, 2)
    assert [(p.name, p.dims) for p in (*config.input, *config.output)] == [(name, [4, 2]), ("y", [-1, 2])]
    assert parameters == {"intra_op_thread_count": "2"} and (tmp_path / "served/1/model.onnx").is_file()


def test_what_triton_cannot_tell_openvino_is_in_the_file(tmp_path):
    import openvino

    fields = {"shapes": {"x": [4, 2]}, "options": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"}}
    stage = stage_of(tmp_path / "plan", scaling(2), "openvino:cpu", precision="bfloat16", **fields)
    config, parameters = triton_config(
        exact_plan(tmp_path / "plan", scaling(2), Route([stage], Guard(fields["shapes"])))
    )
    assert (config.backend, config.output[0].dims, parameters["HINT_BF16"]) == ("openvino", [4, 2], "YES")
    compiled = openvino.Core().compile_model(tmp_path / "served/1/model.xml", "CPU")
    assert compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 128


def test_triton_refuses_a_plan_whose_speed_needs_a_setting_that_it_lacks(tmp_path):
    stage = stage_of(tmp_path / "plan", scaling(2), options={"session.dynamic_block_base": "4"})
    with pytest.raises(InputError, match="dynamic_block_base, which Triton lacks"):
        graphfit.export(exact_plan(tmp_path / "plan", scaling(2), Route([stage])), tmp_path / "out", "triton")


def test_triton_takes_no_scalar(tmp_path):
    model = model_of("g (float[N,2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    with pytest.raises(InputError, match="'y' is a scalar"):
        graphfit.export(one_stage_plan(tmp_path / "plan", model), tmp_path / "out", "triton")
    with pytest.raises(InputError, match="'y' is a scalar"):
        graphfit.tune(model, exportable_to="triton")


def test_openvino_takes_scalars_unused_inputs_and_outputs_that_are_equal(tmp_path):
    model = model_of(
        """g (float[N,2] x, float k, int64[N] unused) => (float[N,2] y, float[N,2] z, float[N,2] w, float s) {
            y = Mul(x, k)  z = Identity(y)  w = Identity(x)  s = Neg(k)
        }"""
    )
    run = exported(one_stage_plan(tmp_path / "plan", model, "openvino:cpu"), "openvino")
    outputs = run(ones() | {"k": np.array(3, np.float32), "unused": np.zeros(1, np.longlong)})
    assert [each.tolist() for each in outputs] == [[[3, 3]], [[3, 3]], [[1, 1]], -3]


def test_a_variant_for_another_machine_is_checked_only_against_the_exact_one(tmp_path):
    plan = lossy_plan(tmp_path / "plan", 2.02, engines={"ort": "0.1"})
    with pytest.raises(InputError, match=r"another machine.*ort 0\.1.*--samples"):
        graphfit.export(plan, tmp_path / "out", "onnx")
    assert not (tmp_path / "out").exists()
    one_file = graphfit.export(plan, tmp_path / "out.onnx")
    assert one_file.check is None and "not checked" in one_file.notes[-1]
    assert graphfit.export(plan, tmp_path / "out", "onnx", samples=[ones()]).check.against == "exact"


def test_results_without_a_number_check_nothing(tmp_path):
    plan = one_stage_plan(tmp_path / "plan", model_of("g (float[N,2] x) => (float[N,2] y) { y = Log(x) }"))
    result = graphfit.export(plan, tmp_path / "out", "onnx", samples=[ones(value=-1)])
    assert result.check is None and "not finite" in result.notes[-1]


def test_values_that_openvino_would_narrow_are_refused(tmp_path):
    model = model_of("g (int64[N] x) => (int64[N] y) { y = Neg(x) }")
    route = Route([stage_of(tmp_path / "plan", model, "openvino:cpu")], Guard(int32=["x"]))
    run = exported(exact_plan(tmp_path / "plan", model, route), "openvino")
    assert run({"x": np.array([2**31 - 1])})[0].item() == 1 - 2**31
    with pytest.raises(ValueError, match="verified only"):
        run({"x": np.array([2**32 + 5])})


def test_close_calls_that_move_to_another_engine_are_checked_though_no_sample_is_one(tmp_path):
    # OpenVINO computes this product in 32 bits.
    wide = model_of(
        """g (float[N,2] x) => (float[N,2] y) <int64 k = {2000000000}> {
            n = Cast<to = 7>(x)  p = Mul(n, k)  y = Cast<to = 1>(p)
        }"""
    )
    referral = Referral("y", 1e-9, [stage_of(tmp_path / "plan", wide)])
    route = Route([stage_of(tmp_path / "plan", scaling(2), "openvino:cpu")], referral=referral)
    with pytest.raises(BeyondBudget):
        exported(exact_plan(tmp_path / "plan", scaling(2), route), "openvino", samples=[ones(value=5)])
