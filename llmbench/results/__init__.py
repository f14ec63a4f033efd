"""Opens any saved folder as a typed result. The terminal, the exit status, the API and MLflow all start from one."""

from llmbench.measure.result import RunResult
from llmbench.results.studies import (
    KINDS,
    ChoiceResult,
    Result,
    SearchResult,
    StudyResult,
    SweepResult,
    TrialsResult,
    holds_result,
    open_result,
    runs_in,
)

__all__ = [
    "KINDS",
    "ChoiceResult",
    "Result",
    "RunResult",
    "SearchResult",
    "StudyResult",
    "SweepResult",
    "TrialsResult",
    "holds_result",
    "open_result",
    "runs_in",
]
