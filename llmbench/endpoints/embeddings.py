"""OpenAI's Embeddings API."""

import base64
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from llmbench.endpoints.base import Batch, Endpoint, Fields
from llmbench.endpoints.decoder import ReplyDecoder, json_reader
from llmbench.endpoints.usage import Usage

KEPT_COMPONENTS = 64


class _Item(Struct):
    embedding: Raw  # parsing the numbers would take the client longer than the server took to compute them
    index: int | None = None


class _Reply(Struct):
    data: list[_Item] = []
    usage: Usage | None = None
    error: Any = None
    message: Any = None


_read_reply = json_reader(_Reply)


class _Decoder(ReplyDecoder):
    def take_whole(self, body: bytes, end: int) -> None:
        whole = _read_reply(body)
        if error := whole.error or (not whole.data and whole.message):
            self.fail(error)
        if not all(_is_vector(bytes(item.embedding)) for item in whole.data):
            self.fail("an embedding is empty or holds null, which is how a server writes NaN")
        self.add_results(len(whole.data), whole.usage, end)
        items = sorted(whole.data, key=lambda item: item.index or 0)
        with suppress(ValueError, TypeError, OverflowError):  # another encoding, which is not compared
            self.reply.vectors = [_sample(bytes(item.embedding)) for item in items[:1] + items[1:][-1:]]


def _sample(text: bytes) -> bytes:
    """A few components are enough to tell whether two vectors point the same way."""
    if text.startswith(b'"'):
        components: Sequence[Any] = memoryview(base64.b64decode(text)).cast("f")
    else:
        components = text.strip(b"[]").split(b",")
    kept = components[:: max(len(components) // KEPT_COMPONENTS, 1)][:KEPT_COMPONENTS]
    return struct.pack(f"<{len(kept)}e", *map(float, kept))


def _is_vector(text: bytes) -> bool:
    is_base64 = text.startswith(b'"')
    return bool(text[:64].strip(b'[]" \n')) and (is_base64 or b"null" not in text)


def _read_prompt(body: Fields) -> Batch:
    inputs = body.pop("input")
    if isinstance(inputs, str) or isinstance(inputs[0], int):
        inputs = [inputs]
    if isinstance(inputs[0], str):
        return Batch(msgspec.convert(inputs, list[str]))
    return Batch(msgspec.convert(inputs, list[list[int]]))


ENDPOINT = Endpoint(
    path="/embeddings",
    takes="batch",
    write_prompt=lambda batch: {"input": batch.inputs},
    read_prompt=_read_prompt,
    decoder=_Decoder,
    constants={
        "encoding_format": "base64"
    },  # as OpenAI's SDK asks for it; JSON's floats take longer to write
)
