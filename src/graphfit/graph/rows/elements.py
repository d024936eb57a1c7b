"""The few numbers that a mask turns into, followed through elementwise ops.

Weights and activations are taken to be finite, and small beside the number with which a model masks.
"""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

_HUGE = 9e3  # The mildest mask in use is -1e4, which some formats round.
_MAX_CHOICES = 4


class Some(enum.Enum):
    ORDINARY = enum.auto()
    LOW = enum.auto()  # So far below the ordinary that Softmax gives it no weight.


Element: TypeAlias = float | Some
Choices: TypeAlias = frozenset[Element]  # What an element may be.

ORDINARY: Choices = frozenset([Some.ORDINARY])
ANYTHING: Choices = frozenset(Some)  # Neither certainly low nor certainly ordinary.
ZERO: Choices = frozenset([0])
ONE: Choices = frozenset([1])


def is_low(element: Element) -> bool:
    return element is Some.LOW if isinstance(element, Some) else element <= -_HUGE


def is_ordinary(element: Element) -> bool:
    return element is Some.ORDINARY if isinstance(element, Some) else abs(element) < _HUGE


def of_constant(array: np.ndarray) -> Choices:
    if not array.size or array.dtype.kind not in "biuf":
        return ORDINARY
    low, high = array.min().item(), array.max().item()
    if math.isnan(low):
        return ANYTHING
    return frozenset([low]) if low == high else blurred([low, high])


def blurred(elements: Sequence[Element]) -> Choices:
    """What may come of these elements in a way that is not followed."""
    return ORDINARY if all(map(is_ordinary, elements)) else ANYTHING


def combined(kind: str, operands: Sequence[Choices], compute: Callable[[Sequence], Choices]) -> Choices:
    """The result of an elementwise op. `compute` applies it to numbers."""
    results: set[Element] = set()
    for elements in itertools.product(*operands):
        is_vague = any(isinstance(element, Some) for element in elements)
        results |= _despite_vagueness(kind, elements) if is_vague else compute(elements)
    return frozenset(results) if len(results) <= _MAX_CHOICES else blurred(list(results))


def _despite_vagueness(kind: str, elements: Sequence[Element]) -> Choices:
    first, last = elements[0], elements[-1]
    if kind == "Where":
        return frozenset(elements[1:] if isinstance(first, Some) else [elements[1] if first else last])
    if kind == "Identity":
        return frozenset([first])
    if kind in ("Mul", "And") and 0 in elements and Some.LOW not in elements:  # Low may be infinite.
        return ZERO
    if kind == "Div" and first == 0:
        return ZERO
    if kind == "Or" and 1 in elements:
        return ONE
    if kind == "Sub" and not isinstance(last, Some):
        kind, elements = "Add", [first, -last]
    if kind in ("Add", "Sum") and any(map(is_low, elements)):
        return frozenset([Some.LOW]) if all(is_low(e) or is_ordinary(e) for e in elements) else ANYTHING
    return blurred(elements)
