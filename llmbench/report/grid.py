"""A table of finished text, which the terminal, HTML and Markdown each lay out in their own way."""

import re
from dataclasses import dataclass

ABSENT = "-"
# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    rows: list[list[str]]
    """Each starts with a name, and goes on with figures."""
    note: str = ""


def plain(text: str) -> str:
    """Spells out whatever a terminal would obey instead of show. Newlines and tabs stay."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return " ".join(plain(text).split())


def number(value: float | None) -> str:
    """Three significant digits, or every digit before the point."""
    if value is None:
        return ABSENT
    size = abs(value)
    if isinstance(value, int) or size >= 100 or not size:
        return f"{value:,.0f}"
    return f"{value:.1f}" if size >= 10 else f"{value:.2f}" if size >= 1 else f"{value:#.3g}"


def percent(share: float | None) -> str:
    """Never rounds to 0% or 100%, which would claim none or all."""
    if share is None:
        return ABSENT
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}"
