"""Targets by name: the installed engines, those of plugins, and those that a program registers."""

import functools
import logging
from collections.abc import Iterable
from importlib import metadata

from graphfit.errors import InputError, first_line
from graphfit.targets.contract import EngineTarget, Target
from graphfit.targets.installed import installed_targets
from graphfit.targets.ort import OrtCpu

DEFAULT_CPU = OrtCpu.name
TargetNames = str | Iterable[str | Target]


class Registry:
    def __init__(self) -> None:
        self._targets: dict[str, Target] = {}

    def register(self, target: Target) -> None:
        if target.name.lower() in self._targets:
            raise InputError(
                f"A target named {target.name!r} is registered already. Give the new one another name."
            )
        self._targets[target.name.lower()] = target

    def all(self) -> list[Target]:
        return list(self._targets.values())

    def find(self, name: str | Target) -> Target:
        if isinstance(name, Target):
            return name
        if name.strip().lower() not in self._targets:
            known = ", ".join(target.name for target in self.all())
            raise InputError(f"There is no target named {name!r}. Known targets: {known}.")
        return self._targets[name.strip().lower()]

    def select(self, names: TargetNames | None) -> list[Target]:
        """The named targets, or all engine targets. A list without a CPU target gets the default one."""
        if names is None:
            return [target for target in self.all() if isinstance(target, EngineTarget)]
        listed = [name for name in names.split(",") if name.strip()] if isinstance(names, str) else names
        targets = list(dict.fromkeys(map(self.find, listed)))
        return (
            targets
            if any(target.device == "cpu" for target in targets)
            else [*targets, self.find(DEFAULT_CPU)]
        )


@functools.cache
def default_registry() -> Registry:
    registry = Registry()
    for target in installed_targets():
        registry.register(target)
    for entry in metadata.entry_points(group="graphfit.targets"):
        try:
            registry.register(entry.load()())
        except Exception as error:  # Someone else's code must not take the program down.
            logging.getLogger("graphfit").warning(
                "Left out the target plugin %r: %s", entry.name, first_line(error)
            )
    return registry
