"""What a measurement was taken on."""

import os
from importlib.metadata import version
from pathlib import Path

PACKAGES = ("onnx", "onnxruntime", "openvino", "nncf")
NOTABLE_FLAGS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16")


def describe() -> dict[str, str]:
    """The CPU, with the instruction sets that change results, and the engines' versions."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    flags = [flag for flag in NOTABLE_FLAGS if flag in fields.get("flags", "").split()]
    cpu = f"{fields.get('model name', os.uname().machine)} ({', '.join(flags)})"
    return {"cpu": cpu} | {package: version(package) for package in PACKAGES}


def usable_threads() -> int:
    return len(os.sched_getaffinity(0))


def caption(threads: int | None = None) -> str:
    versions = describe()
    cpu = versions.pop("cpu")
    return f"{cpu}, {threads or usable_threads()} threads; {', '.join(map(' '.join, versions.items()))}."
