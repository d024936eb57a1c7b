"""Models on which optimizers are known to go wrong. Each folder's note says how."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from graphfit.engines.ort import reference_session
from graphfit.pipeline import optimize

CASES = Path(__file__).parents[3] / "shared" / "cases" / "rewrites"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="the shared cases are absent")


def optimized(case, folder, verify):
    result = optimize(CASES / case / "model.onnx", verify=verify)
    assert result.report.rolled_back == []
    result.save(folder / "out.onnx")
    return folder / "out.onnx"


def interface(path):
    model = onnx.load(path, load_external_data=False)
    graph = model.graph
    described = model.doc_string, model.model_version, graph.doc_string, graph.name
    return [*graph.input], [*graph.output], {p.key: p.value for p in model.metadata_props}, described


@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("case", sorted(path.name for path in CASES.glob("*")))
def test_outputs_and_interface_survive(case, verify, tmp_path):
    path = optimized(case, tmp_path, verify)
    assert interface(path) == interface(CASES / case / "model.onnx")
    assert path.stat().st_size < (CASES / case / "model.onnx").stat().st_size + 100_000
    session = reference_session(path)
    for expected in (CASES / case).glob("expected_*.npz"):
        feed = dict(np.load(expected.with_name(expected.name.replace("expected", "inputs"))))
        for name, want in np.load(expected).items():
            (got,) = session.run([name], feed)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)


def test_folding_does_not_bloat(tmp_path):
    assert optimized("folding_must_not_bloat", tmp_path, False).stat().st_size < 100_000


def test_quantized_weights_stay_quantized(tmp_path):
    weights = onnx.load(optimized("qdq_weights_stay_quantized", tmp_path, False)).graph.initializer
    assert {w.data_type for w in weights if len(w.dims) == 4} == {onnx.TensorProto.INT8}


@pytest.mark.parametrize("verify", [False, True])
def test_random_draws_stay_random(verify, tmp_path):
    session = reference_session(optimized("random_draws_stay_random", tmp_path, verify))
    feed = dict(np.load(CASES / "random_draws_stay_random" / "inputs_0.npz"))
    assert session.run(["gap"], feed)[0].any()
    for first, second in zip(session.run(None, feed), session.run(None, feed), strict=True):
        assert not np.array_equal(first, second)
