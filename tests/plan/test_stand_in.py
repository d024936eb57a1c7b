"""Each claim is held against ONNX Runtime itself."""

import pickle
import queue

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_array_equal

import graphfit
from tests.models import model_of
from tests.plan.plans import ENGINES, one_stage_plan

MODEL = model_of("g (float[N,2] x, int64[K] at) => (float[K,2] y) { y = Gather(x, at) }")
FEED = {"x": np.arange(6, dtype=np.float32).reshape(3, 2), "at": np.array([2, 0])}


@pytest.fixture(scope="module")
def real():
    return onnxruntime.InferenceSession(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module", params=ENGINES)
def session(request, tmp_path_factory):
    plan = one_stage_plan(tmp_path_factory.mktemp("plan"), MODEL, request.param)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return graphfit.InferenceSession(plan.folder, sess_options=options, providers=["CPUExecutionProvider"])


def test_it_describes_itself_alike(session, real):
    def described(each):
        ports = [(port.name, port.type, port.shape) for port in (*each.get_inputs(), *each.get_outputs())]
        return ports, each.get_providers(), each.get_provider_options()

    assert isinstance(session, onnxruntime.InferenceSession)
    assert described(session) == described(real)
    assert session.get_session_options().intra_op_num_threads == 1
    assert {name for name in dir(real.get_modelmeta()) if name[0] != "_"} == set(
        vars(session.get_modelmeta())
    )


def test_each_way_to_run_gives_the_same(session, real):
    [wanted], answers = real.run(None, FEED), queue.SimpleQueue()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in FEED.items()}
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    [later], *rest = answers.get(timeout=30)
    assert rest == ["mine", ""]
    results = [later, session.run([], FEED)[0], session.run_with_ort_values(None, values)[0].numpy()]
    for result in [*results, session.run(None, values)[0]]:
        assert_array_equal(result, wanted, strict=True)
    with pytest.raises(graphfit.InputError, match="Call run"):
        session.io_binding()


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {"x": FEED["x"]}),
        (None, {**FEED, "extra": FEED["x"]}),
        (None, {**FEED, "x": FEED["x"].astype(float)}),
        (None, {**FEED, "x": FEED["x"].T}),
        (None, {**FEED, "x": FEED["x"][0]}),
        (["nope"], FEED),
    ],
)
def test_a_wrong_call_raises_the_class_that_onnx_runtime_does(session, real, names, feed):
    with pytest.raises(Exception) as theirs:
        real.run(names, feed)
    with pytest.raises(theirs.type) as ours:
        session.run(names, feed)
    assert isinstance(ours.value, graphfit.InputError)
    carried = pickle.loads(pickle.dumps(ours.value))  # As by a process pool.
    assert (type(carried), carried.args) == (ours.type, ours.value.args)


def test_a_failing_kernel_keeps_its_class(tmp_path, real):
    feed = {**FEED, "at": np.array([9])}
    with pytest.raises(Exception) as theirs:
        real.run(None, feed)
    with pytest.raises(theirs.type) as ours:
        graphfit.InferenceSession(one_stage_plan(tmp_path, MODEL)).run(None, feed)
    assert isinstance(ours.value, graphfit.EngineError)
