import numpy as np
import onnx
import pytest

from graphfit.errors import InputError
from graphfit.formats import dialect_of
from graphfit.rewrite.testing import parse
from graphfit.tuning.embedding import add_pooling
from graphfit.tuning.rows import proof_of
from tests.graph.encoders import MEAN, encoder, padded


def run(model, feed):
    onnx.checker.check_model(dialect_of(model).serialize(model), full_check=True)
    return dialect_of(model).runner(model)(feed)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("pool", ["mean", "cls"])
def test_pooling_finds_the_mask_and_keeps_other_outputs(pool, normalize):
    model, feed = encoder(output="float[B,L,4] y, float[B,L,4] x"), padded([5, 2])
    tokens, other = run(model, feed)
    add_pooling(model, pool, normalize, None)
    expected = tokens[:, 0] if pool == "cls" else np.stack([tokens[0].mean(0), tokens[1, :2].mean(0)])
    assert [value.name for value in model.graph.outputs] == ["embedding", "x"]
    embedding, kept = run(model, feed)
    np.testing.assert_allclose(embedding, unit(expected) if normalize else expected, 1e-5, 1e-6)
    np.testing.assert_array_equal(kept, other)
    assert proof_of(model, None).padding.outputs == ["x"]


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 21])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_every_opset_and_width_with_a_row_that_is_all_padding(opset, name, dtype):
    text = f"g ({name}[B,L,2] x, bool[B,L] m) => ({name}[B,L,2] embedding) {{ embedding = Abs(x) }}"
    model = parse(text, opset)
    add_pooling(model, "mean", True, "m")
    feed = {"x": np.full((2, 3, 2), [3e4, 4e4], dtype), "m": np.array([[1, 1, 0], [0, 0, 0]], bool)}
    (embedding,) = run(model, feed)
    assert embedding.dtype == dtype and model.graph.outputs[0].name == "embedding"
    np.testing.assert_allclose(embedding, [[0.6, 0.8], [0, 0]], 1e-3)


def test_normalize_alone():
    model, feed = encoder(MEAN, "float[B,4] y"), padded([5, 2])
    (pooled,) = run(model, feed)
    add_pooling(model, None, True, None)
    np.testing.assert_allclose(run(model, feed)[0], unit(pooled), 1e-5)


def test_a_model_with_no_mask_gets_a_plain_mean():
    model = parse("g (float[1,3,2] x) => (float[1,3,2] y) { y = Abs(x) }")
    add_pooling(model, "mean", False, None)
    assert run(model, {"x": np.arange(6, dtype=np.float32).reshape(1, 3, 2)})[0].tolist() == [[2, 3]]


def plain(inputs="float[B,L,4] x", outputs="float[B,L,4] y", body="y = Abs(x)", opset=18):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset)


@pytest.mark.parametrize(
    ("model", "pool", "mask", "message"),
    [
        (encoder(), "max", None, "no pooling named"),
        (encoder(), None, None, "Add --pool"),
        (encoder(MEAN, "float[B,4] y"), "cls", None, "pooled already"),
        (encoder(), "mean", "other", "no .batch, length. input"),
        (encoder(mask="masked = Identity(scores)"), "mean", None, "--mask INPUT"),
        (plain(opset=10), "cls", None, "opset 11"),
        (plain("int64[B,L,4] x", "int64[B,L,4] y"), "cls", None, "needs floats"),
        (plain("float[B,L,4] embedding", body="y = Abs(embedding)"), "cls", None, "uses that name"),
        (plain("float[B,3,4] x, int64[B,5] m", "float[B,3,4] y"), "mean", "m", "does not fit"),
    ],
)
def test_what_does_not_fit_is_explained_and_changes_nothing(model, pool, mask, message):
    nodes = len(model.graph)
    with pytest.raises(InputError, match=message):
        add_pooling(model, pool, True, mask)
    assert (len(model.graph), model.graph.outputs[0].name) == (nodes, "y")
