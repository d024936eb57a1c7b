import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from graphfit.graph.layers import sites_of
from graphfit.graph.quantized import Grid
from graphfit.measure.error import output_error
from graphfit.precision.sensitivity import Probe
from tests.models import model_of, samples, weights


@pytest.mark.parametrize("depth", [1, 3, 20])
def test_further_samples_correct_the_first_layers_share(depth):
    """The first layer rounds faint inputs coarsely. After the norm, all samples look alike."""
    layers = " ".join(f"h{k + 1} = MatMul(h{k}, w)" for k in range(depth - 1))
    text = f"""g (float[64,32] x) => (float[64,32] y) {{
        m = MatMul(x, w)  h0 = LayerNormalization(m, ones)  {layers}  y = Identity(h{depth - 1}) }}"""
    rotation = np.linalg.qr(weights(32, 32))[0]
    model = read_model(model_of(text, w=rotation, ones=np.ones(32, np.float32)))
    for position, node in enumerate(model.graph):
        node.name = f"n{position}"
    dialect_of(model).infer_shapes(model)
    sites = sites_of(dialect_of(model).layers(model))
    probe = Probe(model, sites, lambda _, a, b: output_error(a[0], b[0]))
    grids = [Grid(np.full(32, 0.02, np.float32), np.zeros(32, np.float32), signed=True)] * depth
    usual = 0.02**2 / 12
    faint = [{"x": feed["x"] / 10} for feed in samples(3, 64, 32)]
    revised = probe._revised(np.full((1, depth), usual), grids, faint, [])
    assert revised[0] == pytest.approx((1 + 3 * 100) / 4 * usual, rel=0.2)
    assert revised[1:] == pytest.approx(usual, rel=0.2)
    with_hard = probe._revised(np.full((1, depth), usual), grids, [], faint)
    assert with_hard.sum() == pytest.approx(depth * usual)
    assert with_hard[0] / with_hard.sum() == pytest.approx((1 / depth + 100 / (99 + depth)) / 2, rel=0.1)
