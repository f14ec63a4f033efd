"""Checks for a stream whose timing is not the model's."""

import numpy as np

from llmbench.core.records import Provenance
from llmbench.measure.latencies import upload_ms, visible_tokens
from llmbench.measure.measurement import Measurement
from llmbench.measure.timed_sample import timed_replies

LARGE_FIRST_CHUNK_TOKENS = (4, 12)  # between these, a first chunk is large if it is twice the later ones
MATERIAL_TPOT_SHARE = 0.1
MIN_CHUNKS_FOR_PACE = 4
MIN_REPLIES = 3
NEARLY_ALL = 0.8
NEGLIGIBLE_PAUSE_MS = 50.0
MATERIAL_UPLOAD_SHARE = 0.15  # low, since buffers on the way hide a part of the upload
NEGLIGIBLE_UPLOAD_MS = 25.0


def buffering(m: Measurement, _: Provenance) -> str | None:
    buffered = m.requests.select(m.run.delivery.buffered[m.requests.rows])
    if not len(buffered):
        return None
    tokens, bursts = buffered["output_tokens"], buffered["bursts"]
    how = (
        "all at once"
        if np.median(bursts) < 2
        else f"in bursts of about {np.median(tokens / bursts):.0f} tokens"
    )
    lost = "TPOT and ITL cannot be known" if m.is_buffered else "TPOT leaves them out"
    return (
        f"{len(buffered):,} of {m.count('ok'):,} replies arrived {how}, after a median wait of "
        f"{np.median(buffered['ttft_ms']):,.0f} ms. A proxy or the server is buffering the stream, so their TTFT "
        f"includes decoding, and {lost}. Turn the buffering off (in nginx, `proxy_buffering off`), or point "
        "engine.url at the server itself."
    )


def large_first_chunk(m: Measurement, _: Provenance) -> str | None:
    """A server that sends several tokens in every chunk is healthy, so only a larger first chunk is flagged."""
    requests, tpot_ms, later_tpot_ms = m.requests, m.latency_ms("tpot"), m.latency_ms("decode_tpot")
    first_tokens = m.run.delivery.first_tokens[requests.rows]
    later_burst_tokens = (visible_tokens(requests) - first_tokens) / np.maximum(requests["bursts"] - 1, 1)
    large = first_tokens >= np.clip(2 * later_burst_tokens, *LARGE_FIRST_CHUNK_TOKENS)
    # A server may send all the reasoning in one chunk, and then all the answer in another.
    large |= (requests["bursts"] == 2) & (first_tokens >= 4) & (later_burst_tokens >= 12)
    # Many tokens early make TPOT too low. In a long reply they hardly do, but TTFT still holds their time.
    large &= (later_tpot_ms > (1 + MATERIAL_TPOT_SHARE) * tpot_ms) | (
        (first_tokens - 1) * later_tpot_ms > 0.25 * requests["ttft_ms"]
    )
    if large.sum() <= 0.25 * m.count("ok"):
        return None
    return (
        f"The first output of {large.sum():,} replies held about {np.median(first_tokens[large]):.0f} tokens, so their "
        f"TTFT includes decoding and their TPOT is too low: {np.median(tpot_ms[large]):.3g} ms, against "
        f"{np.median(later_tpot_ms[large]):.3g} ms for the tokens after it. Read median_decode_tpot_ms, which "
        "the SLO uses, or have the server stream every token (its stream interval, or an output parser or filter)."
    )


def early_first_chunk(m: Measurement, _: Provenance) -> str | None:
    """Another request's prefill can delay a second chunk too, so nearly every reply must show the pause."""
    requests = m.requests.select(m.requests.ok & (m.requests["bursts"] >= MIN_CHUNKS_FOR_PACE))
    first_gap_ms = requests["second_chunk_ms"] - requests["ttft_ms"]
    later_gap_ms = (requests["last_chunk_ms"] - requests["second_chunk_ms"]) / (requests["chunks"] - 2)
    early = first_gap_ms > np.maximum(
        NEGLIGIBLE_PAUSE_MS, np.maximum(2 * requests["ttft_ms"], 5 * later_gap_ms)
    )
    if early.sum() < MIN_REPLIES or early.mean() < NEARLY_ALL:
        return None
    return (
        f"The first chunk came after {np.median(requests['ttft_ms'][early]):,.0f} ms, but the second only "
        f"{np.median(first_gap_ms[early]):,.0f} ms later, while later gaps were "
        f"{np.median(later_gap_ms[early]):.3g} ms, at the median of {early.sum():,} replies. The server or a "
        "gateway sends something before decoding has begun, so TTFT understates the wait and TPOT is too "
        "high. Compare servers by end-to-end latency and median ITL."
    )


def late_finish(m: Measurement, _: Provenance) -> str | None:
    """Tokens without text are timed by the finish event, which a gateway may hold back for its accounting."""
    requests = timed_replies(m.requests.select(m.requests["bursts"] >= MIN_CHUNKS_FOR_PACE))
    streaming_ms = requests["last_chunk_ms"] - requests["ttft_ms"]
    pause_ms = requests["e2el_ms"] - requests["last_chunk_ms"]
    unseen_tokens_ms = (
        (visible_tokens(requests) - requests["chunks"]) * streaming_ms / (requests["chunks"] - 1)
    )
    late = pause_ms - 3 * np.maximum(unseen_tokens_ms, 0) > np.maximum(
        NEGLIGIBLE_PAUSE_MS, MATERIAL_TPOT_SHARE * streaming_ms
    )
    if late.sum() < MIN_REPLIES or late.mean() < NEARLY_ALL:
        return None
    return (
        f"The finish event of {late.sum():,} replies came a median of {np.median(pause_ms[late]):,.0f} ms after their "
        "last output, which is longer than their remaining tokens need. End-to-end latency and TPOT include that "
        "pause. Read ITL for the model's pace, or point engine.url past the gateway."
    )


def slow_upload(m: Measurement, provenance: Provenance) -> str | None:
    took_ms, wait_ms = (
        upload_ms(m.requests, provenance),
        np.fmin(m.requests["ttft_ms"], m.requests["e2el_ms"]),
    )
    slow = m.requests.ok & (took_ms > np.fmax(NEGLIGIBLE_UPLOAD_MS, MATERIAL_UPLOAD_SHARE * wait_ms))
    # A slow link delays every large request. A server that was busy for a moment delays a few.
    if slow.sum() <= max(0.1 * m.count("ok"), 0.5 * len(m.known("upload_ms"))):
        return None
    size_kb = np.median(np.nan_to_num(m.requests["request_bytes"][slow])) / 1000
    return (
        f"Uploading took at least {np.median(took_ms[slow]):,.0f} ms of the {np.median(wait_ms[slow]):,.0f} ms "
        f"before the reply began, at the median of {slow.sum():,} requests of about {size_kb:,.0f} kB. That time is "
        "the link's, unless the server was too busy to read. Run the client nearer to the server."
    )
