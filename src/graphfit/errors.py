"""The errors that users see. Anything else that escapes is a fault of graphfit, and keeps its traceback."""


class GraphfitError(Exception):
    """Base of every error whose message names a cause and a way out."""


class InputError(GraphfitError, ValueError):
    """A file, an option or a feed is wrong. The command exits with 2."""


class DiskFull(InputError):
    """There is no room for a file. What was there before is whole."""


class EngineError(GraphfitError, RuntimeError):
    """A runtime is missing, or failed to compile or run a model."""


class DeviceError(EngineError):
    """An accelerator is missing, is out of memory, or has failed."""


class MachineWarning(UserWarning):
    """A plan runs on another kind of machine than the one it was tuned on."""


def first_line(error: BaseException, limit: int = 300) -> str:
    """A library's message, cut down to one line that fits into ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."
