"""A page in the terminal. Text is never read as markup, and a table is split rather than have a figure cut."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmbench.core.records import Record
from llmbench.report.grid import Grid, number, one_line, plain, tone_of
from llmbench.report.page import Fact, Page
from llmbench.report.run_view import request_name

MIN_WIDTH = 60
PIPED_WIDTH = 100
COLUMN_GAP = 2
TONE_STYLES = {"good": "bold blue", "bad": "bold red", "": ""}
HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def print_page(page: Page) -> None:
    console = open_console()
    console.print()
    for place, paragraph in enumerate(page.answer):
        console.print(one_line(paragraph), style="" if place else "bold", soft_wrap=not console.is_terminal)
    _print_warnings(console, [f"({each.name}) {each.message}" for each in page.checks])
    if page.setup:
        console.print()
        _print_facts(console, page.setup)
    for command in page.command.splitlines():
        console.print(Text.assemble(("Repeat it with: ", "bold"), one_line(command)), soft_wrap=True)
    for section in page.sections:
        if section.facts:
            console.print("\n" + one_line(section.title), style="bold")
            _print_facts(console, section.facts)
        _print_grids(console, section.grids)
    if page.method:
        console.print("\n" + one_line(page.method), soft_wrap=not console.is_terminal)


def print_outputs(records: Iterable[Record]) -> None:
    console = open_console()
    for record in records:
        console.print("\n" + one_line(request_name(record)), style="bold", soft_wrap=True)
        prompt = record.prompt or f"({number(record.asked_prompt_tokens)} synthetic tokens)"
        for label, text in (("Prompt", prompt), ("Answer", record.text), ("Error", record.error)):
            if text:
                indented = plain(text).replace("\n", "\n    ")  # so that no line of it can pass for ours
                console.print(Text.assemble((f"  {label}: ", "cyan"), indented), soft_wrap=True)


def print_plan(description: Mapping[str, Any]) -> None:
    console = open_console()
    facts = {key: value for key, value in description.items() if key != "warnings"}
    _print_facts(console, [fact for key, value in facts.items() for fact in _described(key, value)])
    _print_warnings(console, [f"({name}) {text}" for name, text in description.get("warnings", {}).items()])


def _described(key: str, value: Any) -> Iterator[Fact]:
    def shown(value: Any) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{name} {shown(each)}" for name, each in value.items() if each is not None)
        return number(value) if type(value) in (int, float) else str(value)

    for place, each in enumerate(value if isinstance(value, list | tuple) else [value]):
        if each is not None and shown(each):
            yield "" if place else key, shown(each)


def open_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False)
    console.width = max(console.width, MIN_WIDTH if console.is_terminal else PIPED_WIDTH)
    return console


def _print_facts(console: Console, facts: Sequence[Fact]) -> None:
    facts = [(one_line(label), text) for label, text in facts]
    indent = max(len(label) for label, _ in facts) + COLUMN_GAP
    for label, text in facts:
        lines = textwrap.wrap(one_line(text), max(console.width - indent, 20), break_on_hyphens=False)
        console.print(
            Text.assemble((label.ljust(indent), "bold"), ("\n" + " " * indent).join(lines)), soft_wrap=True
        )


def _print_warnings(console: Console, warnings: list[str]) -> None:
    if warnings:
        console.print()
    for warning in warnings:
        text = Text.assemble(("WARNING ", "bold yellow"), (one_line(warning), "yellow"))
        console.print(text, soft_wrap=True)


def _print_grids(console: Console, grids: Iterable[Grid]) -> None:
    for grid in grids:
        console.print("\n" + one_line(grid.title), style="bold")
        for place, table in enumerate(_fitted_tables(grid, console.width)):
            console.line(1 if place else 0)
            console.print(table)
        if grid.note:
            console.print(one_line(grid.note), style="dim")


def _fitted_tables(grid: Grid, width: int) -> Iterator[Table]:
    """Names and headers fold. Figures that don't fit go to a further table, beside the same names."""
    header, *rows = [[one_line(cell) for cell in row] for row in (grid.header, *grid.rows)]
    columns = zip(header, *rows, strict=True)
    widths = [min(max(map(cell_len, [*name.split(), " ", *cells])), width // 2) for name, *cells in columns]
    widths[0] = min(widths[0], max(width - sum(each + COLUMN_GAP for each in widths[1:]), width // 3))
    parts = [[0]]
    for column in range(1, len(widths)):
        if sum(widths[each] + COLUMN_GAP for each in parts[-1]) + widths[column] > width:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        table = Table(box=HEADER_RULE, show_edge=False, padding=0)
        for column in part:
            padded = widths[column] + (COLUMN_GAP - 1 if column else 0)  # the box draws the rest of the gap
            table.add_column(
                Text(header[column]), width=padded, justify="right" if column else "left", overflow="fold"
            )
        for row in rows:
            table.add_row(*(Text(row[column], TONE_STYLES[tone_of(row[column])]) for column in part))
        yield table
