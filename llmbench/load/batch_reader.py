"""Reads the middles of many streams in passes, while the event loop has nothing else to do.

The kernel has stamped the bytes, so reading them a millisecond late loses nothing. Under overload the passes
lengthen and chunks merge, which blurs ITL. Sends and first tokens come first, so they stay on time.
"""

import asyncio
import math
import select
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from llmbench.load.event_loop import EventLoop
from llmbench.load.sockets import ANCILLARY_BYTES, SocketFactory, StampedSocket

PASS_EVERY_S = 0.001
SLICE_S = 0.0005  # the longest that a first token or a new connection waits
MAX_PAUSE_S = 0.002  # after this long, a slice is read even though the loop is busy
MIN_STREAMS_TO_BATCH = 16  # with fewer, reading at once is cheap, and keeps very fast chunks apart
READ_BYTES = 65536
EVENT_AND_CHUNK_END = b"\n\n\r\n"
# The line that opens an HTTP chunk, by the size of the whole chunk with its framing.
SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(1, 4096)}


@dataclass(slots=True)
class _Stream:
    connection: StampedSocket
    transport: asyncio.Transport
    parse: Callable[[bytes], None]
    between_chunks: bool = False


class BatchReader:
    def __init__(self, loop: EventLoop, sockets: SocketFactory) -> None:
        self.last_pass_s = 0.0
        """How long the last pass took, which is the longest that it left a chunk waiting."""
        self._loop, self._sockets = loop, sockets
        self._epoll = select.epoll()
        self._streams: dict[int, _Stream] = {}
        self._unread: list[tuple[int, int]] = []
        self._pass_began_s = self._read_s = 0.0
        self._sleep()

    def adopt(self, connection: StampedSocket, transport: asyncio.Transport) -> None:
        """Takes over a plain connection until its reply ends."""
        descriptor, protocol = connection.fileno(), transport.get_protocol()
        is_crowded = len(self._sockets.by_descriptor) > MIN_STREAMS_TO_BATCH
        if not is_crowded or not isinstance(protocol, asyncio.Protocol) or transport.is_closing():
            return
        transport.pause_reading()
        self._streams[descriptor] = _Stream(connection, transport, protocol.data_received)
        self._epoll.register(descriptor, select.EPOLLIN)
        connection.on_close = partial(self._hand_back, descriptor)
        connection.tape.content.on_eof(connection.on_close)

    def close(self) -> None:
        for descriptor in list(self._streams):
            self._hand_back(descriptor)
        self._loop.set_spare_time_job(None)
        self._loop.remove_reader(self._epoll)
        self._epoll.close()

    def _hand_back(self, descriptor: int) -> None:
        if (stream := self._streams.pop(descriptor, None)) is not None:
            stream.connection.on_close = None
            self._epoll.unregister(descriptor)
            stream.transport.resume_reading()

    def _sleep(self) -> None:
        self.last_pass_s = 0.0
        self._loop.set_spare_time_job(None)
        self._loop.add_reader(self._epoll, self._wake)

    def _wake(self) -> None:
        self._loop.remove_reader(self._epoll)
        self._loop.set_spare_time_job(self._work)

    def _work(self, spare_s: float) -> float:
        now_s = time.monotonic()
        if now_s > self._read_s + MAX_PAUSE_S:
            spare_s = SLICE_S
        if spare_s <= 0:
            return 0
        if not self._unread:
            if (early_s := self._pass_began_s + PASS_EVERY_S - now_s) > 0:
                return early_s
            self._pass_began_s, self._unread = now_s, self._epoll.poll(0, len(self._streams) + 1)[::-1]
            if not self._unread:
                self._sleep()
                return math.inf
        self._sockets.follow_clock()
        self._read_until(now_s + min(spare_s, SLICE_S))
        self._read_s = time.monotonic()
        if not self._unread:
            self.last_pass_s = self._read_s - self._pass_began_s
        return 0  # a reply may have ended

    def _read_until(self, until_s: float) -> None:
        streams, unread = self._streams, self._unread
        while unread and time.monotonic() < until_s:
            descriptor = unread.pop()[0]
            try:
                stream = streams[descriptor]
                data, ancillary, _, _ = stream.connection.recvmsg(READ_BYTES, ANCILLARY_BYTES)
            except (KeyError, BlockingIOError):
                continue  # its request has ended since the pass began
            except OSError:
                data = b""
            if not data:
                self._hand_back(descriptor)  # the event loop finds the connection closed, and tells aiohttp
                continue
            stream.connection.stamp(ancillary)
            ends_chunk, line = data.endswith(EVENT_AND_CHUNK_END), SIZE_LINES.get(len(data))
            if ends_chunk and stream.between_chunks and line and data.startswith(line):
                # One whole chunk leaves aiohttp's parser as it was, and parsing it would cost as much as the read.
                stream.connection.tape.content.feed_data(data[len(line) : -2])
            else:
                stream.between_chunks = ends_chunk
                stream.parse(data)
