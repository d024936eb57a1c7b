"""The keys of a target's description. An unknown one is an error."""

import sys
from typing import Annotated, Any, Literal

import msgspec

Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Rate = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1)]

MICROSECONDS = "us"
ANY_OP = "*"


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Rates(_Table, frozen=True):
    """An op costs the sum of these terms."""

    fixed: Amount = 0
    per_operation: Amount = 0
    per_input_element: Amount = 0
    per_output_element: Amount = 0


class Limits(_Table, frozen=True):
    dtypes: list[str] | None = None
    min_rank: Count | None = None
    max_rank: Count | None = None
    max_dim: Positive | None = None
    max_batch: Positive | None = None
    max_channels: Positive | None = None
    max_kernel: Positive | None = None
    max_kernel_area: Positive | None = None
    max_stride: Positive | None = None
    max_dilation: Positive | None = None
    max_depth_multiplier: Positive | None = None
    constant_inputs: list[Count] | None = None
    needs_bias: bool | None = None
    same_quantization: bool | None = None
    attributes: dict[str, list[Any]] | None = None


class Entry(Limits, frozen=True):
    """One op. Its limits take the place of the general ones."""

    cost: Amount | Rates | None = None
    fuses: list[str] = []


class Pricing(_Table, frozen=True):
    source: Literal["assumed", "datasheet", "measured"] = "assumed"
    unit: Annotated[str, msgspec.Meta(min_length=1)] = MICROSECONDS
    # In the unit:
    op: Amount | Rates | None = None  # For ops without a cost of their own.
    factors: dict[str, Amount] = {}
    scale: Rate = 1  # On the whole cost of every op.
    launch: Amount = 0
    transfer: Amount = 0
    transfer_per_byte: Amount = 0
    convert_per_element: Amount | None = None
    # From a datasheet. These add to the above, and need microseconds as the unit.
    peak_gops: dict[str, Rate] = {}
    memory_gb_per_s: Rate | None = None
    host_link_gb_per_s: Rate | None = None
    launch_us: Amount = 0


class Description(_Table, frozen=True):
    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.:+-]*\Z")]
    ops: dict[str, Entry | bool]
    summary: str = ""
    device: str | None = None  # "cpu" makes it the host. Without it, a name with the word "cpu" does.
    static_shapes: bool = False
    memory_mib: Rate | None = None
    rewrites: list[str] | None = None  # All of them, if this is left out.
    cost: Pricing = Pricing()
    limits: Limits = Limits()
