"""A comparison as Markdown and as CSV. Text is escaped, so that it is never read as markup or as a formula."""

import csv
import re
from pathlib import Path

from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import Comparison
from llmbench.core.checks import Check
from llmbench.report import comparison_view
from llmbench.report.grid import Grid, one_line

MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
FORMULA_STARTS = ("=", "+", "-", "@")
WARNINGS_COLUMN = 9  # newer fields come after it, so that no column ever moves


def write_markdown(path: Path, comparison: Comparison, *, as_gate: bool = False) -> None:
    grids = [*comparison_view.comparison_grids(comparison), comparison_view.means_grid(comparison)]
    answer, method = comparison_view.answer(comparison, as_gate=as_gate), comparison_view.method(comparison)
    write_markdown_study(path, comparison.subject, answer, comparison.warnings, grids, method)


def write_markdown_study(
    path: Path, title: str, answer: list[str], warnings: list[Check], grids: list[Grid], method: str = ""
) -> None:
    blocks = [
        f"## {markdown_text(title)}",
        *map(markdown_text, answer),
        *(f"> **Warning** {markdown_text(f'({each.name}) {each.message}')}" for each in warnings),
        *(block for grid in grids for block in _table_blocks(grid)),
        markdown_text(method),
    ]
    path.write_text("\n\n".join(filter(None, blocks)) + "\n", encoding="utf-8")


def write_csv(path: Path, comparison: Comparison) -> None:
    """A row for each variant and metric, with the names of the comparison's warnings on every one."""
    warnings = " ".join(warning.name for warning in comparison.warnings)
    columns = list(Change.__struct_fields__)
    columns.insert(WARNINGS_COLUMN, "warnings")
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for change in comparison.comparisons:
            writer.writerow(csv_cell(getattr(change, name, warnings)) for name in columns)


def _table_blocks(grid: Grid) -> list[str]:
    header, *rows = [[markdown_text(cell) for cell in row] for row in (grid.header, *grid.rows)]
    rule = [":--", *["--:"] * (len(header) - 1)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return [f"### {markdown_text(grid.title)}", table, markdown_text(grid.note)]


def markdown_text(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(text))


def csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
