import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import graphfit
from graphfit import InputError, MachineWarning, Plan
from graphfit.plan.folder import encode_manifest
from tests.models import model_of
from tests.plan.plans import ENGINES, factor_of, one_stage_plan, scaling

# Written once, with every field of format 1. Never write it again.
STORED = Path(__file__).parent / "format-1.plan"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_stored_plan_opens_whole():
    stored = json.loads((STORED / "plan.json").read_text())
    assert json.loads(encode_manifest(Plan.open(STORED).manifest)) == stored


def test_a_stored_plan_runs():
    with pytest.warns(MachineWarning):
        session = graphfit.load(STORED)
    assert session.get_modelmeta().custom_metadata_map == {"author": "graphfit"}
    for ids in ([[1, 2, 3]], [[1, 2, 3, 4], [5, 0, 0, 0]], [[0, 0]], [[2**40]], [[1] * 100]):
        feed = {"ids": np.array(ids), "mask": np.sign(ids)}
        assert_array_equal(session.run(None, feed)[0], 2 * feed["ids"])
        assert_array_equal(session.run(None, {**feed, "k": 3.0})[0], 3 * feed["ids"])


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("format_version", 2, "format 2.*Upgrade"),
        ("format_version", 0, "format_version"),
        ("surprise", 1, "unknown field `surprise`"),
        ("variants", [], "length >= 1"),
        ("files", {}, "listed files"),
        ("inputs.0.dtype", "int63", "dtype"),
        ("budget.mask", "nope", "'nope'"),
        ("variants.1.routes.0.guard.surprise", 1, "unknown field"),
        ("variants.1.routes.0.guard.int32", ["nope"], "'nope'"),
        ("variants.1.routes.0.rows.trimmed_outputs", ["nope"], "'nope'"),
        ("variants.1.routes.0.referral.output", "nope", "'nope'"),
        ("variants.1.routes.0.stages.0.lengths.mask", "nope", "'nope'"),
        ("variants.1.routes.0.stages.0.file", "../stage-0.onnx", "regex"),
        ("variants.1.routes.0.stages.0.step", "both", "either"),
        ("variants.1.routes.1.stages.0.inputs", ["y"], "earlier stages"),
        ("variants.1.routes.1.stages.0.outputs", [], "'y'"),
    ],
)
def test_a_wrong_manifest_is_refused(copy, place, value, cause):
    manifest = parent = json.loads((copy / "plan.json").read_text())
    *path, last = place.split(".")
    for key in path:
        parent = parent[int(key) if key.isdigit() else key]
    parent[last] = value
    (copy / "plan.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=cause):
        Plan.open(copy)


def test_a_manifest_saved_on_windows_opens(copy):
    text = (copy / "plan.json").read_text()
    (copy / "plan.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert msgspec.to_builtins(Plan.open(copy / "plan.json").manifest) == msgspec.to_builtins(
        Plan.open(STORED).manifest
    )


@pytest.mark.parametrize("name", ["plan.json", "stage-0.onnx"])
def test_a_damaged_or_missing_file_is_named(tmp_path, name):
    path = one_stage_plan(tmp_path, scaling(2)).folder / name
    whole = path.read_bytes()
    for damaged in (b"", whole[:-9], whole[:20] + b"\xff" + whole[21:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=f"{name} is damaged"):
            graphfit.load(tmp_path)
    path.unlink()
    with pytest.raises(InputError, match=name):
        graphfit.load(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        graphfit.load(tmp_path / "nowhere")


def test_saving_replaces_an_earlier_plan_or_itself(tmp_path, copy):
    plan = one_stage_plan(tmp_path / "new", scaling(2))
    plan.save(copy)
    Plan.open(copy).save(copy)
    assert contents(copy) == contents(plan.folder)
    assert {path.name for path in tmp_path.iterdir()} == {"new", "copy"}


@pytest.mark.parametrize("name", ["notes.txt", "plan.json"])
def test_saving_replaces_nothing_else(copy, name):
    (copy / name).write_text("mine")
    before = contents(copy)
    for path in (copy, copy / name):
        with pytest.raises(InputError, match="Choose another"):
            Plan.open(STORED).save(path)
    assert contents(copy) == before


def test_a_damaged_plan_never_replaces_a_good_one(tmp_path, copy):
    plan = one_stage_plan(tmp_path / "new", scaling(2))
    (plan.folder / "stage-0.onnx").write_bytes(b"")
    with pytest.raises(InputError, match="damaged"):
        plan.save(copy)
    assert contents(copy) == contents(STORED)


@pytest.mark.parametrize("name", ["stage-0.onnx", "report.html", "plan.json"])
def test_a_link_out_of_the_folder_is_refused(tmp_path, copy, name):
    (copy / name).unlink(missing_ok=True)
    (copy / name).symlink_to(shutil.copy(STORED / "stage-0.onnx", tmp_path))
    with pytest.raises(InputError, match=f"{name} is a link that leads out"):
        Plan.open(copy)


def test_a_plan_in_a_hugging_face_cache_runs(tmp_path):
    (tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").parent.mkdir()
    for index, path in enumerate(list(one_stage_plan(snapshot, scaling(2)).folder.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(index)))
    assert factor_of(snapshot) == 2


@pytest.mark.parametrize("target", ENGINES)
@pytest.mark.parametrize("location", ["../outside", "link", "{}/outside"])
def test_a_stage_reads_no_weights_from_outside(tmp_path, target, location):
    model = model_of("g (float[N,2] x) => (float[N,2] y) { y = Mul(x, k) }", k=np.ones(2, np.float32))
    [weight] = model.graph.initializer
    (tmp_path / "outside").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, location.format(tmp_path))
    weight.ClearField("raw_data")
    plan = one_stage_plan(tmp_path / "plan", model, target)
    (plan.folder / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(graphfit.EngineError, match="could not compile"):
        graphfit.load(plan)
