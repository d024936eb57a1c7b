"""Which passes run, and with which options, given what the user and the plugins want."""

import dataclasses
import difflib
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from graphfit.errors import InputError
from graphfit.passes import registry
from graphfit.passes.registry import Pass, Plugin

PassNames: TypeAlias = str | Iterable[str | Pass]
_log = logging.getLogger("graphfit")


@dataclasses.dataclass(frozen=True)
class Conflict:
    name: str
    wishes: dict[str, bool]  # By "user" or a plugin's name. Off won.


@dataclasses.dataclass
class Toggles:
    known: list[Pass]
    on: list[Pass] = dataclasses.field(default_factory=list)  # In running order.
    plugins: list[Plugin] = dataclasses.field(default_factory=list)  # Those whose device is in use.
    conflicts: list[Conflict] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    given_options: dict[Pass, Any] = dataclasses.field(default_factory=dict)

    def find(self, name: str | Pass) -> Pass:
        if isinstance(name, Pass):
            return name
        by_name = {alias.lower(): each for each in self.known for alias in each.names}
        found = by_name.get(name.strip().lower().replace("-", "_")) or by_name.get(name.lower())
        if found is None:
            near = difflib.get_close_matches(name, by_name, n=1)
            hint = f"Did you mean {near[0]!r}? " if near else ""
            raise InputError(f"There is no pass named {name!r}. {hint}`graphfit passes` lists them all.")
        return found

    def is_on(self, name: str | Pass) -> bool:
        return self.find(name) in self.on

    def options(self, name: str | Pass) -> Any:
        """The options of a pass: its defaults, with what the user set."""
        found = self.find(name)
        return self.given_options.get(found) or (found.options and found.options())

    def conflict_table(self) -> str:
        voters = list(dict.fromkeys(["user", *(plugin.name for plugin in self.plugins)]))
        rows = [["pass", *voters, "result"]]
        spelled = {True: "on", False: "off", None: "-"}
        rows += [[c.name, *(spelled[c.wishes.get(voter)] for voter in voters), "off"] for c in self.conflicts]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def resolve_toggles(
    *,
    enable: PassNames = (),
    disable: PassNames = (),
    passes: PassNames | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    plugins: bool | Sequence[Plugin] = True,
    devices: Iterable[str] = ("cpu",),
) -> Toggles:
    """Off wins. `passes` replaces the default list and its order. Conflicts and problems are logged.

    `plugins` is True for the installed ones, False for none, or the ones to use.
    """
    if isinstance(plugins, bool):
        found = registry.installed() if plugins else registry.Installed()
    else:
        found = registry.Installed(plugins=plugins)
    in_use = {device.lower() for device in devices}
    general = sorted([*registry.known_passes(), *found.passes], key=lambda each: each.order)
    toggles = Toggles([*general, *(each for plugin in found.plugins for each in plugin.passes)])
    toggles.plugins = [plugin for plugin in found.plugins if plugin.device.lower() in in_use]
    toggles.notes += found.problems

    enabled, disabled, listed = (_look_up(toggles, names or ()) for names in (enable, disable, passes))
    if both := [each.name for each in (*enabled, *listed) if each in disabled]:
        raise InputError(f"The pass {both[0]!r} is both asked for and disabled. Leave out one of the two.")
    toggles.known += [each for each in dict.fromkeys([*listed, *enabled]) if each not in toggles.known]
    idle = {each: p.device for p in found.plugins if p not in toggles.plugins for each in p.passes}
    if asked := [each for each in (*enabled, *listed) if each in idle]:
        raise InputError(
            f"The pass {asked[0].name!r} belongs to the device {idle[asked[0]]!r}, which is not in use. "
            "Name it with --devices."
        )
    if passes is None:
        chosen = [
            each for each in toggles.known if each in enabled or (each.on_by_default and each not in idle)
        ]
    else:
        chosen = [*listed, *(each for each in enabled if each not in listed)]

    wishes = {each: {"user": each not in disabled} for each in (*enabled, *listed, *disabled)}
    for plugin in toggles.plugins:
        for name, wanted in plugin.toggles.items():
            try:
                wishes.setdefault(toggles.find(name), {})[plugin.name] = wanted
            except InputError:
                toggles.notes.append(f"The plugin {plugin.name!r} sets {name!r}, which is no pass.")
    toggles.on = [each for each in chosen if all(wishes.get(each, {}).values())]
    toggles.conflicts = [
        Conflict(each.name, votes) for each, votes in wishes.items() if len({*votes.values()}) > 1
    ]
    for name, values in (options or {}).items():
        toggles.given_options[toggles.find(name)] = _options_of(toggles.find(name), values)

    for note in toggles.notes:
        _log.warning("%s", note)
    if toggles.conflicts:
        _log.warning("There are conflicting wishes for some passes. Off wins.\n%s", toggles.conflict_table())
    return toggles


def _look_up(toggles: Toggles, names: PassNames) -> list[Pass]:
    found = []
    for name in filter(None, names.split(",") if isinstance(names, str) else names):
        found.append(toggles.find(name))
        if name in found[-1].deprecated:
            toggles.notes.append(f"The name {name!r} is deprecated. Use {found[-1].name!r}.")
    return found


def _options_of(owner: Pass, values: Mapping[str, Any]) -> Any:
    fields = [field.name for field in dataclasses.fields(owner.options)] if owner.options else []
    if unknown := [name for name in values if name not in fields]:
        raise InputError(
            f"The pass {owner.name} has no option {unknown[0]!r}. It has: {', '.join(fields) or 'none'}."
        )
    try:
        return owner.options and msgspec.convert(dict(values), owner.options, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"An option of the pass {owner.name!r} is wrong: {error}.") from error
