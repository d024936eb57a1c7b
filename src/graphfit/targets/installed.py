"""The engine targets of this machine."""

from collections.abc import Iterator

from graphfit.engines.contract import is_installed
from graphfit.targets.contract import EngineTarget
from graphfit.targets.openvino import OpenVinoCpu
from graphfit.targets.ort import OrtCpu


def installed_targets() -> Iterator[EngineTarget]:
    yield OrtCpu()
    if is_installed("openvino"):
        yield OpenVinoCpu()
