"""Turn an ONNX graph into a `torch.fx` graph that takes inputs of any size.

Constants, sizes, and all that follows from them alone live on the host, and are uploaded where an op on the
device reads them. So the device is never asked for a size, and the input sizes settle the host's part.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, fx

from graphfit.engines.torch.fusions import Step
from graphfit.engines.torch.ops.indexing import index_bounds, within_bounds
from graphfit.engines.torch.ops.shapes import tensor_of
from graphfit.engines.torch.ops.table import DTYPES, TABLE

HOST = "host"  # The key in a node's `meta`: whether the host works out its value.
BAD_INDEX = "an index is out of bounds"
_LAYERS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "fused Attention", "fused Linear"}
_SIZE_READERS = ("Shape", "Size")
_CASTS = ("Cast", "CastLike")


class Form(NamedTuple):
    """How values are held on the device."""

    device: torch.device
    half: torch.dtype | None  # Of the layers and what lies between them. None leaves all types as they are.
    channels_last: bool


def _as_type(x: Tensor, dtype: torch.dtype | None, saturate: bool) -> Tensor:
    if dtype is None or x.dtype == dtype or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    if saturate and x.dtype == torch.float32:  # Or a mask's -3e38 would become -inf, and zero times that NaN.
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _upload(x: Tensor, form: Form, dtype: torch.dtype | None, roles: frozenset[str]) -> Any:
    if "scalar" in roles and not x.ndim:
        return x.item()
    x = _as_type(x.to(form.device), dtype, saturate=True)
    if "weights" in roles and x.ndim == 2:
        return x.T.contiguous().T
    if "weights" in roles and x.ndim == 4 and form.channels_last:
        return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
    return x


def _softened(mask: Tensor) -> Tensor:
    """Attention kernels scale their scores by log2(e), after which the least float would be -inf."""
    return mask.clamp_min(torch.finfo(mask.dtype).min / 2)


def _as_list(x: Tensor) -> list[Any]:
    return x.flatten().tolist()


def _require_good(is_bad: Tensor) -> None:
    if is_bad:
        raise IndexError(BAD_INDEX)


def _between_layers(steps: Sequence[Step]) -> set[ir.Node]:
    """What comes before the first layer or after the last is cheap, and often needs all its digits."""
    after: set[ir.Value | None] = set()
    before: set[ir.Value | None] = set()
    for step in steps:
        if step.kind in _LAYERS or (after.intersection(step.inputs) and step.kind not in _SIZE_READERS):
            after.update(step.node.outputs)
    for step in reversed(steps):
        if step.kind in _LAYERS or (
            before.intersection(step.node.outputs) and step.kind not in _SIZE_READERS
        ):
            before.update(step.inputs)
    return {
        step.node
        for step in steps
        if step.kind in _LAYERS or (step.node.outputs[0] in after and before.intersection(step.node.outputs))
    }


def size_inputs(graph: ir.Graph, steps: Sequence[Step]) -> list[bool]:
    """For each input, whether it holds a few integers from which sizes are worked out."""
    wanted: set[ir.Value | None] = set()
    for step in reversed(steps):
        is_wanted = bool(wanted.intersection(step.node.outputs)) and step.kind not in _SIZE_READERS
        roles = TABLE[step.kind].roles
        wanted.update(value for i, value in enumerate(step.inputs) if is_wanted or "host" in roles(i))
    return [
        value in wanted
        and not (value.dtype and value.dtype.is_floating_point())
        and len(value.shape or ()) <= 1
        for value in graph.inputs
    ]


class Translation:
    """`module` takes the graph's inputs. It gives `outputs`, and then any flags that mark a bad index."""

    def __init__(self, graph: ir.Graph, steps: Sequence[Step], outputs: Sequence[str], form: Form) -> None:
        self.takes_sizes = size_inputs(graph, steps)
        self.waits_for_device = False  # Whether some size depends on the data.
        self._form, self._opset = form, graph.opset_imports.get("", 1)
        self._graph, self._constants = fx.Graph(), dict[str, Tensor]()
        self._nodes: dict[ir.Value, fx.Node] = {}
        self._held_as: dict[ir.Value, torch.dtype | None] = {}
        self._derived: dict[tuple[Any, ...], fx.Node] = {}
        self._flags: list[fx.Node] = []
        for index, value in enumerate(graph.inputs):
            self._nodes[value] = self._graph.placeholder(f"input_{index}")
            self._nodes[value].meta[HOST] = self.takes_sizes[index]
        halved = _between_layers(steps)
        for step in steps:
            self._add(step, form.half and (form.half if step.node in halved else torch.float32))
        by_name = {value.name: value for value in graph.outputs}
        results = [self._result(by_name[name]) for name in outputs]
        self.input_types = [self._input_type(self._nodes[value], value) for value in graph.inputs]
        if len(self._flags) > 1:
            self._flags = [self._call(lambda *flags: functools.reduce(operator.or_, flags), *self._flags)]
        self._graph.output((*results, *self._flags))
        self.module = fx.GraphModule(self._constants, self._graph)

    def _call(
        self, function: Callable[..., Any], /, *arguments: Any, host: bool = False, **fixed: Any
    ) -> fx.Node:
        def step(*values: Any) -> Any:  # The code that fx writes can then name any function and attribute.
            return function(*values, **fixed)

        node = self._graph.call_function(step, arguments)
        node.meta[HOST] = host
        return node

    def _once(self, function: Callable[..., Any], source: fx.Node, host: bool, **fixed: Any) -> fx.Node:
        key = function, source, *fixed.values()
        if key not in self._derived:
            self._derived[key] = self._call(function, source, host=host, **fixed)
        return self._derived[key]

    def _node(self, value: ir.Value) -> fx.Node:
        if value not in self._nodes:
            assert value.const_value is not None
            name = f"constant_{len(self._constants)}"
            self._constants[name] = tensor_of(value.const_value.numpy())
            self._nodes[value] = self._graph.get_attr(name)
            self._nodes[value].meta[HOST] = True
        return self._nodes[value]

    def _on_host(self, value: ir.Value, roles: set[str]) -> fx.Node:
        node = self._node(value)
        if not node.meta[HOST]:
            self.waits_for_device = True
            node = self._once(Tensor.cpu, node, host=True)
        return self._once(_as_list, node, host=True) if "list" in roles else node

    def _on_device(self, step: Step, position: int, dtype: torch.dtype | None) -> fx.Node:
        value, roles = step.inputs[position], frozenset(TABLE[step.kind].roles(position))
        assert value is not None
        node = self._checked(step, value) if "indices" in roles else self._node(value)
        host = node.meta[HOST]
        if host:
            node = self._once(_upload, node, host=True, form=self._form, dtype=dtype, roles=roles)
        elif self._held_as.get(value) != dtype and "indices" not in roles:
            saturate = step.kind not in _LAYERS or "mask" in roles
            node = self._once(_as_type, node, host=False, dtype=dtype, saturate=saturate)
        return self._once(_softened, node, host=host) if "mask" in roles else node

    def _checked(self, step: Step, value: ir.Value) -> fx.Node:
        assert step.inputs[0] is not None
        indices, host = self._node(value), self._node(value).meta[HOST]
        axis, batch_dims = (step.attributes.get(name, 0) for name in ("axis", "batch_dims"))
        operands = self._node(step.inputs[0]), indices
        bounds = self._call(
            index_bounds, *operands, host=True, kind=step.kind, axis=axis, batch_dims=batch_dims
        )
        if not host:
            bounds = self._call(Tensor.to, bounds, host=True, device=self._form.device)
        pair = self._call(within_bounds, indices, bounds, host=host)
        clamped, is_bad = (self._call(operator.getitem, pair, index, host=host) for index in (0, 1))
        if host:
            self._call(_require_good, is_bad, host=True)
        else:
            self._flags.append(is_bad)
        return clamped

    def _add(self, step: Step, dtype: torch.dtype | None) -> None:
        op, count = TABLE[step.kind], len(step.node.outputs)
        given = {position: value for position, value in enumerate(step.inputs) if value is not None}
        operands = [value for position, value in given.items() if "host" not in op.roles(position)]
        host = step.kind in _SIZE_READERS or all(self._node(value).meta[HOST] for value in operands)
        arguments: list[fx.Node | None] = [None] * (max(given, default=-1) + 1)
        for position, value in given.items():
            if "host" in op.roles(position):
                arguments[position] = self._on_host(value, op.roles(position))
            else:
                arguments[position] = self._node(value) if host else self._on_device(step, position, dtype)
        context = {
            name: x for name, x in {"opset": self._opset, "outputs": count}.items() if name in op.parameters
        }
        result = self._call(op.function, *arguments, host=host, **step.attributes, **context)
        result.meta["step"] = step.node.name or "", step.kind
        for index, value in enumerate(step.node.outputs):
            is_one_of_many = "outputs" in op.parameters
            self._nodes[value] = (
                self._call(operator.getitem, result, index, host=host) if is_one_of_many else result
            )
            self._held_as[value] = None if step.kind in _CASTS else dtype

    def _input_type(self, node: fx.Node, value: ir.Value) -> torch.dtype | None:
        """The half in which an input may arrive, if only layers read it. That halves its transfer."""
        halved = self._derived.get((_as_type, node, self._form.half, False))
        readers = [reader for reader in node.users if not reader.meta[HOST]]
        return self._form.half if readers == [halved] and value.dtype == ir.DataType.FLOAT else None

    def _result(self, value: ir.Value) -> fx.Node:
        node = self._node(value)
        dtype = DTYPES[value.dtype] if value.dtype else None
        return self._call(Tensor.to, node, host=node.meta[HOST], device=self._form.device, dtype=dtype)
