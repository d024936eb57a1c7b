"""Sizes that are known only at run time, as integer polynomials over non-negative symbols.

Equal polynomials are equal sizes. Unequal ones may or may not be.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeAlias

_MAX_TERMS = 16
_ANONYMOUS = "?"
_serial = itertools.count()

Terms: TypeAlias = dict[tuple[str, ...], int]


class Sym:
    """A size such as `2*batch*length + 1`. It adds, subtracts and multiplies with ints and its own kind."""

    __slots__ = ("_hash", "formula", "terms")

    def __init__(self, terms: Terms, formula: tuple = ()) -> None:
        self.terms = terms
        self.formula = formula  # For a symbol made by `derived`: what it stands for.
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sym) and self.terms == other.terms)

    def __add__(self, other: "Dim") -> "Dim":
        if not isinstance(other, Sym) and other == 0:
            return self
        terms = dict(self.terms)
        for factors, weight in _terms(other).items():
            terms[factors] = terms.get(factors, 0) + weight
        return _from_terms(terms)

    def __mul__(self, other: "Dim") -> "Dim":
        if not isinstance(other, Sym) and other == 1:
            return self
        terms: Terms = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            factors = tuple(sorted(left + right))
            terms[factors] = terms.get(factors, 0) + a * b
        return _from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    @property
    def is_named(self) -> bool:
        """Whether it is made only of dimensions that the model's inputs name."""
        return not any(name.startswith(_ANONYMOUS) for factors in self.terms for name in factors)

    def __repr__(self) -> str:
        parts = [
            "*".join(factors if weight == 1 and factors else (str(weight), *factors))
            for factors, weight in sorted(self.terms.items(), reverse=True)
        ]
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Sym:
    return Sym({(name,): 1})


def fresh(formula: tuple = ()) -> Sym:
    """A size that is known to equal no other."""
    return Sym({(f"{_ANONYMOUS}{next(_serial)}",): 1}, formula)


@functools.lru_cache(maxsize=1 << 16)
def derived(*formula: Hashable) -> Sym:
    """A symbol for a size that no polynomial gives. The same formula gives the same symbol."""
    return fresh(formula)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def is_static(shape: Shape | None) -> bool:
    return shape is not None and Sym not in map(type, shape)


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b is certain."""
    return all(weight >= 0 for weight in _terms(a - b).values())


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_least(b, a) else b if at_least(a, b) else derived("min", frozenset((a, b)))


def quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b where that is certain to leave no remainder."""
    if b == 0:
        return None
    if a == b:
        return 1
    if len(divisor := _terms(b)) != 1:
        ratio = next(iter(_terms(a).items()))
        candidates = (quotient(_from_terms(dict([ratio])), _from_terms({f: w})) for f, w in divisor.items())
        return next((c for c in candidates if c is not None and c * b == a), None)
    ((names, weight),) = divisor.items()
    terms = {}
    for factors, total in _terms(a).items():
        left = Counter(factors)
        left.subtract(names)
        if total % weight or min(left.values(), default=0) < 0:
            return None
        terms[tuple(sorted(left.elements()))] = total // weight
    return _from_terms(terms)


def broadcast(a: Shape, b: Shape) -> Shape | None:
    """The shape of an elementwise result, or None where the two cannot be combined."""
    if a == b:
        return a
    if len(a) < len(b):
        a, b = b, a
    dims = list(a)
    for axis, (x, y) in enumerate(zip(a[len(a) - len(b) :], b, strict=True), len(a) - len(b)):
        if x == y or y == 1:
            continue
        if x == 1:
            dims[axis] = y
        elif isinstance(x, Sym) and isinstance(y, Sym):
            dims[axis] = _broadcast_symbols(x, y)
        elif isinstance(x, Sym):
            dims[axis] = y
        elif not isinstance(y, Sym):
            return None
    return tuple(dims)


def _broadcast_symbols(a: Sym, b: Sym) -> Sym:
    for size, clamped in ((a, b), (b, a)):
        # A table of positions cut to the input's length: past the table's end, the model fails anyway.
        if clamped.formula[:1] == ("min",) and size in clamped.formula[1]:
            (limit,) = clamped.formula[1] - {size}
            if at_least(limit, 2):
                return size
    parts = [dim.formula[1] if dim.formula[:1] == ("broadcast",) else frozenset((dim,)) for dim in (a, b)]
    merged = parts[0] | parts[1]
    return derived("broadcast", merged) if len(merged) <= _MAX_TERMS else fresh()


def _terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else {(): int(dim)}


def _from_terms(terms: Terms) -> Dim:
    terms = {factors: weight for factors, weight in terms.items() if weight}
    if not terms.keys() - {()}:
        return terms.get((), 0)
    if len(terms) > _MAX_TERMS or max(map(len, terms)) > _MAX_TERMS:
        # The difference of two symbols, because the polynomial may be negative.
        return Sym(fresh().terms | dict.fromkeys(fresh().terms, -1))
    return Sym(terms)
