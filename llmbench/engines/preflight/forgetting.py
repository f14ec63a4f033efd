"""Tests whether a new salt or a reset really makes a server forget a prompt."""

import secrets
from weakref import WeakKeyDictionary

from llmbench.config.sampling import SamplingConfig
from llmbench.engines.control import Control
from llmbench.engines.counters import read_state
from llmbench.engines.engine import Engine
from llmbench.engines.preflight.prober import ProbeError, Prober

WORDS = 200  # several cache blocks, and far more than a chat template
HIT_TOKENS = WORDS / 2

_outcomes: WeakKeyDictionary[Control, dict[str, bool | None]] = WeakKeyDictionary()


def is_shown_to_forget(engine: Engine, sampling: SamplingConfig, endpoint: str) -> bool | None:
    """None if the server does not show its cache hits. A cache of whole responses in front of it hides them too."""
    known = _outcomes.setdefault(engine.control, {})
    if endpoint not in known:
        try:
            known[endpoint] = _forgets(Prober(engine, sampling, endpoint))
        except ProbeError:
            known[endpoint] = None
    return known[endpoint]


def _forgets(prober: Prober) -> bool | None:
    text = f"{secrets.token_hex(6)} {'one two three four ' * (WORDS // 4)}"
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
