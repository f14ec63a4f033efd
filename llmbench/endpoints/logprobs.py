"""Asks the chat and completions APIs for token probabilities, and reads them."""

import math
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from llmbench.core.records import Position
from llmbench.endpoints.base import Fields
from llmbench.endpoints.decoder import MALFORMED, json_reader

LOGPROB_FIELDS: dict[str, Fields] = {
    "chat": {"logprobs": True, "top_logprobs": 10},
    "completions": {"logprobs": 5},  # the most that OpenAI allows
}
# Servers spell an end token, or a part of a character, each in their own way. Such tokens all get the empty name.
UNSPELLED = re.compile(r"<[|\uff5c].*[|\uff5c]>|</s>|<eos>|<end_of_turn>|.*\ufffd.*", re.DOTALL)


class _Token(Struct):
    token: str = ""
    logprob: float | None = None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(Struct):
    content: list[_Token] | None = None  # chat, and llama.cpp's completions
    tokens: list[str] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _Choice(Struct):
    logprobs: _Logprobs | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None


_read_event = json_reader(_Event)


def read_positions(body: bytes) -> list[Position] | None:
    """Reads a whole reply or a stream. None if it gives no probabilities."""
    events = [line[5:] for line in body.split(b"\n") if line.startswith(b"data:") and b"{" in line] or [body]
    try:
        choices = [choice for event in events for choice in (_read_event(event).choices or ())[:1]]
    except MALFORMED:
        return None
    positions = [position for each in choices if each.logprobs for position in _positions(each.logprobs)]
    return positions if any(each.top for each in positions) else None


def _positions(logprobs: _Logprobs) -> Iterator[Position]:
    if logprobs.content:
        for each in logprobs.content:
            yield _position(each.token, ((other.token, other.logprob) for other in each.top_logprobs or ()))
    else:
        for token, top in zip(logprobs.tokens or (), logprobs.top_logprobs or (), strict=False):
            yield _position(token, (top or {}).items())


def _position(token: str, candidates: Iterable[tuple[str, float | None]]) -> Position:
    top: dict[str, float] = {}
    for text, logprob in candidates:
        if logprob is not None:  # null is how a server writes minus infinity
            top[_name(text)] = round(top.get(_name(text), 0) + math.exp(min(logprob, 0)), 7)
    return Position(_name(token), top)


def _name(token: str) -> str:
    return "" if UNSPELLED.fullmatch(token) else token
