"""Which variant of a plan is right for this machine."""

import warnings
from collections.abc import Collection, Iterable, Sequence

from graphfit.engines import cpu
from graphfit.engines.contract import device_name, engine, is_installed
from graphfit.errors import DeviceError, EngineError, MachineWarning
from graphfit.plan.schema import Machine, Route, Variant


def engines_of(routes: Iterable[Route]) -> list[str]:
    """Each as `engine:device`."""
    stages = (stage for route in routes for stage in route.all_stages if stage.file)
    return sorted({f"{stage.engine}:{stage.device}" for stage in stages})


def _accelerators(engines: Iterable[str]) -> list[str]:
    return [each for each in engines if each.partition(":")[2] not in ("", "cpu")]


def needs_accelerator(routes: Iterable[Route]) -> bool:
    return bool(_accelerators(engines_of(routes)))


def this_machine(engines: Collection[str]) -> Machine:
    """As far as it matters to these, each named `engine` or `engine:device`."""
    versions = {name: engine(name).version() for name in sorted({each.partition(":")[0] for each in engines})}
    devices = {target: device_name(target) or "none" for target in _accelerators(engines)}
    return Machine(
        cpu.name(), cpu.architecture(), list(cpu.features()), versions, cpu.instruction_cap(), devices
    )


def machine_for(routes: Sequence[Route], variants: Iterable[Variant]) -> Machine:
    """This one, as it matters to `routes`. Those that the fall-back has too are right anywhere."""
    anywhere = [route for each in variants if each.exact and not each.machines for route in each.routes]
    return this_machine(engines_of([route for route in routes if route not in anywhere] or routes))


def spell_machine(machine: Machine) -> str:
    cap = f" capped at {machine.instruction_cap}" if machine.instruction_cap else ""
    engines = (f"{name} {version}" for name, version in machine.engines.items())
    return ", ".join([machine.cpu + cap, *machine.devices.values(), *engines])


def _cpu_difference(verified: Machine) -> str | None:
    here = this_machine([])
    if here.architecture != verified.architecture:
        return f"it was tuned on {verified.architecture}, and this CPU is {here.architecture}"
    if changed := set(here.features) ^ set(verified.features):
        return f"this CPU differs from the one it was tuned on in {', '.join(sorted(changed))}"
    if not here.features and here.cpu != verified.cpu:
        return f"it was tuned on {verified.cpu}, and this CPU is {here.cpu}"
    if here.instruction_cap != verified.instruction_cap:
        return "ONEDNN_MAX_CPU_ISA differs from when it was tuned"
    return None


def _software_difference(verified: Machine) -> str | None:
    for target, name in verified.devices.items():
        if device_name(target) != name:
            return f"it was tuned on {name}, and {target} is {device_name(target) or 'missing'} here"
    for name, version in verified.engines.items():
        if (here := engine(name).version() if is_installed(name) else "none") != version:
            return f"it was tuned with {name} {version}, and this machine has {here}"
    return None


def is_here(machine: Machine) -> bool:
    return not (_cpu_difference(machine) or _software_difference(machine))


def _differences(variant: Variant) -> tuple[list[str | None], list[Machine]]:
    """For each machine that it was verified on, how this CPU differs. Then those where it does not.

    The CPU comes first, since asking for an engine's version imports the engine.
    """
    uses_cpu = any(each.endswith(":cpu") for each in engines_of(variant.routes))
    of_cpu = [_cpu_difference(machine) if uses_cpu else None for machine in variant.machines]
    return of_cpu, [machine for machine, each in zip(variant.machines, of_cpu, strict=True) if not each]


def difference(variant: Variant) -> str | None:
    """How this machine differs from the nearest on which `variant` was verified, so that results may too."""
    of_cpu, alike = _differences(variant)
    found = [*map(_software_difference, reversed(alike))] or of_cpu or ["it was never verified"]
    return found[0] if all(found) else None


def _missing_device(variant: Variant) -> str | None:
    targets = _accelerators(engines_of(variant.routes))
    return next((f"this machine has no {target}" for target in targets if device_name(target) is None), None)


def lack(variant: Variant) -> str | None:
    """What this machine would need to run `variant` at all."""
    names = (each.partition(":")[0] for each in engines_of(variant.routes[:1]))
    missing = (f"the engine {name} is not installed" for name in names if not is_installed(name))
    return _missing_device(variant) or next(missing, None)


def tuned_variants(variants: Sequence[Variant]) -> list[Variant]:
    """All but the fall-back, those for this CPU first. Among these an accelerator's, and then the latest."""

    def distance(variant: Variant) -> tuple[bool, bool, bool]:
        alike = _differences(variant)[1]
        return not alike, not needs_accelerator(variant.routes), all(m.cpu != cpu.name() for m in alike)

    return sorted([each for each in variants[::-1] if each.machines or each is variants[0]], key=distance)


def verified_variant(variants: Sequence[Variant]) -> Variant | None:
    """The one that may run here without a warning. An exact plan needs no verifying."""
    tuned = tuned_variants(variants)
    is_exact = all(each.exact for each in tuned)
    return next((each for each in tuned if (is_exact or not difference(each)) and not lack(each)), None)


def choose_variant(variants: Sequence[Variant], cpu_fallback: bool = False, strict: bool = False) -> Variant:
    """The variant verified for this machine, or else an exact one: with a warning, or if `strict` not at all.

    A missing accelerator is an error unless `cpu_fallback`, since the CPU may be a hundred times slower.
    """
    if verified := verified_variant(variants):
        return verified
    tuned = tuned_variants(variants)
    exact = next((each for each in (*tuned, *variants) if each.exact and not lack(each)), None)
    nearest = next((each for each in tuned if not _missing_device(each)), tuned[0])
    cause = lack(nearest) or difference(nearest)
    if _missing_device(nearest) and not (cpu_fallback and exact):
        way_out = ", or allow the plan's CPU fall-back (cpu_fallback=True, --cpu-fallback)" * bool(exact)
        raise DeviceError(
            f"This plan cannot run as tuned: {cause}. "
            f"Install its engine and driver, or tune the model here{way_out}."
        )
    advice = (
        "Verify it here with `graphfit check --accept`, or add this machine with `graphfit tune --add-to`."
    )
    if exact is None:
        raise EngineError(
            f"This plan cannot run as promised here: {cause}, and it holds no exact fall-back that can run. "
            + advice
        )
    if strict:
        raise EngineError(f"This plan has no variant for this machine: {cause}. {advice}")
    message = f"Running this plan's exact, slower fall-back, because {cause}. {advice}"
    warnings.warn(message, MachineWarning, stacklevel=4)
    return exact
