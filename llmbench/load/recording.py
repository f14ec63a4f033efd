"""Makes a record of a finished exchange."""

import asyncio
import time
from bisect import bisect_right
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import compress, count
from operator import eq

import numpy as np

from llmbench.core.plan import Message
from llmbench.core.records import Record, ToolCall
from llmbench.endpoints import ENDPOINTS, Reply
from llmbench.endpoints.advice import explain_refusal
from llmbench.endpoints.logprobs import read_positions
from llmbench.endpoints.output import note_output
from llmbench.endpoints.target import Request
from llmbench.load.exchange import Exchange
from llmbench.load.shard import Shard

DECODE_SLICE_BYTES = 16 << 10
SKIMMED_SLICE_BYTES = (
    64 << 10
)  # under a heavy load, saving CPU matters more than a send that is a little late
FEW_CHUNKS = 16  # numpy is slower for so few
NOT_STREAMED = "the reply was not an event stream. If the server cannot stream, set workload.stream=false"


def note_times(record: Record, exchange: Exchange, origin_s: float) -> None:
    record.http_status = exchange.http_status
    record.started_s = round(exchange.started_s - origin_s, 6)
    record.sent_s = None if exchange.sent_s is None else round(exchange.sent_s - origin_s, 6)
    record.ended_s = round(exchange.ended_s - origin_s, 6)


async def note_answer(record: Record, exchange: Exchange, request: Request, shard: Shard) -> Message:
    """Returns the answer as the server gave it, for the next turn."""
    record.request_bytes, record.least_prompt_tokens = request.size_bytes, request.least_prompt_tokens
    if exchange.uploaded_s is not None and exchange.sent_s is not None:
        record.upload_ms = round((exchange.uploaded_s - exchange.sent_s) * 1000, 3)
    if exchange.http_status in (200, None):
        reply = await _decode(record, exchange, request)
    else:
        reply = Reply("error", _refusal(record, exchange, request))
        record.retry_after_s = _wait_s(exchange.retry_after)
    record.status, record.finish_reason = reply.status, reply.finish_reason
    record.error = reply.error and shard.secrets.mask(reply.error)
    record.prompt_tokens, record.cached_tokens = reply.prompt_tokens, reply.cached_tokens
    record.cache_write_tokens = reply.cache_write_tokens
    has_output = bool(reply.chunk_ends) and reply.results is None
    record.text = shard.secrets.mask(reply.text) if has_output else None
    record.prompt_digest, record.vectors, record.ranking = request.prompt_digest, reply.vectors, reply.ranking
    if reply.tool_calls:
        called = (call["function"] for call in reply.tool_calls)
        record.calls = [ToolCall(each["name"], shard.secrets.mask(each["arguments"])) for each in called]
    if request.keeps_positions and record.text == reply.text:  # else the tokens would spell out a secret
        record.positions = read_positions(exchange.tape.body())
    if reply.status in ("ok", "gave_up") and reply.chunk_ends:
        _note_times_of_output(record, reply, exchange)
        if has_output:
            note_output(record, reply, shard.bodies.count_tokens)
    if request.constraint is not None:
        if request.constraint.ends_the_answer:
            record.asked_output_tokens = None
        if request.constraint.tools:  # the chat template adds their descriptions to the prompt
            record.asked_prompt_tokens = None
        if reply.status == "ok" and request.constraint.covers(reply):
            fault = request.constraint.fault(reply)
            record.valid, record.invalid_reason = fault is None, fault and shard.secrets.mask(fault)
    return reply.message


async def _decode(record: Record, exchange: Exchange, request: Request) -> Reply:
    body, decoder = exchange.tape.body(), ENDPOINTS[record.endpoint or "chat"].decoder()
    was_skimmed = exchange.ticket is not None and exchange.ticket.timed_bytes is not None
    slice_bytes = SKIMMED_SLICE_BYTES if was_skimmed else DECODE_SLICE_BYTES
    for start in range(0, len(body), slice_bytes):
        if start:
            await asyncio.sleep(0)  # other streams and deadlines come first
        decoder.feed(body[start : start + slice_bytes])
    reply = decoder.finish()
    if exchange.fault is not None and not reply.done and not reply.error_event:
        reply.status, reply.error = exchange.fault
    elif reply.status != "error" and record.streamed and not reply.streamed:
        reply.status, reply.error = "error", NOT_STREAMED
    elif reply.status == "ok" and reply.results != request.results:
        reply.status = "error"
        reply.error = f"the reply held {reply.results} results, and the request asked for {request.results}"
    return reply


def _refusal(record: Record, exchange: Exchange, request: Request) -> str:
    if exchange.location:
        address = exchange.location.partition("?")[0]  # a query can hold a key
        return f"HTTP {exchange.http_status}: the server redirects to {address}. Set engine.url to match"
    body, status = exchange.tape.body(), exchange.http_status or 0
    return explain_refusal(record.endpoint or "chat", status, body, request.optional_fields)


def _wait_s(retry_after: str | None) -> float | None:
    """The header is a number of seconds or a date."""
    with suppress(ValueError):
        seconds = float(retry_after or "")
        return seconds if 0 <= seconds < np.inf else None
    with suppress(ValueError, OverflowError):
        return max(round(parsedate_to_datetime(retry_after or "").timestamp() - time.time(), 3), 0)
    return None


def _note_times_of_output(record: Record, reply: Reply, exchange: Exchange) -> None:
    tape, ticket, sent_s, ends = exchange.tape, exchange.ticket, exchange.sent_s or 0, reply.chunk_ends

    def time_ms(end: int) -> float:
        return round(1000 * (tape.time_of(end) - sent_s), 3)

    if reply.status == "ok":
        record.e2el_ms = time_ms(reply.last_token_end or ends[-1])
    if not record.streamed:
        return
    if ticket is not None:
        record.chunks_timed, record.sample_weight = ticket.is_timed, ticket.weight if ticket.is_timed else 1
        if ticket.timed_bytes is not None and ends[-1] > ticket.timed_bytes:
            ends = ends[: bisect_right(ends, ticket.timed_bytes)]
            record.untimed_chunks = len(reply.chunk_ends) - len(ends)
            record.last_untimed_chunk_ms = time_ms(reply.chunk_ends[-1])
    if record.chunks_timed and reply.first_answer_end is not None:
        record.first_answer_ms = time_ms(reply.first_answer_end)
    if len(ends) <= FEW_CHUNKS:
        reads, record.chunk_ms = list(map(tape.read_of, ends)), list(map(time_ms, ends))
    else:
        found = np.frombuffer(tape.starts, np.int64).searchsorted(ends) - 1
        reads = found.tolist()
        record.chunk_ms = ((np.frombuffer(tape.stamps_s)[found] - sent_s) * 1000).round(3).tolist()
    record.ttft_ms = record.chunk_ms[0]
    merged, late_reads = list(compress(count(), map(eq, reads, reads[1:]))), set(tape.late_reads)
    late = [chunk for chunk in merged if reads[chunk] in late_reads]
    record.merged_chunks, record.late_chunks = len(merged), sorted({*late, *(each + 1 for each in late)})
