"""The engine targets of this machine."""

from collections.abc import Iterator

from graphfit.engines import accelerators, ort_providers
from graphfit.engines.contract import device_name, is_installed
from graphfit.targets.contract import EngineTarget
from graphfit.targets.litert import LiteRtCpu
from graphfit.targets.openvino import OpenVinoCpu
from graphfit.targets.openvino_devices import OpenVinoDevice
from graphfit.targets.ort import OrtCpu
from graphfit.targets.ort_providers import OrtProvider
from graphfit.targets.torch import TorchTarget


def _accelerators() -> Iterator[EngineTarget]:
    """Those that only importing their runtime can find."""
    for device, is_possible in {
        "cuda": accelerators.may_have_cuda(),
        "mps": accelerators.may_have_mps(),
    }.items():
        if is_possible and device_name(f"torch:{device}"):
            yield TorchTarget(device)
    if accelerators.may_have_intel() and is_installed("openvino"):
        from graphfit.engines import openvino

        yield from map(OpenVinoDevice, openvino.accelerators())


def installed_targets() -> Iterator[EngineTarget]:
    yield OrtCpu()
    if is_installed("openvino"):
        yield OpenVinoCpu()
    if is_installed("litert"):
        yield LiteRtCpu()
    yield from _accelerators()
    yield from map(OrtProvider, ort_providers.providers())
    if is_installed("torch"):
        yield TorchTarget("cpu")
