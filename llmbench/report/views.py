"""Gives each kind of result its page, shows that in the terminal, and writes it as the result's report."""

from typing import TYPE_CHECKING

from llmbench.report import terminal
from llmbench.report.page import Page
from llmbench.report.progress import is_quiet, say
from llmbench.report.run_view import run_page
from llmbench.results import (
    ChoiceResult,
    Result,
    RunResult,
    SearchResult,
    SweepResult,
)

if TYPE_CHECKING:
    from llmbench.capacity.choice import Choice
    from llmbench.comparison.comparison import Comparison


def page_of(result: "Result | Comparison | Choice", *, as_gate: bool = False) -> Page:
    """With `as_gate`, a comparison opens with the gate's outcome, and a sweep over the load is shown as changes."""
    if isinstance(result, RunResult):
        return run_page(result.analysis)

    from llmbench.report.study_view import study_page  # a single run need not wait for its import

    return study_page(result, as_gate=as_gate)


def show(result: Result, *, is_job: bool = False) -> None:
    """A job of a larger study gets one sentence, since that study's page follows, with the warnings of all."""
    if is_quiet():
        for check in result.checks:
            say(f"({check.name}) {check.message}", is_warning=True)
    elif is_job:
        say(page_of(result).answer[0])
    else:
        terminal.print_page(page_of(result))
    for failure in result.failures if isinstance(result, SweepResult | ChoiceResult) else ():
        if not isinstance(result, SearchResult):  # its answer gives the reason
            say(failure.partition("\n")[0], is_warning=True)


def show_outputs(run: RunResult) -> None:
    if not is_quiet():
        terminal.print_outputs(run.folder.read_records())


def write_report(result: Result) -> None:
    from llmbench.report.html import write_html

    write_html(page_of(result), result.folder.report_path)
