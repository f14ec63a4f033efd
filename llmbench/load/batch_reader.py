"""Reads live streams in batches, in place of the event loop, which would wake up for every token.

The kernel has stamped the bytes, so reading them a millisecond late loses nothing. aiohttp still parses them.
"""

import asyncio
import select
from collections.abc import Callable
from functools import partial

from llmbench.load.sockets import ANCILLARY_BYTES, SocketFactory, StampedSocket

BATCH_S = 0.001
MIN_STREAMS_TO_BATCH = 16  # with fewer, reading at once is cheap, and keeps very fast chunks apart
MAX_READS_AT_ONCE = 128  # so that a request that is due waits for few
READ_BYTES = 65536


class BatchReader:
    def __init__(self, sockets: SocketFactory) -> None:
        self._sockets = sockets
        self._loop = asyncio.get_running_loop()
        self._epoll = select.epoll()
        self._streams: dict[int, tuple[StampedSocket, Callable[[bytes], None], asyncio.Transport]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._epoll, self._read)

    def adopt(self, connection: StampedSocket, transport: asyncio.Transport) -> None:
        """Takes over a plain connection until its reply ends."""
        descriptor, protocol = connection.fileno(), transport.get_protocol()
        if not isinstance(protocol, asyncio.Protocol) or transport.is_closing():
            return
        transport.pause_reading()
        self._streams[descriptor] = (connection, protocol.data_received, transport)
        self._epoll.register(descriptor, select.EPOLLIN)
        connection.on_close = partial(self._hand_back, descriptor)
        connection.tape.content.on_eof(connection.on_close)

    def close(self) -> None:
        for descriptor in list(self._streams):
            self._hand_back(descriptor)
        if self._timer is not None:
            self._timer.cancel()
        self._loop.remove_reader(self._epoll)
        self._epoll.close()

    def _hand_back(self, descriptor: int) -> None:
        if (stream := self._streams.pop(descriptor, None)) is not None:
            connection, _, transport = stream
            connection.on_close = None
            self._epoll.unregister(descriptor)
            transport.resume_reading()

    def _read(self) -> None:
        self._sockets.follow_clock()
        streams, ready = self._streams, self._epoll.poll(0, MAX_READS_AT_ONCE)
        for descriptor, _ in ready:
            connection, parse, _transport = streams[descriptor]
            try:
                data, ancillary, _, _ = connection.recvmsg(READ_BYTES, ANCILLARY_BYTES)
            except OSError:
                data = b""
            if data:
                connection.stamp(ancillary)
                parse(data)
            else:
                self._hand_back(descriptor)  # the event loop finds the connection closed, and tells aiohttp
        self._schedule(len(ready))

    def _schedule(self, reads: int) -> None:
        if reads and len(self._streams) >= MIN_STREAMS_TO_BATCH:
            if self._timer is None:
                self._loop.remove_reader(self._epoll)
            self._timer = self._loop.call_later(BATCH_S if reads < MAX_READS_AT_ONCE else 0, self._read)
        elif self._timer is not None:
            self._timer = None
            self._loop.add_reader(self._epoll, self._read)
