"""What general code may ask about the ops of a model format."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from graphfit.engines.contract import Call
from graphfit.errors import EngineError
from graphfit.graph import walk
from graphfit.graph.facts import Fact, Facts
from graphfit.graph.layers import Layer
from graphfit.graph.quantized import Int8Style, QuantizedLayer


class EndlessLoop(EngineError):
    """A loop did not end in time, as one that waits for a condition may not on made-up inputs."""


class Inexpressible(Exception):
    """The format has no op for what a rule wants to build. The rule then declines, with this reason."""


class Dialect(abc.ABC):
    """The meaning of one model's ops. The shared vocabulary of op kinds and attributes is that of ONNX."""

    name: str
    title: str  # What messages call the format, or its version.
    suffix: str
    opset: int  # The ONNX opset whose meaning the kinds have.
    engine: str  # The engine whose results count as right, and which runs every op.
    channel_axis = 1  # Of what convolutions, pools and resizing ops read and make.
    softmax_has_axis = True  # Otherwise it works on the last axis only.
    has_scaled_tensors = False  # Quantized ops take integers that state their scales, not floats in QDQ.
    has_grouped_scales = False  # Whether a row of int8 weights may have a scale for each group of inputs.

    @property
    def reference_target(self) -> str:
        return f"{self.engine}:cpu"

    def reference_options(self) -> dict[str, str]:
        """The settings under which that target runs a model as it is written."""
        return {}

    @abc.abstractmethod
    def kind(self, node: ir.Node) -> str:
        """The op's name in the shared vocabulary, or "" for an op that no rule may reason about."""

    def rule_kind(self, node: ir.Node) -> str:
        """The kind that rules see: the format's own name for a node that does more than its kind says."""
        return self.kind(node)

    def attribute(self, node: ir.Node, name: str, default: Any = None) -> Any:
        """An attribute by its name in the shared vocabulary, wherever the format keeps it."""
        attribute = node.attributes.data.get(name)
        return default if attribute is None else attribute.value

    def activation(self, node: ir.Node) -> str:
        """The activation that the node itself applies to its result, or ""."""
        return ""

    def weight_axes(self, node: ir.Node) -> tuple[int, ...] | None:
        """The permutation that lays out a convolution's weights as ONNX does, if they need one."""
        return None

    def has_effects(self, node: ir.Node) -> bool:
        """Whether the node, or one inside it, reads or changes a state that outlives the call."""
        return False

    def default_shapes(self, model: ir.Model) -> dict[str, list[int]]:
        """The sizes that inputs with free sizes have until a caller changes them."""
        return {}

    @abc.abstractmethod
    def is_pure(self, node: ir.Node) -> bool:
        """Whether equal inputs are certain to give equal outputs. False for random and unknown ops."""

    @abc.abstractmethod
    def is_random(self, node: ir.Node) -> bool:
        """Whether the node, or one inside it, may draw random numbers."""

    def is_unrepeatable(self, node: ir.Node) -> bool:
        """Whether the node is still random in a `pinned` model."""
        return self.is_random(node)

    def pinned(self, model: ir.Model) -> ir.Model:
        """A copy whose draws give the same numbers on each call and engine, or `model` if none can."""
        return model

    def obstacle(self, model: ir.Model) -> str | None:
        """Why the reference engine will not load `model`, and the way out, where that shows at a glance."""
        return None

    @abc.abstractmethod
    def infer(self, node: ir.Node, facts: Facts) -> Sequence[Fact]:
        """A fact for each leading output of `node`. Also infers the node's subgraphs."""

    @abc.abstractmethod
    def constant_of(self, node: ir.Node) -> ir.TensorProtocol | None:
        """The tensor that `node` gives, if it does nothing but hold one."""

    @abc.abstractmethod
    def evaluate(self, node: ir.Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray] | None:
        """The outputs of `node` for these inputs, or None where nothing here can compute them."""

    @abc.abstractmethod
    def argument_index(self, kind: str, name: str) -> int | None:
        """The input that carries the argument `name` (such as "axes"), or None if it is an attribute."""

    @abc.abstractmethod
    def supports(self, kind: str, dtype: ir.DataType | None = None) -> bool:
        """Whether a node of this kind may be added to the model, and runs with a first input of `dtype`."""

    @abc.abstractmethod
    def build(
        self, kind: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], /, outputs: int = 1
    ) -> ir.Node:
        """A node that belongs to no graph yet, nor may some constants that it reads. Raises Inexpressible."""

    def copy(
        self, node: ir.Node, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any], /
    ) -> ir.Node:
        """Like `build`, for the op of `node`."""
        return self.build(self.kind(node), inputs, attributes, len(node.outputs))

    @abc.abstractmethod
    def layers(self, model: ir.Model) -> list[Layer]:
        """The float32 layers of the main graph, in order. Nodes need unique names, and values known ranks."""

    @abc.abstractmethod
    def quantize(self, model: ir.Model, layers: Sequence[QuantizedLayer], style: Int8Style) -> None:
        """Replace these layers of `model` by their int8 forms."""

    @abc.abstractmethod
    def reweigh(self, model: ir.Model, layers: Sequence[Layer]) -> None:
        """Give these float layers of `model` the weights and biases that `layers` hold."""

    @property
    @abc.abstractmethod
    def can_quantize(self) -> bool:
        """Whether the model's version of the format has scales for each channel."""

    @abc.abstractmethod
    def modernized(self, model: ir.Model) -> ir.Model:
        """The model in a version of the format that suits int8 and fusions, or itself if there is none."""

    @abc.abstractmethod
    def serialize(self, model: ir.Model) -> bytes:
        """The model as the contents of one file."""

    @abc.abstractmethod
    def write(self, model: ir.Model, path: Path) -> None:
        """Write the model, so that `path` holds either all of it or what it held before."""

    def write_reference(self, model: ir.Model, path: Path) -> None:
        """Write what `runner` runs, for the reference target in another process."""
        self.write(self.pinned(model), path)

    @abc.abstractmethod
    def runner(self, model: ir.Model, loop_seconds: float | None = None) -> Call:
        """The model, `pinned` and unoptimized on its reference engine. Failures raise EngineError.

        A model with a loop raises EndlessLoop if a call takes over `loop_seconds`.
        """

    def infer_shapes(self, model: ir.Model) -> Facts:
        """Set the type and shape of every value where they can be known. Inputs stay as they are.

        Dimensions that follow from named ones read like "batch*length". Outputs gain sizes that are fixed.
        """
        with walk.collector_paused():
            facts = Facts(model, self)
            facts.infer_model()
            facts.publish_model()
        for value in model.graph.outputs:
            shape = facts[value].shape
            if value.producer() and shape is not None and value.shape is not None:
                stated = value.shape if len(value.shape) == len(shape) else [None] * len(shape)
                value.shape = ir.Shape(
                    a if isinstance(a, int) else b for a, b in zip(shape, stated, strict=True)
                )
        return facts
