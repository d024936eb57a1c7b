"""Read sample inputs in the forms that users have them, without holding them all in memory."""

import contextlib
import functools
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError, first_line
from graphfit.files import Scratch, writing
from graphfit.plan.arrays import conform, read_arrays, reading, write_arrays
from graphfit.plan.schema import Port

MAX_SAMPLES = 1_000_000
_MAX_LOADED_BYTES = 32 << 20  # A larger .npz file of stacked samples is unpacked to disk, and mapped.
_log = logging.getLogger("graphfit")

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
        return conform(_without_extras(read(), self._inputs), self._inputs, label)

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    def extended(self, feeds: Iterable[Feed]) -> "Samples":
        added: list[_Entry] = [("A made-up sample", functools.partial(dict, feed)) for feed in feeds]
        return Samples([*self._entries, *added], self._inputs)

    def take(self, indices: Iterable[int]) -> "Samples":
        return Samples([self._entries[index] for index in indices], self._inputs)


def _without_extras(feed: Feed, inputs: Sequence[Port]) -> Feed:
    """Labels and the like are left out. While an input is not fed, such a name may be a misspelling of it."""
    is_complete = inputs and all(port.name in feed for port in inputs)
    return {port.name: feed[port.name] for port in inputs} if is_complete else feed


def _mention_extras(feed: Feed, inputs: Sequence[Port]) -> None:
    if extras := sorted(map(repr, feed.keys() - _without_extras(feed, inputs).keys())):
        _log.warning(
            "The samples hold %s, which the model does not take. That is left out.", ", ".join(extras)
        )


def _mapped_arrays(path: Path) -> dict[str, np.ndarray]:
    """Like `read_arrays`, in little memory."""
    with reading(path), contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_LOADED_BYTES:
            with Scratch() as folder:  # A mapping outlives its file's name.
                arrays: dict[str, np.ndarray] = {}
                for index, name in enumerate(archive.namelist()):
                    with writing(unpacked := folder / str(index)), unpacked.open("wb") as file:
                        shutil.copyfileobj(archive.open(name), file)
                    arrays[name.removesuffix(".npy")] = np.lib.format.open_memmap(unpacked, "r")
                return arrays
    return read_arrays(path)


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _input_tensors(folder: Path) -> list[Path]:
    return _in_natural_order(folder.glob("input_*.[pP][bB]"))


def _read_test_data_set(folder: Path, inputs: Sequence[Port]) -> Feed:
    import onnx

    required = [port.name for port in inputs if not port.optional]
    feed = {}
    for position, path in enumerate(_input_tensors(folder)):
        try:
            tensor = onnx.load_tensor(path, "protobuf")
            name = tensor.name if tensor.name in required or position >= len(required) else required[position]
            feed[name] = onnx.numpy_helper.to_array(tensor, str(folder))
        except Exception as error:  # Protobuf, numpy and ONNX's checker share no base class.
            raise InputError(
                f"{path} is no whole ONNX tensor ({first_line(error)}). Save it again."
            ) from error
    return feed


def _suits(read: Callable[[], Feed], inputs: Sequence[Port]) -> bool:
    try:
        Samples([("", read)], inputs)[0]
    except InputError:
        return False
    return True


def _folder_entries(folder: Path, inputs: Sequence[Port]) -> list[_Entry]:
    listed = _in_natural_order(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path for path in listed if path.suffix.lower() in (".npz", ".npy") and not path.is_dir()]
    has_archives = any(path.suffix.lower() == ".npz" for path in files)
    entries: list[_Entry] = []
    for path in files:
        read = functools.partial(read_arrays, path)
        if has_archives and path.suffix.lower() == ".npy" and not _suits(read, inputs):
            _log.warning("%s is no sample of this model, so it is left out.", path)
        else:
            entries.append((str(path), read))
    if entries:
        _mention_extras(entries[0][1](), inputs)
        return entries
    if sets := [path for path in (folder, *listed) if _input_tensors(path)]:
        return [(str(path), functools.partial(_read_test_data_set, path, inputs)) for path in sets]
    raise InputError(
        f"{folder} holds no samples. Put one .npz file for each call in it, with an array for each input."
    )


def _stacked_entries(path: Path, inputs: Sequence[Port]) -> list[_Entry]:
    given = _mapped_arrays(path)
    _mention_extras(given, inputs)
    arrays = _without_extras(given, inputs)
    # A scalar, such as a sampling rate, holds for all samples.
    counts = {len(array) for array in arrays.values() if array.ndim}

    def read(index: int) -> Feed:
        return {name: np.array(array[index] if array.ndim else array) for name, array in arrays.items()}

    if len(counts) != 1 or (
        counts != {0} and not _suits(lambda: read(0), inputs) and _suits(lambda: arrays, inputs)
    ):
        return [(str(path), lambda: arrays)]
    if (count := counts.pop()) > MAX_SAMPLES:
        raise InputError(
            f"{path} has {count:,} entries along its first axis, which counts the samples, and the limit is "
            f"{MAX_SAMPLES:,}. A few hundred are enough."
        )
    return [(f"{path}, sample {index}", functools.partial(read, index)) for index in range(count)]


def _spooled_entries(feeds: Iterable[Feed], inputs: Sequence[Port]) -> list[_Entry]:
    """An iterable may be long, may run only once, and may reuse its buffers, so it goes to disk."""
    spool = Scratch()

    def read(index: int) -> Feed:
        return read_arrays(spool.path / f"{index}.npz")

    entries: list[_Entry] = []
    for index, given in enumerate(feeds):
        if index == MAX_SAMPLES:
            raise InputError(f"There are over {MAX_SAMPLES:,} samples. Give an iterable that ends sooner.")
        label, named = f"Sample {index}", given if isinstance(given, Mapping) else {"arr_0": given}
        if not index:
            _mention_extras(named, inputs)
        feed = conform(_without_extras(named, inputs), inputs, label)
        if all(isinstance(value, np.ndarray) for value in feed.values()):
            with writing(path := spool.path / f"{index}.npz"):
                write_arrays(path, feed)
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
