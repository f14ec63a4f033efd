"""Measures the network between llmbench and a server, so that a slow link is not taken for a slow model."""

import time

from llmbench.engines.preflight.prober import ProbeError, Prober

MIN_BODY_BYTES = 32 * 2**10  # smaller bodies take no time worth a probe
MAX_PADDING_BYTES = 2**20
MIN_EXTRA_S = 0.005  # a smaller difference is noise
TRIES = 3


def upload_bytes_per_s(prober: Prober, body_bytes: int) -> float | None:
    """Times a tiny request twice: as it is, and padded with whitespace to the size of the run's bodies.

    The model does the same work for both, so the difference is the upload. The socket alone cannot show that
    time behind a proxy that throttles. Returns None if the bodies were small, the link is fast or a probe failed.
    """
    if body_bytes < MIN_BODY_BYTES:
        return None
    padding_bytes = min(body_bytes, MAX_PADDING_BYTES)
    times_s: dict[int, list[float]] = {0: [], padding_bytes: []}
    try:
        for padding in [*times_s] * TRIES:
            started_s = time.monotonic()
            prober.send("Hello", 1, padding_bytes=padding)
            times_s[padding].append(time.monotonic() - started_s)
    except ProbeError:
        return None
    plain_s, padded_s = sorted(times_s[0]), sorted(times_s[padding_bytes])
    extra_s = padded_s[0] - plain_s[0]
    is_clear = extra_s > MIN_EXTRA_S and padded_s[0] > plain_s[TRIES // 2]
    return padding_bytes / extra_s if is_clear else None
