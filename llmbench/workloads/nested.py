"""Reaches values inside nested JSON, including JSON that a CSV cell holds as text."""

import ast
import contextlib
import re
from typing import Any

import msgspec

MAX_NESTING = 200
CONTAINERS = (dict, list, tuple, msgspec.Struct)
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [child for each in level for child in _children(each) if isinstance(child, CONTAINERS)]
        if not level:
            return False
    return True


def _children(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.astuple(value)
    return value if isinstance(value, CONTAINERS) else ()


def parse_cell(value: Any) -> Any:
    """Parses a text that holds a list, an object or a number, in JSON or as pandas prints it. Other text is kept."""
    if not isinstance(value, str):
        return value
    for parse in (msgspec.json.decode, lambda text: msgspec.to_builtins(ast.literal_eval(text.strip()))):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            parsed = parse(value)
            return value if is_too_deep(parsed) else parsed
    return value


def split_path(path: str) -> list[str]:
    """`a.b[0].c` and `a.b.0.c` are the same path."""
    return re.findall(r"[^.\[\]]+", path.removeprefix("$."))


def dig(value: Any, steps: list[str]) -> Any:
    """The value at a path, or None. A key may itself have dots, as `gen_ai.request.model` does."""
    if not steps:
        return value
    value = parse_cell(value)
    if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", steps[0]):
        index = int(steps[0])
        return dig(value[index], steps[1:]) if -len(value) <= index < len(value) else None
    if isinstance(value, dict):
        for count in range(len(steps), 0, -1):
            if (key := ".".join(steps[:count])) in value:
                return dig(value[key], steps[count:])
    return None
