"""PyTorch. It reads no ONNX, so this engine translates each stage into a `torch.fx` graph."""

import collections
from collections.abc import Sequence
from pathlib import Path

import torch

from graphfit.engines import cpu
from graphfit.engines.contract import Feed, Kernel, Settings
from graphfit.engines.torch.modes import CARD
from graphfit.engines.torch.stage import Stage, switches

_AMPERE = (8, 0)


def version() -> str:
    return str(torch.__version__)


def device_name(device: str) -> str | None:
    if device == "cuda" and torch.cuda.is_available():
        return torch.cuda.get_device_name(CARD)
    return f"the GPU of {cpu.name()}" if device == "mps" and torch.backends.mps.is_available() else None


def precisions(device: str) -> tuple[str, ...]:
    if device == "cpu":
        return cpu.float_precisions()
    if device == "cuda" and torch.cuda.get_device_capability(CARD) >= _AMPERE:
        return ("float32", "tfloat32", "float16", "bfloat16")
    return ("float32", "float16")


def configuration(settings: Settings) -> dict[str, str]:
    return {"precision": settings.precision} | {
        k: "on" if on else "off" for k, on in switches(settings).items()
    }


def compile_model(path: Path, outputs: Sequence[str], settings: Settings) -> Stage:
    return Stage(path, outputs, settings)


def profile(path: Path, settings: Settings, feeds: Sequence[Feed]) -> list[Kernel]:
    stage, totals = Stage(path, [], settings), collections.defaultdict[tuple[str, str], float](float)
    with stage.mode():
        runs = [stage.program.step_seconds(stage.tensors(stage.values(feed))) for feed in [*feeds, *feeds]]
    for run in runs[len(feeds) :]:
        for step, seconds in run.items():
            totals[step] += seconds / len(feeds)
    return [Kernel(*step, seconds) for step, seconds in totals.items()]
