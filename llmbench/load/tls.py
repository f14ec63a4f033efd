"""Decrypts a TLS connection's bytes without going through asyncio, which costs more than the read itself."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

MIN_READ_BYTES = 256

_inputs: WeakKeyDictionary[ssl.SSLObject, ssl.MemoryBIO] = WeakKeyDictionary()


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
    plain = b""
    try:
        while part := session.read(len(data) + MIN_READ_BYTES):
            plain += part
            if not incoming.pending and not session.pending():
                return plain
    except ssl.SSLWantReadError:
        return plain  # the rest of the record is still on its way
    except ssl.SSLError:
        pass
    transport.abort()  # the server has ended the session, or broken it
    return plain
