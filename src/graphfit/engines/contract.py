"""What every engine module offers, and how to find one."""

import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

from graphfit.errors import EngineError

Feed = Mapping[str, Any]
Call = Callable[[Feed], list[Any]]

# Engine name -> the package that it needs.
PACKAGES = {"ort": "onnxruntime", "openvino": "openvino", "litert": "ai_edge_litert", "torch": "torch"}
PROFILED_PASSES = 3  # One stall of the machine would make a kernel look many times as slow.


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


@runtime_checkable
class KeepsValues(Protocol):
    """A compiled model that can hand values to later stages of its target without leaving the device."""

    def device_caller(self, resident: Set[str]) -> Call:
        """As `caller`. The outputs in `resident` are the engine's tensors, and last until the next call."""


class Engine(Protocol):
    def version(self) -> str: ...

    def device_name(self, device: str) -> str | None:
        """Of the hardware, or None if it is not here. Engines that have only "cpu" are never asked."""

    def precisions(self, device: str) -> tuple[str, ...]:
        """The precisions that this machine's device computes in natively."""

    def configuration(self, settings: Settings) -> dict[str, str]:
        """`settings` in the runtime's own words."""

    def compile_model(self, path: Path, outputs: Sequence[str], settings: Settings) -> Compiled: ...

    def profile(self, path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
        """Mean time of each executed kernel over `feeds`, in the median of several warm passes."""


def is_installed(name: str) -> bool:
    return name in PACKAGES and importlib.util.find_spec(PACKAGES[name]) is not None


def engine(name: str) -> Engine:
    if name not in PACKAGES:
        raise EngineError(f"There is no engine named {name!r}. Known engines: {', '.join(PACKAGES)}.")
    if not is_installed(name):
        raise EngineError(f"The engine {name!r} is not installed. Run: pip install {PACKAGES[name]}")
    return cast(Engine, importlib.import_module(f"graphfit.engines.{name}"))


def device_name(target: str) -> str | None:
    """The hardware behind `engine:device`, or None if this machine lacks it or the engine."""
    name, _, device = target.partition(":")
    return engine(name).device_name(device) if is_installed(name) else None
