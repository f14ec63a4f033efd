"""GuideLLM's `benchmarks.json`.

Its "inter-token latency" is TPOT. Its own "time per output token" includes the first token, so that is not taken.
It keeps no gaps between chunks, so ITL is unknown.
"""

from collections.abc import Iterator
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

SCHEMA_VERSION = 2


class Distribution(Struct):
    mean: Amount
    median: Amount
    std_dev: Amount
    total_sum: Amount
    percentiles: dict[str, Amount]

    @property
    def statistics(self) -> dict[str, float]:
        return self.percentiles | {"mean": self.mean, "median": self.median, "std": self.std_dev}


class ByStatus(Struct):
    successful: Distribution
    incomplete: Distribution


class Totals(Struct):
    """An incomplete request was still running when the benchmark's time was up, which is no failure."""

    successful: Count
    errored: Count


class Metrics(Struct):
    request_totals: Totals
    requests_per_second: ByStatus
    request_latency: ByStatus
    prompt_token_count: ByStatus
    output_token_count: ByStatus
    time_to_first_token_ms: ByStatus
    inter_token_latency_ms: ByStatus
    prompt_tokens_per_second: ByStatus
    output_tokens_per_second: ByStatus


class Info(Struct):
    error: str | None = None


class Request(Struct):
    info: Info
    request_start_time: Amount | None = None
    request_latency: Amount | None = None
    request_dispatch_delay: float | None = None
    time_to_first_token_ms: Amount | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None


class Requests(Struct):
    successful: list[Request] = []
    errored: list[Request] = []


class Strategy(Struct):
    type_: str
    rate: Amount | None = None
    max_concurrency: Count | None = None


class Backend(Struct):
    target: str | None = None
    model: str | None = None
    request_format: str | None = None


class Config(Struct):
    strategy: Strategy
    backend: Backend


class Benchmark(Struct):
    config: Config
    metrics: Metrics
    requests: Requests
    start_time: Amount
    duration: Amount


class Spec(Struct):
    data: list[dict[str, Any]] = []
    constraints: list[dict[str, Any]] = []


class Scenario(Struct):
    spec: Spec


class Report(Struct):
    config: Scenario
    benchmarks: list[Benchmark]


def read_guidellm(document: dict[str, Any]) -> Iterator[Foreign]:
    metadata = msgspec.convert(document.get("metadata", {}), dict[str, Any])
    if metadata.get("version") != SCHEMA_VERSION:
        raise UnknownVersionError(
            f"its report has version {metadata.get('version', 0)!r}, and llmbench reads version {SCHEMA_VERSION}, "
            "which GuideLLM 0.8 writes"
        )
    report = msgspec.convert(document, Report)
    spec = report.config.spec
    for benchmark in report.benchmarks:
        strategy, backend = benchmark.config.strategy, benchmark.config.backend
        yield Foreign(
            tool="GuideLLM",
            version=msgspec.convert(metadata.get("guidellm_version"), str | None),
            started_unix_s=benchmark.start_time,
            server={"model": backend.model, "url": backend.target},
            rate=strategy.rate,
            concurrency=None if strategy.rate else strategy.max_concurrency,
            workload={"strategy": strategy.type_, "request_format": backend.request_format}
            | {"data": spec.data, "constraints": spec.constraints},
            figures=_figures(benchmark),
            records=_records(benchmark),
        )


def _figures(benchmark: Benchmark) -> Figures:
    """The token rates count what arrived in the measured time, for the requests that its end cut off too."""
    metrics = benchmark.metrics
    input_rate, output_rate = (
        each.successful.mean + each.incomplete.mean
        for each in (metrics.prompt_tokens_per_second, metrics.output_tokens_per_second)
    )
    return {
        "duration": benchmark.duration,
        "completed": metrics.request_totals.successful,
        "failed": metrics.request_totals.errored,
        "total_input_tokens": round(metrics.prompt_token_count.successful.total_sum),
        "total_output_tokens": round(metrics.output_token_count.successful.total_sum),
        "request_throughput": metrics.requests_per_second.successful.mean,
        "input_token_throughput": input_rate,
        "output_throughput": output_rate,
        "total_token_throughput": input_rate + output_rate,
        **latency_figures("ttft", metrics.time_to_first_token_ms.successful.statistics),
        **latency_figures("tpot", metrics.inter_token_latency_ms.successful.statistics),
        **latency_figures("e2el", metrics.request_latency.successful.statistics, to_ms=1000),
    }


def _records(benchmark: Benchmark) -> list[Record]:
    """None if the report holds only a sample of the requests."""
    requests, totals, records = benchmark.requests, benchmark.metrics.request_totals, list[Record]()
    if (len(requests.successful), len(requests.errored)) != (totals.successful, totals.errored):
        return []
    for number, request in enumerate([*requests.successful, *requests.errored]):
        if number >= totals.successful:
            record = failed(number, (request.info.error or "").partition("\\n")[0])
        else:
            record = completed(
                number,
                e2el_ms=request.request_latency and 1000 * request.request_latency,
                ttft_ms=request.time_to_first_token_ms,
                prompt_tokens=request.prompt_tokens,
                output_tokens=request.output_tokens,
            )
        if request.request_start_time is not None:
            waited_s = request.request_dispatch_delay if benchmark.config.strategy.rate else None
            placed(record, request.request_start_time, waited_s or 0)
        records.append(record)
    return records
