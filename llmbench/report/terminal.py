"""Prints results. Text is never read as markup, and a table is split rather than have a figure cut."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llmbench.core.records import Record
from llmbench.measure.summary import Analysis
from llmbench.report import run_view
from llmbench.report.grid import Grid, number, one_line, plain
from llmbench.report.run_answer import answer

MIN_WIDTH = 60
PIPED_WIDTH = 100
COLUMN_GAP = 2
VERDICT_STYLES = dict.fromkeys(("better", "improvement"), "bold blue") | dict.fromkeys(
    ("worse", "regression"), "bold red"
)
HEADER_RULE = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def print_run(analysis: Analysis) -> None:
    console, summary = open_console(), analysis.summary
    print_answer(console, answer(analysis))
    print_warnings(console, [f"({check['name']}) {check['message']}" for check in summary["checks"]])
    console.print()
    _print_facts(console, run_view.result_facts(summary) + run_view.setup_facts(analysis))
    if summary["completed"]:
        groups, speculation = run_view.group_grids(analysis), run_view.speculation_grids(summary)
        print_grids(console, [run_view.latency_grid(summary), *groups, *speculation])
    if summary["errors"]:
        console.print("\nErrors", style="bold red")
        for error in summary["errors"]:
            console.print(f"{error['count']:,} x {one_line(error['message'])}", soft_wrap=True)


def print_outputs(records: Iterable[Record]) -> None:
    console = open_console()
    for record in records:
        console.print("\n" + one_line(run_view.request_name(record)), style="bold", soft_wrap=True)
        prompt = record.prompt or f"({number(record.asked_prompt_tokens)} synthetic tokens)"
        for label, text in (("Prompt", prompt), ("Answer", record.text), ("Error", record.error)):
            if text:
                indented = plain(text).replace("\n", "\n    ")  # so that no line of it can pass for ours
                console.print(Text.assemble((f"  {label}: ", "cyan"), indented), soft_wrap=True)


def print_plan(description: Mapping[str, Any]) -> None:
    console = open_console()
    facts = {key: value for key, value in description.items() if key != "warnings"}
    _print_facts(console, [fact for key, value in facts.items() for fact in _described(key, value)])
    print_warnings(console, [f"({name}) {text}" for name, text in description.get("warnings", {}).items()])


def _described(key: str, value: Any) -> Iterator[run_view.Fact]:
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


def print_answer(console: Console, paragraphs: list[str]) -> None:
    """The first paragraph is the answer itself."""
    console.print()
    for place, paragraph in enumerate(paragraphs):
        console.print(one_line(paragraph), style="" if place else "bold", soft_wrap=not console.is_terminal)


def _print_facts(console: Console, facts: list[run_view.Fact]) -> None:
    indent = max(len(label) for label, _ in facts) + COLUMN_GAP
    for label, text in facts:
        lines = textwrap.wrap(one_line(text), console.width - indent, break_on_hyphens=False)
        console.print(
            Text.assemble((label.ljust(indent), "bold"), ("\n" + " " * indent).join(lines)), soft_wrap=True
        )


def print_warnings(console: Console, warnings: list[str]) -> None:
    if warnings:
        console.print()
    for warning in warnings:
        text = Text.assemble(("WARNING ", "bold yellow"), (one_line(warning), "yellow"))
        console.print(text, soft_wrap=True)


def print_grids(console: Console, grids: Iterable[Grid]) -> None:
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
            table.add_row(*(Text(row[column], VERDICT_STYLES.get(row[column], "")) for column in part))
        yield table
