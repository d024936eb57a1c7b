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
from typing import IO, Any, ParamSpec, TypeVar

from graphfit.errors import EngineError, GraphfitError

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


class WorkerTimeout(EngineError):
    pass


def _forward(stream: IO[bytes], messages: queue.SimpleQueue, at_end: Callable[[], None]) -> None:
    # A message that cannot be read ends the conversation too, or the other side would wait for ever.
    with contextlib.suppress(Exception), stream:
        while True:
            messages.put(pickle.load(stream))
    at_end()


class Worker:
    """Runs importable functions in one child process, whose modules keep their state between calls.

    This is no `multiprocessing` pool, because that would import the user's main script again.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
            replies = self._replies = queue.SimpleQueue[Any]()
            arguments = self._process.stdout, replies, lambda: replies.put(None)
            threading.Thread(target=_forward, args=arguments, daemon=True).start()
        return self._process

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
            raise EngineError(
                f"the engine crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
            )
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


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an engine prints must not land among the replies.
    requests = queue.SimpleQueue[Any]()
    # The pipe closes when the parent dies, however it dies, and also while an engine hangs.
    threading.Thread(
        target=_forward, args=(sys.stdin.buffer, requests, lambda: os._exit(0)), daemon=True
    ).start()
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
