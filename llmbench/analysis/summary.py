"""Builds `summary.json` from what a run saved."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from llmbench.analysis import metrics
from llmbench.analysis.checks import raise_checks
from llmbench.analysis.speculation import acceptance_metrics, summed_acceptance
from llmbench.analysis.table import GROUP_FIELDS, RequestTable, tabulate
from llmbench.config.slo import SloConfig
from llmbench.records import Metrics, Provenance, Sample
from llmbench.run_folder import RunFolder

MAX_LISTED_ERRORS = 5


@dataclass(frozen=True)
class Analysis:
    """One run, ready for a report or for MLflow."""

    folder: RunFolder
    config: dict[str, Any]
    provenance: Provenance
    table: RequestTable
    samples: list[Sample]
    summary: dict[str, Any]


def analyse(folder: RunFolder) -> Analysis:
    config, provenance, samples = folder.read_config(), folder.read_provenance(), folder.read_samples()
    table = tabulate(folder.read_records())
    summary = summarise(table, provenance, samples, SloConfig(**config["slo"]))
    return Analysis(folder, config, provenance, table, samples, summary)


def summarise(table: RequestTable, provenance: Provenance, samples: list[Sample], slo: SloConfig) -> Metrics:
    duration = metrics.duration_s(table)
    overall = _with_speculation(table, duration, slo)
    if "spec_decode_draft_tokens" not in overall and provenance.counter_acceptance is not None:
        overall |= acceptance_metrics(
            provenance.counter_acceptance, overall["total_output_tokens"], overall["completed"]
        )
    planned = provenance.planned_requests
    summary: Metrics = {
        "data": provenance.data["name"],
        "data_digest": provenance.data.get("digest"),
        "plan_hash": provenance.plan_hash,
        "partial": provenance.state != "finished",
        "missing": None if planned is None else planned - len(table),
        "duration": duration,
        **overall,
        "ideal_prefix_reuse": provenance.data.get("ideal_prefix_reuse"),
        **_load_metrics(table, provenance),
        **_client_metrics(table, provenance),
        **_server_metrics(samples, overall["total_output_tokens"]),
    }
    checks = raise_checks(summary, table, provenance)
    groups = {
        name: {value: _with_speculation(rows, duration, slo) for value, rows in table.split(name) if value}
        for name in GROUP_FIELDS
    }
    errors = [
        {"message": text, "count": count} for text, count in table.errors.most_common(MAX_LISTED_ERRORS)
    ]
    return summary | {"groups": groups, "errors": errors, "checks": msgspec.to_builtins(checks)}


def _with_speculation(table: RequestTable, duration: float | None, slo: SloConfig) -> Metrics:
    found = metrics.request_metrics(table, duration, slo)
    if acceptance := summed_acceptance(table):
        found |= acceptance_metrics(acceptance, found["total_output_tokens"], found["completed"])
    return found


def _load_metrics(table: RequestTable, provenance: Provenance) -> Metrics:
    sent = np.isfinite(table["sent_s"])
    moments = np.concatenate([table["sent_s"][sent], table["ended_s"][sent]])
    changes = np.repeat([1, -1], sent.sum())
    in_flight = np.cumsum(changes[np.lexsort((changes, moments))])
    return {
        "offered_request_rate": _rate(table["scheduled_s"]) if provenance.open_loop else None,
        "sent_request_rate": _rate(table["sent_s"]) if provenance.open_loop else None,
        "max_concurrent_requests": int(in_flight.max(initial=0)),
    }


def _rate(times_s: np.ndarray[Any, Any]) -> float | None:
    times_s = times_s[np.isfinite(times_s)]
    return metrics.ratio(len(times_s) - 1, float(np.ptp(times_s))) if len(times_s) else None


def _client_metrics(table: RequestTable, provenance: Provenance) -> Metrics:
    found: Metrics = {}
    for name, values in metrics.client_delays_ms(table).items():
        found |= metrics.distribution(name, values)
    workers = provenance.workers
    return found | {
        "client_clock": "+".join(sorted({worker.clock for worker in workers})) or None,
        "client_cpu_s": sum(worker.cpu_s for worker in workers) if workers else None,
        "client_cpu_share": max((each.cpu_s / each.wall_s for each in workers if each.wall_s), default=None),
        "client_p99_loop_delay_ms": max((worker.p99_loop_delay_ms for worker in workers), default=None),
        "merged_chunk_share": metrics.ratio(
            metrics.total(table["merged_chunks"]), metrics.total(table["chunks"])
        ),
    }


def _server_metrics(samples: list[Sample], output_tokens: int | None) -> Metrics:
    series: dict[str, list[float]] = {}
    for sample in samples:
        for name, value in sample.values.items():
            series.setdefault(name, []).append(value)
    growth = {name: values[-1] - values[0] for name, values in series.items() if len(values) > 1}
    peaks = ("running", "queued", "kv_cache_usage", "gpu_memory_gib")
    found = {
        **{f"max_{name}": max(series[name]) for name in peaks if name in series},
        **{
            f"mean_{name}": float(np.mean(series[name]))
            for name in ("gpu_utilization", "gpu_power_w")
            if name in series
        },
        "preemptions": growth.get("preemptions"),
        "prefix_cache_hit_rate": metrics.ratio(
            growth.get("prefix_cache_hits"), growth.get("prefix_cache_queries")
        ),
        "gpu_energy_j": growth.get("gpu_energy_j"),
        "output_tokens_per_joule": metrics.ratio(output_tokens, growth.get("gpu_energy_j")),
    }
    return {name: value for name, value in found.items() if value is not None}
