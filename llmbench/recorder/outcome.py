"""Reads a captured reply: how it ended, its latencies and its token counts."""

import zlib
from bisect import bisect_left
from itertools import accumulate

from llmbench.core.plan import Recorded
from llmbench.endpoints import ENDPOINTS, Reply
from llmbench.recorder.relay import MAX_KEPT_BYTES, Capture
from llmbench.sources.recordings import USUAL_BYTES_PER_TOKEN

ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


def read_outcome(capture: Capture) -> tuple[Reply, Recorded]:
    pieces = [data for _, data in capture.reads]
    try:
        pieces = _decompressed_reads(pieces, capture.reply_encoding)
        reply = ENDPOINTS[capture.endpoint].decode(b"".join(pieces))
    except (OSError, ValueError, ImportError, zlib.error):
        reply = Reply("error")
    is_refused = capture.http_status not in (None, 200)
    is_whole = reply.status != "error" or reply.finish_reason is not None
    gave_up = capture.ended_by == "client" and not (is_whole or is_refused or reply.error_event)
    status = "gave_up" if gave_up else "error" if is_refused else reply.status
    if status in ("error", "empty"):
        return reply, Recorded(status)

    read_ends = list(accumulate(map(len, pieces)))
    is_timed = reply.streamed and bool(reply.chunk_ends) and len(pieces) == len(capture.reads)

    def elapsed_ms(end: int | None) -> float:
        at_s = capture.ended_s
        if is_timed and end is not None:
            at_s = capture.reads[min(bisect_left(read_ends, end), len(read_ends) - 1)][0]
        return round((at_s - capture.arrived_s) * 1e3, 3)

    output_tokens = reply.output_tokens
    if output_tokens is None and ENDPOINTS[capture.endpoint].generates:
        by_size = max(len(reply.output.encode()) // USUAL_BYTES_PER_TOKEN, 1)
        output_tokens = len(reply.chunk_ends) if reply.streamed else by_size
    ttft_ms = elapsed_ms(reply.chunk_ends[0]) if is_timed else None
    e2el_ms = elapsed_ms(None if gave_up else reply.last_token_end)
    return reply, Recorded(status, ttft_ms, e2el_ms, reply.prompt_tokens, output_tokens, reply.cached_tokens)


def _decompressed_reads(reads: list[bytes], encoding: str | None) -> list[bytes]:
    """What each read adds to the reply. Brotli and zstd are read whole, so their replies have no TTFT."""
    if encoding in (None, "identity"):
        return reads
    if encoding not in ("gzip", "deflate"):
        return [decompressed(b"".join(reads), encoding)]
    stream, room, pieces = zlib.decompressobj(ANY_ZLIB_HEADER), MAX_KEPT_BYTES, []
    for data in reads:
        pieces.append(stream.decompress(data, room) if room else b"")
        room -= len(pieces[-1])
    return pieces


def decompressed(body: bytes, encoding: str | None) -> bytes:
    if encoding in (None, "identity"):
        return body
    if encoding in ("gzip", "deflate"):
        return zlib.decompressobj(ANY_ZLIB_HEADER).decompress(body, MAX_KEPT_BYTES)
    import pyarrow

    codec = "brotli" if encoding == "br" else encoding
    return bytes(pyarrow.input_stream(pyarrow.py_buffer(body), codec).read(MAX_KEPT_BYTES))
