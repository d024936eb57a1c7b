"""A description, as the answers that placement needs. A plugin may override any of them."""

import math
import re
from collections.abc import Sequence

import msgspec

from graphfit.graph import kinds
from graphfit.rewrite.rule import Rule
from graphfit.targets.contract import Target
from graphfit.targets.described.limits import broken_limit
from graphfit.targets.described.op import Op, width
from graphfit.targets.described.schema import ANY_OP, Description, Entry, Limits, Rates

_MIB = 1 << 20
_USUAL_PRECISIONS = ("float32", "float16", "int8", "uint8", "hybrid")


def _completed(entry: Entry | bool, general: Limits) -> Entry | None:
    if entry is False:
        return None
    entry = Entry() if entry is True else entry
    missing = {key: getattr(general, key) for key in Limits.__struct_fields__ if getattr(entry, key) is None}
    return msgspec.structs.replace(entry, **missing)


class DescribedTarget(Target):
    """Its costs are estimates, in `unit`."""

    def __init__(self, description: Description, source: str = "") -> None:
        """`source` is the file that the description came from."""
        self.description, self.name, self.source = description, description.name, source or description.name
        is_cpu = "cpu" in re.split(r"[\W_]", self.name.lower())
        self.device = (description.device or ("cpu" if is_cpu else "accelerator")).lower()
        self._pricing = pricing = description.cost
        self.unit, self.launch = pricing.unit, pricing.launch + pricing.launch_us
        self.memory = (description.memory_mib or math.inf) * _MIB  # For the weights of all its ops.
        general = description.limits
        if general.dtypes is None and pricing.peak_gops and self.device != "cpu":
            general = msgspec.structs.replace(general, dtypes=list(pricing.peak_gops))
        self._entries = {name: _completed(entry, general) for name, entry in description.ops.items()}

    def describe(self) -> str:
        return f"{self.description.summary or 'A description'} (estimated costs)"

    def precisions(self) -> tuple[str, ...]:
        listed = [entry.dtypes or _USUAL_PRECISIONS for entry in self._entries.values() if entry]
        return tuple(name for name in _USUAL_PRECISIONS if any(name in each for each in listed))

    def rewrites(self) -> Sequence[str | Rule] | None:
        """The device rewrites that it wants: names of built-in ones, and rules. None stands for all."""
        return self.description.rewrites

    def entry(self, op: Op) -> tuple[str, Entry | None]:
        """The name that `op` goes by here, and its entry if it has one."""
        name = next((name for name in op.names if name in self._entries), None)
        return name or op.kind, self._entries.get(name or ANY_OP)

    def op_refusal(self, op: Op) -> str | None:
        """Why the target cannot run `op`, or None if it can."""
        name, entry = self.entry(op)
        if entry is None:
            is_misspelled = name.upper() in self._entries and name.upper() not in op.names
            return (
                f"{name} is not supported" + f" (the entry {name.upper()} does not name it)" * is_misspelled
            )
        if reason := broken_limit(op, entry):
            return reason
        if self.description.static_shapes and not all(each.is_static for each in op.data):
            return f"{op.kind} has sizes that are not fixed"
        if self.memory < math.inf and self._bytes(op) > self.memory:
            return f"{op.kind} needs more than the {self.memory / _MIB:g} MiB of memory"
        reason = next(filter(None, map(self.op_refusal, op.inner)), None)
        return reason and f"inside {op.kind}, {reason}"

    def fuses(self, op: Op, follower: Op) -> bool:
        """Whether `follower` comes for free when it alone reads the result of `op`."""
        entry = self.entry(op)[1]
        return entry is not None and not set(follower.names).isdisjoint(entry.fuses)

    @staticmethod
    def _bytes(op: Op) -> float:
        return (op.input_elements + op.output_elements) * width(op.precision)

    def _general_work(self, op: Op) -> float:
        pricing, microseconds = self._pricing, 0.0
        if peaks := pricing.peak_gops:
            microseconds += op.operations / (1e3 * peaks.get(op.precision, min(peaks.values())))
        if pricing.memory_gb_per_s and op.kind not in kinds.RESHAPING:
            # A lookup reads as much of its table as it writes.
            moved = 2 * op.output_elements * width(op.precision) if op.kind == "Gather" else self._bytes(op)
            microseconds += moved / (1e3 * pricing.memory_gb_per_s)
        return microseconds

    def op_cost(self, op: Op) -> float:
        """What `op` costs here, or would cost if it were supported. A body counts once."""
        pricing, entry = self._pricing, self.entry(op)[1]
        own = entry.cost if entry else None
        given = pricing.op if own is None else own
        rates = given if isinstance(given, Rates) else Rates(given or 0)
        work = (
            rates.per_operation * op.operations
            + rates.per_input_element * op.input_elements
            + rates.per_output_element * op.output_elements
            + (self._general_work(op) if own is None else 0)
        )
        cost = pricing.scale * (rates.fixed + pricing.factors.get(op.precision, 1) * work)
        return cost + sum(map(self.op_cost, op.inner))

    def transfer_cost(self, size: int) -> float:
        """Of moving a tensor of `size` bytes to or from the device."""
        pricing = self._pricing
        link = size / (1e3 * pricing.host_link_gb_per_s) if pricing.host_link_gb_per_s else 0
        return pricing.transfer + pricing.transfer_per_byte * size + link

    def conversion_cost(self, elements: int) -> float:
        """Of quantizing or dequantizing a tensor at the edge of the ops that run in another type."""
        pricing = self._pricing
        if pricing.convert_per_element is not None:
            return pricing.convert_per_element * elements
        bandwidth = pricing.memory_gb_per_s or pricing.host_link_gb_per_s
        return (width("float32") + width("int8")) * elements / (1e3 * bandwidth) if bandwidth else 0
