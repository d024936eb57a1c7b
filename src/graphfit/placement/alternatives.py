"""The choices that make up a placement."""

import msgspec


class Alternative(msgspec.Struct, frozen=True, order=True):
    """One way to run a piece."""

    target: str
    precision: str
    dynamic_group: int = 0  # Engines take one size of dynamic groups for a whole stage.

    def __str__(self) -> str:
        return f"{self.target} {self.precision}"


class Placement(msgspec.Struct, frozen=True):
    pieces: tuple[Alternative, ...]
    recipes: tuple[tuple[int, int], ...] = ()  # (site, recipe) for the sites in int8.

    @property
    def is_exact(self) -> bool:
        return not self.recipes and all(each.precision == "float32" for each in self.pieces)


class Cost(msgspec.Struct, frozen=True):
    seconds: float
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


class Costs(msgspec.Struct):
    pieces: list[PieceOption]
    sites: list[SiteOption]
    links: list[Link]
