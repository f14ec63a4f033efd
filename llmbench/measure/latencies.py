"""Each request's latencies, from its record. A latency is NaN where the request failed or cannot tell it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llmbench.core.records import Provenance, WorkerStats
from llmbench.measure.table import Floats, Mask, RequestTable

MIN_BUFFERED_SHARE = 0.05
MIN_BUFFERED_WAIT_MS = 50.0  # a shorter wait hides little, and an instant mock server looks the same
MIN_TOKENS_AT_ONCE = 4
MIN_FIRST_BURST_CHUNKS = 6
MIN_MEAN_BURST_CHUNKS = 4


@dataclass(frozen=True)
class Delivery:
    """How each reply of a run reached the client."""

    buffered: Mask
    """The reply was held back on its way, so its chunks' times are not the model's."""
    unpaced: Mask
    """The reply has no TPOT, because it was buffered or counts tokens that came before its stream."""
    first_tokens: Floats
    """How many of the reply's visible tokens arrived at the moment of TTFT."""


def find_delivery(table: RequestTable, workers: Sequence[WorkerStats]) -> Delivery:
    """A buffered reply arrives all at once, or in large bursts from its very first read.

    Speculative decoding also sends bursts, but its first token comes alone, from prefill.
    """
    tokens, chunks, ttft_ms = visible_tokens(table), table["chunks"], table["ttft_ms"]
    streams = np.count_nonzero(table.ok & (chunks > 0) & (tokens >= MIN_TOKENS_AT_ONCE))
    at_once = (table["bursts"] == 1) & (tokens >= MIN_TOKENS_AT_ONCE)
    at_once &= table["e2el_ms"] - ttft_ms < 0.1 * ttft_ms  # or tokens without text came later
    in_bursts = table["first_burst_chunks"] >= MIN_FIRST_BURST_CHUNKS
    in_bursts &= chunks / table["bursts"] >= MIN_MEAN_BURST_CHUNKS

    # A client that reads late sees bursts too. That is its own fault, which `client_limit` reports.
    delay_ms = 2 * max((worker.p99_loop_delay_ms for worker in workers), default=0)
    # Unless nearly every reply came in bursts, the client's one longest stall may explain them.
    if np.count_nonzero(at_once | (table["first_burst_chunks"] > 1)) < 0.9 * streams:
        delay_ms = max([delay_ms, *(worker.max_loop_delay_ms for worker in workers)])
    was_held = table.ok & (ttft_ms >= MIN_BUFFERED_WAIT_MS) & ((ttft_ms > delay_ms) | (chunks == 1))

    buffered = was_held & (at_once | in_bursts)
    # Tokens without text may follow the last chunk, as under a forced length. Chunks then hold one token each.
    has_silent_end = table["e2el_ms"] - table["last_chunk_ms"] > 0.25 * (table["e2el_ms"] - ttft_ms) + 1
    first_chunk = np.where(has_silent_end, 1, np.fmax(table["first_chunk_tokens"], 1))
    later_chunk = np.where(has_silent_end, 1, (tokens - first_chunk) / np.maximum(chunks - 1, 1))
    rest_of_burst = (table["first_burst_chunks"] - 1) * later_chunk
    buffered &= buffered.sum() >= MIN_BUFFERED_SHARE * streams
    return Delivery(
        buffered,
        buffered | (table.ok & (table["has_unshown_tokens"] == 1)),
        first_chunk + np.where(was_held, rest_of_burst, 0),
    )


def visible_tokens(table: RequestTable) -> Floats:
    """Hidden reasoning is generated before the first chunk, so TTFT holds its time."""
    return table["output_tokens"] - np.nan_to_num(table["hidden_reasoning_tokens"])


def latencies_ms(table: RequestTable, delivery: Delivery) -> dict[str, Floats]:
    """Each latency of each request, under its name in `metrics.LATENCIES`."""
    waited_ms = (table["sent_s"] - table["scheduled_s"]) * 1000
    # Reasoning that was hidden or summarised has no pace of its own, so decoding is timed from the answer.
    began_ms = np.fmax(
        table["ttft_ms"], np.where(table["hidden_reasoning_tokens"] > 0, table["first_answer_ms"], 0)
    )
    decoding_ms = np.where(delivery.unpaced | np.isnan(table["ttft_ms"]), np.nan, table["e2el_ms"] - began_ms)
    of_completed = {
        "ttft": table["ttft_ms"],
        "tpot": decoding_ms / _positive(visible_tokens(table) - 1),
        "decode_tpot": decoding_ms / _positive(visible_tokens(table) - delivery.first_tokens),
        "e2el": table["e2el_ms"],
        "scheduled_ttft": table["ttft_ms"] + waited_ms,
        "scheduled_e2el": table["e2el_ms"] + waited_ms,
        "first_answer": table["first_answer_ms"],
        "recorded_ttft": table["recorded_ttft_ms"],
        "recorded_e2el": table["recorded_e2el_ms"],
    }
    return {name: np.where(table.ok, column, np.nan) for name, column in of_completed.items()} | {
        "cap_wait": (table["ready_s"] - table["scheduled_s"]) * 1000,
        "send_lag": (table["sent_s"] - table["ready_s"]) * 1000,
        "connect": (table["sent_s"] - table["started_s"]) * 1000,  # part of the send lag
    }


def upload_ms(table: RequestTable, provenance: Provenance | None) -> Floats:
    """How long each request took to reach the server, or NaN.

    A proxy on the way acknowledges a request before the server has it. Where the link's speed was measured,
    a request also takes as long as its own bytes, and those of the requests before it, need at that speed.
    """
    bytes_per_s = provenance and provenance.engine.get("upload_bytes_per_s")
    if not bytes_per_s:
        return table["upload_ms"]
    order = np.argsort(table["sent_s"], kind="stable")
    sent_s, needs_s = table["sent_s"][order], np.nan_to_num(table["request_bytes"][order]) / bytes_per_s
    busy_s = np.cumsum(needs_s)
    took_s = np.empty(len(table))
    took_s[order] = busy_s + np.maximum.accumulate(sent_s - (busy_s - needs_s)) - sent_s
    longest_ms = np.fmin(table["ttft_ms"], table["e2el_ms"])
    return np.fmax(table["upload_ms"], np.minimum(1000 * took_s, longest_ms))


def task_times_ms(table: RequestTable, measured: Mask) -> Floats:
    """Each conversation's whole time, pauses included, in the row of its first request.

    It is NaN for a conversation with a request that did not complete or is not measured. A run or a tenant
    whose conversations all have a single request has no tasks.
    """
    times_ms = np.full(len(table), np.nan)
    if not table["turn"].any():
        return times_ms
    conversations, rounds = table["conversation"], np.nan_to_num(table["round"])
    order = np.lexsort((table["turn"], conversations, rounds))
    firsts = np.flatnonzero(np.r_[True, (np.diff(conversations[order]) != 0) | (np.diff(rounds[order]) != 0)])
    ended_s = np.maximum.reduceat(np.where(table.ok & measured, table["ended_s"], np.nan)[order], firsts)
    times_ms[order[firsts]] = 1000 * (ended_s - np.minimum.reduceat(table["scheduled_s"][order], firsts))
    for _, tenant in table.split("tenant"):
        if not tenant["turn"].any():
            times_ms[tenant.rows] = np.nan
    return times_ms


def _positive(counts: Floats) -> Floats:
    return np.where(counts > 0.5, counts, np.nan)
