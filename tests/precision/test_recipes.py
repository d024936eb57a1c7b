import numpy as np
import pytest

from graphfit.engines.contract import Settings, engine
from graphfit.formats import dialect_of, read_model, write_model
from graphfit.graph.layers import sites_of
from graphfit.measure.clock import Clock
from graphfit.measure.error import output_error
from graphfit.precision.recipes import Needs, make_recipes, write_bfloat16
from graphfit.targets.registry import default_registry
from tests.models import convnet, model_of, perceptron, samples, weights


def studied(source, feeds, **needs):
    model = read_model(source)
    for position, node in enumerate(model.graph):
        node.name = f"n{position}"
    dialect = dialect_of(model)
    dialect.infer_shapes(model)
    sites = sites_of(dialect.layers(model))
    wanted = Needs(7, (32, 128), output_grids=False, **needs)
    recipes = make_recipes(
        model,
        sites,
        feeds[:32],
        feeds[32:36],
        wanted,
        lambda _, a, b: output_error(a[0], b[0]),
        0,
        Clock(600),
    )
    return model, list(zip(sites, recipes, strict=True))


@pytest.mark.parametrize("name", ["ort:cpu", "openvino:cpu"])
@pytest.mark.parametrize("group", [32, 128])
def test_both_engines_run_weights_with_a_scale_for_each_group(tmp_path, name, group):
    target, matrix = default_registry().find(name), weights(512, 64)
    if group not in target.dynamic_groups:
        pytest.skip("the target has no dynamic int8 here")
    matrix[np.arange(64), np.arange(64)] *= 60
    source, feeds = (
        model_of("g (float[N,512] x) => (float[N,64] y) { y = MatMul(x, w) }", w=matrix),
        samples(37, 64, 512),
    )
    errors = []
    for grouped in (False, True):
        model, [(site, recipes)] = studied(source, feeds, grouped_scales=grouped)
        dialect_of(model).quantize(model, recipes.layers(site, group), target.int8_style())
        write_model(model, path := tmp_path / f"{grouped}.onnx")
        settings = Settings("cpu", "float32", 1, target.dynamic_options(group))
        [y] = engine(name.partition(":")[0]).compile_model(path, ["y"], settings).caller()(feeds[36])
        errors.append(output_error(feeds[36]["x"] @ matrix, y))
    assert errors[1] < min(0.8 * errors[0], 0.05)


@pytest.mark.parametrize(("source", "shape"), [(convnet(), (1, 3, 16, 16)), (perceptron(), (8, 64))])
def test_fitted_bfloat16_weights_fit_that_type_and_keep_the_outputs(source, shape):
    feeds = samples(37, *shape)
    model, recipes = studied(source, feeds, bfloat16=True)
    dialect = dialect_of(model)
    [expected] = dialect.runner(model)(feeds[36])
    write_bfloat16(model, recipes)
    dialect.infer_shapes(model)
    layers = dialect.layers(model)
    assert len(layers) == len(recipes)
    assert not any((layer.weights.view(np.uint32) & 0xFFFF).any() for layer in layers)
    assert 0 < output_error(expected, dialect.runner(model)(feeds[36])[0]) < 0.005


def off_centre(last_line="y = Conv(r, v, c)", taps=1):
    """A hidden tensor of about 50 give or take 1, whose mean the last bias cancels."""
    v = weights(32, 32, taps, taps)
    return model_of(
        f"g (float[1,32,8,8] x) => (float[1,32,8,8] y) {{ h = Conv(x, w, b)  r = Relu(h)  {last_line} }}",
        w=weights(32, 32, 1, 1),
        b=np.full(32, 50, np.float32),
        v=v,
        c=-50 * v.sum(axis=(1, 2, 3)),
    )


def test_centring_cuts_the_error_of_bfloat16(tmp_path):
    if "bfloat16" not in default_registry().find("openvino:cpu").precisions():
        pytest.skip("this CPU has no bfloat16")
    feeds = samples(37, 1, 32, 8, 8)
    model, recipes = studied(off_centre(), feeds, bfloat16=True)
    [expected] = dialect_of(model).runner(model)(feeds[36])
    write_model(model, tmp_path / "plain.onnx")
    write_bfloat16(model, recipes)
    write_model(model, tmp_path / "fitted.onnx")
    settings = Settings("cpu", "bfloat16", 1, {})
    plain, fitted = (
        output_error(expected, engine("openvino").compile_model(path, ["y"], settings).caller()(feeds[36])[0])
        for path in (tmp_path / "plain.onnx", tmp_path / "fitted.onnx")
    )
    assert fitted < plain / 4


@pytest.mark.parametrize(
    ("source", "is_centred"),
    [
        (off_centre(), True),
        (off_centre("y = Conv<pads=[1,1,1,1]>(r, v, c)", taps=3), False),
        (off_centre("z = Conv(r, v, c)  y = Add(z, r)"), False),
    ],
)
def test_only_a_tensor_that_unpadded_layers_alone_read_is_centred(source, is_centred):
    feeds = samples(37, 1, 32, 8, 8)
    model, recipes = studied(source, feeds, bfloat16=True)
    assert [each.centre is not None for _, each in recipes] == [False, is_centred]
    [expected] = dialect_of(model).runner(model)(feeds[36])
    write_bfloat16(model, recipes)
    assert output_error(expected, dialect_of(model).runner(model)(feeds[36])[0]) < 0.1
