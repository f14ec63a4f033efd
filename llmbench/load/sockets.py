"""Receive times from the kernel.

With SO_TIMESTAMPNS, `recvmsg` says when the data arrived, however late Python gets to the socket. That
holds until the next chunk lands, since chunks that are read together all carry the last one's time.
"""

import socket
import struct
import sys
import time
from array import array
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np
from aiohttp import AddrInfoType, StreamReader
from aiohttp.streams import EMPTY_PAYLOAD
from numpy.typing import NDArray

SO_TIMESTAMPNS = 35  # Linux's number; Python's socket module has no name for it
TIMESPEC = struct.Struct("ll")
ANCILLARY_BYTES = socket.CMSG_SPACE(TIMESPEC.size)
MAX_CLOCK_READ_S = 50e-6
OPENING_READS = 3  # the headers, a role event and the first token
HAS_KERNEL_STAMPS = sys.platform == "linux"


class Watcher(Protocol):
    def overflowed(self) -> None: ...
    def closed(self) -> None: ...


class Tape:
    """When each part of one reply arrived. It follows aiohttp's count of the body, so it works under TLS."""

    __slots__ = ("content", "heard_s", "max_bytes", "on_flowing", "stamps_s", "starts", "watcher")

    def __init__(self) -> None:
        self.content: StreamReader = EMPTY_PAYLOAD
        self.max_bytes = 0
        self.watcher: Watcher | None = None
        self.on_flowing: Callable[[], None] | None = None
        self.heard_s = time.monotonic()
        self.starts = array("q")  # how much of the body there was before each read
        self.stamps_s = array("d")

    def reads_of(self, ends: list[int]) -> NDArray[np.intp]:
        """Which read completed the body up to each of these offsets."""
        return np.frombuffer(self.starts, np.int64).searchsorted(ends) - 1

    def body(self) -> bytes:
        # The public read costs more per chunk than receiving it did, and drops what came before a fault.
        return b"".join(self.content._buffer) if self.content.total_bytes else b""


class SocketFactory:
    """For aiohttp's connector. It also keeps the way from the kernel's real-time clock to the monotonic one."""

    def __init__(self) -> None:
        self.by_descriptor: dict[int, StampedSocket] = {}
        self.offset_s = time.time() - time.monotonic()
        self.reads = 0
        self.unstamped_reads = 0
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
        return "kernel" if HAS_KERNEL_STAMPS and self.unstamped_reads <= self.reads / 2 else "process"

    def follow_clock(self) -> None:
        """The real-time clock may have been stepped."""
        before, real, after = time.monotonic(), time.time(), time.monotonic()
        if after - before < MAX_CLOCK_READ_S:  # else we were descheduled between the readings
            self.offset_s = real - (before + after) / 2


class StampedSocket(socket.socket):
    def __init__(self, factory: SocketFactory, family: int, kind: int, protocol: int) -> None:
        super().__init__(family, kind, protocol)
        self.factory = factory
        self.tape = Tape()  # each request puts its own here
        self.on_close: Callable[[], None] | None = None

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        self.factory.follow_clock()
        data, ancillary, _, _ = self.recvmsg(size, ANCILLARY_BYTES, flags)
        if data:
            self.stamp(ancillary)
            if (on_flowing := self.tape.on_flowing) is not None and len(self.tape.starts) >= OPENING_READS:
                self.tape.on_flowing = None
                on_flowing()
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        """asyncio reads TLS this way."""
        self.factory.follow_clock()
        size, ancillary, _, _ = self.recvmsg_into(
            [memoryview(buffer)[: nbytes or None]], ANCILLARY_BYTES, flags
        )
        if size:
            self.stamp(ancillary)
        return size

    def close(self) -> None:
        if self.on_close is not None:
            self.on_close()
        if self.tape.watcher is not None:
            self.tape.watcher.closed()
        self.factory.by_descriptor.pop(self.fileno(), None)
        super().close()

    def stamp(self, ancillary: list[tuple[int, int, bytes]]) -> None:
        """Notes a read, before aiohttp has seen its bytes."""
        factory, tape, now_s = self.factory, self.tape, time.monotonic()
        arrived_s = 0.0
        if ancillary:
            seconds, nanoseconds = TIMESPEC.unpack(ancillary[0][2])
            arrived_s = seconds + nanoseconds * 1e-9 - factory.offset_s
        if not tape.heard_s - MAX_CLOCK_READ_S <= arrived_s <= now_s + MAX_CLOCK_READ_S:
            arrived_s = now_s  # there is no stamp, or the real-time clock was stepped after it
            factory.unstamped_reads += 1
        factory.reads += 1
        size = tape.content.total_bytes
        tape.heard_s = arrived_s
        tape.starts.append(size)
        tape.stamps_s.append(arrived_s)
        if size > tape.max_bytes and tape.watcher is not None:
            tape.watcher.overflowed()
