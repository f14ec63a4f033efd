"""Passes one request to the upstream server and its reply back, unchanged, and keeps a copy of both."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import aiohttp
from aiohttp import web
from yarl import URL

from llmbench.endpoints import endpoint_at

MAX_KEPT_BYTES = 48 << 20
# These describe one connection and not the message, so a proxy must not pass them on.
CONNECTION_HEADERS = frozenset(
    {"connection", "expect", "host", "keep-alive", "te", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection"}
)


@dataclass
class Capture:
    """One request and its reply as they crossed the proxy. It holds no header that could be a credential."""

    endpoint: str
    request: bytes
    request_encoding: str | None
    arrived_s: float
    """All times of a capture are read from the monotonic clock."""
    ended_s: float = 0.0
    http_status: int | None = None
    reply_encoding: str | None = None
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    reply_bytes: int = 0
    ended_by: Literal["reply", "client", "upstream"] = "upstream"

    @property
    def is_too_large(self) -> bool:
        return max(len(self.request), self.reply_bytes) > MAX_KEPT_BYTES

    def note_read(self, data: bytes) -> None:
        self.reply_bytes += len(data)
        if self.reply_bytes <= MAX_KEPT_BYTES:
            self.reads.append((time.monotonic(), data))


@dataclass
class Relay:
    upstream: URL
    session: aiohttp.ClientSession
    save: Callable[[Capture], Awaitable[None]]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        endpoint = endpoint_at(request.path) if request.method == "POST" else None
        head = await _read_head(request.content) if endpoint else b""
        encoding = request.headers.get("Content-Encoding")
        capture = Capture(endpoint or "", head, encoding, time.monotonic())
        try:
            return await self._forward(request, capture)
        except (asyncio.CancelledError, ConnectionError):
            # Leaving `_forward` has hung up on the upstream too.
            capture.ended_by = "client"
            raise asyncio.CancelledError from None
        finally:
            await self._finish(capture)

    async def _forward(self, request: web.Request, capture: Capture) -> web.StreamResponse:
        is_read = request.content.at_eof()
        try:
            reply = await self.session.request(
                request.method,
                self._address(request),
                headers=_passed_on(request.headers),
                data=(capture.request or None) if is_read else _chained(capture.request, request.content),
                allow_redirects=False,
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            return (
                _bad_gateway(error) if isinstance(error, aiohttp.ClientConnectorError) else _hang_up(request)
            )
        except aiohttp.ClientError as error:
            return _bad_gateway(error)

        async with reply:
            capture.http_status, capture.reply_encoding = reply.status, reply.headers.get("Content-Encoding")
            response = web.StreamResponse(
                status=reply.status, reason=reply.reason, headers=_passed_on(reply.headers)
            )
            await response.prepare(request)
            while True:
                try:
                    data = await reply.content.readany()
                except aiohttp.ClientError:
                    return _hang_up(request)
                if capture.endpoint:
                    capture.note_read(data)
                if reply.content.at_eof():
                    capture.ended_by = "reply"
                    await self._finish(capture)  # first, so that a reply that the client has is in the file
                    await response.write_eof(data)
                    return response
                await response.write(data)

    async def _finish(self, capture: Capture) -> None:
        if capture.endpoint and not capture.ended_s:
            capture.ended_s = time.monotonic()
            await self.save(capture)

    def _address(self, request: web.Request) -> URL:
        """Clients may give the upstream's own path, such as /v1, or leave it out."""
        prefix, target = self.upstream.raw_path.rstrip("/"), request.rel_url.raw_path_qs
        if prefix.endswith("/v1") and target.startswith("/v1/"):
            target = target.removeprefix("/v1")
        path = target if target.startswith(f"{prefix}/") else prefix + target
        return URL(f"{self.upstream.origin()}{path}", encoded=True)


async def _read_head(content: aiohttp.StreamReader) -> bytes:
    """Reads the whole body, or stops once the body is too large to keep."""
    parts, size = [], 0
    while size <= MAX_KEPT_BYTES and (part := await content.readany()):
        parts.append(part)
        size += len(part)
    return b"".join(parts)


async def _chained(head: bytes, rest: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    yield head
    async for part in rest.iter_any():
        yield part


def _passed_on(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """`Connection` may name more headers that end at the proxy (RFC 9110, 7.6.1)."""
    named = ",".join(value for name, value in headers.items() if name.lower() == "connection")
    dropped = CONNECTION_HEADERS | {name.strip() for name in named.lower().split(",")}
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


def _hang_up(request: web.Request) -> web.StreamResponse:
    """Closes the client's connection, so that a cut reply never looks like a complete one."""
    if request.transport is not None:
        request.transport.close()
    return web.Response()


def _bad_gateway(error: aiohttp.ClientError) -> web.Response:
    cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
    message = f"llmbench record got no reply from its upstream server: {cause}"
    return web.json_response({"error": {"message": message, "type": "bad_gateway"}}, status=502)
