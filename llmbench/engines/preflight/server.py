"""Probes of the server itself: which defaults it refuses, whether it forgets prompts, and how fast its link is."""

import secrets
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from llmbench.config.sampling import SamplingConfig
from llmbench.core.records import PreflightFinding
from llmbench.engines.control import Control
from llmbench.engines.counters import read_state
from llmbench.engines.engine import Engine
from llmbench.engines.preflight.prober import ProbeError, Prober

NO_TEMPERATURE = (
    "the server refuses it, so the answers are not greedy; sampling.omit=[temperature] accepts that"
)

CACHED_WORDS = 200  # several cache blocks, and far more than a chat template
HIT_TOKENS = CACHED_WORDS / 2
_forgetting: WeakKeyDictionary[Control, dict[str, bool | None]] = WeakKeyDictionary()

MIN_BODY_BYTES = 32 * 2**10  # smaller bodies take no time worth a probe
MAX_PADDING_BYTES = 2**20
MIN_EXTRA_S = 0.005  # a smaller difference is noise
UPLOAD_TRIES = 3


def drop_refused_defaults(prober: Prober) -> Iterator[PreflightFinding]:
    """A server may name only one field at a time. A value that the user set is still sent, and then refused."""
    refused = prober.engine.refused_defaults.setdefault(prober.endpoint, set())
    while named := _refused_fields(prober) - refused:
        refused |= named
    for name in sorted(refused.difference(prober.sampling.omit)):
        if name == "temperature":  # every other default is also the API's own
            yield PreflightFinding(name, "not_shown", NO_TEMPERATURE)
        else:
            yield PreflightFinding(name, "left_out", "the server refuses the field even at its default value")


def _refused_fields(prober: Prober) -> set[str]:
    try:
        prober.ask("Hello", 1)
    except ProbeError as error:
        return prober.request_format().unasked_fields.intersection(error.fields)
    return set()


def is_shown_to_forget(engine: Engine, sampling: SamplingConfig, endpoint: str) -> bool | None:
    """None if the server does not show its cache hits. A cache of whole responses in front of it hides them too."""
    known = _forgetting.setdefault(engine.control, {})
    if endpoint not in known:
        try:
            known[endpoint] = _forgets(Prober(engine, sampling, endpoint))
        except ProbeError:
            known[endpoint] = None
    return known[endpoint]


def _forgets(prober: Prober) -> bool | None:
    text = f"{secrets.token_hex(6)} {'one two three four ' * (CACHED_WORDS // 4)}"
    if _cached_tokens(prober, text) is None or (_cached_tokens(prober, text) or 0) < HIT_TOKENS:
        return None
    prober.engine.fresh_cache([prober.endpoint], may_restart=False)
    hits = _cached_tokens(prober, text)
    return None if hits is None else hits < HIT_TOKENS


def _cached_tokens(prober: Prober, text: str) -> float | None:
    """The reply's own count, or else the growth of the server's counter."""

    def counter() -> float | None:
        return read_state(prober.engine.control.optional("/metrics") or b"").get("prefix_cache_hits")

    before, reply, after = counter(), prober.send(text, 1), counter()
    if reply.cached_tokens is not None or before is None or after is None:
        return reply.cached_tokens
    return after - before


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
        for padding in [*times_s] * UPLOAD_TRIES:
            started_s = time.monotonic()
            prober.send("Hello", 1, padding_bytes=padding)
            times_s[padding].append(time.monotonic() - started_s)
    except ProbeError:
        return None
    plain_s, padded_s = sorted(times_s[0]), sorted(times_s[padding_bytes])
    extra_s = padded_s[0] - plain_s[0]
    is_clear = extra_s > MIN_EXTRA_S and padded_s[0] > plain_s[UPLOAD_TRIES // 2]
    return padding_bytes / extra_s if is_clear else None
