"""Which candidate wins depends on the machine, so these check only what every winner must keep."""

import logging
from pathlib import Path

import numpy as np
import pytest

import graphfit
from graphfit.engines.ort import reference_session
from graphfit.measure.error import cosine
from graphfit.targets.ort import OrtCpu
from graphfit.tuning.search import Search
from tests.models import convnet, error_against, model_of, perceptron, samples, weights

CASES = Path(__file__).parents[3] / "shared" / "cases" / "rewrites"


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    """These tests are about results, so the timings may be as short, and as noisy, as can be."""
    monkeypatch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)


def test_without_a_budget_nothing_lossy_happens_and_sizes_stay_free(tmp_path):
    plan = graphfit.tune(convnet(), samples=samples(4, 1, 3, 16, 16))
    plan.save(tmp_path / "plan")
    [variant] = plan.manifest.variants
    assert variant.exact
    assert {stage.precision for route in variant.routes for stage in route.stages} == {"float32"}
    assert not any("int8" in attempt.name or "bfloat16" in attempt.name for attempt in plan.summary.attempts)
    feeds = samples(2, 1, 3, 16, 16, seed=1) + samples(2, 3, 3, 9, 20)
    assert error_against(convnet(), graphfit.load(tmp_path / "plan"), feeds) < 1e-4


def test_a_budget_holds_on_fresh_samples_and_another_reuses_the_groundwork(caplog):
    model, feeds = convnet(32), samples(64, 1, 3, 32, 32)
    fresh = samples(48, 1, 3, 32, 32, seed=1)
    caplog.set_level(logging.INFO, "graphfit")
    loose = graphfit.tune(model, samples=iter(feeds), max_error=0.05)
    assert "Calibrated" in caplog.text
    assert any("int8" in attempt.name for attempt in loose.summary.attempts)
    assert error_against(model, graphfit.load(loose), fresh) <= 0.05
    assert loose.manifest.variants[-1].exact

    caplog.clear()
    tight = graphfit.tune(model, samples=feeds, max_error=0.001)
    assert "Calibrated" not in caplog.text
    assert error_against(model, graphfit.load(tight), fresh) <= 0.001


def test_a_size_limit_forces_int8_and_drops_the_fallback(tmp_path):
    model = perceptron(256)
    plan = graphfit.tune(model, samples=samples(64, 8, 256), max_error=0.1, max_size=0.5, targets="ORT:CPU")
    plan.save(tmp_path / "plan")
    assert sum(path.stat().st_size for path in (tmp_path / "plan").iterdir()) <= 0.5e6 < model.ByteSize()
    assert plan.summary.int8_share > 0.9
    assert len(plan.manifest.variants) == 1
    assert error_against(model, graphfit.load(plan), samples(48, 8, 256, seed=1)) <= 0.1


def test_a_size_that_nothing_meets_is_refused_with_the_smallest():
    with pytest.raises(graphfit.InputError, match=r"No plan fits into 0.01 MB.*--max-error"):
        graphfit.tune(perceptron(), max_size=0.01, targets="ort:cpu")


def test_an_output_without_a_budget_of_its_own_stays_exact():
    model = model_of(
        """g (float[N,128] x) => (float[N,128] y, float[N,128] z) {
            y = MatMul(x, v)  t = Tanh(x)  z = MatMul(t, w)
        }""",
        v=weights(128, 128),
        w=weights(128, 128, seed=1),
    )
    plan = graphfit.tune(
        model, samples=samples(32, 16, 128), max_error={"y": 0.1}, max_size=0.14, targets="ort:cpu"
    )
    [feed] = samples(1, 16, 128, seed=1)
    (y, z), (got_y, got_z) = (
        reference_session(model.SerializeToString()).run(None, feed),
        graphfit.load(plan).run(None, feed),
    )
    assert 1e-4 < np.linalg.norm(got_y - y) / np.linalg.norm(y) < 0.1
    np.testing.assert_allclose(got_z, z, atol=1e-5)


def test_a_cosine_budget_with_normalized_outputs_for_throughput():
    model, fresh = perceptron(), samples(1, 64, 64, seed=1)[0]
    plan = graphfit.tune(
        model, samples=samples(32, 8, 64), min_cosine=0.999, normalize=True, objective="throughput"
    )
    [embedding], [y] = (
        graphfit.load(plan).run(["embedding"], fresh),
        reference_session(model.SerializeToString()).run(None, fresh),
    )
    np.testing.assert_allclose(np.linalg.norm(embedding, axis=1), 1, atol=0.01)
    assert np.sqrt(np.square(cosine(y, embedding)).mean()) <= 0.001


def test_a_function_is_a_metric():
    def first_column(original, candidate):
        return float(np.abs(original - candidate)[:, 0].max())

    plan = graphfit.tune(
        perceptron(), samples=samples(32, 8, 64), max_error=1e-3, metric=first_column, targets="ort:cpu"
    )
    assert plan.manifest.budget.metric == "custom"
    assert plan.summary.verdict.error <= 1e-3


def test_defaults_can_still_be_overridden():
    model = model_of(
        "g (float[N,8] x, float[8] gain) => (float[N,8] y) { p = MatMul(x, w)  y = Mul(p, gain) }",
        w=weights(8, 8),
        gain=weights(8),
    )
    feeds = [*samples(1, 2, 8), {**samples(1, 2, 8)[0], "gain": weights(8, seed=1)}]
    assert error_against(model, graphfit.load(graphfit.tune(model)), feeds) < 1e-4


def test_integers_beyond_32_bits_survive_a_plan_on_openvino():
    model = model_of("g (int64[N] x) => (int64[N] y) <int64 one = {1}> { y = Add(x, one) }")
    session = graphfit.load(graphfit.tune(model, targets="openvino:cpu"))
    assert session.run(None, {"x": np.array([2**40, -3])})[0].tolist() == [2**40 + 1, -2]


def test_an_interrupt_gives_the_best_verified_plan(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "_mix", interrupt)
    plan = graphfit.tune(perceptron(), samples=samples(16, 2, 64), max_error=0.05, cache=False)
    assert "interrupted" in " ".join(plan.summary.notes)
    assert error_against(perceptron(), graphfit.load(plan), samples(48, 2, 64, seed=1)) <= 0.05


def test_the_shortest_time_limit_still_gives_a_plan_and_says_that_nothing_beat_the_engine():
    plan = graphfit.tune(perceptron(), time_limit=0.001)
    notes = " ".join(plan.summary.notes)
    assert "time limit" in notes
    assert "Nothing beat the best single engine" in notes
    assert error_against(perceptron(), graphfit.load(plan), samples(1, 3, 64)) < 1e-4


def test_a_target_that_fails_costs_only_its_candidates():
    class Misconfigured(OrtCpu):
        name = "openvino:no-such-device"

    plan = graphfit.tune(perceptron(), targets=[Misconfigured(), "ort:cpu"], cache=False)
    assert plan.summary.baselines[0].failure
    assert [part.target for part in plan.summary.parts] == ["ort:cpu"]
    assert error_against(perceptron(), graphfit.load(plan), samples(1, 3, 64)) < 1e-4


@pytest.mark.skipif(not CASES.exists(), reason="the shared cases are absent")
@pytest.mark.parametrize(
    "case", ["outputs_that_alias", "if_reads_outer_values", "local_functions_with_attributes"]
)
def test_awkward_graphs_keep_their_outputs(case):
    feeds = [dict(np.load(path)) for path in sorted((CASES / case).glob("inputs_*.npz"))]
    session = graphfit.load(graphfit.tune(CASES / case / "model.onnx", samples=feeds))
    for index, feed in enumerate(feeds):
        expected = np.load(CASES / case / f"expected_{index}.npz")
        for port, output in zip(session.get_outputs(), session.run(None, feed), strict=True):
            np.testing.assert_allclose(output, expected[port.name], rtol=1e-4, atol=1e-5)
