"""The time that a search has left."""

import math
import time


class OutOfTime(Exception):
    """The time limit has come. The search ends with the best plan that it has verified."""


class Clock:
    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.limit - self.elapsed

    def share(self, fraction: float) -> "Clock":
        """A clock that starts now and runs for this share of the time left."""
        return Clock(fraction * self.left)

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime
