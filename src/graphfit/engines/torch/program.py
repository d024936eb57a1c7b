"""A model file as a `torch.fx` graph with its weights on the device, and that graph for one set of sizes."""

import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from graphfit.engines.torch.fusions import Fusion, steps_of
from graphfit.engines.torch.ops.table import refusal
from graphfit.engines.torch.translate import HOST, Form, Translation
from graphfit.errors import EngineError

Function = Callable[..., Sequence[Tensor]]


def _with_values(module: fx.GraphModule, values: Mapping[fx.Node, Any]) -> fx.GraphModule:
    """A copy in which these nodes are constants. It keeps only the constants that it reads."""
    graph, constants, copies = fx.Graph(), dict[str, Tensor](), dict[fx.Node, Any]()

    def argument(node: fx.Node) -> Any:
        if node not in copies and isinstance(values[node], Tensor):
            constants[node.name] = values[node]
            copies[node] = graph.get_attr(node.name)
            copies[node].meta[HOST] = True
        return copies[node] if node in copies else values[node]

    for node in module.graph.nodes:
        if node not in values:
            copies[node] = graph.node_copy(node, argument)
    return fx.GraphModule(constants, graph)


def _with_constants_folded(module: fx.GraphModule) -> fx.GraphModule:
    runner = fx.Interpreter(module)
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_function") and all(
            each in runner.env for each in node.all_input_nodes
        ):
            runner.env[node] = runner.run_node(node)
    return _with_values(module, runner.env)


class _Watcher(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watch: Callable[[fx.Node, Any], None]) -> None:
        super().__init__(module)
        self._watch, self.extra_traceback = watch, False

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        self._watch(node, value)
        return value


class Program:
    def __init__(self, path: Path, outputs: Sequence[str], form: Form, fusions: Sequence[Fusion]) -> None:
        graph = ir.load(path.absolute()).graph
        if reason := next(filter(None, map(refusal, graph)), None):
            raise EngineError(reason)
        translation = Translation(graph, steps_of(graph, list(fusions)), outputs, form)
        self.module, self.device = _with_constants_folded(translation.module), form.device
        self.takes_sizes, self.waits_for_device = translation.takes_sizes, translation.waits_for_device
        self.input_types = translation.input_types
        self.shapes = {str(value.name): value.shape for value in graph.inputs}
        self.defaults = {
            str(value.name): value.const_value.numpy()
            for value in graph.inputs
            if value.const_value is not None
        }

    def specialized(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        """The device's part alone, for inputs of these sizes. It takes those that are on the device."""
        known: dict[fx.Node, Any] = {}
        watcher = _Watcher(
            self.module, lambda node, x: known.update({node: x} if node.meta.get(HOST) else {})
        )
        watcher.run(*inputs)
        return _with_values(self.module, known)

    def step_seconds(self, inputs: Sequence[Tensor]) -> dict[tuple[str, str], float]:
        """By the name and kind of each step, when run one at a time."""
        seconds, last = {}, time.perf_counter()

        def watch(node: fx.Node, value: Any) -> None:
            nonlocal last
            if "step" in node.meta:
                torch.get_device_module(self.device).synchronize()
                start, last = last, time.perf_counter()
                seconds[node.meta["step"]] = last - start

        _Watcher(self.module, watch).run(*inputs)
        return seconds


_programs: weakref.WeakValueDictionary[tuple[Any, ...], Program] = weakref.WeakValueDictionary()


def program_of(path: Path, outputs: Sequence[str], form: Form, fusions: Sequence[Fusion]) -> Program:
    """Stages that differ only in their sizes share one, and so one copy of the weights."""
    status = path.stat()
    key = path.absolute(), status.st_ino, status.st_mtime_ns, tuple(outputs), form, tuple(fusions)
    return _programs.get(key) or _programs.setdefault(key, Program(path, outputs, form, fusions))


def through_inductor(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Function:
    from torch.fx.experimental.proxy_tensor import make_fx

    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Its advice would break an exact plan.
    # Traced down to torch's own ops first, so that the compiler meets none of the translations' Python.
    return torch.compile(make_fx(module)(*inputs), fullgraph=True, dynamic=False)
