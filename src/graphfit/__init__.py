"""Fit a trained neural network to the hardware it runs on."""

import importlib
from typing import TYPE_CHECKING, Any

from graphfit.errors import DeviceError, EngineError, GraphfitError, InputError, MachineWarning

if TYPE_CHECKING:
    from graphfit.deploy.check import check
    from graphfit.deploy.export import export
    from graphfit.deploy.fleet import tune
    from graphfit.deploy.merge import merge
    from graphfit.pipeline import optimize
    from graphfit.placing.coverage import inspect
    from graphfit.placing.fitting import fit
    from graphfit.placing.placer import place
    from graphfit.plan.folder import Plan
    from graphfit.plan.session import Session, load
    from graphfit.plan.stand_in import InferenceSession

# Imported on first use, so that running a plan never loads what tuning needs.
_MODULES = {
    "InferenceSession": "plan.stand_in",
    "Plan": "plan.folder",
    "Session": "plan.session",
    "check": "deploy.check",
    "export": "deploy.export",
    "fit": "placing.fitting",
    "inspect": "placing.coverage",
    "load": "plan.session",
    "merge": "deploy.merge",
    "optimize": "pipeline",
    "place": "placing.placer",
    "tune": "deploy.fleet",
}
__all__ = [
    "DeviceError",
    "EngineError",
    "GraphfitError",
    "InferenceSession",
    "InputError",
    "MachineWarning",
    "Plan",
    "Session",
    "check",
    "export",
    "fit",
    "inspect",
    "load",
    "merge",
    "optimize",
    "place",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'graphfit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphfit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
