"""The choices that make up a placement."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec


class Alternative(msgspec.Struct, frozen=True, order=True):
    """One way to run a piece."""

    target: str
    precision: str
    dynamic_group: int = 0  # Engines take one size of dynamic groups for a whole stage.
    rewrites: tuple[str, ...] = ()  # A described target's, which make the piece legal or cheaper there.

    def __str__(self) -> str:
        return f"{self.target} {self.precision}"


class Placement(msgspec.Struct, frozen=True):
    pieces: tuple[Alternative, ...]
    recipes: tuple[tuple[int, int], ...] = ()  # (site, recipe) for the sites in int8.

    @property
    def lead(self) -> Alternative:
        """The one that most pieces take."""
        return max(self.pieces, key=self.pieces.count)

    @property
    def is_exact(self) -> bool:
        return not self.recipes and all(each.precision == "float32" for each in self.pieces)


class Cost(msgspec.Struct, frozen=True):
    seconds: float  # Or an estimate in the described targets' unit.
    squared_error: float = 0.0  # Small independent errors add in squares.
    size: int = 0  # Bytes of weights.


class PieceOption(msgspec.Struct, frozen=True):
    piece: int
    alternative: Alternative
    cost: Cost


class SiteOption(msgspec.Struct, frozen=True):
    """A recipe for a site, open where its piece takes `alternative`. Its cost adds to the piece's."""

    site: int
    recipe: int
    piece: int
    alternative: Alternative
    cost: Cost


class Link(msgspec.Struct, frozen=True):
    """What a boundary between two pieces costs, unless they take one alternative and so merge."""

    source: int
    sink: int
    seconds: float
    seconds_across_targets: float

    def between(self, source: Alternative, sink: Alternative) -> float:
        if source == sink:
            return 0.0
        return self.seconds if source.target == sink.target else self.seconds_across_targets


class Toll(NamedTuple):
    """Paid once if `source` takes one of `sent`, and any of `sinks` takes one of its `wanted`."""

    price: float
    source: int
    sent: frozenset[Alternative]
    sinks: tuple[int, ...]
    wanted: tuple[frozenset[Alternative], ...]


def price_steps(prices: Mapping[Alternative, float]) -> Iterator[tuple[float, frozenset[Alternative]]]:
    """Prices as the steps that add up to them, each with the alternatives that pay it.

    As tolls, these give the solver a far tighter relaxation than one toll for each price would.
    """
    paid = 0.0
    for price in sorted(set(prices.values()) - {0}):
        yield price - paid, frozenset(each for each in prices if prices[each] >= price)
        paid = price


class Costs(msgspec.Struct):
    """Pieces are numbered from 0, each after those that it reads."""

    pieces: list[PieceOption]
    sites: list[SiteOption]
    links: list[Link]
    tolls: list[Toll] = []
    # For each piece that does work, those that it reads. With these, the solver groups pieces into stages.
    reads: list[tuple[int, ...]] = []
    launches: dict[str, float] = {}  # By target: what each of its stages costs.
    memory: dict[str, float] = {}  # By target: the most that the sizes of its pieces may add up to.
