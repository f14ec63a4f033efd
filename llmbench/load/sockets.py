"""Sockets that report what the kernel knows: when data arrived, and what became of the data that was sent.

With SO_TIMESTAMPNS, `recvmsg` says when the data arrived, however late Python gets to the socket. That
holds until the next chunk lands, since chunks that are read together all carry the last one's time.
"""

import fcntl
import math
import socket
import struct
import sys
import termios
import time
from collections.abc import Callable
from typing import Any, Literal

from aiohttp import AddrInfoType

from llmbench.load.event_loop import EventLoop
from llmbench.load.tape import Tape

SO_TIMESTAMPNS = 35  # Linux's number; Python's socket module has no name for it
TIMESPEC = struct.Struct("ll")
LAST_DATA_SENT = struct.Struct("44xI")  # tcpi_last_data_sent in Linux's tcp_info: milliseconds ago
DATA_SEGMENTS_IN = struct.Struct("152xI")  # tcpi_data_segs_in
ANCILLARY_BYTES = socket.CMSG_SPACE(TIMESPEC.size)
MAX_CLOCK_READ_S = 50e-6
IS_LINUX = HAS_KERNEL_STAMPS = sys.platform == "linux"
# A restart closes idle connections too, so a limit that was seen is soon forgotten.
IDLE_LIMIT_MEMORY_S = 10.0

Ancillary = list[tuple[int, int, bytes]]


class SocketFactory:
    """Makes the sockets of aiohttp's connector, and converts their stamps to the monotonic clock."""

    def __init__(self, loop: EventLoop) -> None:
        self.loop = loop
        self.by_descriptor: dict[int, StampedSocket] = {}
        self.offset_s = time.time() - time.monotonic()
        self.reads = self._unstamped_reads = 0
        self._idle_limit_s, self._idle_limit_seen_s = math.inf, 0.0
        # Linux turns stamping on a moment after the first socket asks, and off after the last one closes.
        self._keeper = self((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("", 0)))

    def __call__(self, address: AddrInfoType) -> "StampedSocket":
        made = StampedSocket(self, *address[:3])
        if HAS_KERNEL_STAMPS:
            made.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.by_descriptor[made.fileno()] = made
        return made

    def close(self) -> None:
        self._keeper.close()

    @property
    def clock(self) -> Literal["kernel", "process"]:
        return "kernel" if HAS_KERNEL_STAMPS and self._unstamped_reads <= self.reads / 2 else "process"

    @property
    def idle_limit_s(self) -> float:
        """How long a connection had been idle when the server last closed one, if that was lately."""
        is_recent = time.monotonic() - self._idle_limit_seen_s < IDLE_LIMIT_MEMORY_S
        return self._idle_limit_s if is_recent else math.inf

    def note_idle_close(self, idle_since_s: float) -> None:
        self._idle_limit_seen_s = time.monotonic()
        self._idle_limit_s = self._idle_limit_seen_s - idle_since_s

    def follow_clock(self) -> None:
        """The kernel stamps by the real-time clock, which may have been stepped."""
        before, real, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < MAX_CLOCK_READ_S:  # else we were descheduled between the readings
            self.offset_s = real - (before + after) / 2

    def arrival_s(self, ancillary: Ancillary, not_before_s: float) -> float:
        now_s = time.monotonic()
        if ancillary:
            seconds, nanoseconds = TIMESPEC.unpack(ancillary[0][2])
            arrived_s: float = seconds + nanoseconds * 1e-9 - self.offset_s
            if not_before_s - MAX_CLOCK_READ_S <= arrived_s <= now_s + MAX_CLOCK_READ_S:
                return arrived_s
        self._unstamped_reads += 1  # there is no stamp, or the real-time clock was stepped after it
        return now_s


class StampedSocket(socket.socket):
    def __init__(self, factory: SocketFactory, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        self.factory = factory
        self.opened_s = time.monotonic()
        self.tape: Tape | None = None
        """The tape of the request in flight."""
        self.idle_since_s: float | None = None
        """When its last reply ended. None on a new connection."""
        self.unacknowledged_bytes = 0
        """How many of our bytes the server had not received when it closed the connection in good order."""
        self.is_ending = False
        """The server has begun to close it. A TLS transport is slow to say so, and drops what is written."""
        self.on_close: Callable[[], None] | None = None
        self._was_reset = False

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        data: bytes = self._receive(self.recvmsg, size, flags)
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        """asyncio reads TLS this way."""
        size: int = self._receive(self.recvmsg_into, [memoryview(buffer)[: nbytes or None]], flags)
        return size

    def close(self) -> None:
        self.is_ending = True
        if self.on_close is not None:
            self.on_close()
        if (tape := self.tape) is not None and self.fileno() >= 0:
            tape.collect()
            if IS_LINUX and not self._was_reset:  # a reset acknowledges nothing, even what the server read
                queued = fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4))
                self.unacknowledged_bytes = int.from_bytes(queued, sys.byteorder)
            if tape.listener is not None:
                tape.listener.closed()
        self.factory.by_descriptor.pop(self.fileno(), None)
        super().close()

    def last_sent_s(self) -> float | None:
        """When data last left this host, to within a tick of the kernel's clock. A write returns long before."""
        if not IS_LINUX or self.fileno() < 0:
            return None
        info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, LAST_DATA_SENT.size)
        ago_ms: int = LAST_DATA_SENT.unpack(info)[0]
        return time.monotonic() - ago_ms / 1000

    def packets_received(self) -> int:
        """Counts those with data. It is 0 on a kernel that does not say."""
        info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, DATA_SEGMENTS_IN.size)
        packets: int = DATA_SEGMENTS_IN.unpack(info.ljust(DATA_SEGMENTS_IN.size, b"\0"))[0]
        return packets

    def _receive(self, receive: Callable[..., Any], room: Any, flags: int) -> Any:
        if (tape := self.tape) is not None:
            tape.collect()
        self.factory.follow_clock()
        try:
            received, ancillary, _, _ = receive(room, ANCILLARY_BYTES, flags)
        except ConnectionResetError:
            self._was_reset = True
            raise
        if tape is not None and received:
            self.factory.reads += 1
            tape.note_read(self.factory.arrival_s(ancillary, tape.heard_s), self.factory.loop.unseen_since_s)
            if tape.on_read is not None:
                tape.on_read()
        elif tape is None and self.idle_since_s is not None:
            # Any read on an idle connection means it is closing.
            self.factory.note_idle_close(self.idle_since_s)
            self.is_ending = True
        elif not received:
            self.is_ending = True
        return received
