"""Another tool's result, in llmbench's terms. Each tool's reader gives one for each benchmark in its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Annotated, Any

from msgspec import Meta

from llmbench.core.records import Record
from llmbench.core.redaction import mask_patterns

Count = Annotated[int, Meta(ge=0, le=10**15)]
Amount = Annotated[float, Meta(ge=0, le=1e20)]
Figures = dict[str, float | None]
STATISTICS = ("mean", "std", "median", "p90", "p95", "p99")
MAX_ERROR_CHARS = 300


class UnknownVersionError(Exception):
    """The message says which version the file has, and which llmbench reads."""


@dataclass(kw_only=True)
class Foreign:
    tool: str
    version: str | None = None
    started_unix_s: float | None = None
    has_own_time: bool = True
    server: dict[str, Any]
    """What the file says of the server, under the keys of `Provenance.engine`."""
    rate: float | None = None
    """None unless requests arrived at a rate of their own."""
    concurrency: int | None = None
    workload: dict[str, Any] = field(default_factory=dict)
    """The tool's other settings for what was sent, in its own words."""
    figures: Figures
    """The tool's own summary, under the keys of the metrics that have the same definitions."""
    records: list[Record] = field(default_factory=list)
    """Empty unless the file has every measured request."""
    tags: dict[str, str] = field(default_factory=dict)
    is_cancelled: bool = False


def latency_figures(name: str, statistics: Mapping[str, float | None], to_ms: float = 1) -> Figures:
    """The tools write zeros for a latency that no request had."""
    known = {each: value for each in STATISTICS if (value := statistics.get(each)) is not None}
    return {f"{each}_{name}_ms": to_ms * value for each, value in known.items() if any(known.values())}


def completed(
    number: int,
    *,
    e2el_ms: float | None,
    ttft_ms: float | None = None,
    gaps_ms: Sequence[float] | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
) -> Record:
    """`gaps_ms` lie between its chunks."""
    chunk_ms = list(accumulate(gaps_ms, initial=ttft_ms)) if ttft_ms and gaps_ms is not None else []
    return Record(
        str(number),
        "ok",
        ttft_ms=ttft_ms or None,
        e2el_ms=e2el_ms,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        chunk_ms=chunk_ms,
    )


def failed(number: int, error: str | None) -> Record:
    """The last line of a traceback names the fault. The quotes mark it as a server's words."""
    words = mask_patterns((error or "").strip().rpartition("\n")[2])[:MAX_ERROR_CHARS].replace("»", ">")
    return Record(str(number), "error", f"«{words}»" if words else "The file does not say why it failed")


def placed(record: Record, sent_s: float, waited_s: float = 0.0) -> Record:
    """Gives a record its times. `waited_s` is how long after its scheduled time it was sent."""
    record.scheduled_s, record.sent_s = sent_s - max(waited_s, 0), sent_s
    record.ended_s = sent_s + (record.e2el_ms or 0) / 1000
    return record
