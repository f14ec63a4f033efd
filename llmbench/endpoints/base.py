"""The `Endpoint` type, which describes one API, and the helpers that several APIs share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from llmbench.core.plan import Message
from llmbench.endpoints.decoder import ReplyDecoder
from llmbench.endpoints.reply import Reply

Fields = dict[str, Any]


class Batch(Struct, frozen=True):
    """The texts to embed, or the documents to rank against `query`."""

    inputs: list[str] | list[list[int]]
    query: str | None = None


Prompt = str | list[int] | list[Message] | Batch
"""Messages always have the shape of OpenAI's chat API. An endpoint translates them to its own."""


class Asked(Struct):
    """A request body as `Endpoint.read_request` parses it, in terms that all APIs share."""

    prompt: Prompt
    max_tokens: int | None
    model: str | None
    stream: bool
    rest: Fields
    """The remaining fields. Sampling fields are renamed to the `sampling` group's keys, and others keep their names."""


@dataclass(frozen=True)
class Constraints:
    """How an API is told to follow a JSON schema or to call tools."""

    write_schema: Callable[[Fields], Fields]
    read_format: Callable[[Fields], Any]
    """Finds the mapping with the `type` and `schema` of the output format in a body."""
    write_tool: Callable[[Fields], Fields] = dict
    """Takes a tool as OpenAI's chat API has it. A tool in the API's own shape is returned as it is."""
    write_tool_choice: Callable[[Any], Any] = lambda choice: choice


@dataclass(frozen=True)
class Endpoint:
    """One API: where its requests go, how their bodies are written, and how its replies are read."""

    path: str
    """The path after the API's base, which is usually `/v1`."""
    takes: Literal["messages", "text", "batch"]
    """The kind of `Prompt` that `write_prompt` expects."""
    write_prompt: Callable[[Any], Fields]
    read_prompt: Callable[[Fields], Prompt]
    """The inverse of `write_prompt`. It removes the fields that it reads."""
    decoder: Callable[[], ReplyDecoder]
    takes_query: bool = False
    """Whether a batch is documents to rank against a query."""
    cap_fields: tuple[str, ...] = ()
    """The fields that can carry the limit on output tokens, such as `max_tokens`."""
    least_cap: int = 1
    """The smallest limit on output tokens that the API's maker accepts. The preflight never asks for less."""
    sampling_fields: Mapping[str, str] = field(default_factory=dict)
    """For each `sampling` key that the API defines, the name of its field in a request."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The fields that every request sends."""
    stream_fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields that a streamed request sends besides `stream`."""
    skips_greedy_top_p: bool = False
    """Whether a greedy request leaves out `top_p=1`. Anthropic refuses `top_p` beside `temperature`."""
    constraints: Constraints | None = None
    headers: Callable[[str | None], dict[str, str]] = lambda _api_key: {}
    """Takes the API key, and returns the headers that the API needs besides `Authorization`."""

    @property
    def generates(self) -> bool:
        """Whether the API generates tokens, which can be streamed. Embeddings and rerank do not."""
        return bool(self.cap_fields)

    def decode(self, body: bytes) -> Reply:
        decoder = self.decoder()
        decoder.feed(body)
        return decoder.finish()

    def read_request(self, body: Fields) -> Asked:
        """Raises ValueError if the body is not one of this API's."""
        rest = dict(body)
        try:
            prompt = self.read_prompt(rest)
        except (LookupError, TypeError, AttributeError) as fault:
            raise ValueError(f"the body has no prompt that {self.path} takes ({fault!r})") from None
        caps = [rest.pop(name, None) for name in self.cap_fields]
        cap = next((each for each in caps if isinstance(each, int) and each > 0), None)
        model, stream = rest.pop("model", None), rest.pop("stream", False)
        rest.pop("stream_options", None)
        keys = {wire_name: key for key, wire_name in self.sampling_fields.items()}
        rest = {keys.get(name, name): value for name, value in rest.items()}
        return Asked(prompt, cap, model if isinstance(model, str) else None, bool(stream), rest)


def same_names(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


def without(mapping: Fields, *names: str) -> Fields:
    return {name: value for name, value in mapping.items() if name not in names}


def parts_of(content: str | list[Fields] | None) -> list[Fields]:
    """A message's content as a list of parts, whichever way it was written."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content or []
