"""Measurements that later runs can use again, filed by everything that they depend on."""

import contextlib
import hashlib
import io
import os
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import platformdirs

from graphfit.errors import InputError
from graphfit.files import replacing

MAX_BYTES = 4 << 30
_Entry = TypeVar("_Entry")


def default_folder() -> Path:
    return Path(os.environ.get("GRAPHFIT_CACHE_DIR") or platformdirs.user_cache_path("graphfit"))


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_array(kind: type, data: bytes) -> np.ndarray:
    return np.load(io.BytesIO(data), allow_pickle=False)


class Cache:
    """With no folder, it holds nothing. A damaged entry is a miss, and a full disk only loses the entry."""

    def __init__(self, folder: Path | None, *context: Any, max_bytes: int = MAX_BYTES) -> None:
        self._folder, self._context, self._max_bytes = folder, context, max_bytes

    def within(self, *context: Any) -> "Cache":
        return Cache(self._folder, *self._context, *context, max_bytes=self._max_bytes)

    def _path(self, folder: Path, name: str) -> Path:
        key = msgspec.json.encode([self._context, name], order="deterministic")
        return folder / "measurements" / f"{hashlib.sha256(key).hexdigest()}.zip"

    def get(self, name: str, kind: type[_Entry]) -> _Entry | None:
        if self._folder is None:
            return None
        path = self._path(self._folder, name)
        try:
            with zipfile.ZipFile(path) as archive:  # For its checksum.
                data = archive.read(name)
            with contextlib.suppress(OSError):  # A cache that may only be read still serves.
                os.utime(path)
            return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode_array)
        except Exception:  # A damaged header makes zipfile raise any of a dozen classes.
            return None

    def put(self, name: str, entry: Any) -> None:
        if self._folder is None:
            return
        path, data = self._path(self._folder, name), msgspec.msgpack.encode(entry, enc_hook=_encode_array)
        with contextlib.suppress(InputError, OSError):
            with replacing(path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
                archive.writestr(name, data)
            self._evict(path.parent)

    def _evict(self, folder: Path) -> None:
        total, entries = 0, []
        for path in folder.glob("[0-9a-f]" * 64 + ".zip"):  # The folder may hold files of the user's too.
            with contextlib.suppress(FileNotFoundError):  # Another run may be evicting too.
                entries.append((path, path.stat()))
        for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
            if total + status.st_size > self._max_bytes:
                path.unlink(missing_ok=True)
            else:
                total += status.st_size
