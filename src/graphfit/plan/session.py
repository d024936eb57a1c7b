"""Run a plan, with the interface of `onnxruntime.InferenceSession`."""

import functools
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np

from graphfit.engines import cpu, forks
from graphfit.engines.contract import Call, Feed
from graphfit.errors import DeviceError, InputError, MachineWarning
from graphfit.plan.executor import compile_stage, route_call
from graphfit.plan.feeds import count_elements, feed_fault, fits_int32, shape_fits
from graphfit.plan.folder import Plan, PlanSource
from graphfit.plan.machine import choose_variant, needs_accelerator
from graphfit.plan.schema import Guard, Port, Route

_REMEMBERED_SIGNATURES = 4096


def _admits_shapes(guard: Guard, feed: Feed) -> bool:
    return (
        feed.keys().isdisjoint(guard.unfed)
        and all(name in feed and shape_fits(feed[name].shape, sizes) for name, sizes in guard.shapes.items())
        and (guard.max_elements is None or count_elements(feed) <= guard.max_elements)
    )


def route_for(routes: Sequence[Route], feed: Feed) -> Route | None:
    """The one that a session gives this feed to."""
    for route in routes:
        narrowed = (feed[name] for name in route.guard.int32 if name in feed)
        if _admits_shapes(route.guard, feed) and all(map(fits_int32, narrowed)):
            return route
    return None


def _signature(feed: Feed) -> tuple[Any, ...]:
    # With the class, because numpy's scalars and other libraries' tensors have a dtype and a shape too.
    return tuple([(k, v.__class__, v.dtype, v.shape) for k, v in feed.items()])


def _as_array(value: Any, port: Port) -> np.ndarray:
    fault = f"Wrong feed: the input {port.name!r} is no {port.dtype} array."
    try:
        given = np.asarray(value)
        with np.errstate(invalid="ignore"):
            array = given.astype(port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(fault) from error
    is_numeric = array.dtype.kind in "biuf"
    if is_numeric and given.dtype.kind not in "biuf":
        raise InputError(fault)
    if array.dtype.kind in "biu" and not np.array_equal(array, given):
        raise InputError(fault)
    return array


class _Fallback:
    """Takes the calls that an accelerator fails. The plan's variant for the CPU is compiled on first need."""

    def __init__(self, plan: Plan, threads: int | None) -> None:
        variants = [v for v in plan.manifest.variants if v.exact and not needs_accelerator(v.routes)]
        self._manifest = msgspec.structs.replace(plan.manifest, variants=variants)
        self._session = functools.cache(
            functools.partial(Session, Plan(self._manifest, plan.folder), threads)
        )

    def after(self, error: DeviceError) -> Call:
        if not self._manifest.variants:
            raise DeviceError(f"{error} This plan holds no CPU fall-back.") from error
        # Without the engine's words, whose figures vary, so that Python shows the warning once.
        cause = re.split(r"[.:] ", str(error))[0]
        warnings.warn(f"Running this plan's exact CPU fall-back: {cause}.", MachineWarning, stacklevel=4)
        return functools.partial(self._session().run, None)

    def guarding(self, compile_route: Callable[[], Call]) -> Call:
        try:
            on_device = compile_route()
        except DeviceError as error:
            return self.after(error)

        def call(feed: Feed) -> list[Any]:
            try:
                return on_device(feed)
            except DeviceError as error:
                return self.after(error)(feed)

        return call


class Session:
    """Safe to call from several threads. It never writes to an array that was passed in or handed back."""

    def __init__(
        self, plan: Plan, threads: int | None = None, cpu_fallback: bool = False, strict: bool = False
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and threads >= 1):
            raise InputError(f"threads must be a whole number from 1 up, not {threads!r}.")
        self.plan = plan
        self.variant = choose_variant(plan.manifest.variants, cpu_fallback, strict)
        may_fall_back = cpu_fallback and needs_accelerator(self.variant.routes)
        self._fallback = _Fallback(plan, threads) if may_fall_back else None
        self._max_threads = min(threads or cpu.usable_threads(), cpu.usable_threads())
        self._output_index = {port.name: i for i, port in enumerate(plan.manifest.outputs)}
        self._routes_for: dict[tuple[Any, ...], list[tuple[int, list[str]]]] = {}
        self._executors: dict[int, Call] = {}
        self._compiling = threading.Lock()
        _sessions.add(self)
        self._executor(0)

    def _start_afresh(self) -> None:
        forks.abandon(self._executors)
        self._executors, self._compiling = {}, threading.Lock()

    def get_inputs(self) -> list[Port]:
        return [port for port in self.plan.manifest.inputs if not port.optional]

    def get_overridable_initializers(self) -> list[Port]:
        return [port for port in self.plan.manifest.inputs if port.optional]

    def get_outputs(self) -> list[Port]:
        return list(self.plan.manifest.outputs)

    def get_modelmeta(self) -> SimpleNamespace:
        manifest = self.plan.manifest
        about = msgspec.structs.asdict(manifest.about)
        return SimpleNamespace(custom_metadata_map=dict(manifest.metadata), **about)

    def get_providers(self) -> list[str]:
        """Where feeds and results lie, whichever engines the plan runs between them."""
        return ["CPUExecutionProvider"]

    def run(self, output_names: Sequence[str] | None, input_feed: Feed, run_options: Any = None) -> list[Any]:
        """The named outputs, or all of them for None. `run_options` is accepted and has no effect."""
        try:
            routes = self._routes_for[_signature(input_feed)]
        except (KeyError, AttributeError):
            input_feed, routes = self._examine(input_feed)
        for index, narrowed in routes:
            if not narrowed or all(fits_int32(input_feed[name]) for name in narrowed):
                outputs = (self._executors.get(index) or self._executor(index))(input_feed)
                return self._select(outputs, output_names) if output_names else outputs
        raise InputError(
            "This plan has no route for this feed, because the general one was left out to meet --max-size. "
            "Tune with samples like this feed, or with a larger --max-size."
        )

    def _examine(self, feed: Feed) -> tuple[Feed, list[tuple[int, list[str]]]]:
        """Check a feed of a new kind, and find the routes that its names and shapes allow."""
        if not isinstance(feed, Mapping):
            raise InputError(f"Wrong feed: it is a {type(feed).__name__}, not a dict of arrays by name.")
        ports, feed = self.plan.manifest.inputs, dict(feed)
        for port in ports:
            if port.dtype and port.name in feed and not isinstance(feed[port.name], np.ndarray):
                feed[port.name] = _as_array(feed[port.name], port)
        if fault := feed_fault(feed, ports):
            raise InputError(f"Wrong feed: {fault}.")
        guards = enumerate(route.guard for route in self.variant.routes)
        routes = [
            (index, [name for name in guard.int32 if name in feed])
            for index, guard in guards
            if _admits_shapes(guard, feed)
        ]
        if all(isinstance(value, np.ndarray) for value in feed.values()):
            if len(self._routes_for) >= _REMEMBERED_SIGNATURES:
                self._routes_for.clear()
            self._routes_for[_signature(feed)] = routes
        return feed, routes

    def _executor(self, index: int) -> Call:
        """Routes after the first are compiled when a feed first needs them."""
        with self._compiling:
            if index not in self._executors:
                compile_route = functools.partial(self._compile, self.variant.routes[index])
                fallback = self._fallback
                self._executors[index] = fallback.guarding(compile_route) if fallback else compile_route()
            return self._executors[index]

    def _compile(self, route: Route) -> Call:
        self.plan.require_intact(*(stage.file for stage in route.all_stages if stage.file))
        if route.rows and route.rows.replicas > self._max_threads:
            rows = msgspec.structs.replace(route.rows, replicas=self._max_threads)
            route = msgspec.structs.replace(route, rows=rows)
        inputs = [port.name for port in self.plan.manifest.inputs if port.name not in route.guard.unfed]
        compiled = [
            compile_stage(stage, self.plan.folder, self._max_threads, len(route.all_stages) > 1)
            for stage in route.all_stages
        ]
        return route_call(route, compiled, inputs, [port.name for port in self.plan.manifest.outputs])

    def _select(self, outputs: list[Any], names: Sequence[str]) -> list[Any]:
        if isinstance(names, str):
            raise InputError(f"Give the outputs as a list, such as [{names!r}], or None for all.")
        try:
            return [outputs[self._output_index[name]] for name in names]
        except KeyError as error:
            known = ", ".join(map(repr, self._output_index))
            raise InputError(f"The model has no output {error}. It has {known}.") from None


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _sessions:
        session._start_afresh()


forks.on_fork(_after_fork)


def load(
    plan: PlanSource, threads: int | None = None, *, cpu_fallback: bool = False, strict: bool = False
) -> Session:
    """Open a plan for running. `threads` caps the number that it was tuned with.

    With `cpu_fallback`, the CPU stands in for an accelerator that is missing, out of memory or failing.
    With `strict`, a machine that no variant was verified for is an error, instead of a warning.
    """
    return Session(Plan.of(plan), threads, cpu_fallback, strict)
