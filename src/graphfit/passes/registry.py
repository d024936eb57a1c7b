"""What a pass and a plugin are, and where they are found."""

import dataclasses
import functools
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Literal

from graphfit.errors import InputError, first_line
from graphfit.rewrite.rule import Step

ENTRY_POINT_GROUP = "graphfit.passes"


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A named list of rules and whole-graph functions, with a toggle."""

    name: str
    summary: str
    steps: Sequence[Step] = ()
    order: int = 1000  # Lower runs earlier. The built-in passes lie between 0 and 300.
    default: bool = True
    # "repeat": until no pass changes anything. "first" and "last": once, before or after that.
    # "tune": never in `optimize`; the tuner reads the toggle.
    when: Literal["first", "repeat", "last", "tune"] = "repeat"
    lossy: bool = False  # Runs only when asked for, on a copy that is kept if it stays within the budget.
    options: type | None = None  # A frozen dataclass with defaults. Steps find an instance in `rw.options`.
    cleanup: Sequence[Step] = ()  # The steps that tidy up after targets' hooks without undoing a lowering.
    aliases: Sequence[str] = ()
    deprecated: Sequence[str] = ()  # Names that still work, with a warning.

    @property
    def on_by_default(self) -> bool:
        return self.default and not self.lossy

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.aliases, *self.deprecated


@dataclasses.dataclass(frozen=True, eq=False)
class Plugin:
    """A device's own passes. They run after the others, and only when the device is in use."""

    name: str
    device: str
    passes: Sequence[Pass] = ()
    toggles: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # Only False has an effect.


@dataclasses.dataclass(frozen=True)
class Installed:
    """What other packages offer through the entry-point group."""

    passes: Sequence[Pass] = ()
    plugins: Sequence[Plugin] = ()
    problems: Sequence[str] = ()


_registered: list[Pass] = []


def register(custom: Pass) -> Pass:
    """Make a pass of your own known by its name, for the rest of this process."""
    if taken := _taken_name([custom], known_passes()):
        raise InputError(f"There is a pass named {taken!r} already. Choose another name.")
    _registered.append(custom)
    return custom


def known_passes() -> list[Pass]:
    """The built-in and the registered passes, in running order."""
    return sorted([*built_in_passes(), *_registered], key=lambda each: each.order)


@functools.cache
def built_in_passes() -> list[Pass]:
    package = importlib.import_module("graphfit.passes")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, "graphfit.passes.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    return sorted({m for m in members if isinstance(m, Pass)}, key=lambda each: (each.order, each.name))


@functools.cache
def installed() -> Installed:
    passes: list[Pass] = []
    plugins: list[Plugin] = []
    problems = []
    taken = list(built_in_passes())
    for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        try:
            loaded = entry.load()
            if not isinstance(loaded, Pass | Plugin):
                raise TypeError(f"{entry.value} is neither a Pass nor a Plugin")
            offered = [loaded] if isinstance(loaded, Pass) else loaded.passes
            if name := _taken_name(offered, taken):
                raise ValueError(f"there is a pass named {name!r} already")
        except (Exception, SystemExit) as error:
            problems.append(f"The plugin {entry.name!r} failed to load and is left out: {first_line(error)}")
            continue
        taken += offered
        if isinstance(loaded, Pass):
            passes.append(loaded)
        else:
            plugins.append(loaded)
    return Installed(passes, plugins, problems)


def _taken_name(new: Sequence[Pass], known: Sequence[Pass]) -> str | None:
    names = {name.lower() for each in known for name in each.names}
    return next((name for each in new for name in each.names if name.lower() in names), None)
