"""Reads the middles of many streams in passes, while the event loop has nothing else to do.

The kernel has stamped the bytes, so reading them a millisecond late loses nothing. Sends and first tokens come
first, and then the timed streams. A stream outside the timed sample is skimmed: it is read last, and in pieces as
large as `foresight` allows.
"""

import asyncio
import math
import select
import time
from functools import partial

from llmbench.load.event_loop import EventLoop
from llmbench.load.foresight import Foresight
from llmbench.load.sockets import ANCILLARY_BYTES, TIMESPEC, Ancillary, SocketFactory, StampedSocket
from llmbench.load.stream import CHUNK_END, MAX_UNREAD_S, SIZE_LINES, Stream
from llmbench.load.stream_sample import StreamSampler, Ticket
from llmbench.load.tls import decrypter

PASS_EVERY_S = 0.001
RELAXED_PASS_EVERY_S = 0.003  # fewer, fuller passes cost less
HURRY_FOR_S = 1.0  # how long passes stay frequent after relaxed passes have merged a stream's chunks
READS_AT_ONCE = 8  # the reads between two looks at the clock
SKIMS_AT_ONCE = 2
SLICE_S = 0.0005  # the longest that a first token or a new connection waits
MAX_PAUSE_S = 0.001  # once a pass is this late, a slice is read even though the loop is busy
BUSY_READING_SHARE = 0.25  # of the time since the last slice
MIN_STREAMS_TO_BATCH = 16  # with fewer, reading at once is cheap, and keeps very fast chunks apart
REVIEW_EVERY_S = 0.05


class _Passes:
    """Streams that are read together."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}
        self.epoll = select.epoll()
        self.unread: list[tuple[int, int]] = []
        self.began_s = self.unseen_since_s = 0.0

    def add(self, descriptor: int, stream: Stream) -> None:
        self.streams[descriptor] = stream
        self.epoll.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> Stream:
        self.epoll.unregister(descriptor)
        return self.streams.pop(descriptor)

    def begin(self, now_s: float) -> None:
        self.unseen_since_s, self.began_s = self.began_s, now_s
        self.unread = self.epoll.poll(0, len(self.streams)) if self.streams else []

    def take(self, count: int) -> list[tuple[int, int]]:
        ready = self.unread[:count]
        del self.unread[:count]
        return ready


class BatchReader:
    def __init__(
        self, sockets: SocketFactory, sampler: StreamSampler, are_ends_awaited: bool, idle_timeout_s: float
    ) -> None:
        """With `are_ends_awaited`, a request may be waiting for a reply to end, so passes are always frequent."""
        self.foresight = Foresight(are_ends_awaited)
        self.last_pass_s = 0.0
        """How long the last pass over the timed streams took, which is the longest that it left a chunk waiting."""
        self._loop: EventLoop = sockets.loop
        self._sockets, self._sampler = sockets, sampler
        self._hurry_until_s = math.inf if are_ends_awaited else 0.0
        self._max_unread_s = min(MAX_UNREAD_S / (4 if are_ends_awaited else 1), idle_timeout_s / 4)
        self._timed, self._skimmed = _Passes(), _Passes()
        self._timed_chunks = 0
        self._safe_share = 0.0
        self._next_review: asyncio.TimerHandle | None = None
        self._read_s = 0.0
        self._woke_aiohttp = False
        self._sleep()

    def adopt(self, connection: StampedSocket, transport: asyncio.Transport, ticket: Ticket) -> None:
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
        watch_again, ticket.weight = self._loop.stop_watching(descriptor), self._sampler.weight
        decrypt, parse = decrypter(transport), protocol.data_received
        self._timed.add(descriptor, Stream(connection, tape, ticket, transport, watch_again, decrypt, parse))
        connection.on_close = partial(self._hand_back, descriptor)
        tape.content.on_eof(connection.on_close)
        if self._next_review is None:
            self._next_review = self._loop.call_later(REVIEW_EVERY_S, self._review, time.monotonic())

    def close(self) -> None:
        if self._next_review is not None:
            self._next_review.cancel()
        for descriptor in [*self._timed.streams, *self._skimmed.streams]:
            self._hand_back(descriptor)
        self._loop.set_spare_time_job(None)
        for passes in (self._timed, self._skimmed):
            self._loop.remove_reader(passes.epoll)
            passes.epoll.close()

    def _hand_back(self, descriptor: int) -> None:
        for passes in (self._timed, self._skimmed):
            if descriptor in passes.streams:
                stream = passes.remove(descriptor)
                stream.connection.on_close = None
                if not stream.transport.is_closing():
                    stream.wake_at(1)
                    stream.watch_again()

    def _review(self, since_s: float) -> None:
        """Fits the sample to the load, and wakes the skimmed streams that have waited long enough."""
        now_s, timed, skimmed = time.monotonic(), self._timed.streams, self._skimmed.streams
        self._sampler.follow_load(now_s - since_s, self._timed_chunks, len(timed), len(timed) + len(skimmed))
        self._timed_chunks, weight = 0, self._sampler.weight
        for descriptor, stream in list(timed.items()) if weight > 1 else ():
            stream.ticket.weight = max(stream.ticket.weight, weight)
            self._skim_unless_timed(descriptor, stream)
        before, self._safe_share = self._safe_share, sum(map(self.foresight.safe_share, (True, False)))
        overdue_s = now_s - self._max_unread_s if self._safe_share == before else math.inf
        for stream in [each for each in skimmed.values() if each.tape.heard_s < overdue_s]:
            stream.may_end_soon = False  # its next read decides that again
            stream.wake_at(1)
        may_nap = bool(skimmed) and now_s > self._hurry_until_s
        self._loop.set_nap(RELAXED_PASS_EVERY_S if may_nap else 0)
        self._next_review = None
        if timed or skimmed:
            self._next_review = self._loop.call_later(REVIEW_EVERY_S, self._review, now_s)

    def _skim_unless_timed(self, descriptor: int, stream: Stream) -> None:
        if not stream.ticket.is_timed and stream.has_opened():
            stream.ticket.timed_bytes = len(stream.tape.data)
            self._skimmed.add(descriptor, self._timed.remove(descriptor))
            stream.skip_ahead(self.foresight)

    def _sleep(self) -> None:
        self.last_pass_s = 0.0
        self._loop.set_spare_time_job(None)
        for passes in (self._timed, self._skimmed):
            self._loop.add_reader(passes.epoll, self._wake)

    def _wake(self) -> None:
        for passes in (self._timed, self._skimmed):
            self._loop.remove_reader(passes.epoll)
        self._read_s = time.monotonic()
        self._timed.begin(self._loop.unseen_since_s)
        self._timed.unseen_since_s = self._timed.began_s
        self._skimmed.begin(self._loop.unseen_since_s)
        self._loop.set_spare_time_job(self._work)

    def _work(self, spare_s: float) -> float:
        now_s, timed, skimmed = time.monotonic(), self._timed, self._skimmed
        every_s = PASS_EVERY_S if now_s < self._hurry_until_s else RELAXED_PASS_EVERY_S
        slice_s = SLICE_S
        if (unread_s := now_s - self._read_s) > every_s + MAX_PAUSE_S:
            # Replies that end unseen keep their connections, and opening more would make the loop busier still.
            slice_s = max(SLICE_S, BUSY_READING_SHARE * unread_s)
            spare_s = min(slice_s, self._loop.until_next_write_s())
        if spare_s <= 0:
            return 0
        if not timed.unread and now_s >= timed.began_s + every_s:
            timed.begin(now_s)
            if not skimmed.unread:
                skimmed.begin(now_s)
            if not timed.unread and not skimmed.unread:
                self._sleep()
                return math.inf
        self._woke_aiohttp = False
        if timed.unread or skimmed.unread:
            self._read_until(now_s + min(spare_s, slice_s))
        if timed.unread or skimmed.unread or self._woke_aiohttp:
            return 0
        return max(0, timed.began_s + every_s - time.monotonic())

    def _read_until(self, until_s: float) -> None:
        timed, skimmed = self._timed, self._skimmed
        self._sockets.follow_clock()
        while timed.unread:
            self._read(timed, ready := timed.take(READS_AT_ONCE))
            self._timed_chunks += len(ready)
            self._read_s = time.monotonic()
            self.last_pass_s = self._read_s - timed.began_s
            if self._read_s > until_s:
                return
        while skimmed.unread:
            self._read(skimmed, ready := skimmed.take(SKIMS_AT_ONCE))
            for descriptor, _ in ready:
                if (stream := skimmed.streams.get(descriptor)) and not stream.may_end_soon:
                    stream.skip_ahead(self.foresight)
            self._read_s = time.monotonic()
            if self._read_s > until_s:
                return

    def _read(self, passes: _Passes, ready: list[tuple[int, int]]) -> None:
        """The client's innermost loop. It handles the usual read, one whole HTTP chunk, without a call."""
        streams, offset_s, latest_s = passes.streams, self._sockets.offset_s, time.monotonic() + SLICE_S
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
                data, ancillary = stream.read_rest(data, ancillary)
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
            self._take_other(passes, stream, data, ancillary)

    def _take_other(self, passes: _Passes, stream: Stream, data: bytes, ancillary: Ancillary) -> None:
        tape = stream.tape
        if not stream.between_chunks:
            tape.collect()  # the read that led to the adoption
        heard_s = tape.heard_s
        tape.note_read(self._sockets.arrival_s(ancillary, heard_s), passes.unseen_since_s)
        chunks = stream.take(data) if data else 1
        self._woke_aiohttp |= not chunks
        if passes is self._skimmed:
            return
        if chunks > 1 and tape.late_reads[-1:] == [len(tape.starts) - 1]:
            self._timed_chunks += chunks - 1
            if tape.heard_s - heard_s < 2 * chunks * RELAXED_PASS_EVERY_S:
                self._hurry_until_s = max(self._hurry_until_s, tape.heard_s + HURRY_FOR_S)
        if (descriptor := stream.connection.fileno()) in passes.streams:
            self._skim_unless_timed(descriptor, stream)
