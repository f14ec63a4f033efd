"""A reply in mid-flow whose socket is read directly, since going through asyncio and aiohttp costs more."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from llmbench.endpoints.decoder import ReplyDecoder
from llmbench.load.foresight import Foresight
from llmbench.load.sockets import ANCILLARY_BYTES, Ancillary, StampedSocket
from llmbench.load.stream_sample import Ticket
from llmbench.load.tape import Tape
from llmbench.load.tls import SMALL_READ_BYTES

MAX_READ_BYTES = 65536
MAX_UNREAD_BYTES = 16 << 10  # far less than a socket's buffer, so that the server never waits for room
MAX_UNREAD_S = 1.0
SHORTER_EVENTS = 0.9  # the coming events may be this much shorter than the last ones
DISTINCT_BURSTS_S = 0.0002
CHUNK_END = b"\n\n\r\n"  # the last bytes of an HTTP chunk that ends with a whole event
LAST_CHUNK = b"0\r\n\r\n"
HEX_SIZES = {size: b"%x" % size for size in range(1, 4096)}
# The line that opens an HTTP chunk, by the size of the whole chunk with its framing.
SIZE_LINES = {len(digits) + size + 4: digits + b"\r\n" for size, digits in HEX_SIZES.items()}


@dataclass(slots=True)
class Stream:
    connection: StampedSocket
    tape: Tape
    ticket: Ticket
    transport: asyncio.Transport
    watch_again: Callable[[], object]
    decrypt: Callable[[bytes], bytes] | None
    parse: Callable[[bytes], None]
    read_bytes: int = SMALL_READ_BYTES
    between_chunks: bool = False
    wake_bytes: int = 1
    """The socket counts as ready once it holds this many bytes."""
    may_end_soon: bool = False
    _packets: int = 0
    _opening: ReplyDecoder | None = None
    _opening_bytes: int = 0

    def read_rest(self, data: bytes, ancillary: Ancillary) -> tuple[bytes, Ancillary]:
        self.read_bytes = min(4 * self.read_bytes, MAX_READ_BYTES)
        try:
            rest, later, _, _ = self.connection.recvmsg(MAX_READ_BYTES, ANCILLARY_BYTES)
        except (BlockingIOError, ConnectionError):
            return data, ancillary
        return data + rest, later or ancillary

    def take(self, data: bytes) -> int:
        """Adds a read's bytes to the tape. Returns its number of HTTP chunks, or 0 if aiohttp had to parse any.

        Whole chunks leave aiohttp's parser as it was, and parsing them would cost more than the read.
        """
        *pieces, rest = data.removesuffix(LAST_CHUNK).split(b"\r\n")
        sizes, payloads = pieces[::2], pieces[1::2]
        if self.between_chunks and not rest and sizes == list(map(HEX_SIZES.get, map(len, payloads))):
            self.tape.data += b"".join(payloads)
            if not data.endswith(LAST_CHUNK):
                return len(payloads)
            data = LAST_CHUNK
        self.between_chunks = data.endswith(CHUNK_END)
        self.parse(data)
        self.tape.collect()
        # aiohttp closes after bad framing. TLS would then wait for the server's goodbye, which nobody reads.
        if self.transport.is_closing():
            self.transport.abort()
        return 0

    def has_opened(self) -> bool:
        """Whether output has come twice. TTFT and the checks on buffering then have all that they need."""
        tape, self._opening = self.tape, self._opening or self.ticket.decoder()
        tape.collect()
        self._opening.feed(bytes(tape.data[self._opening_bytes :]))
        self._opening_bytes, ends = len(tape.data), self._opening.reply.chunk_ends
        if not ends or tape.time_of(ends[-1]) - tape.time_of(ends[0]) <= DISTINCT_BURSTS_S:
            return False
        self._opening = None
        tape.count_events(tape.starts[-1])  # the first events are often longer than the rest
        return True

    def skip_ahead(self, foresight: Foresight) -> None:
        """Has the kernel gather as many of the coming events as may wait unread."""
        tape = self.tape
        events_before, bytes_before = tape.events, tape.counted_bytes
        if not (events := tape.count_events() - events_before):
            return self.wake_at(1)
        to_skip = SHORTER_EVENTS * foresight.events_to_skip(self.ticket, tape.events)
        # A reply that ends just before it would be cut off must be seen to have ended.
        self.may_end_soon = to_skip < 2 or tape.heard_s + 2 * MAX_UNREAD_S > self.ticket.cut_at_s
        if self.may_end_soon:
            return self.wake_at(1)
        packets = self.connection.packets_received()
        if self._packets and events > 1:
            foresight.note_unread(events, packets - self._packets)
        self._packets, self.read_bytes = packets, MAX_READ_BYTES
        return self.wake_at(min(int(to_skip * (len(tape.data) - bytes_before) / events), MAX_UNREAD_BYTES))

    def wake_at(self, size_bytes: int) -> None:
        """Linux also wakes the reader when the connection closes, or when the socket's buffer is nearly full."""
        if size_bytes != self.wake_bytes:
            self.wake_bytes = size_bytes
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size_bytes)
