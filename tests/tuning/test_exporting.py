import runpy

import pytest

import graphfit
from graphfit import InputError
from tests.models import perceptron, samples
from tests.tflite_models import mobile_net


@pytest.mark.parametrize(("format", "budget"), [("openvino", None), ("triton", 0.05)])
def test_the_plan_can_be_exported_and_the_summary_gives_the_cost(tmp_path, format, budget):
    feeds = samples(32, 4, 64)
    plan = graphfit.tune(perceptron(), samples=feeds, max_error=budget, exportable_to=format, time_limit=4)
    result = graphfit.export(plan, tmp_path / "out", format)
    assert result.check.within_budget
    assert any(note.startswith(f"The cost of --exportable-to {format}") for note in plan.summary.notes)


def test_a_tflite_model_stays_on_litert(tmp_path):
    plan = graphfit.tune(mobile_net(batch=-1), exportable_to="tflite", time_limit=2)
    assert graphfit.export(plan, tmp_path / "out", "tflite").target == "litert:cpu"
    run, session = runpy.run_path(str(tmp_path / "out/run.py"))["run"], graphfit.load(plan)
    [port] = session.get_inputs()
    for batch in (1, 3):
        feed = {port.name: samples(1, batch, *port.shape[1:])[0]["x"]}
        assert run(feed)[0] == pytest.approx(session.run(None, feed)[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exportable_to": "tflite"}, "for litert:cpu"),
        ({"exportable_to": "triton", "targets": "openvino:cpu"}, "float32"),
        ({"exportable_to": "coreml"}, "no export format"),
    ],
)
def test_a_format_that_no_target_suits_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        graphfit.tune(perceptron(), **options)
