"""What the system says about accelerators. Asking a runtime means importing it, which can take seconds."""

import re
import sys
from pathlib import Path

# NVIDIA, AMD's compute driver, any GPU under WSL, other GPUs, and NPUs.
_DEVICE_FILES = ("nvidiactl", "kfd", "dxg", "dri/renderD*", "accel/accel*")


def may_be_present() -> bool:
    """False only where there surely is none."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(name)) for name in _DEVICE_FILES)


def nvidia_cards() -> list[str]:
    """Their names, where Linux lists them."""
    files = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    return [name for file in files for name in re.findall(r"^Model:\s*(.+)", file.read_text(), re.MULTILINE)]
