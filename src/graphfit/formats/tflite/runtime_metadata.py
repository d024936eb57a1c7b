"""TAC's `.rtmeta` flatbuffer: the device that each op of a TFLite file should run on, and what it costs."""

from collections.abc import Mapping, Sequence

import flatbuffers
import numpy as np

_UNSUPPORTED = -1.0
Advice = tuple[str, Mapping[str, float | None]]  # The device, and the costs by device.


def _vector(builder: flatbuffers.Builder, offsets: Sequence[int]) -> int:
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


def _table(builder: flatbuffers.Builder, *offsets: int) -> int:
    builder.StartObject(len(offsets))
    for slot, offset in enumerate(offsets):
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    return builder.EndObject()


def runtime_metadata(subgraphs: Sequence[Sequence[Advice | None]]) -> bytes:
    """For each op of each subgraph, in the file's order. An op without advice gets no entry."""
    builder = flatbuffers.Builder()
    devices = sorted({advice[0] for ops in subgraphs for advice in ops if advice})

    def entry(index: int, device: str, costs: Mapping[str, float | None]) -> int:
        listed = [_UNSUPPORTED if costs.get(name) is None else costs[name] for name in devices]
        vector = builder.CreateNumpyVector(np.array(listed, np.float32))
        builder.StartObject(3)
        builder.PrependInt32Slot(0, index, 0)
        builder.PrependUint8Slot(1, devices.index(device), 0)
        builder.PrependUOffsetTRelativeSlot(2, vector, 0)
        return builder.EndObject()

    tables = [
        _table(
            builder, _vector(builder, [entry(index, *advice) for index, advice in enumerate(ops) if advice])
        )
        for ops in subgraphs
    ]
    hardware = _table(builder, _vector(builder, [builder.CreateString(name) for name in devices]))
    builder.Finish(_table(builder, hardware, _vector(builder, tables)))
    return bytes(builder.Output())
