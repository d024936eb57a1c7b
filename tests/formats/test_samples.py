import io
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import onnx
import pytest
from msgspec.structs import replace
from numpy.testing import assert_array_equal

from graphfit import InputError
from graphfit.formats.samples import read_samples
from graphfit.plan.arrays import read_arrays, write_arrays
from graphfit.plan.schema import Port
from graphfit.tuning.traffic import Traffic

X = [Port("x", "tensor(float)", ["N", 3], "float32")]
DATA = np.arange(36, dtype=np.float32).reshape(12, 1, 3)


def write_test_data_set(folder, index, array):
    (inner := folder / f"test_data_set_{index}").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(array), inner / "input_0.pb")


def assert_holds_data(source):
    assert_array_equal(np.stack([feed["x"] for feed in read_samples(source, X)]), DATA, strict=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder, i, array: np.savez(folder / f"{i}.npz", x=array),
        lambda folder, i, array: np.savez_compressed(folder / f"call{i}.npz", array.astype(">f8")),
        lambda folder, i, array: np.save(folder / f"{i}.npy", array[0]),
        write_test_data_set,
    ],
)
def test_folders_are_read_in_natural_order(tmp_path, write):
    (tmp_path / "._0.npz").write_text("left by macOS")
    (tmp_path / "README").write_text("notes")
    for index, array in enumerate(DATA):
        write(tmp_path, index, array)
    assert_holds_data(tmp_path)


@pytest.mark.parametrize("stacked", [DATA, DATA[:, 0], np.asfortranarray(DATA), DATA.astype(np.int64)])
def test_one_file_with_a_sample_axis(tmp_path, stacked):
    np.save(tmp_path / "all.npy", stacked)
    np.savez(tmp_path / "all.npz", x=stacked)
    assert_holds_data(tmp_path / "all.npy")
    assert_holds_data(str(tmp_path / "all.npz"))


def test_one_file_that_is_one_call(tmp_path):
    np.savez(tmp_path / "one.npz", x=DATA[:, 0])
    (feed,) = read_samples(tmp_path / "one.npz", [Port("x", "tensor(float)", [12, 3], "float32")])
    assert_array_equal(feed["x"], DATA[:, 0])


def test_iterables_may_run_once_and_reuse_a_buffer():
    def feeds():
        buffer = np.empty((1, 3), np.float32)
        for array in DATA:
            buffer[:] = array
            yield {"x": buffer}

    for source in (feeds(), DATA, DATA.tolist()):
        assert_holds_data(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "no samples"),
        (5, "path or an iterable"),
        ([{"x": DATA[0]}, {"y": DATA[0]}], "Sample 1: .*'x' is missing"),
        ([{"x": DATA[0].astype(np.uint8)}], "is uint8.*scale them"),
        ([{"x": np.full((1, 3), 1e300)}], "is float64"),
        ([{"x": np.zeros((1, 4), np.float32)}], r"shape \[1, 4\]"),
        ([(DATA[0], 7)], "dict of arrays"),
    ],
)
def test_wrong_feeds_are_named(source, cause):
    with pytest.raises(InputError, match=cause):
        list(read_samples(source, X))


def test_stray_files_and_labels_are_left_out_with_a_warning(tmp_path, caplog):
    np.save(tmp_path / "labels.npy", np.arange(12))
    (tmp_path / "old.npz").mkdir()
    for index, array in enumerate(DATA):
        write_arrays(tmp_path / f"{index}.NPZ", {"x": array, "label": np.array(index)})
    assert_holds_data(tmp_path)
    assert "labels.npy is no sample" in caplog.messages[0] and "hold 'label'" in caplog.messages[1]
    np.savez(stacked := tmp_path / "old.npz" / "all.npz", x=DATA, classes=["cat", "dog"])
    assert_holds_data(stacked)
    assert_holds_data({"x": array, "label": object()} for array in DATA)
    assert len(caplog.messages) == 4


def test_a_name_that_may_misspell_an_optional_input_is_refused():
    inputs = [*X, Port("scale", "tensor(float)", [], "float32", optional=True)]
    with pytest.raises(InputError, match="no input 'scael'"):
        read_samples([{"x": DATA[0], "scael": 2.0}], inputs)


def test_a_scalar_holds_for_all_stacked_samples(tmp_path):
    np.savez(tmp_path / "all.npz", x=DATA, rate=16000)
    feeds = read_samples(tmp_path / "all.npz", [*X, Port("rate", "tensor(int64)", [], "int64")])
    assert [(feed["x"][0, 0], feed["rate"]) for feed in feeds] == [(3 * i, 16000) for i in range(12)]


def test_bytes_are_taken_for_text():
    [feed] = read_samples([np.array(["é".encode()])], [Port("x", "tensor(string)", ["N"], "object")])
    assert feed["x"].tolist() == ["é"]


def test_copies_in_another_form_count_once(tmp_path):
    for index, array in enumerate([*DATA, *DATA.astype(">f8"), *DATA[:, 0].astype(np.int16)]):
        np.savez(tmp_path / f"{index}.npz", x=array, label=index)
    assert list(Traffic(read_samples(tmp_path, X), X, {}).shapes) == list(range(12))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_stack_is_read_in_little_memory(tmp_path, save):
    save(tmp_path / "all.npz", x=np.ones((100, 1, 100_000), np.float32))
    tracemalloc.start()
    total = sum(feed["x"].sum() for feed in read_samples(tmp_path / "all.npz", [replace(X[0], shape=None)]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1e7 and peak < 4e6


def test_too_many_samples_are_refused_at_once(tmp_path):
    np.save(tmp_path / "all.npy", np.empty((10**12, 0, 3), np.float32))
    with pytest.raises(InputError, match="the limit is 1,000,000"):
        read_samples(tmp_path / "all.npy", X)


@pytest.mark.parametrize("limit", [0, 1 << 30], ids=["mapped", "loaded"])
def test_no_pickle_is_loaded(tmp_path, monkeypatch, limit):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    monkeypatch.setattr("graphfit.formats.samples._MAX_LOADED_BYTES", limit)
    np.save(tmp_path / "a.npy", np.array([Marker()]))
    np.savez(tmp_path / "b.npz", x=np.array([Marker()]))
    (tmp_path / "c.pkl").write_bytes(pickle.dumps(Marker()))
    for name in ("a.npy", "b.npz", "c.pkl", "."):
        with pytest.raises(InputError, match="holds Python objects"):
            read_samples(tmp_path / name, X)[0]
    assert not (tmp_path / "loaded").exists()


def test_wrong_files_are_named(tmp_path):
    with pytest.raises(InputError, match="holds no samples"):
        read_samples(tmp_path, X)
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]))
    with zipfile.ZipFile(tmp_path / "tensors.pt", "w") as archive:
        archive.writestr("data.pkl", "no array")
    (tmp_path / "table.csv").write_text("1,2,3\n")
    for name in ("objects.npz", "tensors.pt", "table.csv", "missing.npz"):
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            read_samples(tmp_path / name, X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_damage_anywhere_is_bad_input_or_harmless(tmp_path, save):
    save(buffer := io.BytesIO(), DATA[0])
    whole, path = buffer.getvalue(), tmp_path / "damaged"
    for index in range(len(whole)):
        path.write_bytes(whole[:index])
        with pytest.raises(InputError):
            read_samples(path, X)[0]
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x41]) + whole[index + 1 :])
        try:
            assert read_samples(path, X)[0]["x"].shape == (1, 3)
        except InputError as error:
            assert "damaged" in str(error)


def test_any_name_can_be_written(tmp_path):
    write_arrays(tmp_path / "out.npz", {"file": DATA, "a/b:0": np.array(["text"], object)})
    arrays = read_arrays(tmp_path / "out.npz")
    assert_array_equal(arrays["file"], DATA)
    assert arrays["a/b:0"].tolist() == ["text"]
