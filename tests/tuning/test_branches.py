import pytest

import graphfit
from graphfit.formats import read_model
from graphfit.pipeline.toggles import resolve_toggles
from graphfit.placement.alternatives import Alternative
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.targets.openvino import OpenVinoCpu
from graphfit.targets.ort import OrtCpu
from graphfit.tuning.branches import side_by_side
from graphfit.tuning.candidate import Candidate, Trial
from tests.models import error_against, model_of, perceptron, samples, weights
from tests.plan.plans import exact_plan

# The towers' nodes alternate, as no run of the graph could hold one of them alone.
TOWERS = model_of(
    """g (float[N,64] x) => (float[N,64] y) {
        t = Tanh(x)  a = MatMul(t, u)  b = MatMul(t, v)  c = Relu(a)  d = Relu(b)
        e = MatMul(c, v)  f = MatMul(d, u)  y = Mul(e, f)
    }""",
    u=weights(64, 64),
    v=weights(64, 64, seed=1),
)


class SecondDevice(OpenVinoCpu):
    device = "gpu"

    def precisions(self):
        return ("float32",)


def candidates(model, folder, second):
    layout = Layout("optimized", read_model(model), [second, OrtCpu()], {"x": [4, 64]})
    builder = Builder(layout, folder, resolve_toggles())
    wholes = [
        Candidate(builder, layout.spread(Alternative(name, "float32")), Settings(1))
        for name in layout.targets
    ]
    trials = [Trial(whole, seconds) for seconds, whole in enumerate(wholes, 1)]
    return side_by_side(wholes[0], trials, {"x": [4, 64]}, folder, resolve_toggles())


def test_either_tower_may_run_beside_the_other(tmp_path):
    routes = [each.route() for each in candidates(TOWERS, tmp_path, SecondDevice())]
    assert [[stage.engine for stage in route.stages].index("ort") for route in routes] == [1, 2]
    for route in routes:
        first, second = route.stages[1:3]
        assert route.overlap and first.inputs == second.inputs
        assert (
            error_against(TOWERS, graphfit.load(exact_plan(tmp_path, TOWERS, route)), samples(2, 4, 64))
            < 1e-5
        )


def test_a_branch_that_the_fastest_device_refuses_counts_as_work(tmp_path):
    model = model_of(
        """g (float[N,64] x) => (float[N,64] y) <int64[3] squares = {-1, 8, 8}> {
            a = MatMul(x, u)  b = MatMul(a, u)  c = Reshape(x, squares)  d = Det(c)  e = Flatten(d)
            y = Mul(b, e)
        }""",
        u=weights(64, 64),
    )
    route = candidates(model, tmp_path, SecondDevice())[-1].route()
    assert route.overlap and [stage.engine for stage in route.stages] == ["openvino", "ort", "openvino"]


@pytest.mark.parametrize(("model", "second"), [(perceptron(), SecondDevice()), (TOWERS, OpenVinoCpu())])
def test_a_chain_or_a_single_device_gives_no_candidate(tmp_path, model, second):
    assert candidates(model, tmp_path, second) == []
