"""One form of the model, cut into pieces, with its layers and what each target refuses."""

import bisect
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import onnx_ir as ir

from graphfit.formats import dialect_of, kind_of
from graphfit.formats.digest import digest
from graphfit.graph import kinds, walk
from graphfit.graph.layers import Site, sites_of
from graphfit.graph.origin import origin, set_origin
from graphfit.graph.pieces import with_input_shapes
from graphfit.placement import annotate, cut
from graphfit.placement.alternatives import Alternative, Placement
from graphfit.targets.contract import Target

_SMOOTH = kinds.RESHAPING | kinds.named("Add Concat LogSoftmax Sigmoid Softmax Tanh Transpose")
_TAG = re.compile(r"gf(\d+)_")


def _tag_names(graph: ir.Graph) -> None:
    """Put each node's position into its names. Engines keep parts of names in the labels of their kernels."""
    names = {value: f"gf_constant{index}" for index, value in enumerate(graph.initializers.values())}
    for position, node in enumerate(graph):
        set_origin(node, [node])
        node.name = f"gf{position}_{node.op_type}"
        for value in node.inputs[1:2]:  # Of some formats, an engine keeps only the names of weights.
            if value is not None and value.is_initializer() and walk.use_count(value) == 1:
                names[value] = f"gf{position}_weights"
        names |= {value: f"gf{position}_{index}" for index, value in enumerate(node.outputs) if value.name}
    inner = [value for value in names if not (value.is_graph_input() or value.is_graph_output())]
    ir.convenience.rename_values(inner, [names[value] for value in inner])


class Layout:
    """`typical_shapes` are the input sizes by which work and bytes are judged."""

    def __init__(
        self,
        name: str,
        model: ir.Model,
        targets: Sequence[Target],
        typical_shapes: Mapping[str, Sequence[int | None]],
        pin_to_host: bool = True,
    ) -> None:
        self.name, self.source = name, model
        self.model = model = model.clone()
        self.targets = {target.name: target for target in targets}
        _tag_names(model.graph)
        dialect = dialect_of(model)
        dialect.infer_shapes(model)
        self.last_resort = Alternative(dialect.reference_target, "float32")
        self.nodes = list(model.graph)
        self.refusals = [annotate.refusals(node, targets, pin_to_host) for node in self.nodes]
        self.sites: list[Site] = sites_of(dialect.layers(model))
        self._position = {v.name: i for i, node in enumerate(self.nodes) for v in node.outputs}
        self._position |= {node.name: position for position, node in enumerate(self.nodes)}

        sized = with_input_shapes(model, typical_shapes)
        dialect.infer_shapes(sized)
        self.multiply_adds = [annotate.multiply_adds(node, dialect.channel_axis) for node in sized.graph]
        self.crossing = cut.crossing_bytes(sized.graph, [(min(own), max(own)) for own in self._site_nodes])
        outputs = model.graph.outputs
        if all(value.producer() for value in outputs) and len(set(outputs)) == len(outputs):
            self.cuts = cut.cut_positions(
                [annotate.work(node, dialect.channel_axis) for node in sized.graph],
                self.refusals,
                self.crossing,
            )
        else:
            self.cuts = [0, len(self.nodes)]  # No piece would own an output that no node of its own makes.

    @property
    def pieces(self) -> list[range]:
        """The positions of each one's nodes."""
        return [range(*ends) for ends in itertools.pairwise(self.cuts)]

    @cached_property
    def _site_nodes(self) -> list[list[int]]:
        return [
            [
                self._position[name]
                for layer in site.layers
                for name in (layer.node, layer.rectified or layer.output)
            ]
            for site in self.sites
        ]

    @cached_property
    def _site_at(self) -> dict[int, int]:
        return {position: site for site, own in enumerate(self._site_nodes) for position in own}

    @cached_property
    def heads(self) -> set[int]:
        """The sites that only smooth steps follow, none of which magnifies their noise."""
        last: set[ir.Node] = set()
        for node in reversed(self.nodes):
            readers = (reader for value in node.outputs for reader in value.consumers())
            if all(reader in last and kind_of(reader) in _SMOOTH for reader in readers):
                last.add(node)
        return {site for site in range(len(self.sites)) if last.issuperset(self.nodes_of(site))}

    @cached_property
    def digest(self) -> str:
        return digest(self.model)

    def piece_of(self, site: int) -> int:
        return bisect.bisect_right(self.cuts, self._site_nodes[site][0]) - 1

    def site_of_kernel(self, label: str) -> int | None:
        """The site whose work an executed kernel does, going by the first node in its label."""
        tag = _TAG.search(label)
        return self._site_at.get(int(tag[1])) if tag else None

    def positions_in(self, label: str) -> list[int]:
        """The nodes that went into an executed kernel."""
        return [position for position in map(int, _TAG.findall(label)) if position < len(self.nodes)]

    def nodes_of(self, site: int) -> list[ir.Node]:
        return [self.nodes[self._position[layer.node]] for layer in self.sites[site].layers]

    def multiply_adds_of(self, site: int) -> int:
        return sum(self.multiply_adds[self._position[layer.node]] for layer in self.sites[site].layers)

    def weight_bytes(self, piece: int) -> int:
        read = {value for position in self.pieces[piece] for value in walk.values_read(self.nodes[position])}
        return sum(value.const_value.nbytes for value in read if value.const_value is not None)

    def users_name(self, position: int) -> str:
        return origin(self.nodes[position])[0]

    def takes(self, piece: int, target: str) -> bool:
        return not any(target in self.refusals[position] for position in self.pieces[piece])

    def takes_int8(self, site: int, target: str) -> bool:
        return not any(self.targets[target].refusal(node, "int8") for node in self.nodes_of(site))

    def everywhere(self, alternative: Alternative) -> Placement:
        return Placement((alternative,) * len(self.pieces))

    def spread(self, alternative: Alternative) -> Placement:
        """`alternative` wherever its target takes the piece. The rest goes to a target that does."""
        others = [
            Alternative(name, "float32") for name, t in self.targets.items() if "float32" in t.precisions()
        ]
        return Placement(
            tuple(
                next(
                    (each for each in (alternative, *others) if self.takes(piece, each.target)),
                    self.last_resort,
                )
                for piece in range(len(self.pieces))
            )
        )
