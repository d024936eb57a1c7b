"""Room for new weights in temporary files, so that rewriting a large model takes little memory."""

import math
import shutil
import tempfile
from collections.abc import Sequence

import numpy as np

from graphfit.errors import DiskFull

IN_MEMORY_BYTES = 128 << 20
_FILE_BYTES = 256 << 20  # Weights share files, since each takes a descriptor for as long as it is mapped.
_SMALL_BYTES = 64 << 10
_ALIGNMENT = 64


def _mapped_bytes(size: int) -> np.ndarray:
    folder = tempfile.gettempdir()
    if shutil.disk_usage(folder).free < size:  # A write to a mapping on a full disk would kill the process.
        raise DiskFull(f"The new weights do not fit into {folder}. Free some room there, or set TMPDIR.")
    with tempfile.TemporaryFile(prefix="graphfit-") as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=size))


def empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Like `numpy.empty`, in a file if it is large."""
    size = math.prod(shape) * dtype.itemsize
    return (
        np.empty(shape, dtype) if size <= IN_MEMORY_BYTES else _mapped_bytes(size).view(dtype).reshape(shape)
    )


def _is_mapped(array: object) -> bool:
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and _is_mapped(array.base))


class Store:
    """Leaves the first weights that it is given in memory, and moves the others to files."""

    def __init__(self) -> None:
        self._held = 0
        self._free = np.empty(0, np.uint8)

    def keep(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes < _SMALL_BYTES or array.dtype.hasobject or _is_mapped(array):
            return array
        self._held += array.nbytes
        if self._held <= IN_MEMORY_BYTES:
            return array
        if array.nbytes > self._free.size:
            self._free = _mapped_bytes(max(array.nbytes, _FILE_BYTES))
        kept = self._free[: array.nbytes].view(array.dtype).reshape(array.shape)
        self._free = self._free[array.nbytes + -array.nbytes % _ALIGNMENT :]
        kept[...] = array
        return kept
