import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from tests.models import model_of, weights


def layers_of(node, shape, **constants):
    sizes = ",".join(map(str, shape))
    model = read_model(model_of(f"g (float[{sizes}] x) => (float[] y) {{ {node} }}", **constants))
    dialect_of(model).infer_shapes(model)
    return model, dialect_of(model).layers(model)


@pytest.mark.parametrize(
    ("node", "shape", "kernel", "outputs"),
    [
        ("y = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(x, w, b)", (2, 4, 7, 6), (6, 4, 3, 2), 6),
        ("y = Conv<group = 2, dilations = [2, 1]>(x, w, b)", (1, 4, 8, 5), (6, 2, 3, 3), 6),
        ('y = Conv<auto_pad = "SAME_UPPER">(x, w, b)', (1, 4, 9), (6, 4, 3), 6),
        ("y = Gemm<transB = 1, alpha = 2.0, beta = 0.5>(x, w, b)", (3, 4), (6, 4), 6),
        ("p = MatMul(x, w) y = Add(b, p)", (2, 3, 4), (4, 6), 6),
    ],
)
def test_weights_times_patches_give_the_engines_outputs(node, shape, kernel, outputs):
    model, [layer] = layers_of(node, shape, w=weights(*kernel), b=weights(outputs))
    x = weights(*shape, seed=1)
    [y] = dialect_of(model).runner(model)({"x": x})
    groups, per_group = layer.weights.shape[:2]
    patches = layer.patches(x, 10_000, np.random.default_rng(0))
    products = np.einsum(
        "pgi,goi->pgo",
        patches.reshape(len(patches), groups, -1),
        layer.weights.reshape(groups, per_group, -1),
    )
    expected = np.moveaxis(y, layer.channel_axis, -1).reshape(-1, outputs)
    computed = products.reshape(-1, outputs) + layer.bias
    np.testing.assert_allclose(np.sort(computed, axis=0), np.sort(expected, axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("node", "constants"),
    [
        ("y = Gemm<transA = 1>(x, w)", {"w": weights(4, 6)}),
        ("y = Gemm(x, w, c)", {"w": weights(4, 6), "c": weights(4, 6)}),
        ("y = MatMul(x, x)", {}),
        ("y = MatMul(x, w)", {"w": weights(2, 4, 6)}),
        ("y = MatMul(x, w)", {"w": np.full((4, 6), np.inf, np.float32)}),
    ],
)
def test_products_that_are_no_plain_layer_are_left_out(node, constants):
    assert layers_of(node, (4, 4), **constants)[1] == []
