"""Finds the kinds of node, runs one search for each, and tries again where a node is lost."""

import contextlib
import dataclasses
import logging
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError, TaskUnschedulableError

from graphfit.deploy.cluster.crew import RayCrew
from graphfit.deploy.cluster.job import Job, Node
from graphfit.errors import EngineError, GraphfitError, InputError, first_line
from graphfit.files import Scratch, writing
from graphfit.formats import ModelSource
from graphfit.measure.clock import Clock
from graphfit.plan.machine import spell_machine, this_machine
from graphfit.plan.schema import Machine, Manifest
from graphfit.report.summary import Summary, headline
from graphfit.targets.installed import installed_targets
from graphfit.tuning.packing import in_temporary_folder
from graphfit.tuning.request import Options, Request
from graphfit.tuning.tuner import TunedPlan, tune_here

_log = logging.getLogger("graphfit")
_ATTEMPTS = 4
_REPLACEMENT_SECONDS = 120  # How long a kind waits for a new node once its last one is lost.
_SURVEY_SECONDS = 120
_POLL_SECONDS = 0.5


class _Result(NamedTuple):
    manifest: Manifest
    summary: Summary
    files: dict[str, np.ndarray]

    def plan_in(self, folder: Path) -> TunedPlan:
        with writing(folder):
            for name, content in self.files.items():
                (folder / name).write_bytes(content.data)
        return TunedPlan(self.manifest, folder, self.summary)


@ray.remote(max_calls=1, max_retries=0)
def _survey() -> tuple[Machine, str]:
    return this_machine([each.name for each in installed_targets() if each.by_default]), metadata.version(
        "graphfit"
    )


@ray.remote(max_calls=1, max_retries=0)
def _search(job: Job, node: Node, others: Sequence[Node], level: int) -> _Result:
    _log.addHandler(logging.StreamHandler(sys.stderr))  # Ray carries that to the driver.
    _log.setLevel(level)
    _log.propagate = False
    with Scratch() as folder, contextlib.closing(RayCrew(job, others)) as crew:
        plan = tune_here(lambda worker: job.request(node, folder, worker), crew)
    files = {path.name: np.fromfile(path, np.uint8) for path in plan.folder.iterdir()}
    return _Result(plan.manifest, plan.summary, files)


@dataclasses.dataclass
class _Kind:
    machine: Machine
    tried: list[Node] = dataclasses.field(default_factory=list)
    task: ray.ObjectRef | None = None
    wait: Clock = dataclasses.field(default_factory=lambda: Clock(_REPLACEMENT_SECONDS))
    outcome: TunedPlan | GraphfitError | None = None

    def __str__(self) -> str:
        return spell_machine(self.machine)


class _Fleet:
    def __init__(self, job: Job) -> None:
        self._job, self._machines = job, dict[Node, Machine | None]()
        machines = (machine for machine in self._nodes().values() if machine)
        self.kinds = [*map(_Kind, {msgspec.json.encode(machine): machine for machine in machines}.values())]
        if not self.kinds:
            raise InputError("No node of the cluster has both a CPU for tasks and this version of graphfit.")

    def _nodes(self) -> dict[Node, Machine | None]:
        """The living ones that take tasks. A head node is often given no CPUs."""
        nodes = [
            Node(each["NodeID"], each["NodeManagerAddress"], has["CPU"], has.get("GPU", 0))
            for each in ray.nodes()
            if each["Alive"] and (has := each["Resources"]).get("CPU", 0) >= 1
        ]
        new = [node for node in nodes if node not in self._machines]
        tasks = [_survey.options(**node.whole() | {"num_cpus": 0, "num_gpus": 0}).remote() for node in new]
        for node, task in zip(new, tasks, strict=True):
            try:
                machine, version = ray.get(task, timeout=_SURVEY_SECONDS)
                fault = None if version == metadata.version("graphfit") else f"it has graphfit {version}"
            except RayError as error:
                fault = first_line(error.cause if isinstance(error, RayTaskError) else error)
            self._machines[node] = None if fault else machine
            if fault:
                _log.warning("Left out the node at %s: %s", node.address, fault)
        return {node: self._machines[node] for node in nodes}

    def _start(self, kind: _Kind) -> None:
        nodes = [node for node, machine in self._nodes().items() if machine == kind.machine]
        # A node that has just died may still be listed.
        nodes.sort(key=lambda node: (kind.tried.count(node), -node.cpus))
        if nodes:
            node, *others = nodes
            _log.info("Tuning for %s on %s, with %d more nodes of its kind", kind, node.address, len(others))
            kind.tried.append(node)
            kind.task = _search.options(**node.whole()).remote(
                self._job, node, others, _log.getEffectiveLevel()
            )
        elif kind.wait.left < 0:
            kind.outcome = EngineError(f"its last node was lost, and none joined in {_REPLACEMENT_SECONDS} s")

    def _collect(self, kind: _Kind, task: ray.ObjectRef) -> None:
        kind.task = None
        try:
            kind.outcome = plan = in_temporary_folder(ray.get(task).plan_in)
            _log.info("Done for %s. %s", kind, headline(plan.summary))
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, GraphfitError):
                kind.outcome = cause
            elif isinstance(cause, TaskUnschedulableError) and kind.wait.left > 0:
                kind.tried.pop()  # The node was dead already, and is no longer listed.
            elif len(kind.tried) == _ATTEMPTS:
                kind.outcome = EngineError(f"the search failed {_ATTEMPTS} times: {first_line(cause)}")
            else:
                _log.warning("Lost the search for %s, and will try again: %s", kind, first_line(cause, 120))
                kind.wait = Clock(_REPLACEMENT_SECONDS)

    def run(self) -> None:
        try:
            while open_kinds := [kind for kind in self.kinds if kind.outcome is None]:
                for kind in open_kinds:
                    if kind.task is None:
                        self._start(kind)
                    elif ray.wait([kind.task], timeout=0)[0]:
                        self._collect(kind, kind.task)
                time.sleep(_POLL_SECONDS)
        finally:
            for task in (kind.task for kind in self.kinds if kind.task is not None):
                ray.cancel(task, force=True)


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """A program that is connected already stays so."""
    if ray.is_initialized():
        yield
        return
    try:
        if address != "auto":  # Ray would try for minutes, or start a cluster of its own.
            host, _, port = address.rpartition("://")[2].rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"Cannot join a Ray cluster at {address!r} ({first_line(error)}). "
            "Give the HOST:PORT of a running head, or `auto` on one of its nodes."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def tune_on_cluster(address: str, model: ModelSource, options: Options, request: Request) -> list[TunedPlan]:
    """A plan for each kind of node. One that fails, or that Ctrl-C cuts short, costs the others nothing."""
    with _connected(address):
        fleet = _Fleet(Job(model, options, request))
        try:
            fleet.run()
        except KeyboardInterrupt:
            if not any(isinstance(kind.outcome, TunedPlan) for kind in fleet.kinds):
                raise
    plans = [kind.outcome for kind in fleet.kinds if isinstance(kind.outcome, TunedPlan)]
    for kind in fleet.kinds:
        if not isinstance(kind.outcome, TunedPlan):
            message = (
                f"There is no variant for {kind}: {str(kind.outcome or 'it was interrupted').rstrip('.')}."
            )
            if not plans:
                raise (InputError if isinstance(kind.outcome, InputError) else EngineError)(message)
            _log.warning("%s Add one later with --add-to.", message)
    return plans
