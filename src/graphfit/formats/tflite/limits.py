"""How much a TFLite file may hold. A small file can name one table or buffer any number of times."""

from graphfit.errors import InputError
from graphfit.formats.onnx.limits import MAX_NESTING, MAX_NODES
from graphfit.formats.tflite.schema import tfl

MAX_TENSORS = 4 * MAX_NODES
MAX_RANK = 32
_MAX_READS_PER_SUBGRAPH = 64  # One that several ops call is read for each of them.
_SPARE_BYTES, _GROWTH = 1 << 30, 16  # What a file may unpack to: this much, and this many times its size.


class Allowance:
    """What is left for one file to use. The message of an InputError continues "Cannot read the file: "."""

    def __init__(self, data: bytes) -> None:
        root = tfl.Model.GetRootAs(data)
        self._bytes = _SPARE_BYTES + _GROWTH * len(data)
        self._reads = _MAX_READS_PER_SUBGRAPH * root.SubgraphsLength()
        self._ops = self._tensors = 0
        for subgraph in map(root.Subgraphs, range(root.SubgraphsLength())):
            ops, tensors = subgraph.OperatorsLength(), subgraph.TensorsLength()
            if 4 * (self._ops + ops + self._tensors + tensors) > len(data):
                raise ValueError("the file has no room for so many offsets")
            self._count(ops, tensors)
        self._ops = self._tensors = 0  # From here on, each call of a subgraph counts.

    def _count(self, ops: int, tensors: int) -> None:
        self._ops += ops
        self._tensors += tensors
        if self._ops > MAX_NODES or self._tensors > MAX_TENSORS:
            raise InputError(
                f"it has more than {MAX_NODES:,} ops or {MAX_TENSORS:,} tensors, counting each call of a "
                "subgraph. Export it in parts"
            )

    def add_call(self, index: int, callers: tuple[int, ...], ops: int, tensors: int) -> None:
        self._reads -= 1
        if index in callers or len(callers) > MAX_NESTING or self._reads < 0:
            raise InputError("its subgraphs call each other too deeply. Export it without recursion")
        self._count(ops, tensors)

    def add_bytes(self, count: int) -> None:
        """For sparse and float16 weights, strings and appended files."""
        self._bytes -= count
        if self._bytes < 0:
            raise InputError(
                f"its weights or appended files unpack to over {_SPARE_BYTES >> 30} GiB more than {_GROWTH} "
                "times its size. Export it again, with dense weights"
            )
