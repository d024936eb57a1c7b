"""Facts about this machine's CPU that change an engine's speed or results."""

import functools
import os
import platform
from pathlib import Path

_FEATURES = frozenset(
    {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16"}
    | {"amx_int8", "amx_bf16", "amx_fp16"}
    | {"asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2", "sme"}
)
_CGROUP = Path("/sys/fs/cgroup")


def _text(path: Path) -> str:
    return path.read_text() if path.is_file() else ""


@functools.cache
def _cpuinfo() -> dict[str, str]:
    first_core = _text(Path("/proc/cpuinfo")).partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def name() -> str:
    return _cpuinfo().get("model name") or platform.processor() or architecture()


def features() -> tuple[str, ...]:
    """The instruction set extensions that pick kernels. Empty where the system does not list them."""
    listed = _cpuinfo().get("flags") or _cpuinfo().get("Features", "")
    return tuple(sorted(_FEATURES.intersection(listed.split())))


def float_precisions() -> tuple[str, ...]:
    """Those that the CPU multiplies natively."""
    has_bfloat16 = any("bf16" in feature for feature in features()) and instruction_cap() is None
    return ("float32", "bfloat16") if has_bfloat16 else ("float32",)


def instruction_cap() -> str | None:
    """The user's cap on oneDNN's instruction set. Engines obey it, but do not report it."""
    cap = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()
    return None if cap in ("", "ALL", "DEFAULT") else cap


def int8_can_saturate() -> bool:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits, which full-range weights overflow."""
    has_vnni = any("vnni" in feature for feature in features())
    return architecture() == "x86_64" and (not has_vnni or instruction_cap() is not None)


def container_quota(root: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float | None:
    """The tightest CPU quota, in cores, on this process's control group and those above it."""
    groups = [line.removeprefix("0::/") for line in _text(membership).splitlines() if line.startswith("0::/")]
    own = Path(groups[0] if groups else ".")
    limits = [_text(root / group / "cpu.max").split() for group in (own, *own.parents)]
    limits.append([_text(root / "cpu" / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")])
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()]
    return min(quotas, default=None)


def usable_threads() -> int:
    """How many threads this process may keep busy, given its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = container_quota()
    return cores if quota is None else max(1, min(cores, int(quota)))
