"""Sends the requests that are not measured: those of discovery, the preflight and telemetry.

Every reply is bounded in size and in time.
"""

import asyncio
import base64
import io
import os
import threading
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from ssl import PROTOCOL_TLS_CLIENT, SSLContext
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import msgspec

from llmbench.config.client import ClientConfig
from llmbench.core.errors import UserError
from llmbench.core.redaction import Secrets, echoes_of, mask_patterns, private_texts
from llmbench.endpoints.target import USUAL_REPLICA_HEADERS, Target

if TYPE_CHECKING:
    import aiohttp

MAX_REPLY_BYTES = 16 * 2**20
ROUTE_TIMEOUT_S = 2.0
ROUND_TRIPS = 4
AZURE_DEPLOYMENTS = "/openai/deployments/"


def build_target(url: str, api_key_env: str | None, client: ClientConfig) -> Target:
    """The target's URL keeps the path as the user wrote it. Discovery then finds the server's root in it."""
    parts = urlsplit(url)
    headers = dict(client.headers)
    credentials = {}
    if api_key_env:
        key = os.environ.get(api_key_env, "").strip()
        if not key or not key.isascii() or not key.isprintable():
            raise UserError("The variable that engine.api_key_env names must be set to a key, on one line")
        credentials["engine.api_key_env"] = f"Bearer {key}"
        if AZURE_DEPLOYMENTS in parts.path and "api-key" not in map(str.lower, headers):
            headers["api-key"] = key
    if parts.username or parts.password:
        pair = unquote(f"{parts.username or ''}:{parts.password or ''}")
        credentials["the credentials in engine.url"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    for name in [name for name in headers if name.lower() == "authorization"]:
        credentials[f"client.headers.{name}"] = headers.pop(name)
    if len(credentials) > 1:
        raise UserError(f"{' and '.join(credentials)} each set the Authorization header: keep one")
    if credentials:
        headers["Authorization"] = credentials.popitem()[1]
    address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    return Target(address, headers, parts.query, _certificates(client.ca_file) if client.ca_file else None)


def _certificates(ca_file: str) -> str:
    certificates = Path(ca_file).read_text("ascii", errors="ignore")
    try:
        SSLContext(PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (OSError, ValueError):
        raise UserError(f"client.ca_file: {ca_file} holds no certificate in PEM format") from None
    return certificates


class NoReplyError(Exception):
    """The server could not be reached, or its reply was too slow, too large or not HTTP."""


class Response(NamedTuple):
    status: int
    body: bytes
    location: str | None = None
    """Where a redirect leads, with secrets masked. It is never followed, since the headers hold credentials."""


class Control:
    """A blocking HTTP client for one server. It opens a connection for each request, so threads can share it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.has_named_replica = False
        """Whether a reply has named the replica that served it, which shows that the target is a router."""
        private = [*target.headers.values(), *private_texts(target.address(""), ("url",))]
        self.secrets = Secrets.of(part for text in private for part in echoes_of(text))

    def start(
        self,
        path: str,
        body: bytes | None = None,
        timeout_s: float = ROUTE_TIMEOUT_S,
        headers: Mapping[str, str] | None = None,
    ) -> Future[Response]:
        """Starts a GET, or a POST when there is a body. `headers` replace the target's of the same name."""
        layers = [{"Content-Type": "application/json"}, self.target.headers, headers or {}]
        merged = dict({name.lower(): (name, each[name]) for each in layers for name in each}.values())
        return asyncio.run_coroutine_threadsafe(self._exchange(path, body, timeout_s, merged), _event_loop())

    def request(
        self,
        path: str,
        body: bytes | None = None,
        timeout_s: float = ROUTE_TIMEOUT_S,
        headers: Mapping[str, str] | None = None,
    ) -> Response:
        pending = self.start(path, body, timeout_s, headers)
        try:
            return pending.result()
        finally:
            pending.cancel()  # after Ctrl-C, the server should stop working on it

    def optional(
        self, path: str, body: bytes | None = None, timeout_s: float = ROUTE_TIMEOUT_S
    ) -> bytes | None:
        """Requests a route that the server may lack. Returns the body, or None unless the status is 200."""
        try:
            response = self.request(path, body, timeout_s)
        except NoReplyError:
            return None
        return response.body if response.status == 200 else None

    def optional_json(self, path: str, shape: Any) -> Any:
        """Returns the decoded reply, or None if the route is missing or its reply has another shape."""
        try:
            return msgspec.json.decode(self.optional(path) or b"", type=shape)
        except (ValueError, RecursionError):
            return None

    def round_trip_ms(self) -> float | None:
        """The quickest of a few GETs on one connection, whatever their status."""
        return asyncio.run_coroutine_threadsafe(self._time_round_trips(), _event_loop()).result()

    async def _time_round_trips(self) -> float | None:
        times_s = []
        with suppress(NoReplyError):
            async with self._session(self.target.headers, ROUTE_TIMEOUT_S) as session:
                for _ in range(ROUND_TRIPS):
                    started_s = time.monotonic()
                    await self._fetch(session, "/version", None)
                    times_s.append(time.monotonic() - started_s)
        # The first time is left out, because it includes connecting.
        return round(1000 * min(times_s[1:]), 2) if times_s[1:] else None

    @cached_property
    def _tls(self) -> SSLContext | bool:
        return self.target.ssl_context() if self.target.url.startswith("https") else True

    async def _exchange(
        self, path: str, body: bytes | None, timeout_s: float, headers: dict[str, str]
    ) -> Response:
        async with self._session(headers, timeout_s) as session:
            return await self._fetch(session, path, body)

    @asynccontextmanager
    async def _session(
        self, headers: dict[str, str], timeout_s: float
    ) -> AsyncIterator["aiohttp.ClientSession"]:
        import aiohttp

        try:
            async with (
                asyncio.timeout(timeout_s),
                aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session,
            ):
                yield session
        except TimeoutError:
            raise NoReplyError(f"no whole reply within {timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NoReplyError(self._mask(str(getattr(error, "os_error", error)))[:200]) from None

    async def _fetch(self, session: "aiohttp.ClientSession", path: str, body: bytes | None) -> Response:
        from yarl import URL

        url, data = self.target.address(path), bytearray()
        method, payload = ("GET", None) if body is None else ("POST", io.BytesIO(body))
        async with session.request(
            method, URL(url, encoded=True), data=payload, ssl=self._tls, allow_redirects=False
        ) as response:
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > MAX_REPLY_BYTES:
                    raise NoReplyError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        self.has_named_replica |= any(name in response.headers for name in USUAL_REPLICA_HEADERS)
        location = response.headers.get("Location") if response.status // 100 == 3 else None
        return Response(response.status, bytes(data), location and self._mask(urljoin(url, location)))

    def _mask(self, text: str) -> str:
        return mask_patterns(self.secrets.mask(text))


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The loop runs in a thread of its own, so that callers can block whether or not their thread runs a loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="control", daemon=True).start()
    return loop
