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
from llmbench.load.sockets import ANCILLARY_BYTES, TIMESPEC, Ancillary, SocketFactory, StampedSocket
from llmbench.load.tape import Tape
from llmbench.load.tls import decrypter

PASS_EVERY_S = 0.001
RELAXED_PASS_EVERY_S = 0.003  # fewer, fuller passes cost less
HURRY_FOR_S = 1.0  # how long passes stay frequent after relaxed passes have merged a stream's chunks
READS_AT_ONCE = 8  # the reads between two looks at the clock
SLICE_S = 0.0005  # the longest that a first token or a new connection waits
MAX_PAUSE_S = 0.001  # once a pass is this late, a slice is read even though the loop is busy
MIN_STREAMS_TO_BATCH = 16  # with fewer, reading at once is cheap, and keeps very fast chunks apart
FIRST_READ_BYTES = 448  # the usual chunk fits, and Python allocates so small a buffer quickly
MAX_READ_BYTES = 65536
CHUNK_END = b"\n\n\r\n"  # the last bytes of an HTTP chunk that ends with a whole event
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
    def __init__(self, loop: EventLoop, sockets: SocketFactory, are_ends_awaited: bool) -> None:
        """With `are_ends_awaited`, a request may be waiting for a reply to end, so passes are always frequent."""
        self._hurry_until_s = math.inf if are_ends_awaited else 0.0
        self.last_pass_s = 0.0
        """How long the last pass took, which is the longest that it left a chunk waiting."""
        self._loop, self._sockets = loop, sockets
        self._epoll = select.epoll()
        self._streams: dict[int, _Stream] = {}
        self._unread: list[tuple[int, int]] = []
        self._pass_began_s = self._unseen_since_s = self._read_s = 0.0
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
        self._pass_began_s = self._loop.unseen_since_s
        self._loop.remove_reader(self._epoll)
        self._loop.set_spare_time_job(self._work)

    def _work(self, spare_s: float) -> float:
        now_s = time.monotonic()
        every_s = PASS_EVERY_S if now_s < self._hurry_until_s else RELAXED_PASS_EVERY_S
        if now_s > self._read_s + every_s + MAX_PAUSE_S:
            spare_s = min(SLICE_S, self._loop.until_next_write_s())
        if spare_s <= 0:
            return 0
        if not self._unread:
            if (early_s := self._pass_began_s + every_s - now_s) > 0:
                return early_s
            self._unseen_since_s = self._pass_began_s
            self._pass_began_s, self._unread = now_s, self._epoll.poll(0, len(self._streams) + 1)
            if not self._unread:
                self._sleep()
                return math.inf
        self._sockets.follow_clock()
        self._woke_aiohttp, until_s = False, now_s + min(spare_s, SLICE_S)
        while self._unread and now_s < until_s:
            self._read(self._unread[:READS_AT_ONCE])
            del self._unread[:READS_AT_ONCE]
            self._read_s = now_s = time.monotonic()
        if self._unread:
            return 0
        self.last_pass_s = now_s - self._pass_began_s
        return 0 if self._woke_aiohttp else max(0, every_s - self.last_pass_s)

    def _read(self, ready: list[tuple[int, int]]) -> None:
        """The client's innermost loop. It handles the usual read, one whole HTTP chunk, without a call."""
        streams, offset_s, latest_s = self._streams, self._sockets.offset_s, time.monotonic() + SLICE_S
        self._sockets.reads += len(ready)
        for descriptor, _ in ready:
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
                data, ancillary = _read_rest(stream, data, ancillary)
            if stream.decrypt is not None:
                data = stream.decrypt(data)
            line, tape = SIZE_LINES.get(len(data)), stream.tape
            if (
                stream.between_chunks
                and line
                and ancillary
                and data.startswith(line)
                and data.endswith(CHUNK_END)
            ):
                seconds, nanoseconds = TIMESPEC.unpack(ancillary[0][2])
                arrived_s, size = seconds + nanoseconds * 1e-9 - offset_s, len(tape.data)
                if tape.heard_s <= arrived_s <= latest_s and size <= tape.max_bytes:
                    tape.heard_s = arrived_s
                    tape.starts.append(size)
                    tape.stamps_s.append(arrived_s)
                    tape.data += data[len(line) : -2]
                    continue
            self._take_other(stream, data, ancillary)

    def _take_other(self, stream: _Stream, data: bytes, ancillary: Ancillary) -> None:
        tape = stream.tape
        if not stream.between_chunks:
            tape.collect()  # the read that led to the adoption
        heard_s = tape.heard_s
        tape.note_read(self._sockets.arrival_s(ancillary, heard_s), self._unseen_since_s)
        *pieces, rest = data.split(b"\r\n")
        sizes, payloads = pieces[::2], pieces[1::2]
        is_whole = not rest and all(payloads) and sizes == [b"%x" % len(each) for each in payloads]
        if is_whole and len(payloads) > 1 and tape.heard_s - heard_s < len(payloads) * RELAXED_PASS_EVERY_S:
            self._hurry_until_s = max(self._hurry_until_s, tape.heard_s + HURRY_FOR_S)
        if is_whole and stream.between_chunks:
            # Whole chunks leave aiohttp's parser as it was, and parsing them would cost as much as the read.
            tape.data += b"".join(payloads)
        elif data:
            stream.between_chunks = data.endswith(CHUNK_END)
            stream.parse(data)
            tape.collect()
            self._woke_aiohttp = True
            # aiohttp closes after bad framing. TLS would then wait for the server's goodbye, which nobody reads.
            if stream.transport.is_closing():
                stream.transport.abort()


def _read_rest(stream: _Stream, data: bytes, ancillary: Ancillary) -> tuple[bytes, Ancillary]:
    stream.read_bytes = min(4 * stream.read_bytes, MAX_READ_BYTES)
    try:
        rest, later, _, _ = stream.connection.recvmsg(MAX_READ_BYTES, ANCILLARY_BYTES)
    except (BlockingIOError, ConnectionError):
        return data, ancillary
    return data + rest, later or ancillary
