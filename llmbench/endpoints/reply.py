"""`Reply`, the common form that every API's reply is read into, and the message of a server's error."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from llmbench.core.plan import Message
from llmbench.core.records import Acceptance, Status

MAX_MESSAGE_CHARS = 2000


@dataclass
class Reply:
    """A reply holds no times.

    Each field that ends in `_end` is the byte offset in the body at which an event was complete. The load
    driver knows when each byte arrived, and turns these offsets into times.
    """

    status: Status = "ok"
    error: str | None = None
    streamed: bool = True
    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The calls, in the shape of OpenAI's chat API."""
    results: int | None = None
    """The number of embeddings or scores in the reply."""
    vectors: list[bytes] | None = None
    ranking: list[int] | None = None
    finish_reason: str | None = None
    done: bool = False
    """Whether the server marked the end of the reply, as `data: [DONE]` does."""
    error_event: bool = False
    """Whether `error` is the server's own report. That is shown even if the connection is then cut."""
    prompt_tokens: int | None = None
    """Cached tokens are included."""
    output_tokens: int | None = None
    """Reasoning tokens are included."""
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    has_reasoned: bool = False
    """Whether the reply told of reasoning, with or without showing it."""
    first_chunk_tokens: int | None = None
    """The tokens in the first output event. They are known only if the server sent its usage with that event."""
    first_chunk_text: str = ""
    acceptance: Acceptance | None = None
    chunk_ends: list[int] = field(default_factory=list)
    """The events with output: text, reasoning or a tool call. A reply that came whole is one such event."""
    first_answer_end: int | None = None
    last_token_end: int | None = None

    @property
    def message(self) -> Message:
        """The answer, as the next turn's history carries it."""
        if self.tool_calls:
            return {"role": "assistant", "content": self.text or None, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text}

    @property
    def output(self) -> str:
        """All that the model wrote."""
        calls = (call["function"] for call in self.tool_calls)
        return "".join([self.reasoning, self.text, *(f"{each['name']}{each['arguments']}" for each in calls)])


def tool_call(call_id: str | None, name: str | None, arguments: Any) -> dict[str, Any]:
    """A call in the shape of OpenAI's chat API, with its arguments as JSON text."""
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def error_message(body: bytes) -> str:
    """The server's own words, from an error body in any of the usual shapes."""
    try:
        return message_in(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        return body[:MAX_MESSAGE_CHARS].decode(errors="replace").strip()


def message_in(error: Any) -> str:
    if isinstance(error, list) and len(error) == 1:  # Gemini wraps its errors in a list
        error = error[0]
    while isinstance(error, dict) and (
        inner := error.get("message") or error.get("error") or error.get("detail")
    ):
        error = inner
    return str(error)[:MAX_MESSAGE_CHARS]
