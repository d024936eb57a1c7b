"""Descriptions as TOML files: the shipped ones, and users' own."""

import difflib
import functools
import itertools
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import onnx

from graphfit.errors import InputError
from graphfit.formats.tflite.vocabulary import SHARED
from graphfit.targets.described.op import ATTRIBUTES, PRECISIONS
from graphfit.targets.described.schema import ANY_OP, MICROSECONDS, Description, Entry, Limits

SHIPPED = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
_OTHER_KINDS = "BatchMatMul DepthwiseConv GroupedConv Pack Rsqrt Square SquaredDifference StridedSlice Unpack"
# TFLite's ops that are spelled as ONNX's are, apart from the letter case.
_NAMESAKES = {*SHARED, "BITCAST", "CUMSUM", "IF", "MULTINOMIAL", "RANGE", "UNIQUE", "WHERE"}
_DATASHEET_KEYS = ("peak_gops", "memory_gb_per_s", "host_link_gb_per_s", "launch_us")
_Table = TypeVar("_Table")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names what `word` may have meant, or else what there is."""
    by_case = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(word.lower(), by_case):
        return f"Perhaps: {', '.join(by_case[name] for name in near)}."
    names = sorted(by_case.values())
    return (
        f"There are: {', '.join(names[:12])}{' and more' * (len(names) > 12)}." if names else "There is none."
    )


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(f"{path} nests lists or tables too deeply. Look for stray brackets.") from None
    except ValueError as error:  # Also for a number of thousands of digits.
        # The parser gives the line of a repeated key, but not the key.
        lines, at = text.rstrip().split("\n"), re.search(r"line (\d+)", str(error))
        line = lines[min(int(at[1]), len(lines)) - 1 if at else -1].strip()
        advice = (
            "Give each key once." if re.search("overwrite|twice|Duplicate", str(error)) else "Correct it."
        )
        raise InputError(f"{path} is no valid TOML: {error}, in `{line}`. {advice}") from error


def converted(table: object, form: type[_Table], source: object, key: str = "") -> _Table:
    """`table` as `form`. An error names `source`, and the key within it."""
    try:
        return msgspec.convert(table, form)
    except msgspec.ValidationError as error:
        fault, _, inner = str(error).partition(" - at `$")
        at = f"{key}{inner.rstrip('`')}".lstrip(".")
        fault = fault.replace("Object contains unknown field", "Unknown key").replace(" | null", "")
        fault = fault.replace("Object missing required field", "Missing key").replace("object", "table")
        fault = re.sub(r"Expected `str` matching regex.*", "Use only letters, digits and . : + - _", fault)
        raise InputError(f"{source}: {at}{': ' * bool(at)}{fault}.") from error


def require_among(words: Iterable[str], known: Collection[str], what: str, source: object, key: str) -> None:
    for word in words:
        if word not in known:
            raise InputError(f"{source}: {key}: There is no {what} {word!r}. {suggestion(word, known)}")


@functools.cache
def _op_names() -> frozenset[str]:
    return frozenset([*(each.name for each in onnx.defs.get_all_schemas()), *_OTHER_KINDS.split(), ANY_OP])


def is_op_name(name: str) -> bool:
    """TFLite's own names are in capitals, and other domains' ops are written as domain::Op."""
    if name in _op_names() or name in _NAMESAKES or "::" in name:
        return True
    return bool(re.fullmatch(r"[A-Z][A-Z\d_]+", name)) and name not in map(str.upper, _op_names())


def check_op_names(names: Iterable[str], path: object, key: str) -> None:
    require_among(itertools.filterfalse(is_op_name, names), _op_names(), "op", path, key)


def _check(description: Description, path: Path) -> None:
    pricing = description.cost
    entries = {f"ops.{name}": each for name, each in description.ops.items() if each is not False}
    check_op_names(description.ops, path, "ops")
    for key, each in {"limits": description.limits, **entries}.items():
        if isinstance(each, Limits):
            require_among(each.dtypes or (), PRECISIONS, "type", path, f"{key}.dtypes")
            require_among(each.attributes or (), ATTRIBUTES, "attribute", path, f"{key}.attributes")
        if isinstance(each, Entry):
            check_op_names(each.fuses, path, f"{key}.fuses")
        has_cost = getattr(each, "cost", None) is not None or pricing.op is not None
        if key != "limits" and not (has_cost or pricing.peak_gops or pricing.memory_gb_per_s):
            raise InputError(f"{path}: {key} has no cost. Give it one, or give cost.op or cost.peak_gops.")
    for key in ("factors", "peak_gops"):
        require_among(getattr(pricing, key), PRECISIONS, "type", path, f"cost.{key}")
    for key in _DATASHEET_KEYS:
        if getattr(pricing, key) and pricing.unit != MICROSECONDS:
            raise InputError(
                f"{path}: cost.{key} gives a time, but the unit is {pricing.unit!r}. "
                "Use cost.op, cost.launch and cost.transfer_per_byte instead."
            )


def _merged(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return base | {key: _merged(base.get(key), value) for key, value in own.items()}


def _read(path: Path, children: tuple[Path, ...]) -> Description:
    table = read_toml(path)
    if (parent := converted(table.pop("extends", ""), str, path, "extends")) and "name" in table:
        base = path.parent / parent if parent.lower().endswith(".toml") else SHIPPED.get(parent.lower())
        if base is None:
            advice = suggestion(parent, SHIPPED)
            raise InputError(f"{path}: extends: {parent!r} is no .toml file and no shipped target. {advice}")
        if base.resolve() in (chain := (*children, path.resolve())):
            raise InputError(f"{path}: extends: {parent!r} leads back to this file. Break the circle.")
        table = _merged(msgspec.to_builtins(_read(base, chain)) | {"summary": ""}, table)
    # One by one, since an error within a table of free keys would not name the key.
    for name, entry in converted(table.get("ops", {}), dict, path, "ops").items():
        if not isinstance(entry, bool):
            converted(entry, Entry, path, f"ops.{name}")
    description = converted(table, Description, path)
    _check(description, path)
    return description


def read_description(path: str | os.PathLike[str]) -> Description:
    """The description in a TOML file, merged with the one that it extends."""
    return _read(Path(path), ())


def _spelled_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _spelled(key)


def _spelled(value: object) -> str:
    if isinstance(value, dict):
        return (
            "{ " + ", ".join(f"{_spelled_key(key)} = {_spelled(item)}" for key, item in value.items()) + " }"
        )
    return json.dumps(value, ensure_ascii=False)


def as_toml(description: Description) -> str:
    tables: dict[str, dict[str, Any]] = {"": {}}
    for key, value in msgspec.to_builtins(description).items():
        if isinstance(value, dict):
            tables[f"\n[{key}]\n"] = value
        else:
            tables[""][key] = value
    return "".join(
        header + "".join(f"{_spelled_key(key)} = {_spelled(value)}\n" for key, value in table.items())
        for header, table in tables.items()
    )
