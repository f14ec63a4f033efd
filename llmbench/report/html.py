"""`report.html`: one file with no script and no link outside itself."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from llmbench.comparison.variants import flatten
from llmbench.core.records import Metrics, Record
from llmbench.measure.metrics import METRICS, SHARE
from llmbench.measure.summary import Analysis
from llmbench.report import run_charts, run_view
from llmbench.report.grid import marked_figure, number, plain
from llmbench.report.run_answer import answer

SHOWN_REQUESTS = 20  # this many of the first requests, of the slowest and of the failed ones
MAX_TEXT_CHARS = 3000
MAX_HEADLINES = 6
HEADLINES = (
    *("output_throughput", "inputs_per_s", "slo_attainment", "usd_per_million_output_tokens"),
    *("median_ttft_ms", "median_tpot_ms", "median_e2el_ms", "median_task_ms"),
    *("request_throughput", "failure_rate"),
)


def write_run_report(analysis: Analysis) -> None:
    summary, provenance = analysis.summary, analysis.provenance
    about = {"config": analysis.config, "hardware": provenance.hardware, "versions": provenance.versions}
    write_page(
        analysis.folder.report_path,
        "run.html",
        summary=summary,
        model=provenance.engine.get("model") or provenance.engine.get("name"),
        started=f"{datetime.fromtimestamp(provenance.started_unix_s, UTC):%Y-%m-%d %H:%M} UTC",
        command=run_view.command_line(provenance),
        answer=answer(analysis),
        headlines=_headlines(summary),
        facts=run_view.result_facts(summary) + run_view.setup_facts(analysis),
        request_name=run_view.request_name,
        recorded=len(analysis.table),
        latency_grid=run_view.latency_grid(summary),
        distribution_charts=run_charts.distribution_charts(analysis),
        timeline_charts=run_charts.timeline_charts(analysis),
        timeline_note=run_charts.timeline_note(analysis),
        time_charts=run_charts.time_charts(analysis),
        group_grids=list(run_view.group_grids(analysis)),
        group_charts=run_charts.group_charts(summary),
        speculation_grids=list(run_view.speculation_grids(summary)),
        acceptance_charts=run_charts.acceptance_charts(summary),
        records=_shown_records(analysis),
        about={name: _settings(values) for name, values in (about | {"engine": provenance.engine}).items()},
    )


def _headlines(summary: Metrics) -> list[tuple[str, str, str]]:
    """The label, value and unit of the first few headline metrics that the run has."""
    metrics = [METRICS[key] for key in HEADLINES if summary.get(key) is not None][:MAX_HEADLINES]
    return [(each.label, marked_figure(each, summary), each.unit.replace(SHARE, "")) for each in metrics]


def _shown_records(analysis: Analysis) -> list[Record]:
    table = analysis.table
    slowest = np.argsort(-table["e2el_ms"])[:SHOWN_REQUESTS]
    rows = {
        *range(SHOWN_REQUESTS),
        *slowest.tolist(),
        *np.flatnonzero(table.failed)[:SHOWN_REQUESTS].tolist(),
    }
    return list(analysis.folder.read_records(rows))


def _settings(values: dict[str, Any]) -> list[tuple[str, Any]]:
    """A logit bias of thousands of entries stays one setting, and is cut like any long text."""
    if sampling := values.get("sampling"):
        values = values | {"sampling": sampling | {"logit_bias": str(sampling["logit_bias"])}}
    return list(flatten(values))


def _as_text(value: object) -> object:
    """Every value that a template shows passes through here, and is then escaped."""
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    rest = f"… ({len(text) - MAX_TEXT_CHARS:,} more characters)" if len(text) > MAX_TEXT_CHARS else ""
    return plain(text[:MAX_TEXT_CHARS]) + rest


def write_page(path: Path, template: str, **content: Any) -> None:
    path.write_text(_templates().get_template(template).render(content), encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    """Kept for the process, so that a sweep compiles each template once and not once for each job."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("llmbench.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment
