"""Writing files and folders so that a failure, or a kill, leaves what was there before whole."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path

from graphfit.errors import DiskFull, InputError

if sys.platform != "win32":
    import fcntl

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PREFIX, _SET_ASIDE, _COMPANION = ".graphfit-", "set-aside", "companion"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Scratch:
    """A folder that goes when it is closed or collected. After a kill, the next one beside it removes it."""

    def __init__(self, parent: Path | None = None) -> None:
        self.path, lock = _locked_folder(parent or Path(tempfile.gettempdir()))
        self._finalizer = weakref.finalize(self, _release, self.path, lock, os.getpid())

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _locked_folder(parent: Path) -> tuple[Path, int | None]:
    if sys.platform == "win32":
        return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)), None
    # A network disk shows no other machine's locks on folders, so each machine sweeps only its own.
    prefix = f"{_PREFIX}{os.getuid()}-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    for other in parent.glob(f"{prefix}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, lock := os.open(other, os.O_DIRECTORY | os.O_NOFOLLOW))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(lock).st_uid == os.getuid():
                _discard(other)
    while True:  # Another process may sweep the folder away before it is locked.
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(folder, os.O_DIRECTORY)
            with contextlib.suppress(OSError):  # On a disk without locks, nothing is swept.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return folder, lock
            os.close(lock)


def _release(folder: Path, lock: int | None, owner: int) -> None:
    if os.getpid() == owner:  # A forked child that ends leaves the folder to its parent.
        _discard(folder)
    if lock is not None:
        os.close(lock)


def _discard(folder: Path) -> None:
    for earlier in folder.glob(f"{_SET_ASIDE}/*"):
        if not (place := folder.parent / earlier.name).exists():
            for companion in folder.glob(f"{_COMPANION}/*"):
                companion.replace(folder.parent / companion.name)
            earlier.rename(place)
    shutil.rmtree(folder, ignore_errors=True)


def _set_aside(path: Path, folder: Path) -> None:
    """Into a scratch folder beside it. It comes back when that goes, unless its place is taken."""
    folder.mkdir()
    path.rename(folder / path.name)


def _swap(first: Path, second: Path) -> bool:
    """In one step. Only Linux can, and not on every kind of disk."""
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def homes_of(file: Path) -> list[Path]:
    """Where the files that it names may lie: its folder, and in a Hugging Face cache the blobs too."""
    folder, blobs = file.parent.resolve(), file.resolve().parent
    is_cached = blobs.name == "blobs" and folder.is_relative_to(blobs.with_name("snapshots"))
    return [folder, blobs] if is_cached else [folder]


def require_writable(path: Path) -> None:
    """Refuse now, before any long work, a path that could not be written later."""
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # `exists` hides a loop of links, and `resolve` gives it a traceback.
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a device, pipe or socket. Choose another path.")
        if os.path.ismount(path.resolve()):
            raise InputError(f"{path} is a mount point, which cannot be replaced. Choose another path.")
        # This also brings back what a killed run had set aside there.
        Scratch(next(parent for parent in path.resolve().parents if parent.exists())).close()
    except OSError as error:
        kind = DiskFull if error.errno in NO_ROOM else InputError
        raise kind(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Give the system's errors in plain words."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. Nothing was changed."
        if error.errno not in NO_ROOM:
            raise InputError(message) from error
        advice = ", or set TMPDIR to a larger disk" if _PREFIX in str(path) else ""
        raise DiskFull(f"{message} Free some space{advice}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. The file or folder made there replaces `path` on success."""
    require_writable(path)
    with writing(path := path.resolve()):
        path.parent.mkdir(parents=True, exist_ok=True)
        with Scratch(path.parent) as scratch:
            new = scratch / "new" / path.name
            new.parent.mkdir()
            yield new
            if new.is_dir() and path.is_dir():
                if _swap(new, path):
                    return
                _set_aside(path, scratch / _SET_ASIDE)
            new.replace(path)


@contextlib.contextmanager
def replacing_pair(path: Path, companion: Path) -> Iterator[tuple[Path, Path]]:
    """Like `replacing`, for a file and another beside it. An old one is never seen with a new one."""
    for each in (path, companion):
        if each.is_dir():
            raise InputError(f"{each} is a folder. Choose another path.")
        require_writable(each)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with Scratch(path.parent) as scratch:
            (new := scratch / "new").mkdir()
            yield new / path.name, new / companion.name
            if path.exists():
                _set_aside(path, scratch / _SET_ASIDE)
                if companion.exists():
                    _set_aside(companion, scratch / _COMPANION)
            (new / companion.name).replace(companion)
            (new / path.name).replace(path)
