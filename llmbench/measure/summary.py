"""Builds `summary.json` from what a run saved."""

from dataclasses import dataclass
from typing import Any

import msgspec

from llmbench.core.checks import Check
from llmbench.core.prediction import summary_fields
from llmbench.core.records import Metrics, Outcome, Provenance, Sample
from llmbench.core.run_folder import RunFolder
from llmbench.measure.checks import raise_checks, spoiling_checks
from llmbench.measure.diagnosis import explain_miss
from llmbench.measure.imported import imported_checks, imported_summary
from llmbench.measure.measurement import Measurement, measure_records
from llmbench.measure.metrics import GROUP_KINDS, METRICS
from llmbench.measure.table import RequestTable

MAX_LISTED_ERRORS = 5
# For each limit of an SLO, a metric of the latency that it judges.
JUDGED_BY = {"ttft": "median_scheduled_ttft_ms", "tpot": "median_decode_tpot_ms"}
SLO_FIGURES = ("slo_met", "slo_attainment", "request_goodput", "usd_per_1000_good_requests")


class Summary(dict[str, Any]):
    """What `summary.json` holds: each metric under its key, and the fields that the properties give."""

    @property
    def status(self) -> Outcome:
        status: Outcome = self["status"]
        return status

    @property
    def checks(self) -> list[Check]:
        return [Check(each["name"], each["message"]) for each in self["checks"]]

    @property
    def tenants(self) -> dict[str, Metrics]:
        tenants: dict[str, Metrics] = self["groups"]["tenant"]
        return tenants


@dataclass(frozen=True)
class Analysis:
    """One run, ready for a report or for MLflow."""

    folder: RunFolder
    config: dict[str, Any]
    provenance: Provenance
    measurement: Measurement
    samples: list[Sample]
    summary: Summary

    @property
    def table(self) -> RequestTable:
        """Every record, measured or not."""
        return self.measurement.run.table


def analyse(folder: RunFolder) -> Analysis:
    config, provenance, samples = folder.read_config(), folder.read_provenance(), folder.read_samples()
    measurement = measure_records(folder.read_records(), config, provenance, samples)
    return Analysis(folder, config, provenance, measurement, samples, summarise(measurement, provenance))


def summarise(measurement: Measurement, provenance: Provenance) -> Summary:
    table, planned = measurement.run.table, provenance.planned_requests
    checks = raise_checks(measurement, provenance)
    if provenance.imported:
        checks = imported_checks(provenance.imported, measurement.run.max_failure_rate, checks)

    def metrics_of(part: Measurement) -> Metrics:
        return _all_metrics(part, spoiling_checks(part, provenance, checks))

    summary: Metrics = {
        "status": _status(provenance, checks),
        "data": provenance.data["name"],
        "data_digest": provenance.data.get("digest"),
        "plan_hash": provenance.plan_hash,
        "partial": provenance.state != "finished",
        "missing": None if planned is None or provenance.blocks else planned - len(table),
        "skipped": len(table) - len(measurement.requests),
        "client_clock": "+".join(sorted({worker.clock for worker in provenance.workers})) or None,
        **metrics_of(measurement),
    }
    groups = {kind: measurement.groups(kind) for kind in GROUP_KINDS}
    if len(groups["endpoint"]) == 1:
        groups["endpoint"] = {}
    errors = table.columns.errors.most_common(MAX_LISTED_ERRORS)
    finish_reasons = measurement.requests.count_by("finish_reason")
    summary |= {
        "slo_miss": msgspec.to_builtins(explain_miss(measurement)),
        "uneven_replica": msgspec.to_builtins(measurement.uneven_replica),
        "finish_reasons": {reason: count for reason, count in finish_reasons.most_common() if reason},
        "groups": {kind: {name: metrics_of(each) for name, each in groups[kind].items()} for kind in groups},
        "errors": [{"message": text, "count": count} for text, count in errors],
        "checks": msgspec.to_builtins(checks),
    }
    summary |= summary_fields(provenance.prediction, summary)
    return Summary(
        imported_summary(summary, measurement, provenance.imported) if provenance.imported else summary
    )


def _status(provenance: Provenance, checks: list[Check]) -> Outcome:
    if provenance.state in ("killed", "running"):
        return "interrupted"
    has_failed = provenance.state == "aborted" or any(each.name == "too_many_failures" for each in checks)
    return "failed" if has_failed else "ok"


def _all_metrics(measurement: Measurement, spoiling: list[Check]) -> Metrics:
    metrics = [metric for metric in METRICS.values() if metric.applies_to(measurement)]
    unknown = {
        metric.key: f"See the check `{check.name}`. {check.consequence.meaning}."
        for check in spoiling
        for metric in metrics
        if check.consequence.spoils(metric.key)
    }
    for limit, key in JUDGED_BY.items():
        if key in unknown and limit in measurement.slos.limited and measurement.slo_met:
            unknown |= dict.fromkeys(SLO_FIGURES, unknown[key])
    unknown |= {metric.key: reason for metric in metrics if (reason := metric.unknown(measurement))}
    found = {metric.key: None if metric.key in unknown else metric.compute(measurement) for metric in metrics}
    if measurement.speculation:
        found["spec_decode_per_position_acceptance_rates"] = measurement.speculation.rates_by_position
    return found | {"unknown": unknown}
