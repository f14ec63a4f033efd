"""Checks on config values. Each error names the key and the values that are allowed."""

import difflib
import math
from collections.abc import Collection

from llmbench.core.errors import UserError


def require_range(
    key: str, value: float | None, low: float, high: float = math.inf, *, open_low: bool = False
) -> None:
    """None passes. NaN and infinity never do."""
    if value is None or (low <= value <= high and value != math.inf and not (open_low and value == low)):
        return
    if high == math.inf:
        allowed = f"a finite number {'above' if open_low else 'of at least'} {low:.10g}"
    else:
        allowed = f"in {'(' if open_low else '['}{low:.10g}, {high:.10g}]"
    raise UserError(f"{key} must be {allowed}, not {value}")


def require_positive(key: str, value: float | None, high: float = math.inf) -> None:
    require_range(key, value, 0, high, open_low=True)


def require_choice(key: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UserError(f"{key} cannot be {value!r}.{suggest(value, choices)} Valid: {', '.join(choices)}")


def suggest(word: str, choices: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
