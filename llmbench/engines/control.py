"""Small blocking requests beside the measured ones. Every reply is bounded in size and in time."""

import base64
import contextlib
import http.client
import os
import socket
import threading
from functools import cached_property
from pathlib import Path
from ssl import PROTOCOL_TLS_CLIENT, SSLContext
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from llmbench.config.client import ClientConfig
from llmbench.errors import UserError
from llmbench.redaction import Secrets
from llmbench.target import Target

MAX_REPLY_BYTES = 16 * 2**20
ROUTE_TIMEOUT_S = 2.0


def build_target(url: str, api_key_env: str | None, client: ClientConfig) -> Target:
    parts = urlsplit(url)
    headers = dict(client.headers)
    credentials = {}
    if api_key_env:
        key = os.environ.get(api_key_env, "").strip()
        if not key or not key.isascii() or not key.isprintable():
            raise UserError("The variable that engine.api_key_env names must be set to a key, on one line")
        credentials["engine.api_key_env"] = f"Bearer {key}"
    if parts.username or parts.password:
        pair = unquote(f"{parts.username or ''}:{parts.password or ''}")
        credentials["the credentials in engine.url"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    for name in [name for name in headers if name.lower() == "authorization"]:
        credentials[f"client.headers.{name}"] = headers.pop(name)
    if len(credentials) > 1:
        raise UserError(f"{' and '.join(credentials)} each set the Authorization header: keep one")
    if credentials:
        headers["Authorization"] = credentials.popitem()[1]
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
    if client.ca_file is None:
        return Target(root, headers, parts.query)
    certificates = Path(client.ca_file).read_text("ascii", errors="ignore")
    try:
        SSLContext(PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (OSError, ValueError):
        raise UserError(f"client.ca_file: {client.ca_file} holds no certificate in PEM format") from None
    return Target(root, headers, parts.query, certificates)


class NoReplyError(Exception):
    """The server could not be reached, or its reply was too slow, too large or not HTTP."""


class Control:
    """A connection for each request, so that threads can share it."""

    def __init__(self, target: Target) -> None:
        self.target = target
        values = [*target.headers.values(), *(value for _, value in parse_qsl(target.query))]
        self.secrets = Secrets.of(value.rpartition(" ")[2] for value in values)

    @cached_property
    def _tls(self) -> SSLContext:
        return self.target.ssl_context()

    def request(
        self, path: str, body: bytes | None = None, timeout_s: float = ROUTE_TIMEOUT_S
    ) -> tuple[int, bytes]:
        """The status and body of a GET, or of a POST when there is a body."""
        parts = urlsplit(self.target.address(path))
        connection = (
            http.client.HTTPSConnection(parts.netloc, timeout=timeout_s, context=self._tls)
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=timeout_s)
        )
        headers = {"Content-Type": "application/json", **self.target.headers}
        route = f"{parts.path}?{parts.query}" if parts.query else parts.path
        expired = threading.Event()
        try:
            with contextlib.closing(connection), contextlib.ExitStack() as stack:
                connection.connect()
                # A socket's timeout is for one read, and a reply that drips would never meet it.
                timer = threading.Timer(timeout_s, _cut, (connection.sock, expired))
                stack.callback(timer.cancel)
                timer.start()
                encoded = {name: value.encode() for name, value in headers.items()}
                connection.request("GET" if body is None else "POST", route, body, encoded)
                response = stack.enter_context(connection.getresponse())
                data = response.read(MAX_REPLY_BYTES + 1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            if not expired.is_set():
                raise NoReplyError(self.secrets.mask(str(error))[:200]) from None
        if expired.is_set():
            raise NoReplyError(f"no whole reply within {timeout_s:g} s")
        if len(data) > MAX_REPLY_BYTES:
            raise NoReplyError(f"the reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        return response.status, data

    def optional(self, path: str, body: bytes | None = None) -> bytes | None:
        """The body of a route that a server may lack."""
        try:
            status, data = self.request(path, body)
        except NoReplyError:
            return None
        return data if status == 200 else None

    def optional_json(self, path: str, shape: Any) -> Any:
        """None where the route is missing, or its reply has another shape."""
        try:
            return msgspec.json.decode(self.optional(path) or b"", type=shape)
        except (ValueError, RecursionError):
            return None


def _cut(sock: socket.socket, expired: threading.Event) -> None:
    expired.set()
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
