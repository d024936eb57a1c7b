"""Feeds and results in numpy's files."""

import contextlib
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphfit.engines.contract import Feed
from graphfit.errors import InputError, first_line
from graphfit.plan.feeds import feed_fault, naming_fault, shape_fits
from graphfit.plan.schema import Port


def _conform_array(value: Any, port: Port, label: str) -> np.ndarray:
    try:
        array, dtype = np.asarray(value), np.dtype(port.dtype)
    except ValueError as error:
        raise InputError(
            f"{label}: the input {port.name!r} is no array of one shape. Give a dict of arrays by input name."
        ) from error
    if array.dtype.kind == "S" and dtype.kind == "O":
        with contextlib.suppress(UnicodeDecodeError):
            array = np.strings.decode(array, "utf-8")
    if array.dtype == np.uint8 and dtype.kind == "f":
        raise InputError(
            f"{label}: the input {port.name!r} is uint8, but the model takes {dtype}. If these are pixels, "
            f"scale them as the model expects. Then give them as {dtype}."
        )
    if array.dtype != dtype and array.dtype.kind in "biuf" and dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if array.dtype.kind == dtype.kind == "f":
            is_faithful = np.array_equal(np.isfinite(cast), np.isfinite(array))
        else:
            is_faithful = np.array_equal(cast, array)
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


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except Exception as error:  # For a damaged file, numpy, zipfile and zlib raise a dozen classes.
        cause = first_line(error)
        cause = "it holds Python objects or is no numpy file" if re.search("pickle|objects", cause) else cause
        raise InputError(f"Cannot read {path}: {cause}. Save plain arrays with numpy.savez.") from error


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a `.npz` file by name, or the one of a `.npy` file as `arr_0`."""
    with reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            arrays = dict(loaded)
    if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
        raise InputError(f"Cannot read {path}: {others[0]!r} in it is no array. Save them with numpy.savez.")
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    # Unlike numpy.savez, this takes any name, "file" included.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array, allow_pickle=False)
