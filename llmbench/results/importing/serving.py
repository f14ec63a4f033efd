"""The results of `vllm bench serve`, in Python and in Rust, and of SGLang's benchmark. They share their ancestry.

Both define TTFT, TPOT and ITL as llmbench does. Their `max_concurrent_requests` counts the requests that touched
one second, and their goodput has limits that llmbench can't check, so neither is taken.
"""

import math
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from llmbench.core.records import Record
from llmbench.results.importing.foreign import (
    STATISTICS,
    Amount,
    Count,
    Figures,
    Foreign,
    completed,
    failed,
    latency_figures,
    placed,
)

VLLM_WORKLOAD_KEYS = ("num_prompts", "burstiness", "ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")
VLLM_OWN_TEXTS = ("date", "endpoint_type", "backend", "model_id", "tokenizer_id", "request_rate")
SGLANG_WORKLOAD_PREFIXES = ("dataset_name", "random_", "sharegpt_", "gsp_", "image_")
SGLANG_SERVER_KEYS = ("tp_size", "dp_size", "quantization", "attention_backend", "speculative_algorithm")
SPECULATION = ("acceptance_rate", "acceptance_length", "num_drafts", "draft_tokens", "accepted_tokens")


class Serving(Struct, kw_only=True):
    """The lists have an entry for each request, and their times are in seconds."""

    backend: str
    request_rate: float | str
    max_concurrency: Count | None = None
    duration: Amount
    completed: Count
    total_input_tokens: Count
    total_output_tokens: Count | None = None
    request_throughput: Amount
    output_throughput: Amount | None = None
    input_lens: list[Count] | None = None
    output_lens: list[Count] | None = None
    ttfts: list[Amount] | None = None
    itls: list[list[Amount]] | None = None
    latencies: list[Amount] | None = None
    start_times: list[Amount] | None = None
    queue_times: list[Amount] | None = None
    errors: list[str | None] | None = None

    @property
    def rate(self) -> float | None:
        rate = math.inf if self.request_rate == "trace" else float(self.request_rate)
        if not rate > 0:
            raise ValueError("Expected a number above 0 - at `$.request_rate`")
        return rate if rate < math.inf else None


class Vllm(Serving):
    date: str
    model_id: str
    num_prompts: Count
    failed: Count | None = None


class Sglang(Serving):
    tag: str | None = None
    server_info: dict[str, Any] | None = None
    accept_length: float | None = None


def read_vllm(document: dict[str, Any]) -> Iterator[Foreign]:
    result = msgspec.convert(document, Vllm, strict=False)
    figures = _figures(result, document, "e2el")
    figures["failed"] = (
        max(result.num_prompts - result.completed, 0) if result.failed is None else result.failed
    )
    figures |= _amounts(document, {f"spec_decode_{name}": f"spec_decode_{name}" for name in SPECULATION})
    ended = datetime.strptime(result.date, "%Y%m%d-%H%M%S").astimezone()  # it is local time, with no zone
    own_texts = (*VLLM_OWN_TEXTS, *VLLM_WORKLOAD_KEYS)
    yield Foreign(
        tool="vllm-rs bench serve" if "input_throughput" in document else "vllm bench serve",
        started_unix_s=ended.timestamp() - result.duration,
        server={"model": result.model_id},
        rate=result.rate,
        concurrency=result.max_concurrency,
        workload={"backend": result.backend}
        | {key: document[key] for key in VLLM_WORKLOAD_KEYS if key in document},
        figures=figures,
        records=_records(result),
        # --label and --metadata
        tags={
            key: value for key, value in document.items() if isinstance(value, str) and key not in own_texts
        },
    )


def read_sglang(document: dict[str, Any]) -> Iterator[Foreign]:
    result = msgspec.convert(document, Sglang, strict=False)
    figures, records, info = (
        _figures(result, document, "e2e_latency"),
        _records(result),
        result.server_info or {},
    )
    figures["failed"] = len(records) - result.completed if records else None
    unknown: tuple[str, ...] = ()
    if "mean_itl_ms" not in figures and (result.total_output_tokens or 0) > result.completed:
        unknown = ("_ttft_ms", "_tpot_ms")  # with --disable-stream, it gives the whole reply's time as TTFT
    elif result.accept_length and result.backend.startswith("sglang"):
        unknown = ("_itl_ms",)  # under speculation, it divides each gap by the chunk's tokens
    for record in records if unknown else ():
        record.chunk_ms, record.ttft_ms = [], None if "_ttft_ms" in unknown else record.ttft_ms
    workload = {key: value for key, value in document.items() if key.startswith(SGLANG_WORKLOAD_PREFIXES)}
    yield Foreign(
        tool="SGLang's benchmark",
        server={
            "name": "sglang" if info else None,
            "model": info.get("served_model_name") or info.get("model_path"),
            "version": info.get("version"),
            "settings": {key: info[key] for key in SGLANG_SERVER_KEYS if info.get(key) is not None},
        },
        rate=result.rate,
        concurrency=result.max_concurrency,
        workload={"backend": result.backend, "replays_times": result.request_rate == "trace" or None}
        | workload,
        figures={key: value for key, value in figures.items() if not key.endswith(unknown)},
        records=records,
        tags={"tag": result.tag} if result.tag else {},
    )


def _figures(result: Serving, document: dict[str, Any], e2el_name: str) -> Figures:
    figures: Figures = {
        "duration": result.duration,
        "completed": result.completed,
        "total_input_tokens": result.total_input_tokens,
        "total_output_tokens": result.total_output_tokens,
        "request_throughput": result.request_throughput,
        "output_throughput": result.output_throughput,
    }
    if result.duration:
        figures["input_token_throughput"] = result.total_input_tokens / result.duration
        figures["total_token_throughput"] = (
            result.total_input_tokens + (result.total_output_tokens or 0)
        ) / result.duration
    for name, theirs in (("ttft", "ttft"), ("tpot", "tpot"), ("itl", "itl"), ("e2el", e2el_name)):
        statistics = _amounts(document, {each: f"{each}_{theirs}_ms" for each in STATISTICS})
        figures |= latency_figures(name, statistics) if result.completed else {}
    return figures


def _amounts(document: dict[str, Any], names: dict[str, str]) -> Figures:
    """`names` gives the document's key for each key of the result."""
    found: Figures = {}
    for ours, theirs in names.items():
        value = document.get(theirs)
        if isinstance(value, bool) or not (
            value is None or (isinstance(value, int | float) and not value < 0)
        ):
            raise ValueError(f"Expected a number that is not negative - at `$.{theirs}`")
        found[ours] = value if value is not None and value < 1e20 else None  # NumPy gives NaN for no values
    return found


def _records(result: Serving) -> list[Record]:
    """Without --save-detailed, vLLM's file has only each request's whole time, which is 0 where it failed."""
    lists = (result.latencies, result.ttfts, result.itls, result.input_lens, result.output_lens)
    if not (result.latencies or (result.ttfts and result.itls)):
        return []
    lengths = {len(each) for each in (*lists, result.errors, result.start_times) if each is not None}
    if len(lengths) > 1:
        raise ValueError("Its lists of requests differ in length")
    count, records = lengths.pop(), []
    columns = [each or [None] * count for each in (*lists, result.errors)]
    for number, row in enumerate(zip(*columns, strict=True)):
        records.append(_record(number, *row))
        if result.start_times:
            is_waiting = result.rate and result.queue_times and len(result.queue_times) == count
            placed(records[-1], result.start_times[number], result.queue_times[number] if is_waiting else 0)  # type: ignore[index]
    return records if sum(each.status == "ok" for each in records) == result.completed else []


def _record(
    number: int,
    e2el_s: float | None,
    ttft_s: float | None,
    gaps_s: list[float] | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    error: str | None,
) -> Record:
    if e2el_s is None:
        e2el_s = (ttft_s or 0) + sum(gaps_s or ())
    if error or not e2el_s or output_tokens == 0:
        return failed(number, error)
    return completed(
        number,
        e2el_ms=1000 * e2el_s,
        ttft_ms=ttft_s and 1000 * ttft_s,
        gaps_ms=None if gaps_s is None else [1000 * each for each in gaps_s],
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
    )
