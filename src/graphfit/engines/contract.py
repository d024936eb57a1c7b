"""What every engine module offers, and how to find one."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from graphfit.errors import EngineError

Feed = Mapping[str, Any]
Call = Callable[[Feed], list[Any]]

# Engine name -> the package that it needs.
PACKAGES = {"ort": "onnxruntime", "openvino": "openvino"}


class Settings(NamedTuple):
    device: str
    precision: str
    threads: int
    options: Mapping[str, str]
    shapes: Mapping[str, Sequence[int | None]] = {}  # Input sizes that the engine may count on.
    shares_cores: bool = False  # Another stage runs next, so idle threads must not spin.


class Kernel(NamedTuple):
    """One step of the graph that an engine really executed."""

    label: str  # Holds the names of the nodes that went into it.
    op: str
    seconds: float


class Compiled(Protocol):
    def caller(self, borrowed: Set[str] = frozenset()) -> Call:
        """A function for one thread at a time, from a feed of exactly the model's inputs to all outputs.

        It never writes to its inputs. Outputs belong to the caller, except those named in `borrowed`,
        which the next call may overwrite.
        """


class Engine(Protocol):
    def version(self) -> str: ...

    def precisions(self, device: str) -> tuple[str, ...]:
        """The precisions that this machine's device computes in natively."""

    def configuration(self, settings: Settings) -> dict[str, str]:
        """`settings` in the runtime's own words."""

    def compile_model(self, path: Path, outputs: Sequence[str], settings: Settings) -> Compiled: ...

    def profile(self, path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
        """Mean time of each executed kernel over `feeds`, after a warm-up."""


def is_installed(name: str) -> bool:
    return name in PACKAGES and importlib.util.find_spec(PACKAGES[name]) is not None


def engine(name: str) -> Engine:
    if name not in PACKAGES:
        raise EngineError(f"There is no engine named {name!r}. Known engines: {', '.join(PACKAGES)}.")
    if not is_installed(name):
        raise EngineError(f"The engine {name!r} is not installed. Run: pip install {PACKAGES[name]}")
    return cast(Engine, importlib.import_module(f"graphfit.engines.{name}"))
