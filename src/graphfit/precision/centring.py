"""Bfloat16 rounds in proportion to size. So a tensor that lies far off zero is stored less its mean.

An engine subtracts that inside the kernel that makes the tensor, ahead of rounding. The layers that read
it put it back through their biases.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphfit.formats import dialect_of, kind_of
from graphfit.graph import kinds, walk
from graphfit.graph.layers import Site
from graphfit.precision.statistics import Moments

_COMPUTING = (
    kinds.ELEMENTWISE | kinds.REDUCTIONS | kinds.named("Conv Gemm GlobalAveragePool LayerNormalization")
)
_LEAST_SHARE = 0.3  # Of the tensor's power, that its mean must hold.
_TAKEN = 0.9  # With what is left of the mean, the weights can make up for a rounded bias.


def centrable(model: ir.Model, sites: Sequence[Site]) -> set[Site]:
    """Those whose tensor nothing else needs, and that do not pad it with zeros."""
    values = {
        value.name: value for node in model.graph if kind_of(node) in _COMPUTING for value in node.outputs
    }
    return {
        site
        for site in sites
        if (x := values.get(site.lead.input)) and not x.is_graph_output()
        if walk.use_count(x) == len(site.layers) and not any(layer.is_padded for layer in site.layers)
    }


def centre_of(site: Site, moments: Moments) -> np.ndarray | None:
    """What to take off each channel, if that is worth a step."""
    mean, gain = moments.channel_mean(), site.channel_gain
    is_off_centre = gain @ mean**2 > _LEAST_SHARE * (gain @ moments.channel_power())
    return (_TAKEN * mean).astype(np.float32) if is_off_centre else None


def add_to_input(model: ir.Model, layers: Sequence[ir.Node], term: ir.Value) -> None:
    """Make these nodes, which read one tensor, read its sum with `term`."""
    first, x = layers[0], layers[0].inputs[0]
    assert x is not None
    add = dialect_of(model).build("Add", [x, term], {})
    add.name, total = f"{term.name}/add", add.outputs[0]
    total.name, total.type, total.shape = f"{term.name}/sum", x.type, x.shape
    model.graph.insert_before(first, add)
    for node in layers:
        node.replace_input_with(0, total)


def write_centred(model: ir.Model, centres: Sequence[tuple[Site, np.ndarray]]) -> None:
    nodes = {node.name: node for node in model.graph}
    for site, centre in centres:
        tensor = ir.Tensor(site.lead.along_channels(-centre), name=f"{site.lead.node}/centre")
        term = ir.val(str(tensor.name), tensor.dtype, tensor.shape, const_value=tensor)
        model.graph.register_initializer(term)
        add_to_input(model, [nodes[layer.node] for layer in site.layers], term)
