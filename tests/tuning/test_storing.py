import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import graphfit
from graphfit.formats import read_model
from graphfit.formats.onnx.write import write
from graphfit.plan.folder import Plan, describe_file
from graphfit.plan.schema import Manifest, Referral, Route, Stage, Variant
from graphfit.tuning.storing import store
from tests.models import model_of, samples, weights
from tests.plan.plans import ENGINES, EXACT, one_stage_plan

SHARED = weights(128, 128)


def layers(seed):
    return model_of(
        "g (float[N,128] x) => (float[N,128] y) { a = MatMul(x, v)  b = MatMul(a, w)  y = Add(b, small) }",
        v=SHARED,
        w=weights(128, 128, seed=seed),
        small=np.tile(weights(128), (8, 1)),
    )


def stored(folder, *sources):
    folder.mkdir()
    return store(
        [(variant, lambda file, at=at: sorted(at.glob(f"{file}*"))) for variant, at in sources], folder
    )


@pytest.mark.parametrize("target", ENGINES)
def test_equal_weights_are_stored_once_and_give_the_same_results(tmp_path, target):
    plans = [one_stage_plan(tmp_path / str(n), layers(seed), target) for n, seed in enumerate([1, 2, 1])]
    variants, files = stored(tmp_path / "all", *((each.manifest.variants[0], each.folder) for each in plans))
    assert 3 * SHARED.nbytes < sum(file.size for file in files.values()) < 3.2 * SHARED.nbytes
    assert variants[0] == variants[2] != variants[1]
    [feed], ports = samples(1, 8, 128), (plans[0].manifest.inputs, plans[0].manifest.outputs)
    for plan, variant in zip(plans, variants, strict=True):
        together = Plan(Manifest(1, "", "", "", *ports, EXACT, [variant], files), tmp_path / "all")
        assert_array_equal(graphfit.load(together).run(None, feed), graphfit.load(plan).run(None, feed))

    (tmp_path / "alone").mkdir()
    paths = [tmp_path / "all" / name for name in together.files_of(variant.routes[0].stages[0].file)]
    [same], kept = store([(variant, lambda _: paths)], tmp_path / "alone")
    assert same == variant
    assert sum(file.size for file in kept.values()) < 2.1 * SHARED.nbytes

    paths[-1].write_bytes(b"")
    with pytest.raises(graphfit.InputError, match=r"weights-\w+.bin is damaged"):
        graphfit.load(together)


def test_a_file_that_shares_nothing_is_copied_and_one_with_weights_beside_it_keeps_them(tmp_path):
    onnx.save(model_of("g (float[N,128] x) => (float[N,128] y) { y = Neg(x) }"), tmp_path / "a.onnx")
    write(read_model(layers(1)), tmp_path / "b.onnx", max_file_bytes=1000)
    first, second = (Stage("ort:cpu", ["x"], ["y"], name) for name in ("a.onnx", "b.onnx"))
    variant = Variant([Route([first], referral=Referral("y", 1, [second]))])
    [renamed], files = stored(tmp_path / "plan", (variant, tmp_path))
    plain, split = (stage.file for stage in renamed.routes[0].all_stages)
    assert files[plain] == describe_file(tmp_path / "a.onnx")
    assert_array_equal(
        read_model(tmp_path / "plan" / split).graph.initializers["v"].const_value.numpy(), SHARED
    )
