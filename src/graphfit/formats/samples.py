"""Read sample inputs in the forms that users have them, without holding them all in memory."""

import functools
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError, first_line
from graphfit.plan.feeds import feed_fault, naming_fault, shape_fits
from graphfit.plan.schema import Port

SampleSource = str | os.PathLike[str] | Iterable[Feed]
_Entry = tuple[str, Callable[[], Feed]]  # What to call a sample in an error, and how to read it.


class Samples(Sequence[Feed]):
    """Feeds that suit a model's inputs. Each is read, and checked, when it is asked for."""

    def __init__(self, entries: Sequence[_Entry], inputs: Sequence[Port]) -> None:
        self._entries, self._inputs = entries, inputs

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Samples(self._entries[index], self._inputs)
        label, read = self._entries[index]
        return conform(read(), self._inputs, label)

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    def extended(self, feeds: Iterable[Feed]) -> "Samples":
        added: list[_Entry] = [("A made-up sample", functools.partial(dict, feed)) for feed in feeds]
        return Samples([*self._entries, *added], self._inputs)

    def take(self, indices: Iterable[int]) -> "Samples":
        return Samples([self._entries[index] for index in indices], self._inputs)


def _conform_array(value: Any, port: Port, label: str) -> np.ndarray:
    try:
        array, dtype = np.asarray(value), np.dtype(port.dtype)
    except ValueError as error:
        raise InputError(
            f"{label}: the input {port.name!r} is no array of one shape. Give a dict of arrays by input name."
        ) from error
    if array.dtype != dtype and array.dtype.kind in "biuf" and dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if array.dtype.kind == dtype.kind == "f":
            is_faithful = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:
            # Whole numbers where the model takes floats are mostly raw pixels that missed their scaling.
            is_faithful = (dtype.kind != "f" or array.dtype != np.uint8) and np.array_equal(cast, array)
        array = cast if is_faithful else array
    if not shape_fits(array.shape, port.shape) and shape_fits((1, *array.shape), port.shape):
        array = array[np.newaxis]
    return array


def conform(feed: Feed, inputs: Sequence[Port], label: str) -> Feed:
    """`feed` as the model takes it. A cast that loses nothing and a missing batch axis are put right."""
    required = [port.name for port in inputs if not port.optional]
    if feed.keys() == {"arr_0"} and len(required) == 1:  # What numpy calls an array saved without a name.
        feed = {required[0]: feed["arr_0"]}
    fault = naming_fault(feed, inputs)
    if fault is None:
        fed = [port for port in inputs if port.name in feed]
        feed = {p.name: _conform_array(feed[p.name], p, label) if p.dtype else feed[p.name] for p in fed}
        fault = feed_fault(feed, inputs)
    if fault:
        raise InputError(f"{label}: {fault}.")
    return feed


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a `.npz` file by name, or the one of a `.npy` file as `arr_0`."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            arrays = dict(loaded)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # For a damaged file, numpy, zipfile and zlib raise a dozen classes.
        cause = "it holds Python objects or is no numpy file" if "pickle" in str(error) else first_line(error)
        raise InputError(f"Cannot read {path}: {cause}. Save plain arrays with numpy.savez.") from error
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(f"Cannot read {path}: {others[0]!r} in it is no array. Save them with numpy.savez.")
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # Unlike numpy.savez, this takes any name, "file" included.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array, allow_pickle=False)


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _read_test_data_set(folder: Path, inputs: Sequence[Port]) -> Feed:
    import onnx
    from google.protobuf.message import DecodeError

    required = [port.name for port in inputs if not port.optional]
    feed = {}
    for position, path in enumerate(_in_natural_order(folder.glob("input_*.pb"))):
        try:
            tensor = onnx.load_tensor(path)
            name = tensor.name if tensor.name in required or position >= len(required) else required[position]
            feed[name] = onnx.numpy_helper.to_array(tensor, str(folder))
        except (DecodeError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} is no whole ONNX tensor ({first_line(error)}). Save it again."
            ) from error
    return feed


def _folder_entries(folder: Path, inputs: Sequence[Port]) -> list[_Entry]:
    listed = _in_natural_order(path for path in folder.iterdir() if not path.name.startswith("."))
    if files := [path for path in listed if path.suffix.lower() in (".npz", ".npy")]:
        return [(str(path), functools.partial(read_arrays, path)) for path in files]
    if sets := [path for path in (folder, *listed) if any(path.glob("input_*.pb"))]:
        return [(str(path), functools.partial(_read_test_data_set, path, inputs)) for path in sets]
    raise InputError(
        f"{folder} holds no samples. Put one .npz file for each call in it, with an array for each input."
    )


def _suits(feed: Feed, inputs: Sequence[Port]) -> bool:
    try:
        conform(feed, inputs, "")
    except InputError:
        return False
    return True


def _stacked_entries(path: Path, inputs: Sequence[Port]) -> list[_Entry]:
    arrays = read_arrays(path)
    counts = {array.shape[:1] for array in arrays.values()}
    if len(counts) != 1 or counts == {()}:
        return [(str(path), lambda: arrays)]

    def read(index: int) -> Feed:
        return {name: np.array(array[index]) for name, array in arrays.items()}

    if counts != {(0,)} and not _suits(read(0), inputs) and _suits(arrays, inputs):
        return [(str(path), lambda: arrays)]
    return [(f"{path}, sample {i}", functools.partial(read, i)) for i in range(counts.pop()[0])]


def _spooled_entries(feeds: Iterable[Feed], inputs: Sequence[Port]) -> list[_Entry]:
    """An iterable may be long, may run only once, and may reuse its buffers, so it goes to disk."""
    spool = tempfile.TemporaryDirectory(prefix="graphfit-samples-")

    def read(index: int) -> Feed:
        return read_arrays(Path(spool.name) / f"{index}.npz")

    entries: list[_Entry] = []
    for index, given in enumerate(feeds):
        label = f"Sample {index}"
        feed = conform(given if isinstance(given, Mapping) else {"arr_0": given}, inputs, label)
        if all(isinstance(value, np.ndarray) for value in feed.values()):
            write_arrays(Path(spool.name) / f"{index}.npz", feed)
            entries.append((label, functools.partial(read, index)))
        else:
            entries.append((label, functools.partial(dict, feed)))
    return entries


def read_samples(source: SampleSource, inputs: Sequence[Port]) -> Samples:
    """Samples from a folder of files, one file with a leading sample axis, or an iterable of feeds."""
    if isinstance(source, Samples):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        entries = _folder_entries(path, inputs) if path.is_dir() else _stacked_entries(path, inputs)
    elif isinstance(source, Iterable):
        entries = _spooled_entries([source] if isinstance(source, Mapping) else source, inputs)
    else:
        raise InputError(f"Samples are a path or an iterable of feeds, not a {type(source).__name__}.")
    if not entries:
        raise InputError("There are no samples. Give at least one feed, with an array for each input.")
    return Samples(entries, inputs)
