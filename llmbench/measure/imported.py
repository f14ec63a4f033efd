"""The summary of a run that another tool measured. It holds only what that tool's file could tell."""

import re

import numpy as np

from llmbench.core.checks import STATISTIC, Check
from llmbench.core.records import Imported, Metrics
from llmbench.measure.measurement import Measurement
from llmbench.measure.metrics import METRICS
from llmbench.measure.table import ratio

COSTS = r"cost_usd|usd_per_\w+"
# The metrics that records give, if every completed one has these columns.
FROM_RECORDS = {
    ("e2el_ms",): rf"{STATISTIC}_e2el_ms",
    ("ttft_ms",): rf"{STATISTIC}_ttft_ms|num_ttft_samples",
    ("ttft_ms", "e2el_ms", "output_tokens"): rf"{STATISTIC}_tpot_ms|num_tpot_samples",
    ("ttft_ms", "last_chunk_ms"): rf"{STATISTIC}_itl_ms|num_itl_samples",
    (
        "scheduled_s",
        "e2el_ms",
    ): rf"{STATISTIC}_scheduled_e2el_ms|max_concurrent_requests|offered_request_rate",
    ("scheduled_s", "ttft_ms", "e2el_ms", "prompt_tokens", "output_tokens"): (
        rf"{STATISTIC}_scheduled_ttft_ms|slo_\w+|request_goodput|{COSTS}|output_throughput_per_gpu"
    ),
}


def imported_checks(imported: Imported, max_failure_rate: float, raised: list[Check]) -> list[Check]:
    """The other checks need facts that only llmbench's own client records."""
    checks = [each for each in raised if each.name == "partial"]
    failed, completed = (int(imported.figures.get(key, 0)) for key in ("failed", "completed"))
    if failed:
        message = f"{failed:,} of {failed + completed:,} requests failed, and the latencies leave them out."
        checks.append(Check("failures", message))
    if (share := failed / (failed + completed) if completed else 1) > max_failure_rate:
        message = (
            f"{share:.1%} of the requests failed, and client.max_failure_rate allows {max_failure_rate:.1%}."
        )
        checks.append(Check("too_many_failures", message))
    return checks


def imported_summary(summary: Metrics, measurement: Measurement, imported: Imported) -> Metrics:
    """The tool's own figures stand as it printed them. Its requests give those that it did not print."""
    requests, figures = measurement.requests, _with_ratios(imported.figures)
    told = [
        pattern
        for columns, pattern in FROM_RECORDS.items()
        if requests.ok.any() and all(np.isfinite(requests[each][requests.ok]).all() for each in columns)
    ]
    untold = [key for key in METRICS if key in summary and not any(re.fullmatch(each, key) for each in told)]
    if not measurement.prices.is_set:  # no price is missing from the file
        untold = [key for key in untold if not re.fullmatch(COSTS, key)]
    reasons = summary["unknown"] | dict.fromkeys(
        untold, f"The result file of {imported.tool} does not hold it."
    )
    found = summary | dict.fromkeys(untold) | figures
    # By another rule for percentiles, a part could come out above its whole.
    for key, value in figures.items():
        if value and found.get(scheduled := key.replace("_", "_scheduled_", 1)) and scheduled != key:
            found[scheduled] = max(float(found[scheduled] or 0), value)
    return found | {
        "measured_by": " ".join(filter(None, [imported.tool, imported.version])),
        "unknown": {key: reason for key, reason in reasons.items() if found[key] is None},
        "slo_miss": None,
        "groups": {kind: {} for kind in summary["groups"]},
    }


def _with_ratios(figures: dict[str, int | float]) -> Metrics:
    completed, failed = figures.get("completed"), figures.get("failed")
    ratios = {
        "failure_rate": ratio(failed, (failed or 0) + (completed or 0)),
        "mean_input_tokens": ratio(figures.get("total_input_tokens"), completed),
        "mean_output_tokens": ratio(figures.get("total_output_tokens"), completed),
    }
    return figures | {key: value for key, value in ratios.items() if value is not None}
