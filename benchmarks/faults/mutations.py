"""Seeded damage to a file: to its bytes, or to one field, so that it still parses and reaches deeper code."""

import copy
import functools
import io
import json
import random
import re
import struct

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as tfl
from google.protobuf.message import Message

NUMBERS = [0, 0, 1, 1, -1, -1, 2, 3, 4, 5, 7, -2, -9, 64, 255, 2**16, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-40, 3e38, float("inf"), float("nan")]
TEXTS = ["", " ", "*", "(", "../x", "a\0b", "[red]<b>", "\x1b[2J", "é" * 200, "ort:cpu", "int8", "Add", "x"]
_TOKEN = re.compile(rb'"[^"\n]*"|[\w.+-]+|\n|[^\s\w]')
_DTYPES = ["?", "i1", "u1", ">i4", "u8", "f2", "f8", "c8", "U3", "S3", "O", "M8[s]", "V4"]


def of_bytes(data: bytes, rng: random.Random) -> bytes:
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, size = rng.randrange(len(damaged) + 1), rng.choice([1, 2, 4, 16, 200])
        match rng.randrange(8):
            case 0:
                del damaged[at:]
            case 1:
                del damaged[at : at + size]
            case 2:
                damaged[at:at] = damaged[at : at + size]
            case 3:
                damaged[at : at + size] = rng.randbytes(size)
            case 4 | 5:
                at -= at % 4
                damaged[at : at + 4] = (rng.choice(NUMBERS) % 2**32).to_bytes(4, "little")
            case _:
                damaged[at : at + 1] = [byte ^ 1 << rng.randrange(8) for byte in damaged[at : at + 1]]
    return bytes(damaged)


def of_text(data: bytes, rng: random.Random) -> bytes:
    """A word, number or sign gives way to another, mostly to one of its own kind."""
    tokens = list(_TOKEN.finditer(data))
    pattern, odd = rng.choice(
        [
            (rb"\d", map(str, NUMBERS + FLOATS + [1e308])),
            (rb'"', map(json.dumps, TEXTS)),
            (rb"", ["true", "[]", "{}", "[" * 2000, "9" * 5000, *TEXTS]),
        ]
    )
    alike = [token for token in tokens if re.match(pattern, token[0])] or tokens
    token, other = rng.choice(alike), rng.choice([rng.choice(alike)[0], rng.choice([*odd]).encode()])
    return data[: token.start()] + other + data[token.end() :]


def _places(item):
    """Each value inside a message, a schema object or a JSON value, with the function that replaces it."""
    if isinstance(item, Message):
        found = [(value, functools.partial(setattr, item, key.name)) for key, value in item.ListFields()]
    elif isinstance(item, dict) or hasattr(item, "__dict__"):
        fields = item if isinstance(item, dict) else vars(item)
        found = [(value, functools.partial(fields.__setitem__, key)) for key, value in fields.items()]
    elif _is_list(item):
        found = [(value, functools.partial(item.__setitem__, at)) for at, value in enumerate(item[:64])]
    else:
        return
    for value, replace in found:
        if isinstance(value, np.ndarray):
            replace(value := value.tobytes() if value.dtype == np.uint8 else value.tolist())
        if value is not None:
            yield value, replace
            yield from _places(value)


def _is_list(item) -> bool:
    return hasattr(item, "append")


def _change(root, rng: random.Random) -> None:
    places = list(_places(root))
    value, replace = rng.choice(places)
    sibling = rng.choice([other for other, _ in places if type(other) is type(value)])
    if _is_list(value) and len(value):
        at = rng.randrange(len(value))
        value.pop(at) if rng.random() < 0.6 else value.append(copy.deepcopy(value[at]))
    elif isinstance(value, Message):
        value.Clear() if rng.random() < 0.5 else value.CopyFrom(copy.deepcopy(sibling))
    elif isinstance(value, bool):
        replace(not value)
    elif isinstance(value, int):
        replace(rng.choice([rng.choice(NUMBERS), rng.randrange(160), value + 1, value - 1, sibling]))
    elif isinstance(value, float):
        replace(rng.choice(FLOATS))
    elif isinstance(value, str):
        replace(rng.choice([sibling, sibling, rng.choice(TEXTS)]))
    elif isinstance(value, bytes):
        replace(of_bytes(value, rng))
    else:
        replace(rng.choice([None, copy.deepcopy(sibling)]))


def _of_fields(parse, pack):
    def mutate(data: bytes, rng: random.Random) -> bytes:
        while True:
            root = parse(data)
            try:
                for _ in range(rng.choice([1, 1, 2])):
                    _change(root, rng)
                return pack(root)
            except (AttributeError, OverflowError, TypeError, ValueError, struct.error):
                continue  # The format cannot state that value.

    return mutate


def _pack_tflite(root) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def of_message(kind: type[Message]):
    return _of_fields(kind.FromString, kind.SerializeToString)


of_tflite = _of_fields(tfl.ModelT.InitFromPackedBuf, _pack_tflite)
of_json = _of_fields(json.loads, lambda root: json.dumps(root).encode())


def of_arrays(data: bytes, rng: random.Random) -> bytes:
    """A whole `.npz` file, with one array of another name, type, shape or content."""
    arrays = dict(np.load(io.BytesIO(data)))
    array = arrays.pop(name := rng.choice(list(arrays)))
    match rng.randrange(5):
        case 0:
            name = rng.choice(TEXTS)
        case 1:
            array = np.ones(array.shape, np.int32).astype(rng.choice(_DTYPES))
        case 2:
            array = np.resize(array, [rng.choice([0, 1, 2, size]) for size in array.shape])
        case 3:
            array = rng.choice([array[0], array[None], array.ravel(), array.flat[0], array.T])
        case _:
            array = np.full(array.shape, rng.choice(NUMBERS + FLOATS))
    np.savez(file := io.BytesIO(), **arrays | {name: array})
    return file.getvalue()
