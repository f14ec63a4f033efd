"""One request over HTTP: writes it, and keeps the reply's bytes and their times. It never retries."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from llmbench.config.client import ClientConfig
from llmbench.load import sockets
from llmbench.load.batch_reader import BatchReader
from llmbench.load.event_loop import EventLoop
from llmbench.load.sockets import SocketFactory, StampedSocket, Tape
from llmbench.records import Status
from llmbench.target import Target

MAX_ERROR_BYTES = 64 << 10
MAX_REPLY_BYTES = 16 << 20
MAX_REPLY_BYTES_PER_TOKEN = 2 << 10  # on top of the above
KEEP_ALIVE_S = 2.0  # servers drop an idle connection after 5 s, and a request must not race that
CLOSE_GRACE_S = 0.1
CUT_MESSAGE = "the connection was cut in the middle of the reply"
CLIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


@dataclass(slots=True, eq=False)
class Exchange:
    """Times are on the monotonic clock."""

    started_s: float = field(default_factory=time.monotonic)
    sent_s: float | None = None
    ended_s: float = 0.0
    http_status: int | None = None
    tape: Tape = field(default_factory=Tape)
    fault: tuple[Status, str] | None = None
    unanswered: bool = False
    """The server refused the connection, dropped it or fell silent."""


class _Body(aiohttp.BytesPayload):
    """The only place where aiohttp shows the moment of the write, and the connection that it chose."""

    on_write: Callable[[asyncio.Transport], None]

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        stream_writer: Any = writer
        if stream_writer.transport is not None:
            self.on_write(stream_writer.transport)
        body, self._value = self._value, b""  # a long stream need not hold its prompt
        await writer.write(body)


class Sender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        address: str,
        limits: ClientConfig,
        factory: SocketFactory,
        batch_reader: BatchReader | None,
    ) -> None:
        self.sockets = factory
        self._session = session
        self._url = URL(address)
        self._limits = limits
        self._batch_reader = batch_reader

    @property
    def read_delay_s(self) -> float:
        return self._batch_reader.last_pass_s if self._batch_reader else 0.0

    async def send(self, exchange: Exchange, body: bytes, max_tokens: int) -> None:
        """Fills in `exchange`. Faults are data; only a cancellation is raised."""
        try:
            async with asyncio.timeout(None) as cut_off:
                watchdog = _Watchdog(exchange, self._limits, cut_off)
                exchange.tape.max_bytes = MAX_REPLY_BYTES + MAX_REPLY_BYTES_PER_TOKEN * max_tokens
                exchange.tape.watcher = watchdog
                try:
                    payload = _Body(body, content_type="application/json")
                    del body
                    await self._exchange(exchange, payload)
                finally:
                    watchdog.cancel()
                    exchange.tape.watcher = exchange.tape.on_flowing = None
            exchange.ended_s = exchange.tape.heard_s
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as fault:
            exchange.ended_s = time.monotonic()
            if exchange.fault is None:
                self._explain(exchange, fault)

    async def _exchange(self, exchange: Exchange, body: _Body) -> None:
        tape = exchange.tape
        connection: StampedSocket | None = None

        def on_write(transport: asyncio.Transport) -> None:
            nonlocal connection
            connection = self.sockets.by_descriptor[transport.get_extra_info("socket").fileno()]
            connection.tape = tape
            exchange.sent_s = tape.heard_s = time.monotonic()

        body.on_write = on_write
        async with self._session.post(self._url, data=body, allow_redirects=False) as response:
            exchange.http_status, tape.content = response.status, response.content
            if response.status != 200:
                tape.max_bytes = MAX_ERROR_BYTES
            if (fault := tape.content.exception()) is not None:
                raise fault
            transport = response.connection.transport if response.connection else None
            if self._batch_reader and connection and transport and not tape.content.is_eof():
                tape.on_flowing = partial(self._batch_reader.adopt, connection, transport)
            await tape.content.wait_eof()

    def _explain(self, exchange: Exchange, fault: Exception) -> None:
        if getattr(fault, "errno", None) in CLIENT_ERRNOS:
            exchange.fault = (
                "error",
                f"client error, not the server's: {fault}. Raise `ulimit -n` or client.workers",
            )
            return
        exchange.unanswered = True
        if isinstance(fault, aiohttp.ConnectionTimeoutError):
            exchange.fault = (
                "timeout",
                f"no connection in client.connect_timeout_s={self._limits.connect_timeout_s:g}",
            )
        elif isinstance(fault, aiohttp.ClientPayloadError):
            exchange.fault = ("error", CUT_MESSAGE)
        else:
            exchange.fault = ("error", f"{type(fault).__name__}: {fault}")


class _Watchdog:
    """One timer for a request, set again only when it fires, so that a chunk costs no timer."""

    def __init__(self, exchange: Exchange, limits: ClientConfig, cut_off: asyncio.Timeout) -> None:
        self._exchange, self._limits, self._cut_off = exchange, limits, cut_off
        self._timer: asyncio.TimerHandle
        self._look()

    def cancel(self) -> None:
        self._timer.cancel()

    def closed(self) -> None:
        """aiohttp reports most closes itself, but leaves the reader waiting after bad chunk framing."""
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(CLOSE_GRACE_S, self._cut, "error", CUT_MESSAGE)

    def overflowed(self) -> None:
        self._cut("error", f"the reply was cut off past {self._exchange.tape.max_bytes:,} bytes")

    def _look(self) -> None:
        exchange, limits, loop = self._exchange, self._limits, asyncio.get_running_loop()
        idle_at_s = exchange.tape.heard_s + limits.idle_timeout_s
        total_at_s = exchange.started_s + limits.total_timeout_s
        self._timer = loop.call_at(min(idle_at_s, total_at_s), self._look)
        if loop.time() >= total_at_s:
            exchange.unanswered = not exchange.tape.content.total_bytes
            self._cut("timeout", f"the reply outlasted client.total_timeout_s={limits.total_timeout_s:g}")
        elif loop.time() >= idle_at_s:
            exchange.unanswered = True
            self._cut("timeout", f"nothing arrived for client.idle_timeout_s={limits.idle_timeout_s:g}")

    def _cut(self, status: Status, message: str) -> None:
        if self._exchange.fault is None:
            self._exchange.fault = (status, message)
            self._cut_off.reschedule(0)


@asynccontextmanager
async def open_sender(target: Target, path: str, limits: ClientConfig) -> AsyncIterator[Sender]:
    factory, is_tls = SocketFactory(), target.url.startswith("https:")
    loop = cast(EventLoop, asyncio.get_running_loop())
    batch_reader = BatchReader(loop, factory) if sockets.HAS_KERNEL_STAMPS and not is_tls else None
    connector = aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=KEEP_ALIVE_S,
        ttl_dns_cache=None,
        socket_factory=factory,
        ssl=target.ssl_context() if is_tls else True,
    )
    try:
        async with aiohttp.ClientSession(
            connector=connector,
            headers={"Accept-Encoding": "identity"} | target.headers,  # a compressor would hold chunks back
            timeout=aiohttp.ClientTimeout(total=None, connect=limits.connect_timeout_s, ceil_threshold=1e9),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=1 << 30,  # the tape has the limit, and pausing a stream would falsify its times
        ) as session:
            yield Sender(session, target.address(path), limits, factory, batch_reader)
    finally:
        if batch_reader is not None:
            batch_reader.close()
        factory.close()
