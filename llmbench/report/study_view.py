"""Gives each kind of study its page."""

from llmbench.capacity.choice import Choice
from llmbench.comparison.comparison import Comparison
from llmbench.comparison.curves import find_curves
from llmbench.report.capacity_view import search_page
from llmbench.report.choice_view import choice_page
from llmbench.report.comparison_view import comparison_page
from llmbench.report.curve_view import curves_page
from llmbench.report.page import Fold, Page, Section
from llmbench.report.prediction_view import as_prediction
from llmbench.report.trials_view import trials_page
from llmbench.results import (
    ChoiceResult,
    SearchResult,
    StudyResult,
    SweepResult,
    TrialsResult,
)

STATUS_WORDS = {
    "failed": "A part of this study failed, so the answer rests only on what was measured.",
    "interrupted": "This study was stopped before its end, so this is the answer so far.",
}


def study_page(result: StudyResult | Comparison | Choice, *, as_gate: bool = False) -> Page:
    match result:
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
            page = study_page(result.choice)
        case SweepResult():
            page = study_page(result.comparison, as_gate=as_gate)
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
