"""What the system says about accelerators. Asking a runtime means importing it, which can take seconds.

Each guess is False only where there surely is no such device.
"""

import re
import shutil
import sys
from pathlib import Path

from graphfit.engines import cpu


def _has_device_file(*patterns: str) -> bool:
    return any(any(Path("/dev").glob(pattern)) for pattern in patterns)


def may_have_cuda() -> bool:
    """NVIDIA's driver, Jetson's, WSL's, or AMD's, for which torch speaks CUDA too."""
    if sys.platform == "win32":
        return shutil.which("nvidia-smi") is not None
    return _has_device_file("nvidiactl", "nvmap", "dxg", "kfd")


def may_have_mps() -> bool:
    return sys.platform == "darwin" and cpu.architecture() == "aarch64"


def may_have_intel() -> bool:
    return sys.platform == "win32" or _has_device_file("dri/renderD*", "accel/accel*", "dxg")


def nvidia_cards() -> list[str]:
    """Their names, where Linux lists them."""
    files = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return [name for file in files for name in re.findall(r"^Model:\s*(.+)", file.read_text(), re.MULTILINE)]
