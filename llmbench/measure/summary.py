"""Builds `summary.json` from what a run saved."""

from dataclasses import dataclass
from typing import Any

import msgspec

from llmbench.core.records import Metrics, Provenance, Sample
from llmbench.core.run_folder import RunFolder
from llmbench.measure.checks import raise_checks
from llmbench.measure.diagnosis import explain_miss
from llmbench.measure.measurement import Measurement, measure_records
from llmbench.measure.metrics import GROUP_KINDS, METRICS
from llmbench.measure.table import RequestTable

MAX_LISTED_ERRORS = 5


@dataclass(frozen=True)
class Analysis:
    """One run, ready for a report or for MLflow."""

    folder: RunFolder
    config: dict[str, Any]
    provenance: Provenance
    measurement: Measurement
    samples: list[Sample]
    summary: dict[str, Any]

    @property
    def table(self) -> RequestTable:
        """Every record, measured or not."""
        return self.measurement.run.table


def analyse(folder: RunFolder) -> Analysis:
    config, provenance, samples = folder.read_config(), folder.read_provenance(), folder.read_samples()
    measurement = measure_records(folder.read_records(), config, provenance, samples)
    return Analysis(folder, config, provenance, measurement, samples, summarise(measurement, provenance))


def summarise(measurement: Measurement, provenance: Provenance) -> Metrics:
    table, planned = measurement.run.table, provenance.planned_requests
    summary: Metrics = {
        "data": provenance.data["name"],
        "data_digest": provenance.data.get("digest"),
        "plan_hash": provenance.plan_hash,
        "partial": provenance.state != "finished",
        "missing": None if planned is None or provenance.blocks else planned - len(table),
        "skipped": len(table) - len(measurement.requests),
        "client_clock": "+".join(sorted({worker.clock for worker in provenance.workers})) or None,
        **_all_metrics(measurement),
    }
    groups = {kind: measurement.groups(kind) for kind in GROUP_KINDS}
    if len(groups["endpoint"]) == 1:
        groups["endpoint"] = {}
    checks = raise_checks(measurement, provenance)
    errors = table.columns.errors.most_common(MAX_LISTED_ERRORS)
    finish_reasons = measurement.requests.count_by("finish_reason")
    return summary | {
        "slo_miss": msgspec.to_builtins(explain_miss(measurement)),
        "finish_reasons": {reason: count for reason, count in finish_reasons.most_common() if reason},
        "groups": {
            kind: {name: _all_metrics(each) for name, each in groups[kind].items()} for kind in groups
        },
        "errors": [{"message": text, "count": count} for text, count in errors],
        "checks": msgspec.to_builtins(checks),
    }


def _all_metrics(measurement: Measurement) -> Metrics:
    metrics = [metric for metric in METRICS.values() if metric.applies_to(measurement)]
    unknown = {metric.key: reason for metric in metrics if (reason := metric.unknown(measurement))}
    found = {metric.key: None if metric.key in unknown else metric.compute(measurement) for metric in metrics}
    if measurement.speculation:
        found["spec_decode_per_position_acceptance_rates"] = measurement.speculation.rates_by_position
    return found | {"unknown": unknown}
