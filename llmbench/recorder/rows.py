"""Turns a captured request and its reply into a row of the trace."""

import json
import re
import secrets
import time
from collections import OrderedDict
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.workload import MAX_OUTPUT_TOKENS
from llmbench.core.plan import Message, Recorded, Synthetic, Turn
from llmbench.core.redaction import body_without_secrets
from llmbench.endpoints import ENDPOINTS, Asked, Batch, Reply
from llmbench.recorder.outcome import decompressed, read_outcome
from llmbench.recorder.relay import Capture
from llmbench.sources.ledger import UnusableRowError
from llmbench.sources.messages import is_tool_result, message_text
from llmbench.sources.nested import is_too_deep
from llmbench.sources.recordings import TEXT_BLOCK_BYTES, USUAL_BYTES_PER_TOKEN, RecordedRow
from llmbench.sources.requests import (
    DEFAULT_OUTPUT_TOKENS,
    batch_turn,
    require_one_answer,
    sampling_of_body,
    text_turn,
    with_outcome,
    without_text,
)
from llmbench.sources.saved import VERSION, Header, check_conversation

REMEMBERED_REQUESTS = 20_000
"""A conversation is recognised if its last request is among this many."""
HASH_BYTES = 6  # any JSON reader holds 48 bits exactly
DATA_URL = re.compile(rb"data:[\w/.+-]+;base64,[\w+/=]+")


class RowMaker:
    def __init__(self, text: bool) -> None:
        self.text = text
        began = datetime.now(UTC).isoformat(timespec="seconds")
        self.header = Header(VERSION, "chat", recorded_at=began)
        self._origin_s = time.monotonic()
        self._salt = secrets.token_bytes(16)  # never written, so nobody can test a guess against a hash
        self._count = 0
        self._recent: OrderedDict[bytes, str] = OrderedDict()

    def row(self, capture: Capture) -> RecordedRow:
        """Raises an error if the request is not one that its API takes."""
        body = _read_body(decompressed(capture.request, capture.request_encoding))
        if is_too_deep(body):
            raise ValueError("the body is nested too deeply")
        asked = ENDPOINTS[capture.endpoint].read_request(body)
        reply, recorded = read_outcome(capture)
        text = self._canonical(asked)
        sampling = sampling_of_body(body_without_secrets(asked.rest))[0]
        turn = text_turn(capture.endpoint, asked, sampling) if self.text else None
        turn = turn or self._textless_turn(capture.endpoint, asked, text, recorded, sampling)
        turn = with_outcome(replace(turn, stream=None if asked.stream else False), recorded)
        if recorded.status == "gave_up":
            turn = _cancelled(turn, asked, recorded)
        endpoint = "" if capture.endpoint == self.header.endpoint else capture.endpoint
        turn = replace(turn, at_s=round(capture.arrived_s - self._origin_s, 6), endpoint=endpoint)
        unusable = _unusable(capture, asked, recorded)
        row = RecordedRow(
            str(self._count), (turn,), model=asked.model, prompt_bytes=len(text), unusable=unusable
        )
        check_conversation(row, self.header.endpoint)  # one odd row must not make the whole file unreadable
        self._count += 1
        items = asked.prompt if isinstance(asked.prompt, list) else []
        messages = [each for each in items if isinstance(each, dict)]
        return self._linked(row, messages, reply) if messages and not row.unusable else row

    def _canonical(self, asked: Asked) -> bytes:
        """The prompt in the order in which a chat template lays it out. An image counts only by its hash."""
        prompt = asked.prompt
        if isinstance(prompt, str):
            return prompt.encode()
        if isinstance(prompt, Batch):
            return msgspec.json.encode(
                [prompt.inputs, [prompt.query] * len(prompt.inputs) if prompt.query else []]
            )
        parts = [_encode(each) for each in prompt]
        opening = int(bool(prompt) and isinstance(prompt[0], dict) and prompt[0].get("role") == "system")
        parts[opening:opening] = [_encode(asked.rest["tools"])] if asked.rest.get("tools") else []
        return DATA_URL.sub(
            lambda url: blake2b(url[0], digest_size=16).hexdigest().encode(), b",".join(parts)
        )

    def _textless_turn(
        self, endpoint: str, asked: Asked, text: bytes, recorded: Recorded, sampling: dict[str, Any]
    ) -> Turn:
        tokens = recorded.prompt_tokens or max(len(text) // USUAL_BYTES_PER_TOKEN, 1)
        if isinstance(batch := asked.prompt, Batch):
            query_share = len(batch.query or "") * len(batch.inputs) / len(text)
            return batch_turn(self._count, endpoint, tokens, len(batch.inputs), query_share)
        # The model starts the chain, because models and adapters don't share a cache.
        state = blake2b(_encode(asked.model), key=self._salt, digest_size=HASH_BYTES)
        hashes = []
        for start in range(0, len(text), TEXT_BLOCK_BYTES):
            state.update(text[start : start + TEXT_BLOCK_BYTES])
            hashes.append(int.from_bytes(state.digest()))
        recipe = Synthetic(tokens, self._count, tuple(hashes), -(-tokens // max(len(hashes), 1)))
        return Turn(
            recipe,
            min(asked.max_tokens or 0, MAX_OUTPUT_TOKENS),
            sampling=without_text(sampling),
            endpoint=endpoint,
        )

    def _linked(self, row: RecordedRow, messages: list[Message], reply: Reply) -> RecordedRow:
        """Finds the request whose messages this one extends, and remembers this one for the next."""
        state = blake2b(_encode(row.model), digest_size=16)
        for message in messages:
            if message.get("role") == "assistant":
                asked, answered = _keys(state, message)
                if earlier := self._recent.get(answered) or self._recent.get(asked):
                    row = replace(row, continues=earlier, carries_answer=answered in self._recent)
            state.update(_encode(_unmarked(message)))
        for key in _keys(state, reply.message):
            self._recent[key] = row.id
            self._recent.move_to_end(key)
        while len(self._recent) > 2 * REMEMBERED_REQUESTS:
            self._recent.popitem(last=False)
        return replace(row, after_tool=bool(row.continues) and is_tool_result(messages[-1]))


def _read_body(body: bytes) -> dict[str, Any]:
    """Servers take NaN, and half of an emoji that a client has cut, though neither is JSON."""
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except msgspec.DecodeError:
        lenient = json.dumps(json.loads(body, parse_constant=lambda _: None), ensure_ascii=False)
        return msgspec.json.decode(lenient.encode(errors="replace"), type=dict[str, Any])


def _keys(state: blake2b, answer: Message) -> tuple[bytes, bytes]:
    """Two hashes: one of the messages so far, and one of those messages followed by this answer."""
    answered = state.copy()
    answered.update(_encode(_unmarked(answer)))
    return state.digest(), answered.digest()


def _unmarked(message: Message) -> list[Any]:
    """The role, text and call ids of a message. Clients change other fields, such as `cache_control`, between turns."""
    calls = [call.get("id") for call in message.get("tool_calls") or ()]
    return [message.get("role"), message_text(message).strip(), calls]


def _encode(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _cancelled(turn: Turn, asked: Asked, recorded: Recorded) -> Turn:
    """The replay gives up after as many tokens as the user saw, or after the same wait if the user saw none."""
    if not (seen := recorded.output_tokens):
        return replace(turn, cancel_after_s=max((recorded.e2el_ms or 0) / 1e3, 1e-3))
    max_tokens = asked.max_tokens or seen + DEFAULT_OUTPUT_TOKENS
    return replace(turn, max_tokens=min(max_tokens, MAX_OUTPUT_TOKENS), cancel_after_tokens=seen)


def _unusable(capture: Capture, asked: Asked, recorded: Recorded) -> str | None:
    if capture.http_status not in (None, 200):
        return f"got HTTP {capture.http_status}"
    if recorded.status in ("error", "empty"):
        return "failed, or had a reply that could not be read"
    try:
        require_one_answer(asked.rest)
    except UnusableRowError as reason:
        return str(reason)
    return None
