"""The packages that running a plan takes, beside graphfit itself."""

import re

from graphfit.engines.contract import PACKAGES
from graphfit.errors import InputError
from graphfit.plan.machine import engines_of
from graphfit.plan.schema import Manifest

_BASE = ["msgspec>=0.19", "numpy>=2"]
# Older releases of the first ignore the switch that turns telemetry off.
_COMPANIONS = {"openvino": ["openvino-telemetry>=2026.5.1"], "torch": ["onnx-ir>=1.2,<2"]}
_ORT_BUILDS = {"cuda": "gpu", "tensorrt": "gpu", "dml": "directml"}


def requirements(manifest: Manifest) -> list[str]:
    """Lines for pip. Each engine is pinned to the version that was verified last."""
    versions = {k: v for variant in manifest.variants for m in variant.machines for k, v in m.engines.items()}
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
