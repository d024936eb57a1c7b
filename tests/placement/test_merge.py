from types import SimpleNamespace

import numpy as np
import pytest

from graphfit.measure.clock import Clock
from graphfit.measure.error import output_error
from graphfit.placement.alternatives import Alternative, Placement
from graphfit.placement.merge import Settings
from graphfit.plan.executor import compile_stage, route_call
from graphfit.precision.recipes import STATIC, Needs, make_recipes
from graphfit.rewrite import rule
from graphfit.targets.ort import OrtCpu
from graphfit.targets.phases import Phase
from tests.models import convnet, error_against, model_of, perceptron, samples, weights

ORT, OPENVINO = Alternative("ort:cpu", "float32"), Alternative("openvino:cpu", "float32")


def session_of(route, folder, outputs=("y",)):
    compiled = [compile_stage(stage, folder, 1, True) for stage in route.stages]
    call = route_call(route, compiled, ["x"], list(outputs))
    return SimpleNamespace(run=lambda _, feed: call(feed))


def in_turns(layout):
    return Placement(tuple((ORT, OPENVINO)[piece % 2] for piece in range(len(layout.pieces))))


def with_recipes(builder, feeds):
    bits = min(target.int8_style().weight_bits for target in builder.layout.targets.values())
    builder.recipes = make_recipes(
        builder.layout.model,
        builder.layout.sites,
        feeds[:32],
        feeds[32:36],
        Needs(bits, (32,), output_grids=True),
        lambda feed, want, got: output_error(want[0], got[0]),
        0,
        Clock(600),
    )


def test_pieces_on_engines_in_turn_give_the_models_outputs_at_any_size(builder_of, tmp_path):
    builder = builder_of(convnet(), x=[1, 3, 16, 16])
    route = builder.route(in_turns(builder.layout), Settings(1))
    assert len(route.stages) > 2
    feeds = samples(1, 1, 3, 16, 16) + samples(1, 3, 3, 10, 22)
    assert error_against(convnet(), session_of(route, tmp_path), feeds) < 1e-5


def test_neighbours_that_run_alike_merge_and_engines_share_a_file(builder_of):
    builder = builder_of(convnet(), x=[1, 3, 16, 16])
    [first], [second] = (
        builder.route(builder.layout.spread(each), Settings(1)).stages for each in (ORT, OPENVINO)
    )
    assert (first.target, second.target) == ("ort:cpu", "openvino:cpu")
    assert first.file == second.file


def test_a_branch_reads_a_value_from_an_earlier_stage(builder_of, tmp_path):
    model = model_of(
        """g (float[N,8] x) => (float[N,8] y, float[N,8] early) <float zero = {0}> {
            early = MatMul(x, w)  a = Tanh(early)  b = MatMul(a, w)  c = Tanh(b)  d = MatMul(c, w)
            total = ReduceSum<keepdims = 0>(d)  positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[N,8] p) { p = Add(a, d) },
                else_branch = e () => (float[N,8] q) { q = Sub(x, d) }>
        }""",
        w=weights(8, 8),
    )
    builder = builder_of(model, x=[4, 8])
    route = builder.route(builder.layout.everywhere(ORT), Settings(1), merge=False)
    assert len(route.stages) > 2
    assert error_against(model, session_of(route, tmp_path, ["y", "early"]), samples(8, 4, 8)) < 1e-5


def test_an_op_that_one_engine_refuses_is_cut_out_with_its_reason(builder_of, tmp_path):
    model = model_of(
        """g (float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, w)  wide = Cast<to = 11>(a)  b = Abs(wide)  c = Cast<to = 1>(b)  y = MatMul(c, w)
        }""",
        w=weights(64, 64),
    )
    builder = builder_of(model, x=[4, 64])
    route = builder.route(builder.layout.spread(OPENVINO), Settings(1))
    assert [stage.target for stage in route.stages] == ["openvino:cpu", "ort:cpu", "openvino:cpu"]
    assert "double" in builder.layout.refusals[2]["openvino:cpu"]
    assert error_against(model, session_of(route, tmp_path), samples(2, 4, 64)) < 1e-5


def test_fixed_sizes_reach_the_inner_stages(builder_of, tmp_path):
    builder = builder_of(convnet(), x=[1, 3, 16, 16])
    route = builder.route(in_turns(builder.layout), Settings(1, shapes=(("x", (1, 3, 16, 16)),)))
    assert route.guard.shapes == {"x": [1, 3, 16, 16]}
    assert [1, 16, 16, 16] in route.stages[1].shapes.values()
    assert error_against(convnet(), session_of(route, tmp_path), samples(1, 1, 3, 16, 16)) < 1e-5


@pytest.mark.parametrize("target", ["ort:cpu", "openvino:cpu"])
@pytest.mark.parametrize(
    ("model", "shape", "recipe"),
    [(convnet(), (1, 3, 16, 16), STATIC), (perceptron(), (8, 64), STATIC), (perceptron(), (8, 64), 32)],
    ids=["convolutions", "static", "dynamic"],
)
def test_every_layer_in_int8_has_about_the_expected_error(builder_of, tmp_path, target, model, shape, recipe):
    builder, feeds = builder_of(model, x=shape), samples(48, *shape)
    if recipe not in (STATIC, *builder.layout.targets[target].dynamic_groups):
        pytest.skip("the target has no dynamic int8 here")
    with_recipes(builder, feeds)
    sites = tuple((site, recipe) for site in range(len(builder.layout.sites)))
    placement = Placement(builder.layout.everywhere(Alternative(target, "float32", recipe)).pieces, sites)
    route = builder.route(placement, Settings(1))
    error = error_against(model, session_of(route, tmp_path), feeds[36:])
    expected = np.sqrt(sum(each.squared_error[recipe] for each in builder.recipes))
    assert expected / 5 < error < min(5 * expected, 0.06)
    assert (tmp_path / route.stages[0].file).stat().st_size < 0.75 * model.ByteSize()


def test_a_targets_later_hooks_see_only_its_own_stages(builder_of):
    seen = []

    def spy(phase):
        return rule(root="Tanh")(lambda node, rw: seen.append(phase))

    class Hooked(OrtCpu):
        def hooks(self):
            return {phase: [spy(phase)] for phase in (Phase.BUILD, Phase.PIECE, Phase.MERGED)}

    builder = builder_of(perceptron(), [Hooked()], x=[8, 64])
    builder.route(builder.layout.everywhere(OPENVINO), Settings(1))
    assert not seen
    builder.route(builder.layout.everywhere(ORT), Settings(1))
    assert list(dict.fromkeys(seen)) == [Phase.PIECE, Phase.MERGED, Phase.BUILD]


@pytest.mark.parametrize("pin_to_host", [True, False])
def test_shape_arithmetic_is_pinned_to_the_host(builder_of, pin_to_host):
    class Accelerator(OrtCpu):
        name, device = "ort:npu", "npu"

    model = model_of(
        """g (float[N,4] x) => (float[] y) <int64[2] factors = {2, 1}> {
            sizes = Shape(x)  doubled = Mul(sizes, factors)  a = Relu(x)  b = Concat<axis = 0>(a, x)
            y = Reshape(b, doubled)
        }"""
    )
    layout = builder_of(model, [OrtCpu(), Accelerator()], pin_to_host, x=[2, 4]).layout
    refused = [node.op_type for node, reasons in zip(layout.nodes, layout.refusals, strict=True) if reasons]
    assert refused == (["Shape", "Mul"] if pin_to_host else [])


def test_no_cut_hands_over_integers_that_may_need_64_bits(builder_of):
    model = model_of(
        """g (int64[N,64] x) => (float[N,64] y) <int64 big = {1000003}> {
            hashed = Mul(x, big)  shifted = Add(hashed, big)  a = Cast<to = 1>(shifted)  y = MatMul(a, w)
        }""",
        w=weights(64, 64),
    )
    layout = builder_of(model, x=[4, 64]).layout
    assert layout.cuts == [0, 3, 4]
    assert layout.spread(OPENVINO).pieces == (ORT, OPENVINO)
