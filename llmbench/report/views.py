"""Gives each kind of result its page, shows that in the terminal, and writes it as the result's report."""

from llmbench.capacity.choice import Choice
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import find_curves
from llmbench.report import terminal
from llmbench.report.capacity_view import search_page
from llmbench.report.choice_view import choice_page
from llmbench.report.comparison_view import comparison_page
from llmbench.report.curve_view import curves_page
from llmbench.report.page import Fold, Page, Section
from llmbench.report.prediction_view import as_prediction
from llmbench.report.progress import is_quiet, say
from llmbench.report.run_view import run_page
from llmbench.report.trials_view import trials_page
from llmbench.results import (
    ChoiceResult,
    Result,
    RunResult,
    SearchResult,
    StudyResult,
    SweepResult,
    TrialsResult,
)

STATUS_WORDS = {
    "failed": "A part of this study failed, so the answer rests only on what was measured.",
    "interrupted": "This study was stopped before its end, so this is the answer so far.",
}


def page_of(result: Result | Comparison | Choice, *, as_gate: bool = False) -> Page:
    """With `as_gate`, a comparison opens with the gate's outcome, and a sweep over the load is shown as changes."""
    match result:
        case RunResult():
            return run_page(result.analysis)
        case Choice():
            return as_prediction(choice_page(result), result)
        case Comparison() if not (as_gate or result.is_gate) and (curves := find_curves(result)):
            return as_prediction(curves_page(curves, result), result)
        case Comparison():
            return as_prediction(comparison_page(result, as_gate=as_gate or result.is_gate), result)
        case SearchResult():
            page = as_prediction(search_page(result.capacity, result.path), (result.capacity, result.path))
        case TrialsResult():
            page = as_prediction(trials_page(result), result)
        case ChoiceResult():
            page = page_of(result.choice)
        case SweepResult():
            page = page_of(result.comparison, as_gate=as_gate)
        case _:
            raise TypeError(f"{type(result).__name__} has no page")
    return _with_status(page, result)


def _with_status(page: Page, study: StudyResult) -> Page:
    if study.status != "ok":
        page.answer.insert(1, STATUS_WORDS[study.status])
    if study.status == "failed":
        reasons = [(f"Failure {place + 1}", each) for place, each in enumerate(study.failures)]
        fold = Fold("Reasons", reasons, is_open=True)
        page.sections.insert(0, Section("What failed", folds=lambda: [fold]))
    return page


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
