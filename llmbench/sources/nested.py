"""Reaches values inside nested JSON, including JSON that is kept as text."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any, TypedDict

import msgspec

MAX_NESTING = 200
MAX_WRAPPERS = 4
CONTAINERS = (dict, list, tuple, msgspec.Struct)
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
PYTHON_VALUE = re.compile(r"\s*([-+.\d\[{('\"]|(True|False|None)\s*$)")

Row = dict[str, Any]
NOT_OBJECTS: Any = str | int | float | bool | list[Any] | None


def is_too_deep(value: Any, text: object = None) -> bool:
    """Counting the brackets of the value's `text` is cheaper than a walk through, say, thousands of block ids."""
    if isinstance(text, str) and text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    if isinstance(text, bytes) and text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    level = [value]
    for _ in range(MAX_NESTING):
        level = [child for each in level for child in _children(each) if isinstance(child, CONTAINERS)]
        if not level:
            return False
    return True


def _children(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    return value.values() if isinstance(value, dict) else value if isinstance(value, CONTAINERS) else ()


def as_strict_json(text: str | bytes) -> str:
    """Python's `json` writes and reads NaN, and half of an emoji that was cut. They become null and U+FFFD."""
    value = json.loads(
        text,
        parse_constant=lambda _: None,
        parse_float=lambda number: float(number) if math.isfinite(float(number)) else None,
    )
    return LONE_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))


def parse_cell(value: Any) -> Any:
    """Parses a text that holds a list, an object or a number, in JSON or as pandas prints it. Other text is kept."""
    if not isinstance(value, str):
        return value
    parsed = value
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        try:
            parsed = msgspec.json.decode(value)
        except ValueError:
            if PYTHON_VALUE.match(value):
                parsed = msgspec.to_builtins(ast.literal_eval(value.strip()))
    if isinstance(parsed, str) and len(parsed) < len(value) and parsed.startswith(("[", "{")):
        return parse_cell(parsed)  # it was encoded twice
    return value if is_too_deep(parsed, value) else parsed


def only_fields(types: dict[str, Any]) -> Any:
    """A type with which msgspec decodes an object as a dict of just these fields."""
    return TypedDict("Fields", types, total=False)  # type: ignore[operator]


def as_mapping(value: Any) -> Row:
    if type(value) is dict:
        return value
    return parsed if isinstance(parsed := parse_cell(value), dict) else {}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def split_path(path: str) -> list[str]:
    """`a.b[0].c` and `a.b.0.c` are the same path."""
    return re.findall(r"[^.\[\]]+", path.removeprefix("$."))


def dig(value: Any, *steps: str) -> Any:
    """The value at a path, or None. A key may itself have dots, as `gen_ai.request.model` does."""
    if not steps or value is None:
        return value
    value = parse_cell(value)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", steps[0]):
        index = int(steps[0])
        return dig(value[index], *steps[1:]) if -len(value) <= index < len(value) else None
    if isinstance(value, dict):
        for count in range(len(steps), 0, -1):
            if (key := ".".join(steps[:count])) in value:
                return dig(value[key], *steps[count:])
    return None


def rows_under(page: Row, steps: list[str]) -> list[Row]:
    """The objects at a path. Each list on the way is followed through all its items."""
    rows = [page]
    for step in steps:
        found = (row.get(step) for row in rows)
        items = (item for each in found for item in (each if isinstance(each, list) else [each]))
        rows = [item for item in items if isinstance(item, dict)]
    return rows


def lists_within(page: Row, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path of each list of objects, with a list before those within its first item."""
    for key, value in page.items():
        if is_list := isinstance(value, list) and bool(value) and isinstance(value[0], dict):
            yield (*path, key)
        if isinstance(inner := value[0] if is_list else value, dict) and len(path) < MAX_WRAPPERS:
            yield from lists_within(inner, (*path, key))
