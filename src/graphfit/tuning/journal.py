"""What earlier searches measured of the same model and samples, so that another budget is answered fast."""

import functools
import hashlib
from pathlib import Path

import msgspec
import numpy as np

from graphfit.measure.cache import Cache, default_folder
from graphfit.measure.clock import Clock
from graphfit.plan.machine import this_machine
from graphfit.tuning.request import Request

_PAUSE_SECONDS = 1.0
_STORING_SHARE = 0.01  # Of the search's time.


class Entry(msgspec.Struct):
    """Of one candidate. None of it depends on the budget."""

    lossy_pieces: frozenset[int] = frozenset()
    can_clip: bool = False
    size: int | None = None
    seconds: float | None = None
    interval: tuple[float, float] = (0, 0)
    is_exact: bool | None = None
    errors: dict[int, list[np.ndarray]] = {}  # By sample.
    faster_than: dict[str, bool] = {}  # By the key of a rival in a close race.


class Journal(dict[str, Entry]):
    """Entries by their candidate's key. It is stored now and then, so that a killed search can resume."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.get("journal", dict[str, Entry]) or {})
        self._cache, self._pause = cache, Clock(_PAUSE_SECONDS)

    def setdefault(self, key: str, default: Entry, /) -> Entry:
        if self._pause.left < 0:
            self.store()
        return super().setdefault(key, default)

    def store(self) -> None:
        watch = Clock()
        self._cache.put("journal", dict(self))
        self._pause = Clock(max(_PAUSE_SECONDS, watch.elapsed / _STORING_SHARE))


@functools.cache
def _own_code() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def cache_for(request: Request) -> Cache:
    options, judge = request.options, request.judge
    machine = this_machine({request.dialect.engine, *(target.name for target in request.targets)})
    return Cache(
        # A function has no name to file its errors under.
        default_folder() if options.cache and not callable(options.metric) else None,
        _own_code(),
        machine,
        request.digest,
        request.traffic.digest,
        [target.name for target in request.targets],
        [
            request.threads,
            request.is_lossy,
            judge.budget.metric,
            [x / min(judge.limits) for x in judge.limits],
        ],
        [options.seed, options.objective, options.mask, options.time_limit, str(dict(options.shapes))],
    )
