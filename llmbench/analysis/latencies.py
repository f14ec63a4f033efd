"""Each request's latencies, from its record. A latency is NaN where the request failed or cannot tell it."""

from collections.abc import Sequence

import numpy as np

from llmbench.analysis.table import Floats, Mask, RequestTable
from llmbench.records import Provenance, WorkerStats

MIN_BUFFERED_SHARE = 0.1
MIN_BUFFERED_WAIT_MS = 50.0  # a shorter wait hides little, and an instant mock server looks the same
MIN_TOKENS_AT_ONCE = 4
MIN_BURST_CHUNKS = 8  # more than one step of speculative decoding usually yields


def find_buffered(table: RequestTable, workers: Sequence[WorkerStats]) -> Mask:
    """Which replies were held back on their way, so that their chunks' times are not the model's.

    Such a reply arrives all at once, or in large bursts from its very first read. Speculative decoding also
    sends bursts, but its first token comes alone, from prefill.
    """
    visible_tokens = table["output_tokens"] - np.nan_to_num(table["hidden_reasoning_tokens"])
    at_once = (table["bursts"] == 1) & (visible_tokens >= MIN_TOKENS_AT_ONCE)
    at_once &= (
        table["e2el_ms"] - table["ttft_ms"] < 0.1 * table["ttft_ms"]
    )  # textless tokens may have followed
    in_bursts = np.minimum(table["first_burst_chunks"], table["chunks"] / table["bursts"]) >= MIN_BURST_CHUNKS
    # A client that reads late sees bursts too. That is its own fault, which `client_limit` reports.
    usual_delay_ms = max((worker.p99_loop_delay_ms for worker in workers), default=0)
    longest_stall_ms = max((worker.max_loop_delay_ms for worker in workers), default=0)
    held = table.ok & (at_once | in_bursts) & (table["ttft_ms"] >= MIN_BUFFERED_WAIT_MS)
    streams = np.count_nonzero(table.ok & (table["chunks"] > 0) & (visible_tokens >= MIN_TOKENS_AT_ONCE))
    if held.sum() < 0.9 * streams:
        held &= table["ttft_ms"] > longest_stall_ms
    held &= (table["ttft_ms"] > 2 * usual_delay_ms) | (table["chunks"] == 1)
    return np.asarray(held & (held.sum() >= MIN_BUFFERED_SHARE * streams))


def latencies_ms(table: RequestTable, buffered: Mask) -> dict[str, Floats]:
    """By their names in the summary."""
    waited_ms = (table["sent_s"] - table["scheduled_s"]) * 1000
    decoding_ms = np.where(buffered, np.nan, table["e2el_ms"] - table["ttft_ms"])
    # These tokens were generated before the first chunk arrived, so TTFT holds their time.
    early_tokens = np.fmax(table["first_chunk_tokens"], 1) + np.nan_to_num(table["hidden_reasoning_tokens"])
    of_completed = {
        "ttft": table["ttft_ms"],
        "tpot": decoding_ms / _positive(table["output_tokens"] - 1),
        "decode_tpot": decoding_ms / _positive(table["output_tokens"] - early_tokens),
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

    It is NaN for a conversation with a request that did not complete or is not measured, and for all of them
    when no conversation has more than one request.
    """
    times_ms = np.full(len(table), np.nan)
    if not table["turn"].any():
        return times_ms
    conversations, rounds = table["conversation"], np.nan_to_num(table["round"])
    order = np.lexsort((table["turn"], conversations, rounds))
    firsts = np.flatnonzero(np.r_[True, (np.diff(conversations[order]) != 0) | (np.diff(rounds[order]) != 0)])
    ended_s = np.maximum.reduceat(np.where(table.ok & measured, table["ended_s"], np.nan)[order], firsts)
    times_ms[order[firsts]] = 1000 * (ended_s - np.minimum.reduceat(table["scheduled_s"][order], firsts))
    return times_ms


def _positive(counts: Floats) -> Floats:
    return np.where(counts > 0, counts, np.nan)
