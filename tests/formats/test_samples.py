import io
import zipfile

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from graphfit import InputError
from graphfit.formats.samples import read_arrays, read_samples, write_arrays
from graphfit.plan.schema import Port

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
        ([{"x": DATA[0].astype(np.uint8)}], "is uint8"),
        ([{"x": np.full((1, 3), 1e300)}], "is float64"),
        ([{"x": np.zeros((1, 4), np.float32)}], r"shape \[1, 4\]"),
        ([(DATA[0], 7)], "dict of arrays"),
    ],
)
def test_wrong_feeds_are_named(source, cause):
    with pytest.raises(InputError, match=cause):
        list(read_samples(source, X))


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
