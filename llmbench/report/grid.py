"""A table of finished text, which the terminal, HTML and Markdown each lay out in their own way."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmbench.measure.measurement import PERCENTILES
from llmbench.measure.metrics import SHARE, Metric, has_enough_samples

ABSENT = "-"
FEW_SAMPLES = "*"
TONES = dict.fromkeys(("improvement", "faster", "met", "passed"), "good") | dict.fromkeys(
    ("regression", "slower", "missed", "changed"), "bad"
)
# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Grid:
    title: str
    header: list[str]
    rows: list[list[str]]
    """Each row starts with a name, and goes on with figures."""
    note: str = ""
    links: Sequence[Path | None] = ()
    """For each row, the folder whose report its name leads to in HTML."""


def tone_of(cell: str) -> str:
    """`good` or `bad` for a cell that holds a result's one word, which is then shown in colour."""
    return TONES.get(cell, "")


def plain(text: str) -> str:
    """Escapes control characters, so that a terminal shows them and does not obey them. Newlines and tabs stay."""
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


def figure(metric: Metric, summary: Mapping[str, Any]) -> str:
    """A metric's value in a summary, without its unit."""
    value = metric.read(summary)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if metric.unit == SHARE:
        return percent(value)
    # Prometheus gives counts as floats.
    is_count = not metric.unit and value is not None and value == int(value)
    return number(int(value) if is_count and not metric.key.startswith("spec_") else value)


def marked_figure(metric: Metric, summary: Mapping[str, Any]) -> str:
    """Like `figure`, and a percentile with too few samples ends in `FEW_SAMPLES`."""
    statistic, _, name = metric.key.removesuffix("_ms").partition("_")
    if statistic not in PERCENTILES or metric.read(summary) is None:
        return figure(metric, summary)
    samples = summary.get(f"num_{name.rpartition('_')[2]}_samples") or summary["completed"]
    return figure(metric, summary) + (
        "" if has_enough_samples(PERCENTILES[statistic], samples) else FEW_SAMPLES
    )


def counted(count: int, noun: str) -> str:
    """As in "1 request" and "1,200 requests"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(*parts: object, separator: str = ", ") -> str:
    """Leaves out the parts that are empty."""
    return separator.join(str(part) for part in parts if part)


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
