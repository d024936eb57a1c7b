"""The packages that running a plan takes, beside graphfit itself."""

import re

from graphfit.engines.contract import PACKAGES
from graphfit.errors import InputError
from graphfit.plan.machine import engines_of, is_here
from graphfit.plan.schema import Manifest

_BASE = ["msgspec>=0.19", "numpy>=2", "rich>=13", "typer>=0.15"]  # The last two are for `graphfit run`.
# Older releases of the first ignore the switch that turns telemetry off.
_COMPANIONS = {"openvino": ["openvino-telemetry>=2026.5.1"], "torch": ["onnx-ir>=1.2,<2"]}
_ORT_BUILDS = {"cuda": "gpu", "tensorrt": "gpu", "dml": "directml"}


def requirements(manifest: Manifest) -> list[str]:
    """Lines for pip. Engines are pinned as verified for this machine, or else for the plan's last one."""
    machines = sorted((machine for each in manifest.variants for machine in each.machines), key=is_here)
    versions = {name: version for machine in machines for name, version in machine.engines.items()}
    packages: dict[str, str] = {}
    for target in engines_of(route for variant in manifest.variants for route in variant.routes):
        name, _, device = target.partition(":")
        # The lines are installed as they stand, so a plan must not be able to word them.
        if name not in PACKAGES or not re.fullmatch(r"\d[\w.+]*", versions.get(name, "0")):
            raise InputError(
                f"This graphfit does not know the engine {name!r}, or its version. Upgrade graphfit."
            )
        packages.setdefault(name, PACKAGES[name].replace("_", "-"))
        if name == "ort" and device in _ORT_BUILDS:
            packages[name] = f"onnxruntime-{_ORT_BUILDS[device]}"
    pinned = [
        f"{package}=={versions[name]}" if name in versions else package for name, package in packages.items()
    ]
    return _BASE + pinned + [line for name in packages for line in _COMPANIONS.get(name, [])]
