"""Encodes first turns ahead of their deadlines, and no further ahead than memory should bear."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator

from llmbench.load.shard import Shard
from llmbench.plan import Conversation

MAX_BODIES = 4096
MAX_BYTES = 96 << 20
FIRST_FILL_S = 1.0
REFILL_EVERY_S = 0.005
REFILL_FOR_S = 0.0005


class Lookahead:
    def __init__(self, shard: Shard) -> None:
        self._bodies = shard.bodies
        self._waiting = iter(shard.conversations)
        self._ready: deque[tuple[Conversation, bytes]] = deque()
        self._bytes = 0
        self._exhausted = False
        self._fill(FIRST_FILL_S)

    def __iter__(self) -> Iterator[tuple[Conversation, bytes]]:
        while self._ready or self._encode_next():
            self._bytes -= len(self._ready[0][1])
            yield self._ready.popleft()

    async def refill(self, is_quiet: Callable[[], bool]) -> None:
        """Works when no request is about to leave, unless the stock is low."""
        while not self._exhausted:
            await asyncio.sleep(REFILL_EVERY_S)
            if is_quiet() or (len(self._ready) < MAX_BODIES / 4 and self._bytes < MAX_BYTES / 4):
                self._fill(REFILL_FOR_S)

    def _fill(self, budget_s: float) -> None:
        until_s = time.monotonic() + budget_s
        while len(self._ready) < MAX_BODIES and self._bytes < MAX_BYTES and time.monotonic() < until_s:
            if not self._encode_next():
                return

    def _encode_next(self) -> bool:
        conversation = next(self._waiting, None)
        if conversation is None:
            self._exhausted = True
            return False
        body = self._bodies.encode(conversation, 0, ())
        self._ready.append((conversation, body))
        self._bytes += len(body)
        return True
