"""Writing files and folders so that a failure leaves what was there before whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphfit.errors import InputError


def require_writable(path: Path) -> None:
    """Refuse now, before any long work, a path that could not be written later."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a device, pipe or socket. Choose another path.")
        folder = next((parent for parent in path.resolve().parents if parent.exists()), path)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. The file or folder made there replaces `path` on success."""
    require_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".graphfit-", dir=path.parent))
    new, old = scratch / "new" / path.name, scratch / "old"
    try:
        new.parent.mkdir()
        yield new
        if new.is_dir() and path.is_dir():
            path.rename(old)  # A folder cannot replace another in one step.
        new.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Nothing was changed.") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(scratch, ignore_errors=True)
