"""Avoids two costs of TLS: decrypting through asyncio, and loading certificates that no connection needs."""

import asyncio
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

SMALL_READ_BYTES = 448  # the usual chunk fits, and Python allocates so small a buffer quickly
RECORD_BYTES = 16 << 10

_inputs: WeakKeyDictionary[ssl.SSLObject, ssl.MemoryBIO] = WeakKeyDictionary()


@contextmanager
def certificates_loaded_on_use() -> Iterator[None]:
    """A context that is made in this block reads the system's certificates only for its first connection."""

    def load_later(context: ssl.SSLContext) -> None:
        load = cache(partial(load_now, context))

        def load_and_wrap(wrap: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            load()
            return wrap(*arguments, **options)

        for name in ("wrap_bio", "wrap_socket"):
            setattr(context, name, partial(load_and_wrap, getattr(context, name)))

    load_now = ssl.SSLContext.set_default_verify_paths
    ssl.SSLContext.set_default_verify_paths = load_later  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        ssl.SSLContext.set_default_verify_paths = load_now  # type: ignore[method-assign]


def with_known_inputs(context: ssl.SSLContext) -> ssl.SSLContext:
    """Makes the context remember each connection's input buffer, which asyncio does not show."""
    wrap_bio = context.wrap_bio

    def remembering(incoming: ssl.MemoryBIO, *arguments: Any, **options: Any) -> ssl.SSLObject:
        session = wrap_bio(incoming, *arguments, **options)
        _inputs[session] = incoming
        return session

    context.wrap_bio = remembering  # type: ignore[method-assign]
    return context


def decrypter(transport: asyncio.Transport) -> Callable[[bytes], bytes] | None:
    """None for a plain connection."""
    session = transport.get_extra_info("ssl_object")
    return None if session is None else partial(_decrypt, session, _inputs[session], transport)


def _decrypt(
    session: ssl.SSLObject, incoming: ssl.MemoryBIO, transport: asyncio.Transport, data: bytes
) -> bytes:
    incoming.write(data)
    parts, size = [], SMALL_READ_BYTES
    try:
        while part := session.read(size):
            parts.append(part)
            if len(part) == size:
                size = RECORD_BYTES
            elif not incoming.pending:
                return b"".join(parts)
    except ssl.SSLWantReadError:
        return b"".join(parts)  # the rest of the record is still on its way
    except ssl.SSLError:
        pass
    transport.abort()  # the server has ended the session, or broken it
    return b"".join(parts)
