"""Chooses the streams whose every chunk is timed, when timing them all would cost too much of a core.

Each request draws a lot between 0 and 1 before it is sent. Its weight is the highest that the load called for
while it streamed, and it is timed if its lot is below 1 / weight. The lot affects neither the load nor the
server, so counting each timed stream `weight` times gives every stream the same expected say.
"""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from llmbench.endpoints.decoder import ReplyDecoder
from llmbench.load.host import core_demand_s

ALL_TIMED_CHUNKS_PER_S = 36_000  # up to this load, every stream is timed
SAMPLED_CHUNKS_PER_S = 4_000  # above it, the sample is about this large
TLS_COST_FACTOR = 3
MIN_TIMED_STREAMS = 32
PACE_MEMORY_S = 0.5
BUSY_SHARE = 0.9  # a slower or busier machine begins to sample once its core has been this full for a while
BUSY_FOR_S = 1.0
BUSY_LOAD_SHARE = 0.7  # and from then on, it samples any load above this share of that one

_lots = random.Random()


@dataclass(slots=True)
class Ticket:
    """A streamed request's place in the sample, and what is known of its reply in advance."""

    decoder: Callable[[], ReplyDecoder]
    max_tokens: int
    is_length_forced: bool
    cut_at_s: float
    """When a timeout or an impatient user will end the reply, on the monotonic clock."""
    lot: float = field(default_factory=_lots.random)
    weight: int = 1
    timed_bytes: int | None = None
    """How much of the reply was read promptly, if the rest was skimmed."""

    @property
    def is_timed(self) -> bool:
        return self.lot * self.weight < 1


class StreamSampler:
    def __init__(self, is_secure: bool) -> None:
        self.weight = 1
        """One stream in this many is timed at the present load."""
        self._limit_per_s = ALL_TIMED_CHUNKS_PER_S / (TLS_COST_FACTOR if is_secure else 1)
        self._chunks = self._stream_s = 0.0
        self._metered_s, self._demand_s = time.monotonic(), core_demand_s()

    def follow_load(self, elapsed_s: float, timed_chunks: int, timed_streams: int, all_streams: int) -> None:
        """The timed streams give the pace of them all, since the others are read too seldom to tell."""
        decay = math.exp(-elapsed_s / PACE_MEMORY_S)
        self._chunks = decay * self._chunks + timed_chunks
        self._stream_s = decay * self._stream_s + timed_streams * elapsed_s
        chunks_per_s = all_streams * self._chunks / self._stream_s if self._stream_s else 0
        if self._was_core_full() and chunks_per_s > SAMPLED_CHUNKS_PER_S:
            self._limit_per_s = min(self._limit_per_s, BUSY_LOAD_SHARE * chunks_per_s)
        wanted = math.ceil(chunks_per_s / SAMPLED_CHUNKS_PER_S) if chunks_per_s > self._limit_per_s else 1
        self.weight = max(1, min(wanted, all_streams // MIN_TIMED_STREAMS))

    def _was_core_full(self) -> bool:
        """It looks once in `BUSY_FOR_S`."""
        if (wall_s := time.monotonic() - self._metered_s) < BUSY_FOR_S:
            return False
        before_s, self._metered_s, self._demand_s = self._demand_s, time.monotonic(), core_demand_s()
        return self._demand_s - before_s > BUSY_SHARE * wall_s
