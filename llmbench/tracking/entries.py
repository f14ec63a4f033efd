"""A run in MLflow's terms: params, metrics, series and tags, under names that every store accepts."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from llmbench.comparison.variants import flatten
from llmbench.measure.metrics import METRICS
from llmbench.measure.series import over_time
from llmbench.measure.summary import Analysis
from llmbench.report.markdown import markdown_of
from llmbench.report.page import Page
from llmbench.report.run_view import run_page
from llmbench.report.setup_view import command_line

MAX_NAME_CHARS = 120  # for each part of a name; MLflow allows 250 for the whole name
MAX_VALUE_CHARS = 5000
MAX_GROUPS = 100  # of one kind
SERIES_POINTS = 300
DESCRIPTION_TAG = "mlflow.note.content"  # MLflow's UI shows it as the run's description, in Markdown


def params(analysis: Analysis) -> dict[str, str]:
    config, bias = analysis.config, analysis.provenance.logit_bias
    config = config | {"sampling": config["sampling"] | {"logit_bias": bias or {}}}
    return {safe_name(key): str(value)[:MAX_VALUE_CHARS] for key, value in flatten(config)}


def metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    found = dict(_numbers(summary))
    for kind, groups in summary["groups"].items():
        largest = sorted(groups, key=lambda name: -groups[name]["completed"])[:MAX_GROUPS]
        for name in largest if len(groups) > 1 or kind == "tenant" else ():
            found |= {f"{kind}/{safe_name(name)}/{key}": value for key, value in _numbers(groups[name])}
    return found


def series(analysis: Analysis) -> Iterator[tuple[str, float, int]]:
    """Name, value and milliseconds from the run's origin."""
    for name, (times_s, values) in over_time(analysis, SERIES_POINTS).items():
        for at_s, value in zip(times_s.tolist(), values.tolist(), strict=True):
            if math.isfinite(value):
                yield f"series/{safe_name(name)}", value, round(1000 * at_s)


def tags(analysis: Analysis) -> dict[str, str]:
    provenance, summary = analysis.provenance, analysis.summary
    found = {
        "command": command_line(provenance.command),
        "folder": str(analysis.folder.path.resolve()),
        **{key: summary[key] for key in ("data", "data_digest", "plan_hash")},
        "checks": ",".join(check["name"] for check in summary["checks"]) or "none",
        "check": {check["name"]: check["message"] for check in summary["checks"]},
        "measured_by": summary.get("measured_by"),
        "slo_miss": summary["slo_miss"],
        "preflight": {each.setting: each.outcome for each in provenance.preflight},
        "engine": {key: provenance.engine.get(key) for key in ("name", "model", "version")},
        "version": provenance.versions,
        "hardware": provenance.hardware,
    }
    named = users_tags(analysis.config) | {
        safe_name(key): str(value) for key, value in flatten(found) if value
    }
    named[DESCRIPTION_TAG] = description(run_page(analysis))
    return {name: text[:MAX_VALUE_CHARS] for name, text in named.items()}


def users_tags(config: Mapping[str, Any]) -> dict[str, str]:
    return {
        safe_name(name): value[:MAX_VALUE_CHARS] for name, value in config["mlflow"].get("tags", {}).items()
    }


def description(page: Page) -> str:
    """MLflow shows the run's name above it, and its metrics and report beside it, so the page's tables are left out."""
    # MLflow wraps no block of code, and knows only some of Markdown's escapes with a backslash.
    setup = [*page.setup, *(("Command", each) for each in page.command.splitlines())]
    text = markdown_of(replace(page, title="", sections=[], setup=setup, command=""), MAX_VALUE_CHARS)
    return re.sub(r"\\(.)", lambda escaped: f"&#{ord(escaped[1])};", text)


def _numbers(summary: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for key in (*METRICS, "partial", "missing", "skipped"):
        if (value := summary.get(key)) is not None and math.isfinite(value):
            yield key, float(value)
    key = "spec_decode_per_position_acceptance_rates"
    yield from ((f"{key}.{position}", rate) for position, rate in enumerate(summary.get(key) or ()))


def safe_name(name: str) -> str:
    """Replaces the characters that MLflow refuses, since one bad name would lose a whole batch of entries.

    A name that was changed ends in a digest of the original, so that "c++" and "c##" stay different.
    """
    safe = re.sub(r"[^\w .-]|^\.", "_", name)[:MAX_NAME_CHARS]
    return safe if safe == name else f"{safe}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
