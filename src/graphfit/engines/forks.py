"""An engine's threads do not survive a fork, so a child can neither run nor free what it inherits."""

import os
import sys
from collections.abc import Callable


def abandon(inherited: object) -> None:
    """Keep it from being freed, even when the interpreter ends."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def on_fork(in_child: Callable[[], object], before: Callable[[], object] = lambda: None) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_child=in_child)
