"""A comparison or a ranking of searches as CSV. Text is escaped, so that it is never read as a formula."""

import csv
from collections.abc import Iterator
from pathlib import Path

from llmbench.capacity.choice import Choice
from llmbench.capacity.result import Capacity
from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison
from llmbench.report.grid import one_line

FORMULA_STARTS = ("=", "+", "-", "@")
WARNINGS_COLUMN = 9  # newer fields come after it, so that no column ever moves
NOT_FIGURES = ("format", "slo", "tenant_slos", "probes", "caveats")


def write_csv(compared: Comparison | Choice, path: Path) -> None:
    rows = _search_rows(compared) if isinstance(compared, Choice) else _change_rows(compared)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows)


def _change_rows(comparison: Comparison) -> Iterator[list[object]]:
    """A row for each variant and metric, with the names of the comparison's warnings on every one."""
    warnings = " ".join(warning.name for warning in comparison.warnings)
    columns = list(Change.__struct_fields__)
    columns.insert(WARNINGS_COLUMN, "warnings")
    yield [*columns]
    for change in comparison.comparisons:
        yield [getattr(change, name, warnings) for name in columns]


def _search_rows(choice: Choice) -> Iterator[list[object]]:
    """A row for each search, best first, with the figures of its capacity.json."""
    figures = [name for name in Capacity.__struct_fields__ if name not in NOT_FIGURES]
    yield ["variant", *figures, "warnings"]
    for each in choice.candidates:
        warnings = " ".join(caveat.name for caveat in each.result.caveats) if each.result else "failed"
        yield [each.label, *(getattr(each.result, name, None) for name in figures), warnings]


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
