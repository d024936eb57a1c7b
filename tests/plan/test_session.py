import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import graphfit
from graphfit import EngineError, InputError, MachineWarning
from graphfit.plan.lengths import Lengths
from graphfit.plan.schema import Guard, Referral, Route, Stage
from tests.models import model_of
from tests.plan.plans import ENGINES, exact_plan, factor_of, one_stage_plan, plan_for, scaling, stage_of

each_engine = pytest.mark.parametrize("target", ENGINES)


def ones(rows=1):
    return {"x": np.ones((rows, 2), np.float32)}


def factor(session, feed):
    """Each route scales by another factor, which tells which one ran."""
    return session.run(None, feed)[0].item(0)


@pytest.fixture(scope="module", params=list(itertools.product(ENGINES, repeat=2)), ids="-".join)
def three_stages(request, tmp_path_factory):
    """a = 2x is read later and handed back; b = 3a stays inside; y is b, untouched; z = a + b."""
    folder, (first, last) = tmp_path_factory.mktemp("plan"), request.param
    ending = "(float[N,2] y, float[N,2] z) { y = Identity(b)  z = Add(a, b) }"
    stages = [
        stage_of(folder, scaling(2, "x", "a"), last),
        stage_of(folder, scaling(3, "a", "b"), first),
        stage_of(folder, model_of(f"g (float[N,2] a, float[N,2] b) => {ending}"), last),
    ]
    whole = model_of("g (float[N,2] x) => (float[N,2] z, float[N,2] a, float[N,2] y) {}")
    return graphfit.load(exact_plan(folder, whole, Route(stages)))


def test_later_calls_leave_earlier_arrays_alone(three_stages):
    feeds = [np.full((rows, 2), i, np.float32) for i, rows in enumerate([3, 3, 1, 40, 3, 0, 3])]
    results = [three_stages.run(None, {"x": x}) for x in feeds]
    for i, (x, outputs) in enumerate(zip(feeds, results, strict=True)):
        assert (x == i).all()
        assert_array_equal(outputs, [8 * x, 2 * x, 6 * x])


def test_threads_get_their_own_results(three_stages):
    def is_right(i):
        x = np.full((1 + i % 5, 2), i, np.float32)
        return np.array_equal(three_stages.run(["y", "z"], {"x": x}), [6 * x, 8 * x])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(200)))


@each_engine
def test_any_memory_layout_is_read_right(tmp_path, target):
    session = graphfit.load(one_stage_plan(tmp_path, scaling(2), target))
    base = np.arange(24, dtype=np.float32).reshape(6, 4)
    read_only = np.frombuffer(base.tobytes(), np.float32).reshape(-1, 2)
    views = [
        base[:, ::2],
        base[::-1, :2],
        np.asfortranarray(base[:, :2]),
        np.broadcast_to(base[0, :2], (3, 2)),
    ]
    for x in [read_only, *views, base[:0, :2], [[1, 2]]]:
        (y,) = session.run(None, {"x": x})
        assert_array_equal(y, 2 * np.asarray(x, np.float32), strict=True)
        assert y.flags.writeable


@each_engine
def test_scalars_and_flags(tmp_path, target):
    model = model_of(
        """g (float s, bool[N] flags, int64[N] ids) => (float t, bool[N] flipped, int64[N] same) {
            t = Neg(s)  flipped = Not(flags)  same = Identity(ids)
        }"""
    )
    session = graphfit.load(one_stage_plan(tmp_path, model, target))
    kinds = [np.array(2, np.float32), np.float32(2), np.float32(2), 2.0]
    for s, ids in itertools.product(kinds, [np.int64, np.longlong]):
        t, flipped, same = session.run(
            None, {"s": s, "flags": np.array([True, False]), "ids": np.ones(2, ids)}
        )
        assert_array_equal(t, np.array(-2, np.float32), strict=True)
        assert_array_equal(flipped, np.array([False, True]), strict=True)
        assert_array_equal(same, np.ones(2, np.int64), strict=True)


@each_engine
def test_a_stage_finds_its_outputs_by_name(tmp_path, target):
    model = model_of(
        """g (float[N,2] x) => (float[N,2] p, float[N,2] q, float[N,2] twin, float[N,2] x, float[1] c) {
            p = Neg(x)  q = Add(x, x)  twin = Identity(p)  c = Constant<value = float[1] {7}>()
        }"""
    )
    stage = stage_of(tmp_path, model, target, outputs=["c", "q", "x", "twin", "p"])
    outputs = graphfit.load(exact_plan(tmp_path, model, Route([stage]))).run(None, ones())
    assert [output.item(0) for output in outputs] == [-1, 2, -1, 1, 7]


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {}, "'x' is missing"),
        (None, {**ones(), "extra": 1}, "no input 'extra'"),
        (None, {"x": np.ones((1, 2))}, "is float64"),
        (None, {"x": np.ones((1, 2), ">f4")}, "is >f4"),
        (None, {"x": np.ones((1, 3), np.float32)}, r"shape \[1, 3\]"),
        (None, {"x": [[1, 2], [3]]}, "no float32 array"),
        (None, {"x": [[None, 1]]}, "no float32 array"),
        (None, ones()["x"], "not a dict"),
        (["nope"], ones(), "no output 'nope'"),
        ("y", ones(), "as a list"),
    ],
)
def test_a_wrong_call_is_explained_and_harmless(tmp_path, names, feed, cause):
    session = graphfit.load(one_stage_plan(tmp_path, scaling(2)))
    with pytest.raises(InputError, match=cause):
        session.run(names, feed)
    assert factor(session, ones()) == 2


def test_the_first_guard_that_admits_a_feed_decides(tmp_path):
    fixed = stage_of(tmp_path, scaling(2), "openvino:cpu", shapes={"x": [4, 2]})
    routes = [
        Route([fixed], Guard(shapes={"x": [4, None]})),
        Route([stage_of(tmp_path, scaling(3))], Guard(max_elements=10)),
        Route([stage_of(tmp_path, scaling(4))]),
    ]
    session = graphfit.load(exact_plan(tmp_path, scaling(1), *routes))
    assert [factor(session, ones(rows)) for rows in (4, 5, 6, 4, 1)] == [2, 3, 4, 2, 3]
    with pytest.raises(InputError, match="no route"):
        graphfit.load(exact_plan(tmp_path, scaling(1), *routes[:2])).run(None, ones(6))


def test_feeding_a_default_takes_the_route_that_reads_it(tmp_path):
    model = model_of("g (float[N,2] x, float k) => (float[N,2] y) <float k = {2}> { y = Mul(x, k) }")
    built_in = Route([stage_of(tmp_path, scaling(2), "openvino:cpu")], Guard(unfed=["k"]))
    session = graphfit.load(exact_plan(tmp_path, model, built_in, Route([stage_of(tmp_path, model)])))
    assert [port.name for port in session.get_inputs()] == ["x"]
    assert [port.name for port in session.get_overridable_initializers()] == ["k"]
    assert [factor(session, feed) for feed in (ones(), {**ones(), "k": 5.0}, ones())] == [2, 5, 2]


def test_integers_are_never_cut_down(tmp_path):
    model = model_of("g (int64[N] x) => (int64[N] y) { y = Abs(x) }")
    narrow = Route([stage_of(tmp_path, model, "openvino:cpu")], Guard(int32=["x"]))
    session = graphfit.load(exact_plan(tmp_path, model, narrow, Route([stage_of(tmp_path, model)])))
    for value in (5, -5, 2**31, -(2**31) - 1, 2**40 + 1, 5):
        assert factor(session, {"x": np.array([value])}) == abs(value)
    for wrong in ([1.5], [2**70]):
        with pytest.raises(InputError, match="no int64 array"):
            session.run(None, {"x": wrong})


@each_engine
def test_queries_are_padded_to_a_compiled_length(tmp_path, target):
    model = model_of(
        """g (float[N,L] x, float[N,L] mask) => (float[N,L] y, int64[2] seen) {
            y = Mul(x, mask)  seen = Shape(x)
        }"""
    )
    stage = stage_of(tmp_path, model, target, lengths=Lengths("mask", [8, 4], ["y"]))
    session = graphfit.load(exact_plan(tmp_path, model, Route([stage])))
    for shape, length in {(1, 3): 4, (1, 4): 4, (1, 5): 8, (1, 9): 9, (2, 3): 3}.items():
        x = np.random.default_rng(0).random(shape, np.float32)
        y, seen = session.run(None, {"x": x, "mask": np.ones_like(x)})
        assert_array_equal(y, x)
        assert seen[1] == length


def test_a_short_row_is_referred(tmp_path):
    referral = Referral("y", 1.0, [stage_of(tmp_path, scaling(3), "openvino:cpu")])
    route = Route([stage_of(tmp_path, scaling(2))], referral=referral)
    session = graphfit.load(exact_plan(tmp_path, scaling(1), route))
    x = np.array([[1, 1], [0.1, 0.1]], np.float32)
    assert_allclose(session.run(None, {"x": x})[0], 3 * x)
    assert factor(session, ones()) == 2


def test_a_described_target_runs_on_its_stand_in(tmp_path):
    stage = stage_of(tmp_path, scaling(2), "example-npu", simulated_on="ort:cpu")
    assert factor(graphfit.load(exact_plan(tmp_path, scaling(1), Route([stage]))), ones()) == 2


def test_an_unknown_host_step_asks_for_an_upgrade(tmp_path):
    plan = exact_plan(tmp_path, scaling(1), Route([Stage("host", ["x"], ["y"], step="later")]))
    with pytest.raises(EngineError, match=r"'later'.*Upgrade"):
        graphfit.load(plan)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "vax"}, "tuned on vax"),
        ({"features": ["telepathy"]}, "telepathy"),
        ({"engines": {"ort": "0.1"}}, "ort 0.1"),
    ],
)
def test_another_machine_falls_back_aloud(tmp_path, changes, cause):
    plan = plan_for(tmp_path, 2, **changes)
    with pytest.warns(MachineWarning, match=cause):
        assert factor_of(plan) == 3
    with pytest.raises(EngineError, match=f"{cause}.*--accept"):
        graphfit.load(plan, strict=True)
    with pytest.raises(EngineError, match="no exact fall-back"):
        graphfit.load(plan_for(tmp_path, 2, fallback=None, **changes))


@pytest.mark.filterwarnings("error")
def test_a_capped_instruction_set_is_another_machine(tmp_path, monkeypatch):
    plan = plan_for(tmp_path, 2)
    assert factor(graphfit.load(plan), ones()) == 2
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")
    with pytest.warns(MachineWarning, match="ONEDNN_MAX_CPU_ISA"):
        assert factor(graphfit.load(plan), ones()) == 3


@pytest.mark.parametrize(("target", "package"), [("ort:cpu", "onnxruntime"), ("openvino:cpu", "openvino")])
def test_running_imports_only_what_the_plan_needs(tmp_path, target, package):
    one_stage_plan(tmp_path, scaling(2), target)
    script = f"""
import sys, numpy, msgspec, graphfit.engines, {package}
before = set(sys.modules)
graphfit.load(sys.argv[1]).run(None, {{"x": [[1, 2]]}})
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    added = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert set(added) <= {"graphfit", "numpy", "msgspec", package}


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_child_runs_the_session_and_exits(tmp_path):
    options = {"NUM_STREAMS": "2"}  # Then OpenVINO computes on threads of its own only.
    stages = [
        stage_of(tmp_path, scaling(2, "x", "a"), threads=2),
        stage_of(tmp_path, scaling(3, "a", "y"), "openvino:cpu", threads=2, options=options),
    ]
    exact_plan(tmp_path, scaling(1), Route(stages))
    script = """
import os, signal, sys, graphfit
sessions, feed = [graphfit.load(sys.argv[1]) for _ in range(2)], {"x": [[1, 1]]}
for drop in (False, True, True):
    sessions[0].run(None, feed)
    if drop:
        sessions.pop()
    if os.fork() == 0:
        signal.alarm(60)
        print(*(each.run(None, feed)[0].item(0) for each in [*sessions, graphfit.load(sys.argv[1])]))
        sys.exit()
    assert os.wait()[1] == 0
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["6.0"] * 6
