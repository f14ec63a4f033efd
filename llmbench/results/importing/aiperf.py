"""AIPerf's `profile_export_aiperf.json`, with the requests of the `profile_export.jsonl` beside it.

Its "inter token latency" is TPOT, and its "inter chunk latency" is ITL.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from llmbench.core.records import Record
from llmbench.results.importing.foreign import (
    Amount,
    Count,
    Figures,
    Foreign,
    UnknownVersionError,
    completed,
    failed,
    latency_figures,
    placed,
)

SCHEMA_MAJOR = "1"  # a minor version only adds fields
# For each of llmbench's metrics, AIPerf's name and unit.
TOTALS = {
    "duration": ("benchmark_duration", "sec"),
    "total_input_tokens": ("total_isl", "tokens"),
    "total_output_tokens": ("total_osl", "tokens"),
    "request_throughput": ("request_throughput", "requests/sec"),
    "input_token_throughput": ("input_token_throughput", "tokens/sec"),
    "output_throughput": ("output_token_throughput", "tokens/sec"),
    "total_token_throughput": ("total_token_throughput", "tokens/sec"),
    "completed": ("request_count", "requests"),
    "failed": ("error_request_count", "requests"),
}
LATENCIES = {
    "ttft": "time_to_first_token",
    "tpot": "inter_token_latency",
    "itl": "inter_chunk_latency",
    "e2el": "request_latency",
}


class Statistics(Struct, rename={"mean": "avg", "median": "p50"}):
    unit: str
    mean: Amount | None = None
    std: Amount | None = None
    median: Amount | None = None
    p90: Amount | None = None
    p95: Amount | None = None
    p99: Amount | None = None


class Model(Struct):
    name: str


class Models(Struct):
    items: list[Model]


class Endpoint(Struct):
    urls: list[str] = []
    type: str | None = None
    streaming: bool = False
    per_chunk_usage: bool = False


class Phase(Struct):
    type: str
    exclude_from_results: bool = False
    rate: Amount | None = None
    concurrency: Count | None = None
    requests: Count | None = None
    duration: Amount | None = None


class InputConfig(Struct):
    models: Models
    endpoint: Endpoint
    phases: list[Phase]
    datasets: list[dict[str, Any]] = []


class Export(Struct):
    input_config: InputConfig
    start_time: datetime
    request_throughput: Statistics
    aiperf_version: str | None = None
    was_cancelled: bool = False


class Metadata(Struct):
    request_start_ns: int
    benchmark_phase: str


class Value(Struct):
    value: Any


class Error(Struct):
    message: str = ""


class Row(Struct):
    metadata: Metadata
    metrics: dict[str, Value]
    error: Error | None = None


def read_aiperf(document: dict[str, Any], rows: Iterable[Any]) -> Iterator[Foreign]:
    if str(version := document.get("schema_version")).partition(".")[0] != SCHEMA_MAJOR:
        raise UnknownVersionError(
            f"its schema has version {version!r}, and llmbench reads version {SCHEMA_MAJOR}"
        )
    export = msgspec.convert(document, Export)
    config, figures = export.input_config, _figures(document)
    if config.endpoint.per_chunk_usage:  # it then leaves the whole first chunk out of the count
        figures = {key.replace("_tpot_", "_decode_tpot_"): value for key, value in figures.items()}
    phases = [each for each in config.phases if not each.exclude_from_results]
    records = [_record(*each) for each in enumerate(_measured(rows))]
    has_all = [sum(each.status == status for each in records) for status in ("ok", "error")] == [
        figures["completed"],
        figures["failed"],
    ]
    starts_s = [each.sent_s for each in records if each.sent_s and has_all]
    yield Foreign(
        tool="AIPerf",
        version=export.aiperf_version,
        started_unix_s=min(starts_s, default=export.start_time.timestamp()),  # the latter is local time
        server={
            "model": ", ".join(each.name for each in config.models.items),
            "url": ", ".join(config.endpoint.urls) or None,
        },
        rate=phases[0].rate if len(phases) == 1 else None,
        concurrency=phases[0].concurrency if len(phases) == 1 else None,
        workload={"endpoint": config.endpoint.type, "stream": config.endpoint.streaming}
        | {"phases": msgspec.to_builtins(phases), "datasets": config.datasets},
        figures=figures,
        records=records if has_all else [],
        is_cancelled=export.was_cancelled,
    )


def _figures(document: dict[str, Any]) -> Figures:
    def read(name: str, unit: str) -> Statistics:
        found = msgspec.convert(document.get(name) or {"unit": unit}, Statistics)
        if found.unit != unit:
            raise ValueError(f"Expected the unit {unit!r}, got {found.unit!r} - at `$.{name}`")
        return found

    figures = {key: read(*theirs).mean for key, theirs in TOTALS.items()}
    for key in ("completed", "failed"):  # a count of 0 is left out
        figures[key] = figures[key] or 0
    for key in ("completed", "failed", "total_input_tokens", "total_output_tokens"):
        figures[key] = None if (count := figures[key]) is None else round(count)
    for name, theirs in LATENCIES.items():
        figures |= latency_figures(name, msgspec.structs.asdict(read(theirs, "ms")))
    return figures


def _measured(rows: Iterable[Any]) -> Iterator[Row]:
    typed = (msgspec.convert(each, Row) for each in rows)
    return (each for each in typed if each.metadata.benchmark_phase == "profiling")


def _record(number: int, row: Row) -> Record:
    def value(name: str, kind: Any) -> Any:
        return msgspec.convert(row.metrics[name].value, kind) if name in row.metrics else None

    if row.error:
        record = failed(number, row.error.message)
    else:
        record = completed(
            number,
            e2el_ms=value(LATENCIES["e2el"], Amount),
            ttft_ms=value(LATENCIES["ttft"], Amount),
            gaps_ms=value(LATENCIES["itl"], list[Amount]),
            prompt_tokens=value("input_sequence_length", Count),
            output_tokens=value("output_sequence_length", Count),
        )
    return placed(record, row.metadata.request_start_ns / 1e9)
