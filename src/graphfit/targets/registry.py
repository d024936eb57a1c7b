"""Targets by name: the installed engines, the shipped descriptions, and those of plugins and programs."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from importlib import metadata

from graphfit.errors import InputError, first_line
from graphfit.graph.dialect import Dialect
from graphfit.targets.contract import EngineTarget, Target
from graphfit.targets.described import DescribedTarget, read_description
from graphfit.targets.described.files import SHIPPED
from graphfit.targets.installed import installed_targets
from graphfit.targets.ort import OrtCpu

TargetName = str | os.PathLike[str] | Target
TargetNames = TargetName | Iterable[TargetName]


class Registry:
    def __init__(self, load: Callable[["Registry"], None] | None = None) -> None:
        """`load` registers the targets that are slow to find. It is called when they are first needed."""
        self._targets: dict[str, Target] = {}
        self._load = load

    def _complete(self) -> dict[str, Target]:
        load, self._load = self._load, None
        if load is not None:
            load(self)
        return self._targets

    def register(self, target: Target) -> None:
        if target.name.lower() in self._complete() or target.name.lower() in SHIPPED:
            raise InputError(
                f"A target named {target.name!r} is registered already. Give the new one another name."
            )
        self._targets[target.name.lower()] = target

    def all(self) -> list[Target]:
        return [*self._complete().values(), *map(shipped, SHIPPED)]

    def find(self, name: TargetName) -> Target:
        """A registered target, or the one that a TOML file describes."""
        if isinstance(name, Target):
            return name
        text = os.fspath(name).strip()
        if text.lower().endswith(".toml"):
            return DescribedTarget(read_description(text), text)
        if text.lower() in SHIPPED:
            return shipped(text.lower())
        if text.lower() not in self._complete():
            known = ", ".join(target.name for target in self.all())
            raise InputError(
                f"There is no target named {text!r}. Known targets: {known}. Or give a .toml file."
            )
        return self._targets[text.lower()]

    def listed(self, names: TargetNames, format: str = "onnx") -> list[Target]:
        """The named targets, each once."""
        if isinstance(names, str | os.PathLike | Target):
            names = [name for name in names.split(",") if name.strip()] if isinstance(names, str) else [names]
        found: dict[str, Target] = {}
        for target in map(self.find, dict.fromkeys(names or ())):
            if found.setdefault(target.name.lower(), target) is not target:
                raise InputError(f"Two of the targets are named {target.name!r}. Rename one.")
            if format not in target.formats:
                raise InputError(f"The target {target.name!r} takes no {format} models. Leave it out.")
        return list(found.values())

    def select(self, names: TargetNames | None, dialect: Dialect | None = None) -> list[Target]:
        """The named targets, or all engine targets. A list without a CPU target gets the default one."""
        format, default = (dialect.name, dialect.reference_target) if dialect else ("onnx", OrtCpu.name)
        if names is None:
            engines = [each for each in self.all() if isinstance(each, EngineTarget) and each.by_default]
            return [each for each in engines if format in each.formats]
        targets = self.listed(names, format)
        return targets if any(each.device == "cpu" for each in targets) else [*targets, self.find(default)]


@functools.cache
def shipped(name: str) -> DescribedTarget:
    return DescribedTarget(read_description(SHIPPED[name]))


def _register_installed(registry: Registry) -> None:
    for target in installed_targets():
        registry.register(target)
    for entry in metadata.entry_points(group="graphfit.targets"):
        try:
            registry.register(entry.load()())
        except Exception as error:  # Someone else's code must not take the program down.
            logging.getLogger("graphfit").warning(
                "Left out the target plugin %r: %s", entry.name, first_line(error)
            )


@functools.cache
def default_registry() -> Registry:
    return Registry(_register_installed)
