"""Encodes each conversation's first request ahead of its deadline, within a limit on memory."""

import time
from collections import deque

from llmbench.endpoints.target import Request
from llmbench.load.shard import Bodies, Lane

MAX_BODIES = 4096
MAX_BYTES = 96 << 20
OPENING_S = 2.0  # an open loop's requests that are due this soon are encoded before it starts
OPENING_ROUNDS = 2  # a closed loop's users have this many requests each encoded before it starts
MAX_OPENING_FILL_S = 1.0


class Lookahead:
    def __init__(self, lane: Lane, bodies: Bodies, lanes: int) -> None:
        """Each of the shard's `lanes` has a Lookahead, and they share the limits on memory and start-up time."""
        self._bodies, self._conversations = bodies, lane.conversations
        self._max_bytes = MAX_BYTES // lanes
        self._ready: deque[Request] = deque()
        self._encoded = self._bytes = 0
        opening = OPENING_ROUNDS * lane.most_at_once
        if lane.is_open_loop:
            opening = sum((each.turns[0].at_s or 0) < OPENING_S for each in lane.conversations[:MAX_BODIES])
        self.fill(MAX_OPENING_FILL_S / lanes, min(opening, MAX_BODIES))
        self._low_mark = max(len(self._ready) // 2, 1)

    @property
    def is_low(self) -> bool:
        return len(self._ready) < self._low_mark and self._bytes < self._max_bytes / 4

    def take(self) -> Request:
        """The first request of the next conversation."""
        if not self._ready:
            self._encode_next()
        request = self._ready.popleft()
        self._bytes -= len(request.body)
        return request

    def fill(self, budget_s: float, up_to: int | None = None) -> None:
        until_s = time.monotonic() + budget_s
        while (
            self._encoded < len(self._conversations)
            and len(self._ready) < (MAX_BODIES if up_to is None else up_to)
            and self._bytes < self._max_bytes
            and time.monotonic() < until_s
        ):
            self._encode_next()

    def _encode_next(self) -> None:
        request = self._bodies.request(self._conversations[self._encoded], 0, ())
        self._ready.append(request)
        self._encoded += 1
        self._bytes += len(request.body)
