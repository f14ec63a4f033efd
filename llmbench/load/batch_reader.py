"""Reads the middles of many streams in passes, while the event loop has nothing else to do.

The kernel has stamped the bytes, so reading them a millisecond late loses nothing. Under overload the passes
lengthen and chunks merge, which blurs ITL. Sends and first tokens come first, so they stay on time.
"""

import asyncio
import math
import select
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from llmbench.load.event_loop import EventLoop
from llmbench.load.sockets import ANCILLARY_BYTES, SocketFactory, StampedSocket
from llmbench.load.tape import Tape
from llmbench.load.tls import decrypter

PASS_EVERY_S = 0.001
SLICE_S = 0.0005  # the longest that a first token or a new connection waits
MAX_PAUSE_S = 0.002  # after this long, a slice is read even though the loop is busy
MIN_STREAMS_TO_BATCH = 16  # with fewer, reading at once is cheap, and keeps very fast chunks apart
FIRST_READ_BYTES = 448  # the usual chunk fits, and Python allocates so small a buffer quickly
MAX_READ_BYTES = 65536
EVENT_AND_CHUNK_END = b"\n\n\r\n"
# The line that opens an HTTP chunk, by the size of the whole chunk with its framing.
SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(1, 4096)}


@dataclass(slots=True)
class _Stream:
    connection: StampedSocket
    tape: Tape
    transport: asyncio.Transport
    watch_again: Callable[[], object]
    decrypt: Callable[[bytes], bytes] | None
    parse: Callable[[bytes], None]
    read_bytes: int = FIRST_READ_BYTES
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
        self._woke_aiohttp = False
        self._sleep()

    def adopt(self, connection: StampedSocket, transport: asyncio.Transport) -> None:
        """Takes over a connection until its reply ends, or until its `on_close` is called."""
        descriptor, protocol, tape = connection.fileno(), transport.get_protocol(), connection.tape
        is_crowded = len(self._sockets.by_descriptor) > MIN_STREAMS_TO_BATCH
        if (
            not is_crowded
            or tape is None
            or tape.content is None
            or not isinstance(protocol, asyncio.Protocol)
        ):
            return
        if transport.is_closing() or transport.get_write_buffer_size():
            return
        watch_again = self._loop.stop_watching(descriptor)
        self._streams[descriptor] = _Stream(
            connection, tape, transport, watch_again, decrypter(transport), protocol.data_received
        )
        self._epoll.register(descriptor, select.EPOLLIN)
        connection.on_close = partial(self._hand_back, descriptor)
        tape.content.on_eof(connection.on_close)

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
            if not stream.transport.is_closing():
                stream.watch_again()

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
            spare_s = min(SLICE_S, self._loop.until_next_write_s())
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
        self._woke_aiohttp = False
        self._read_until(now_s + min(spare_s, SLICE_S))
        self._read_s = time.monotonic()
        if self._unread:
            return 0
        self.last_pass_s = self._read_s - self._pass_began_s
        return 0 if self._woke_aiohttp else max(0, PASS_EVERY_S - self.last_pass_s)

    def _read_until(self, until_s: float) -> None:
        streams, unread, arrival_s = self._streams, self._unread, self._sockets.arrival_s
        while unread and time.monotonic() < until_s:
            descriptor = unread.pop()[0]
            try:
                stream = streams[descriptor]
                data, ancillary, _, _ = stream.connection.recvmsg(stream.read_bytes, ANCILLARY_BYTES)
            except (KeyError, BlockingIOError):
                continue  # its request has ended since the pass began
            except OSError:
                data = b""
            if not data:
                self._hand_back(descriptor)  # the event loop finds the connection closed, and tells aiohttp
                continue
            if len(data) == stream.read_bytes:
                stream.read_bytes = min(4 * stream.read_bytes, MAX_READ_BYTES)
                with suppress(BlockingIOError, ConnectionError):
                    rest, later, _, _ = stream.connection.recvmsg(MAX_READ_BYTES, ANCILLARY_BYTES)
                    data, ancillary = data + rest, later or ancillary
            tape = stream.tape
            if not stream.between_chunks:
                tape.collect()  # the read that led to the adoption
            tape.note_read(arrival_s(ancillary, tape.heard_s))
            if stream.decrypt is not None:
                data = stream.decrypt(data)
            line = SIZE_LINES.get(len(data))
            if (
                stream.between_chunks
                and line
                and data.startswith(line)
                and data.endswith(EVENT_AND_CHUNK_END)
            ):
                # A whole chunk leaves aiohttp's parser as it was, and parsing it would cost as much as the read.
                tape.data += data[len(line) : -2]
            else:
                self._take_other(stream, data)

    def _take_other(self, stream: _Stream, data: bytes) -> None:
        *pieces, rest = data.split(b"\r\n")
        sizes, payloads = pieces[::2], pieces[1::2]
        is_whole = not rest and all(payloads) and sizes == [b"%x" % len(each) for each in payloads]
        if stream.between_chunks and is_whole:
            stream.tape.data += b"".join(payloads)
        elif data:
            stream.between_chunks = data.endswith(EVENT_AND_CHUNK_END)
            stream.parse(data)
            stream.tape.collect()
            self._woke_aiohttp = True
