"""A process for code that may crash, hang or run out of memory. Losing it costs one call."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from graphfit.errors import EngineError, GraphfitError

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


class WorkerTimeout(EngineError):
    pass


class WorkerCrash(EngineError):
    pass


def _forward(stream: IO[bytes], messages: queue.SimpleQueue, at_end: Callable[[], None]) -> None:
    # A message that cannot be read ends the conversation too, or the other side would wait for ever.
    with contextlib.suppress(Exception), stream:
        while True:
            messages.put(pickle.load(stream))
    at_end()


def _bind(pid: int, far_end: int) -> None:
    """Have Linux kill a worker, and all that it starts, when the other end of the pipe closes.

    Its own watch on the requests is not enough, since an engine may hang while it holds Python's lock.
    """
    import fcntl

    fcntl.fcntl(far_end, fcntl.F_SETOWN, -pid)
    fcntl.fcntl(far_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(far_end, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError):  # When memory runs out, the worker goes first.
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


class Worker:
    """Runs importable functions in one child process, whose modules keep their state between calls.

    This is no `multiprocessing` pool, because that would import the user's main script again.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._tethers = contextlib.ExitStack()

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            far_ends = [self._tether()] if sys.platform == "linux" else []
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
                pass_fds=far_ends,
            )
            for far_end in far_ends:
                _bind(self._process.pid, far_end)
            replies = self._replies = queue.SimpleQueue[Any]()
            arguments = self._process.stdout, replies, lambda: replies.put(None)
            threading.Thread(target=_forward, args=arguments, daemon=True).start()
        return self._process

    def _tether(self) -> int:
        """The far end of a pipe that stays open until `close`, or until this process ends."""
        far_end, near_end = os.pipe()
        self._tethers.callback(os.close, far_end)
        self._tethers.callback(os.close, near_end)  # This one closes first.
        return far_end

    def call(
        self,
        timeout: float | None,
        function: Callable[_Params, _Result],
        *args: _Params.args,
        **kwargs: _Params.kwargs,
    ) -> _Result:
        process = self.start()
        assert process.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # The missing reply reports it.
                pickle.dump((function, args, kwargs), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            reply = self._replies.get(timeout=timeout)
        except BaseException as error:
            self.close()
            if isinstance(error, queue.Empty):
                raise WorkerTimeout(f"the engine gave no answer in {timeout:.0f} s") from None
            raise
        if reply is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # For the cause of its death.
            self.close()
            code = process.returncode
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise WorkerCrash(f"the engine crashed ({cause}{', perhaps for lack of memory' * (code == -9)})")
        result, failure = reply
        if failure is not None:
            raise failure
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        self._tethers.close()


def _end() -> None:
    if sys.platform != "win32":
        os.killpg(os.getpid(), signal.SIGKILL)  # With the compilers that an engine has started.
    os._exit(0)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine prints must not land among the replies.
    requests = queue.SimpleQueue[Any]()
    # The pipe closes when the parent dies, however it dies, and also while an engine hangs.
    threading.Thread(target=_forward, args=(sys.stdin.buffer, requests, _end), daemon=True).start()
    while True:
        function, args, kwargs = requests.get()
        reply: tuple[Any, Exception | None]
        try:
            reply = function(*args, **kwargs), None
        except GraphfitError as error:
            reply = None, error
        except MemoryError:
            reply = None, EngineError("the engine ran out of memory")
        except Exception:
            reply = None, RuntimeError(f"in the worker process:\n{traceback.format_exc()}")
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    _serve()
