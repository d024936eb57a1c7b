"""Plans with stages on torch, by hand and from `tune`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import graphfit
from graphfit.errors import DeviceError
from graphfit.plan.executor import compile_stage, stage_callers
from graphfit.plan.schema import Route, Variant
from tests.engines.torch.devices import needs_cuda, on_each_device, torch
from tests.models import error_against, model_of
from tests.plan.plans import exact_plan, scaling, stage_of, write_plan

X = {"x": np.ones((3, 2), np.float32)}


@on_each_device
def test_values_stay_on_the_device_only_between_its_own_stages(tmp_path, device):
    names, targets = "xabcy", [f"torch:{device}", f"torch:{device}", "ort:cpu", f"torch:{device}"]
    stages = [stage_of(tmp_path, scaling(2, *names[i : i + 2]), target) for i, target in enumerate(targets)]
    first, second, *_ = stage_callers(
        stages, [compile_stage(each, tmp_path, 1, True) for each in stages], ["y"]
    )
    [a] = first(X)
    assert a.device.type == device and isinstance(second({"a": a})[0], np.ndarray)
    session = graphfit.load(exact_plan(tmp_path, scaling(1), Route(stages)))
    assert [session.run(None, {"x": X["x"] * k})[0][0, 0] for k in (1, 2)] == [16, 32]


@on_each_device
def test_a_stage_may_run_op_by_op_while_other_threads_record(tmp_path, device):
    first = stage_of(tmp_path, scaling(2, "x", "a"), f"torch:{device}", options={"cuda_graph": "off"})
    second = stage_of(tmp_path, scaling(3, "a", "y"), f"torch:{device}")
    session = graphfit.load(exact_plan(tmp_path, scaling(1), Route([first, second])))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: session.run(None, {"x": np.ones((n, 2), np.float32)}), range(1, 41))
        assert [y.sum() for [y] in results] == [12 * n for n in range(1, 41)]


@needs_cuda
def test_cuda_out_of_memory_is_a_clear_error_or_one_call_on_the_cpu(tmp_path):
    model = model_of(
        "g (float[N,1] x) => (float[1,1] y) { t = Transpose(x)  square = Add(x, t)  y = ReduceMax(square) }"
    )
    variants = [
        Variant([Route([stage_of(tmp_path, model, each)])], exact=True) for each in ("torch:cuda", "ort:cpu")
    ]
    plan, small, large = (
        write_plan(tmp_path, model, *variants),
        *({"x": np.ones((n, 1), np.float32)} for n in (4, 16384)),
    )
    strict, lenient = graphfit.load(plan), graphfit.load(plan, cpu_fallback=True)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2**28) / torch.cuda.mem_get_info()[1]
    )
    try:
        with pytest.raises(DeviceError, match="torch:cuda is out of memory"):
            strict.run(None, large)
        with pytest.warns(graphfit.MachineWarning, match="out of memory"):
            assert lenient.run(None, large)[0] == 2
        assert strict.run(None, small)[0] == lenient.run(None, small)[0] == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_each_device
def test_a_detector_runs_in_stages_around_the_op_that_torch_declines(device):
    from benchmarks.gpu.models import detector

    # On the CPU, the other engine gets only what torch declines. Against a GPU it competes for all.
    network = detector(64, width=4) if device == "cpu" else detector(640)
    model = network.exported(network.module())
    plan = graphfit.tune(model, samples=network.feeds(4, 0), targets=f"torch:{device}", time_limit=25)
    session = graphfit.load(plan)
    assert [stage.target for stage in session.variant.routes[0].stages][:2] == [f"torch:{device}", "ort:cpu"]
    assert error_against(model, session, network.feeds(3, 1)) < 1e-4
    if device == "cuda":
        assert session.variant.machines[0].devices == {"torch:cuda": torch.cuda.get_device_name()}
        assert {stage.target for stage in plan.manifest.variants[-1].routes[0].stages} == {"ort:cpu"}
