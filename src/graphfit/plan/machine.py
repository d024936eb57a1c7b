"""Which variant of a plan is right for this machine."""

import warnings
from collections.abc import Iterable

from graphfit.engines import cpu
from graphfit.engines.contract import engine, is_installed
from graphfit.errors import EngineError, MachineWarning
from graphfit.plan.schema import Machine, Route, Variant


def engines_of(routes: Iterable[Route]) -> list[str]:
    return sorted({stage.engine for route in routes for stage in route.all_stages if stage.file})


def this_machine(engines: Iterable[str]) -> Machine:
    versions = {name: engine(name).version() for name in engines}
    return Machine(cpu.name(), cpu.architecture(), list(cpu.features()), versions, cpu.instruction_cap())


def _difference(verified: Machine) -> str | None:
    """How this machine differs from `verified` in a way that can change results."""
    here = this_machine(filter(is_installed, verified.engines))
    if here.architecture != verified.architecture:
        return f"it was tuned on {verified.architecture}, and this CPU is {here.architecture}"
    if changed := set(here.features) ^ set(verified.features):
        return f"this CPU differs from the one it was tuned on in {', '.join(sorted(changed))}"
    if not here.features and here.cpu != verified.cpu:
        return f"it was tuned on {verified.cpu}, and this CPU is {here.cpu}"
    if here.instruction_cap != verified.instruction_cap:
        return "ONEDNN_MAX_CPU_ISA differs from when it was tuned"
    for name, version in verified.engines.items():
        if here.engines.get(name) != version:
            return (
                f"it was tuned with {name} {version}, and this machine has {here.engines.get(name, 'none')}"
            )
    return None


def _obstacle(variant: Variant) -> str | None:
    if missing := [name for name in engines_of(variant.routes[:1]) if not is_installed(name)]:
        return f"the engine {missing[0]} is not installed"
    if variant.exact:
        return None
    differences = [_difference(machine) for machine in variant.machines] or ["it was never verified"]
    return differences[0] if all(differences) else None


def choose_variant(variants: list[Variant]) -> Variant:
    """The first variant verified for this machine, or else an exact one, with a warning."""
    chosen = next((variant for variant in variants if _obstacle(variant) is None), None)
    if chosen is None:
        raise EngineError(
            f"This plan cannot run as promised here: {_obstacle(variants[0])}, "
            "and it holds no exact fall-back that can run. Tune the model on this machine."
        )
    if chosen is not variants[0] and chosen.exact:
        message = (
            f"Running this plan's exact, slower fall-back, because {_obstacle(variants[0])}. "
            "Tune the model on this machine to get the speed back."
        )
        warnings.warn(message, MachineWarning, stacklevel=4)
    return chosen
