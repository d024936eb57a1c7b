"""Which variant of a plan is right for this machine."""

import warnings
from collections.abc import Collection, Iterable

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


def _cpu_difference(verified: Machine, here: Machine) -> str | None:
    if here.architecture != verified.architecture:
        return f"it was tuned on {verified.architecture}, and this CPU is {here.architecture}"
    if changed := set(here.features) ^ set(verified.features):
        return f"this CPU differs from the one it was tuned on in {', '.join(sorted(changed))}"
    if not here.features and here.cpu != verified.cpu:
        return f"it was tuned on {verified.cpu}, and this CPU is {here.cpu}"
    if here.instruction_cap != verified.instruction_cap:
        return "ONEDNN_MAX_CPU_ISA differs from when it was tuned"
    return None


def _difference(verified: Machine, uses_cpu: bool) -> str | None:
    """How this machine differs from `verified` in a way that can change results."""
    here = this_machine([name for name in verified.engines if is_installed(name)])
    if uses_cpu and (difference := _cpu_difference(verified, here)):
        return difference
    for target, name in verified.devices.items():
        if device_name(target) != name:
            return f"it was tuned on {name}, and {target} is {device_name(target) or 'missing'} here"
    for name, version in verified.engines.items():
        if here.engines.get(name) != version:
            return (
                f"it was tuned with {name} {version}, and this machine has {here.engines.get(name, 'none')}"
            )
    return None


def _missing_device(variant: Variant) -> str | None:
    targets = _accelerators(engines_of(variant.routes))
    return next((f"this machine has no {target}" for target in targets if device_name(target) is None), None)


def _obstacle(variant: Variant) -> str | None:
    if lack := _missing_device(variant):
        return lack
    names = (each.partition(":")[0] for each in engines_of(variant.routes[:1]))
    if missing := [name for name in names if not is_installed(name)]:
        return f"the engine {missing[0]} is not installed"
    if variant.exact:
        return None
    uses_cpu = any(each.endswith(":cpu") for each in engines_of(variant.routes))
    differences = [_difference(machine, uses_cpu) for machine in variant.machines] or [
        "it was never verified"
    ]
    return differences[0] if all(differences) else None


def choose_variant(variants: list[Variant], cpu_fallback: bool = False) -> Variant:
    """The first variant verified for this machine, or else an exact one, with a warning.

    A missing accelerator is an error unless `cpu_fallback`, since the CPU may be a hundred times slower.
    """
    chosen = next((variant for variant in variants if _obstacle(variant) is None), None)
    is_fallback = chosen is None or (chosen is not variants[0] and chosen.exact)
    if is_fallback and not (cpu_fallback and chosen) and (lack := _missing_device(variants[0])):
        way_out = ", or allow the plan's CPU fall-back (cpu_fallback=True, --cpu-fallback)" * bool(chosen)
        raise DeviceError(
            f"This plan cannot run as tuned: {lack}. "
            f"Install its engine and driver, or tune the model here{way_out}."
        )
    if chosen is None:
        raise EngineError(
            f"This plan cannot run as promised here: {_obstacle(variants[0])}, "
            "and it holds no exact fall-back that can run. Tune the model on this machine."
        )
    if is_fallback:
        message = (
            f"Running this plan's exact, slower fall-back, because {_obstacle(variants[0])}. "
            "Tune the model on this machine to get the speed back."
        )
        warnings.warn(message, MachineWarning, stacklevel=4)
    return chosen
