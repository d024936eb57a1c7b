"""Run the stages of one route."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphfit.engines.contract import Call, Compiled, Feed, KeepsValues, Settings, engine
from graphfit.errors import DeviceError, EngineError, InputError, first_line
from graphfit.plan.lengths import Padded
from graphfit.plan.overlap import Link, overlapped
from graphfit.plan.rows import by_rows
from graphfit.plan.schema import Route, Stage

# How the runtimes and their drivers word it. None has a class for all such errors.
_OUT_OF_MEMORY = re.compile(r"out.of.(memory|resources)|failed to allocate|alloc(ation)?_fail", re.IGNORECASE)
_DEVICE_FAULT = re.compile(r"CUDA (error|failure)|EP_FAIL")


def failure_of(error: Exception, stages: Sequence[Stage], what: str) -> EngineError:
    devices = " or ".join(dict.fromkeys(stage.target for stage in stages if stage.device != "cpu"))
    if devices and _OUT_OF_MEMORY.search(str(error)):
        return DeviceError(
            f"{devices} is out of memory. Free some, feed less at a time, or allow the plan's CPU fall-back. "
            f"The engine said: {first_line(error)}"
        )
    is_of_device = isinstance(error, DeviceError) or (devices and _DEVICE_FAULT.search(str(error)))
    return (DeviceError if is_of_device else EngineError)(f"{what}: {first_line(error)}")


def settings_of(stage: Stage, threads: int | None = None, shares_cores: bool = False) -> Settings:
    return Settings(
        stage.device, stage.precision, threads or stage.threads, stage.options, stage.shapes, shares_cores
    )


def compile_stage(stage: Stage, folder: Path, max_threads: int, shares_cores: bool) -> Compiled:
    if stage.file is None:
        raise EngineError(f"This graphfit has no host step named {stage.step!r}. Upgrade graphfit.")
    runtime = engine(stage.engine)
    path, settings = folder / stage.file, settings_of(stage, min(stage.threads, max_threads), shares_cores)

    if stage.engine == "openvino" and any(each.is_symlink() for each in folder.glob("weights-*.bin")):
        raise InputError(
            f"The weights in {folder} are links, which OpenVINO does not follow. "
            "Copy the plan with `cp -rL`, or download it with `local_dir`."
        )

    def compile_for(shapes: Mapping[str, list[int | None]]) -> Compiled:
        return runtime.compile_model(path, stage.outputs, settings._replace(shapes=shapes))

    try:
        if stage.lengths:
            return Padded(stage.lengths, stage.inputs, stage.outputs, compile_for)
        return compile_for(stage.shapes)
    except Exception as error:  # The engines' exceptions share no base class.
        raise failure_of(error, [stage], f"{stage.target} could not compile the model") from error


def stage_callers(
    stages: Sequence[Stage], compiled: Sequence[Compiled], outputs: Sequence[str]
) -> list[Call]:
    """Values that only later stages read stay in the engines' own buffers, which each call reuses."""
    calls = []
    for stage, each in zip(stages, compiled, strict=True):
        inner = set(stage.outputs).difference(outputs)
        if isinstance(each, KeepsValues):
            # A stage that pads its inputs does so on the host.
            others = (other for other in stages if other.target != stage.target or other.lengths)
            calls.append(each.device_caller(inner.difference(*(other.inputs for other in others))))
        else:
            calls.append(each.caller(inner))
    return calls


def chain(
    stages: Sequence[Stage], calls: Sequence[Call], outputs: Sequence[str], overlap: bool = False
) -> Call:
    """One call through all stages, which lets go of each value after its last reader."""
    links = [Link(stage.inputs, stage.outputs, call) for stage, call in zip(stages, calls, strict=True)]
    links = overlapped(stages, links) if overlap else links
    last_reader = {name: index for index, link in enumerate(links) for name in link.inputs}
    steps = [
        (call, reads, writes, [n for n in reads if last_reader[n] == i and n not in outputs])
        for i, (reads, writes, call) in enumerate(links)
    ]

    def run(feed: Feed) -> list[Any]:
        values = dict(feed)
        for call, reads, writes, spent in steps:
            # An optional input that was not fed is absent, and the stage uses its default.
            values.update(zip(writes, call({n: values[n] for n in reads if n in values}), strict=True))
            for name in spent:
                values.pop(name, None)
        return [values[name] for name in outputs]

    return run


class _Pool:
    """Gives each call that is under way buffers of its own."""

    def __init__(
        self,
        stages: Sequence[Stage],
        compiled: Sequence[Compiled],
        inputs: Sequence[str],
        outputs: Sequence[str],
        overlap: bool = False,
    ) -> None:
        self._stages, self._compiled, self._overlap = stages, compiled, overlap
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._idle = [self._new_caller()]

    def _new_caller(self) -> Call:
        try:
            calls = stage_callers(self._stages, self._compiled, self._outputs)
        except Exception as error:
            raise failure_of(error, self._stages, "The engine could not set up a call") from error
        first = self._stages[0]
        if len(calls) == 1 and first.outputs == self._outputs and set(first.inputs) >= set(self._inputs):
            return calls[0]
        return chain(self._stages, calls, self._outputs, self._overlap)

    def __call__(self, feed: Feed) -> list[Any]:
        try:
            call = self._idle.pop()
        except IndexError:
            call = self._new_caller()
        try:
            outputs = call(feed)
        except Exception as error:
            raise failure_of(error, self._stages, "The model failed on this input") from error
        self._idle.append(call)
        return outputs


def shortest_row(output: np.ndarray) -> float:
    """The least L2 norm along the last axis."""
    return float(np.einsum("...i,...i->...", output, output).min(initial=np.inf)) ** 0.5


def route_call(
    route: Route, compiled: Sequence[Compiled], inputs: Sequence[str], outputs: Sequence[str]
) -> Call:
    """A route as a function that any number of threads may call at once. `compiled` holds all its stages."""
    count = len(route.stages)
    call: Call = _Pool(route.stages, compiled[:count], inputs, outputs, route.overlap)
    if route.rows:
        call = by_rows(call, route.rows, outputs)
    if (referral := route.referral) is None:
        return call
    again, index = _Pool(referral.stages, compiled[count:], inputs, outputs), outputs.index(referral.output)

    def referring(feed: Feed) -> list[Any]:
        results = call(feed)
        return results if shortest_row(results[index]) >= referral.min_norm else again(feed)

    return referring
