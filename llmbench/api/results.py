"""What the Python API returns. A run or a sweep reads its folder, each part when it is first asked for."""

import html
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from llmbench.core.errors import require_package
from llmbench.core.records import Outcome, Record
from llmbench.core.run_folder import RunFolder, read_json
from llmbench.core.sweep_folder import SweepFolder

if TYPE_CHECKING:
    from pandas import DataFrame

    from llmbench.capacity.choice import Choice
    from llmbench.comparison import comparison, trend
    from llmbench.report.page import Page
    from llmbench.results import Result, RunResult, StudyResult

Json = dict[str, Any]
REPORT_HEIGHT_PX = 720
DERIVED_LATENCIES = ("tpot", "scheduled_ttft", "scheduled_e2el")
TREND_COLUMNS = ("series", "metric", "kind", "first_run", "change_pct", "low_pct", "high_pct")
CHANGE_COLUMNS = ("variant", "metric", "baseline", "value", "change_pct", "low_pct", "high_pct", "decision")
ANSWER_COLUMNS = ("variant", "decision", "token_shift_pct", "identical_share", "baseline_identical_share")


@dataclass(frozen=True)
class Run:
    """One measured run. In a notebook it shows as its report."""

    folder: Path

    @cached_property
    def summary(self) -> Json:
        """`summary.json`. For a run that was killed before writing it, it is computed from the records."""
        return self._result.folder.read_summary() or dict(self._result.summary)

    @cached_property
    def config(self) -> Json:
        """Every key with its value. Secrets are masked."""
        return RunFolder(self.folder).read_config()

    @property
    def status(self) -> Outcome:
        """`failed` if its server was lost or too many requests failed, and `interrupted` after a signal."""
        return self._result.status

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def checks(self) -> dict[str, str]:
        """The name and message of each reason to doubt the numbers. It is empty for a healthy run."""
        return {check.name: check.message for check in self._result.checks}

    @cached_property
    def _result(self) -> "RunResult":
        from llmbench.results import RunResult

        return RunResult(RunFolder(self.folder))

    @cached_property
    def requests(self) -> "DataFrame":
        """One row for each request: the fields of `requests.jsonl`, and the latencies that are derived from them.

        `measured` is false for a request that the summary leaves out, such as one within `measure.skip_s`.
        """
        folder, analysis = self._result.folder, self._result.analysis
        frame = _frame(map(msgspec.to_builtins, folder.read_records()), Record.__struct_fields__)
        frame["measured"] = analysis.measurement.run.measured
        for name in DERIVED_LATENCIES:
            is_unknown = f"median_{name}_ms" in analysis.summary["unknown"]  # as behind a proxy that buffers
            frame[f"{name}_ms"] = math.nan if is_unknown else analysis.measurement.run.latencies_ms[name]
        return frame

    @cached_property
    def samples(self) -> "DataFrame":
        """The server's and the GPUs' state over time: `at_s`, and one column for each series."""
        return _frame({"at_s": each.at_s, **each.values} for each in RunFolder(self.folder).read_samples())

    def _repr_html_(self) -> str | None:
        return inline_report(RunFolder(self.folder).report_path)


@dataclass(frozen=True)
class Sweep:
    """A sweep or a capacity search. In a notebook it shows as its report."""

    folder: Path

    @property
    def status(self) -> Outcome:
        """`failed` if a job failed, ended early or had too many failed requests, and `interrupted` after a signal."""
        return self._result.status

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @cached_property
    def runs(self) -> list[Run]:
        """Its jobs in order: the variants of a paired sweep, or the probes of a search."""
        return [Run(each.path) for each in self._result.runs]

    @cached_property
    def searches(self) -> list["Sweep"]:
        """Its jobs, if each of them is a search."""
        return [each for each in map(wrapped, self._result.children) if isinstance(each, Sweep)]

    @cached_property
    def _result(self) -> "StudyResult":
        from llmbench.results import StudyResult, open_result

        result = open_result(self.folder)
        assert isinstance(result, StudyResult)
        return result

    @cached_property
    def summaries(self) -> "DataFrame":
        """One row for each job: its name, the swept keys, and the figures of its summary or its capacity."""
        folder = SweepFolder(self.folder)
        rows = [(run.folder, run.config, run.summary) for run in self.runs]
        rows += [
            (each.folder, each.runs[0].config, each.capacity or {}) for each in self.searches if each.runs
        ]
        swept = folder.read_listing().swept
        return _frame(
            {
                "job": folder.job_name(path),
                **_swept_values(swept, folder.job_name(path), config),
                **_scalars(figures),
            }
            for path, config, figures in rows
        )

    @cached_property
    def comparisons(self) -> "DataFrame":
        """One row for each variant and metric, with the change from the baseline, its interval and the decision.

        A sweep over searches has one row for each search instead, with the best first.
        """
        return _comparisons_frame(self._comparison)

    @cached_property
    def answers(self) -> "DataFrame":
        """One row for each variant: whether its answers changed, and the evidence."""
        return _frame(self._comparison.get("answers", []), ANSWER_COLUMNS)

    @property
    def warnings(self) -> list[str]:
        """What weakens the comparison or the capacity."""
        return [each.message for each in self._result.checks]

    @cached_property
    def capacity(self) -> Json | None:
        """`capacity.json` of a search, and otherwise None."""
        return _read_if_saved(SweepFolder(self.folder).capacity_path)

    @cached_property
    def best(self) -> list[Json]:
        """After a sweeper plugin: the best trial, or with several objectives each trial that no other beats."""
        from llmbench.comparison.trials import read_trials

        trials = read_trials(self.folder)
        return [msgspec.to_builtins(each) for each in trials.best()] if trials else []

    @cached_property
    def _comparison(self) -> Json:
        folder = SweepFolder(self.folder)
        if self._result.listing.kind == "search":  # its probes are not rivals
            return {}
        return _read_if_saved(folder.choice_path) or _read_if_saved(folder.comparison_path) or {}

    def _repr_html_(self) -> str | None:
        return inline_report(SweepFolder(self.folder).report_path)


class Comparison:
    """Runs compared with a baseline, or searches ranked by cost. In a notebook it shows as its report."""

    def __init__(self, compared: "comparison.Comparison | Choice", folder: Path | None = None) -> None:
        self._compared = compared
        self.folder = folder and folder.absolute()
        """Where a gate saved what it measured. None if saved results were compared."""

    @cached_property
    def comparisons(self) -> "DataFrame":
        """The same frame as `Sweep.comparisons`."""
        return _comparisons_frame(self.to_dict())

    @cached_property
    def answers(self) -> "DataFrame":
        """The same frame as `Sweep.answers`."""
        return _frame(self.to_dict().get("answers", []), ANSWER_COLUMNS)

    @property
    def warnings(self) -> list[str]:
        """What weakens the comparison."""
        return [each.message for each in self._compared.warnings]

    @property
    def status(self) -> str:
        """The result of a gate on this comparison: `passed`, `regression`, `cannot_tell` or `nothing_to_compare`."""
        from llmbench.capacity.choice import Choice
        from llmbench.comparison.gate import GateStatus, gate_status

        compared = self._compared
        return (
            GateStatus.NOTHING_TO_COMPARE if isinstance(compared, Choice) else gate_status(compared)
        ).name.lower()

    def to_dict(self) -> Json:
        """What `llmbench compare --json` prints."""
        plain: Json = msgspec.json.decode(msgspec.json.encode(self._compared))
        return plain

    def __repr__(self) -> str:
        return f"Comparison({len(self.to_dict().get('comparisons', []))} changes, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        from llmbench.report.html import html_of
        from llmbench.report.views import page_of

        return _framed(html_of(page_of(self._compared)))


class Trend:
    """Where the metrics of nightly results stepped or crept. In a notebook it shows as its report."""

    def __init__(self, found: "trend.Trend", page: "Page") -> None:
        self._found, self._page = found, page

    @cached_property
    def changes(self) -> "DataFrame":
        """One row for each step or creep of each metric."""
        return _frame(self.to_dict()["changes"], TREND_COLUMNS)

    @property
    def status(self) -> str | None:
        """As `Comparison.status`. None if no gate was given."""
        from llmbench.comparison.trend.standing import trend_status

        return None if self._found.gate is None else trend_status(self._found.gate).name.lower()

    def to_dict(self) -> Json:
        """What `llmbench trend --json` prints."""
        plain: Json = msgspec.json.decode(msgspec.json.encode(self._found))
        return plain

    def __repr__(self) -> str:
        return f"Trend({len(self._found.changes)} changes, status={self.status!r})"

    def _repr_html_(self) -> str:
        from llmbench.report.html import html_of

        return _framed(html_of(self._page))


def wrapped(result: "Result") -> Run | Sweep:
    from llmbench.results import RunResult

    return (Run if isinstance(result, RunResult) else Sweep)(result.path.absolute())


def _comparisons_frame(saved: Json) -> "DataFrame":
    """Takes comparison.json, or choice.json, whose searches come best first."""
    if "candidates" in saved:
        return _frame(
            {"variant": each["label"], **_scalars(each["result"] or {})} for each in saved["candidates"]
        )
    return _frame(saved.get("comparisons", []), CHANGE_COLUMNS)


def _frame(rows: Iterable[Mapping[str, Any]], leading: tuple[str, ...] = ()) -> "DataFrame":
    """`leading` columns come first, and exist even in a frame with no rows."""
    require_package("pandas", "A data frame")
    import pandas as pd

    frame = pd.DataFrame(list(rows))
    frame = frame.reindex(columns=[*leading, *frame.columns.drop(list(leading), errors="ignore")])
    never_set = [name for name in frame if frame[name].isna().all()]
    return frame.astype(dict.fromkeys(never_set, float))  # or plotting and arithmetic would meet None


def _scalars(figures: Json) -> Json:
    return {
        key: value for key, value in figures.items() if not isinstance(value, dict | list) and key != "format"
    }


def _swept_values(swept: list[str], job_name: str | None, config: Json) -> Json:
    """A key's value comes from the config, so that it has its type. A group's comes from the job's name."""
    named = dict(each.lstrip("+").partition("=")[::2] for each in (job_name or "").split(" "))
    values = {}
    for key in swept:
        value: Any = config
        for part in key.split("."):
            value = value.get(part, {}) if isinstance(value, dict) else {}
        values[key] = named.get(key) if isinstance(value, dict) else value
    return values


def _read_if_saved(path: Path) -> Json | None:
    return read_json(path, Json) if path.is_file() else None


def inline_report(report: Path) -> str | None:
    """None makes the notebook show the repr."""
    return _framed(report.read_text(encoding="utf-8")) if report.is_file() else None


def _framed(report: str) -> str:
    """An iframe keeps the report's styles out of the notebook."""
    from llmbench.report.html import without_links

    page = html.escape(without_links(report))
    style = f"width:100%;height:{REPORT_HEIGHT_PX}px;border:0"
    return f'<iframe sandbox title="llmbench report" style="{style}" srcdoc="{page}"></iframe>'
