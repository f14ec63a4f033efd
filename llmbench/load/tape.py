"""The bytes of one reply, and when each part of them arrived."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable
from typing import Protocol

from aiohttp import StreamReader

# A read is late if the socket went unread for this share of the time since the last read's data, or longer.
LATE_SHARE = 1 / 3
NEVER_LATE_S = 0.0005


class TapeListener(Protocol):
    def overflowed(self) -> None: ...
    def closed(self) -> None: ...


class Tape:
    """Offsets count bytes of the decoded body, not of the wire, so they hold under TLS and any framing."""

    def __init__(self, started_s: float, max_bytes: int) -> None:
        self.content: StreamReader | None = None
        """Where aiohttp puts the body, from the moment that the headers have come."""
        self.data = bytearray()
        self.starts = array("q")  # how much of the body there was before each read
        self.stamps_s = array("d")
        self.late_reads: list[int] = []
        """If one of these holds several chunks, the server may well have sent them apart."""
        self.heard_s = started_s
        self.events = self.counted_bytes = 0
        self.max_bytes = max_bytes
        self.listener: TapeListener | None = None
        self.on_read: Callable[[], None] | None = None

    def collect(self) -> None:
        """Takes what aiohttp has parsed. It is called before every read, since a fault empties the reader."""
        if self.content is not None and self.content.exception() is None:
            self.data += self.content.read_nowait()

    def note_read(self, arrived_s: float, unseen_since_s: float = math.inf) -> None:
        """Call it before the read's bytes are added. None of them had come by `unseen_since_s`."""
        size = len(self.data)
        if arrived_s - unseen_since_s > max(LATE_SHARE * (arrived_s - self.heard_s), NEVER_LATE_S):
            self.late_reads.append(len(self.starts))
        self.heard_s = arrived_s
        self.starts.append(size)
        self.stamps_s.append(arrived_s)
        if size > self.max_bytes and self.listener is not None:
            self.listener.overflowed()

    def read_of(self, end: int) -> int:
        """Which read completed the body up to this offset."""
        return bisect_left(self.starts, end) - 1

    def time_of(self, end: int) -> float:
        return self.stamps_s[self.read_of(end)]

    def count_events(self, up_to: int | None = None) -> int:
        """Returns the number of server-sent events so far."""
        up_to = len(self.data) if up_to is None else up_to
        self.events += self.data.count(b"data:", self.counted_bytes, up_to)
        self.counted_bytes = up_to
        return self.events

    def body(self) -> bytes:
        return bytes(self.data)
