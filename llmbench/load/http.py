"""Sends requests over HTTP, and keeps each reply's bytes and their times.

A request is handed to aiohttp ahead of its deadline. aiohttp connects and builds the headers, then asks the body
to write itself, and the body waits. So the deadline costs one write.

Nothing that a server has read is sent again. A request is repeated only when its connection turns out to have
been closed while idle, and the record counts that.
"""

import asyncio
import errno
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any, cast
from weakref import WeakSet

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.connector import Connection
from yarl import URL

from llmbench.config.client import ClientConfig
from llmbench.endpoints.target import Request, Route, Target
from llmbench.load import sockets
from llmbench.load.batch_reader import BatchReader
from llmbench.load.event_loop import EventLoop
from llmbench.load.exchange import CUT_MESSAGE, Exchange, Patience, Watchdog
from llmbench.load.sockets import SocketFactory, StampedSocket
from llmbench.load.stream_sample import StreamSampler
from llmbench.load.tape import Tape
from llmbench.load.tls import with_known_inputs

MAX_ERROR_BYTES = 64 << 10
MAX_REPLY_BYTES = 16 << 20
MAX_REPLY_BYTES_PER_TOKEN = 2 << 10  # added to the limit for each token that the request asks for
LARGE_REQUEST_BYTES = 16 << 10  # a smaller request is sent without waiting for an acknowledgement
OPENING_READS = 3  # the headers, a role event and the first token
LEAD_S = 0.03  # how long before its deadline a request is prepared, on top of the time to connect
MAX_CONNECT_LEAD_S = 0.5
CONNECT_TIME_DECAY = 0.9
KEEP_ALIVE_S = 2.0  # most servers drop an idle connection after 5 s, and a request must not race that
SAFE_IDLE_SHARE = 0.7  # reuse a connection only within this share of the idle time that the server allows
MAX_RESENDS = 5
HANDSHAKES_AT_ONCE = 32
MAX_OPENING_S = 5.0
CLIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
HTTP_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


def new_exchange(request: Request, deadline_s: float) -> Exchange:
    started_s = max(time.monotonic(), deadline_s)
    return Exchange(
        started_s, Tape(started_s, MAX_REPLY_BYTES + MAX_REPLY_BYTES_PER_TOKEN * request.max_tokens)
    )


class _Attempt(aiohttp.Payload):
    """One try at sending a request. It is a Payload, because only the payload learns aiohttp's connection."""

    def __init__(self, sender: "Sender", exchange: Exchange, request: Request, patience: Patience) -> None:
        super().__init__(None, content_type="application/json")
        self.exchange, self.request, self.patience = exchange, request, patience
        self.watchdog: Watchdog
        self.connection: StampedSocket | None = None
        self.was_reused = self.was_held = False
        self._sender = sender
        self._bytes = len(request.body)

    @property
    def size(self) -> int:
        return self._bytes

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.request.body.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        transport = cast(Any, writer).transport
        self.was_reused = transport in self._sender.used_transports
        if transport is None or (handle := transport.get_extra_info("socket")) is None:
            raise aiohttp.ClientConnectionResetError("the connection closed before the request was written")
        factory, deadline_s = self._sender.sockets, self.exchange.started_s
        self.connection = connection = factory.by_descriptor[handle.fileno()]
        now_s = time.monotonic()
        idle_s = 0 if connection.idle_since_s is None else max(now_s, deadline_s) - connection.idle_since_s
        if not self.was_reused:
            self._sender.note_connect_time(now_s - connection.opened_s)
            self._sender.used_transports.add(transport)
        elif idle_s > SAFE_IDLE_SHARE * factory.idle_limit_s:
            raise aiohttp.ClientConnectionResetError("the server is about to close this idle connection")
        written = self._sender.loop.create_future()
        write_now = partial(self._write_now, writer, transport, connection, written)
        self.was_held = now_s < deadline_s
        if self.was_held:
            self._sender.loop.write_at(deadline_s, write_now)
        else:
            write_now()
        await written
        await writer.drain()

    def _write_now(
        self,
        writer: AbstractStreamWriter,
        transport: asyncio.Transport,
        connection: StampedSocket,
        written: asyncio.Future[None],
    ) -> None:
        if written.cancelled():
            return
        if transport.is_closing() or connection.is_ending:
            written.set_exception(aiohttp.ServerDisconnectedError())
            return
        exchange, writing = self.exchange, cast(Any, writer).write(self.request.body, drain=False)
        connection.tape = exchange.tape
        exchange.sent_s = exchange.tape.heard_s = time.monotonic()
        try:
            writing.send(None)  # with no draining the coroutine never waits, so one step runs all of it
        except StopIteration:
            pass
        except HTTP_FAULTS as fault:
            written.set_exception(fault)
            return
        written.set_result(None)
        if self.was_held:
            exchange.started_s = exchange.sent_s  # no part of the delay went on connecting
        if self.patience.seconds is not None:
            self.watchdog.give_up_after_s(self.patience.seconds)

    @property
    def went_unread(self) -> bool:
        """Whether the server had closed this idle connection before the written request reached it."""
        if self.connection is None or self.exchange.http_status is not None:
            return False
        return (self.was_reused or self.was_held) and self.connection.unacknowledged_bytes >= self._bytes


class Sender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        targets: Sequence[Target],
        limits: ClientConfig,
        factory: SocketFactory,
        batch_reader: BatchReader | None,
    ) -> None:
        self.sockets = factory
        self.used_transports: WeakSet[asyncio.Transport] = WeakSet()
        self.loop = cast(EventLoop, asyncio.get_running_loop())
        self._session, self._targets, self._limits = session, targets, limits
        self.batch_reader = batch_reader
        self._connect_s = 0.0
        self._spares: dict[int, deque[Connection]] = defaultdict(deque)
        self._destinations: dict[tuple[int, Route], tuple[URL, dict[str, str]]] = {}

    @property
    def lead_s(self) -> float:
        """How long before its deadline a request should be given to `send`."""
        return LEAD_S + min(2 * self._connect_s, MAX_CONNECT_LEAD_S)

    @property
    def read_delay_s(self) -> float:
        return self.batch_reader.last_pass_s if self.batch_reader else 0.0

    def note_connect_time(self, seconds: float) -> None:
        self._connect_s = max(seconds, CONNECT_TIME_DECAY * self._connect_s)

    async def open_spares(self, replicas: Sequence[int]) -> None:
        """Opens a connection for each of the first requests, since their TLS handshakes would fill a core.

        A failure is left for the requests themselves to find.
        """
        connector, unopened = cast(aiohttp.BaseConnector, self._session.connector), iter(replicas)

        async def open_each(some: Iterable[int]) -> None:
            with suppress(*HTTP_FAULTS):
                for replica in some:
                    request = aiohttp.ClientRequest("POST", URL(self._targets[replica].url), loop=self.loop)
                    spare = await connector.connect(request, [], self._session.timeout)
                    self._spares[replica].append(spare)
                    if spare.transport is not None:
                        self.used_transports.add(spare.transport)

        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_OPENING_S):
                began_s = time.monotonic()
                await open_each(islice(unopened, 1))
                self.note_connect_time(time.monotonic() - began_s)
                await asyncio.gather(*(open_each(unopened) for _ in range(HANDSHAKES_AT_ONCE)))

    def close_spares(self) -> None:
        for spare in chain(*self._spares.values()):
            spare.close()

    async def send(self, exchange: Exchange, request: Request, replica: int, patience: Patience) -> None:
        """Writes the request at `exchange.started_s`, and fills in the exchange, failures included."""
        if spares := self._spares.get(replica):
            spares.popleft().release()  # only now, since aiohttp's pool closes what lies idle in it
        while True:
            attempt = _Attempt(self, exchange, request, patience)
            try:
                await self._try(attempt, replica)
                exchange.ended_s = exchange.tape.heard_s
                return
            except HTTP_FAULTS as fault:
                if exchange.fault is None and await self._prepare_another(attempt):
                    continue
                exchange.ended_s = max(time.monotonic(), exchange.started_s)
                if exchange.fault is None:
                    self._explain(exchange, fault)
                return

    async def _try(self, attempt: _Attempt, replica: int) -> None:
        tape = attempt.exchange.tape
        url, headers = self._destination(replica, attempt.request.route)
        if attempt.request.headers:
            headers = headers | attempt.request.headers
        async with asyncio.timeout(None) as cut_off:
            tape.listener = attempt.watchdog = Watchdog(attempt.exchange, self._limits, cut_off)
            try:
                response = await self._session.post(url, data=attempt, headers=headers, allow_redirects=False)
                attempt.exchange.served_by = self._targets[replica].replica_in(response.headers)
                try:
                    await self._receive(attempt, response)
                finally:
                    if (connection := attempt.connection) and connection.tape is tape and connection.on_close:
                        connection.on_close()  # aiohttp gets the connection back, to close it
                    tape.collect()
                    response.release()
            finally:
                attempt.watchdog.cancel()
                tape.content = tape.listener = tape.on_read = None
                if attempt.connection is not None:
                    _part_from(attempt.connection, tape)

    async def _receive(self, attempt: _Attempt, response: aiohttp.ClientResponse) -> None:
        exchange, connection, tape = attempt.exchange, attempt.connection, attempt.exchange.tape
        if exchange.sent_s is None or connection is None:
            response.close()
            raise aiohttp.ServerDisconnectedError(
                f"HTTP {response.status} came before the request was written"
            )
        exchange.http_status, tape.content = response.status, response.content
        attempt.request.body = b""  # a long stream need not hold its prompt
        if attempt.size > LARGE_REQUEST_BYTES and (uploaded_s := connection.last_sent_s()) is not None:
            exchange.uploaded_s = min(max(uploaded_s, exchange.sent_s), tape.heard_s)
        if (fault := tape.content.exception()) is not None:
            raise fault
        # The next request may take the connection before this task runs again.
        tape.content.on_eof(partial(_part_from, connection, tape))
        patience, transport = attempt.patience, response.connection and response.connection.transport
        if response.status != 200:
            tape.max_bytes = MAX_ERROR_BYTES
            exchange.retry_after = response.headers.get("Retry-After")
            exchange.location = response.headers.get("Location")
        elif patience.tokens is not None and patience.count_tokens is not None:
            attempt.watchdog.give_up_after_tokens(patience.tokens, patience.count_tokens)
        elif self.batch_reader is not None and transport is not None and exchange.ticket is not None:
            adopt = partial(self.batch_reader.adopt, connection, transport, exchange.ticket)
            tape.on_read = partial(_adopt_once_flowing, tape, adopt)
        await tape.content.wait_eof()

    async def _prepare_another(self, failed: _Attempt) -> bool:
        """Returns whether to try another connection, which is safe only if the server has not read the request."""
        exchange = failed.exchange
        if exchange.sent_s is not None:
            if not failed.went_unread or exchange.resends == MAX_RESENDS:
                return False
            exchange.resends, exchange.sent_s = exchange.resends + 1, None
            return True
        if failed.was_reused:
            return True
        # A new connection that failed ahead of the deadline says nothing of the server at the deadline.
        early_s = exchange.started_s - time.monotonic()
        await asyncio.sleep(early_s)
        return early_s > 0 or failed.was_held

    def _destination(self, replica: int, route: Route) -> tuple[URL, dict[str, str]]:
        if (replica, route) not in self._destinations:
            target = self._targets[replica]
            # A compressor would hold chunks back. Of two headers with one name, the later one counts.
            given = [("Accept-Encoding", "identity"), *target.headers.items(), *route.headers]
            headers = dict({name.lower(): (name, value) for name, value in given}.values())
            self._destinations[replica, route] = URL(target.api_address(route.path)), headers
        return self._destinations[replica, route]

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


def _part_from(connection: StampedSocket, tape: Tape) -> None:
    if connection.tape is tape:
        connection.tape, connection.idle_since_s = None, tape.heard_s


def _adopt_once_flowing(tape: Tape, adopt: Callable[[], None]) -> None:
    if len(tape.starts) >= OPENING_READS:
        tape.on_read = None
        adopt()


@asynccontextmanager
async def open_sender(
    targets: Sequence[Target], limits: ClientConfig, are_ends_awaited: bool
) -> AsyncIterator[Sender]:
    secure = next((each for each in targets if each.url.startswith("https:")), None)
    loop = cast(EventLoop, asyncio.get_running_loop())
    factory = SocketFactory(loop)
    batch_reader = None
    if sockets.HAS_KERNEL_STAMPS:
        sampler = StreamSampler(is_secure=secure is not None)
        batch_reader = BatchReader(factory, sampler, are_ends_awaited, limits.idle_timeout_s)
    connector = aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=KEEP_ALIVE_S,
        ttl_dns_cache=None,
        socket_factory=factory,
        ssl=True if secure is None else with_known_inputs(secure.ssl_context()),
    )
    try:
        async with aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=limits.connect_timeout_s, ceil_threshold=1e9),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=1 << 30,  # the tape has the limit, and pausing a stream would falsify its times
        ) as session:
            sender = Sender(session, targets, limits, factory, batch_reader)
            try:
                yield sender
            finally:
                sender.close_spares()
    finally:
        if batch_reader is not None:
            batch_reader.close()
        factory.close()
