"""The units' choices and the tensors between them, as costs for the solver."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence

from graphfit.placement.alternatives import (
    Alternative,
    Cost,
    Costs,
    PieceOption,
    Placement,
    Toll,
    price_steps,
)
from graphfit.placing.choices import FUSED, Choices, Menu, is_exact
from graphfit.placing.units import Flow
from graphfit.targets.described.op import EIGHT_BITS, Tensor

Open = frozenset[Alternative]
_Template = tuple[float, Open, tuple[Open, ...]]


class Pricing:
    """The host is one more piece, after the units. It holds the model's inputs and wants its outputs."""

    def __init__(self, menu: Menu) -> None:
        self.menu, self._targets, self._units = menu, menu.targets, menu.study.units
        self.on_host = Alternative(menu.targets.host.name, "")
        self.reads = menu.study.reads()
        self.launches = {target.name: target.launch for target in menu.targets.all}
        self._precisions = [*(unit.op.precision for unit in self._units), ""]
        self._templates: dict[Hashable, list[_Template]] = {}

    def _transfers(self, tensor: Tensor, source: Open, sinks: Sequence[Open]) -> Iterator[_Template]:
        """A tensor is sent to each target once, at the price of the slower of the two links."""
        links = {name: target.transfer_cost(tensor.bytes) for name, target in self._targets.by_name.items()}
        for name in sorted({each.target for sink in sinks for each in sink}):
            wanted = tuple(frozenset(each for each in sink if each.target == name) for sink in sinks)
            prices = {each: max(links[each.target], links[name]) for each in source if each.target != name}
            if tensor.dtype == "undefined":  # No stage could declare it as an input.
                prices = dict.fromkeys(prices, math.inf)
            yield from ((price, sent, wanted) for price, sent in price_steps(prices))

    def _conversions(self, tensor: Tensor, ends: Sequence[tuple[Open, str]]) -> Iterator[_Template]:
        """A tensor keeps the model's type, except between units that one target runs in another type."""
        if tensor.dtype not in ("float32", *EIGHT_BITS):
            return
        forms = [
            {
                each: (each.target, each.precision) if own not in (each.precision, "hybrid") else None
                for each in open_to
            }
            for open_to, own in ends
        ]
        source, *sinks = forms
        for form in sorted({form for each in forms for form in each.values() if form}):
            price = self._targets.by_name[form[0]].conversion_cost(tensor.elements)
            for is_leaving in (True, False):
                sent = frozenset(each for each in source if (source[each] == form) == is_leaving)
                wanted = tuple(
                    frozenset(a for a in sink if (sink[a] == form) != is_leaving) for sink in sinks
                )
                if price and sent and any(wanted):
                    yield price, sent, wanted

    def tolls(self, flow: Flow, open_to: Sequence[Open]) -> list[Toll]:
        tensor = self.menu.study.describer.tensor(flow.value)
        ends = tuple([(open_to[piece], self._precisions[piece]) for piece in (flow.source, *flow.sinks)])
        if (key := (tensor, ends)) not in self._templates:
            source, *sinks = (each for each, _ in ends)
            self._templates[key] = [*self._transfers(tensor, source, sinks), *self._conversions(tensor, ends)]
        return [
            Toll(price, flow.source, sent, flow.sinks, wanted) for price, sent, wanted in self._templates[key]
        ]

    def _fusions(self, open_to: Sequence[Open]) -> Iterator[Toll]:
        for follower, leader in self.menu.leaders.items():
            for fused in sorted(each for each in open_to[follower] if FUSED in each.rewrites):
                others = open_to[leader] - {Alternative(fused.target, fused.precision)}
                yield Toll(math.inf, leader, others, (follower,), (frozenset([fused]),))

    def costs(self, choices: Sequence[Choices] | None = None) -> Costs:
        choices = self.menu.choices if choices is None else choices
        open_to = [*map(frozenset, choices), frozenset([self.on_host])]
        options = [
            PieceOption(i, each, choice.cost) for i, own in enumerate(choices) for each, choice in own.items()
        ]
        tolls = [toll for flow in self.menu.study.flows for toll in self.tolls(flow, open_to)]
        return Costs(
            pieces=[*options, PieceOption(len(choices), self.on_host, Cost(0))],
            sites=[],
            links=[],
            tolls=[*tolls, *self._fusions(open_to)],
            reads=self.reads,
            launches=self.launches,
            memory={target.name: target.memory for target in self._targets.all if target.memory < math.inf},
        )

    def first_fit(self, order: Collection[str]) -> Placement:
        """Each unit on the first of these targets that has an exact choice for it, or else on another."""
        rank = {name: place for place, name in enumerate(order)}

        def first(choices: Choices) -> Alternative:
            return min(
                choices,
                key=lambda each: (
                    FUSED in each.rewrites or not is_exact(choices[each]),
                    rank.get(each.target, len(rank)),
                ),
            )

        return Placement((*map(first, self.menu.choices), self.on_host))
