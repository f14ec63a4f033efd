"""The layout of every sweep and search: first the answer, then the warnings, then the detail."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.core.checks import Check
from llmbench.report import terminal
from llmbench.report.grid import Grid, one_line

if TYPE_CHECKING:
    from llmbench.report.charts import Chart

LOAD_UNITS = {
    "rate": "req/s",
    "concurrency": "concurrent users",
    "speedup": "× the recorded pace",
    "conversation_rate": "conversations/s",
}
Section = tuple[str, list[Grid], "list[Chart]", str]
"""A heading, its tables, its charts, and a note on how to read them."""


def print_study(
    answer: list[str], warnings: Iterable[Check], grids: Iterable[Grid], method: str = ""
) -> None:
    console = terminal.open_console()
    terminal.print_answer(console, answer)
    terminal.print_warnings(console, [f"({each.name}) {each.message}" for each in warnings])
    terminal.print_grids(console, grids)
    if method:
        console.print("\n" + one_line(method), soft_wrap=not console.is_terminal)


def write_study(
    path: Path,
    title: str,
    subject: str,
    answer: list[str],
    warnings: list[Check],
    sections: Sequence[Section],
    method: str = "",
) -> None:
    """`subject` says what was measured, and `method` what the answer rests on."""
    from llmbench.report.html import write_page

    write_page(
        path,
        "study.html",
        title=title,
        subject=subject,
        answer=answer,
        warnings=warnings,
        sections=sections,
        method=method,
    )


def link_to_report(folder: Path, page: Path) -> str:
    """Relative, so that it still works when the whole folder is moved."""
    return Path(os.path.relpath(folder / "report.html", page.parent)).as_posix()


def load_in_words(load: float, name: str) -> str:
    unit = "concurrent user" if (name, load) == ("concurrency", 1) else LOAD_UNITS[name]
    return f"{load_figure(load)}{'' if name == 'speedup' else ' '}{unit}"


def load_figure(load: float) -> str:
    return f"{load:,.0f}" if load >= 1000 else f"{load:.3g}"
