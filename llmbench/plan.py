"""What to send. A plan knows nothing of the engine or of the run's sampling."""

import hashlib
from typing import Any, Literal

import msgspec
from msgspec import Struct

Endpoint = Literal["chat", "completions"]
Message = dict[str, Any]
Prompt = str | list[int] | list[Message]
"""As it goes on the wire: text or token ids for completions, messages for chat."""


class Synthetic(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A recipe for exactly `length` random tokens, so that a large trace never holds its prompts.

    The prompt is `blocks` in order, each of `block_size` tokens, then tokens unique to `stream`, cut at
    `length`. Equal block ids are equal tokens, which makes shared prefixes.
    """

    length: int
    stream: int
    blocks: tuple[int, ...] = ()
    block_size: int = 0


class Turn(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    prompt: str | list[Message] | Synthetic
    """What this turn adds to the conversation. Text is one user message. A recipe is the whole prompt."""
    max_tokens: int
    exact_output: bool = False
    """Force `max_tokens` tokens where the server can."""
    at_s: float | None = None
    """When to send, from the run's origin. None: when a slot frees, or when the last turn ends."""
    think_s: float = 0.0
    """The pause after the last turn, for a turn with no time of its own."""
    answer: str | None = None
    """A recorded answer, which later turns carry in place of the live one."""
    sampling: dict[str, Any] | None = None
    """The row's own values, under the `sampling` group's key names. They override the run's."""


class Conversation(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    id: str
    turns: tuple[Turn, ...]
    category: str | None = None
    adapter: str | None = None

    def request_id(self, turn: int) -> str:
        return f"{self.id}/{turn}"


class Source(Struct, frozen=True, omit_defaults=True):
    """Where a plan came from, as the run states it."""

    name: str
    format: str
    digest: str | None = None
    """SHA-256 of the file."""
    location: str | None = None
    time_unit: str | None = None
    notes: tuple[str, ...] = ()
    """Plain facts, such as the rows left out."""
    warnings: dict[str, str] = {}
    """Check name to message, for what a reader of the results must not miss."""
    ideal_prefix_reuse: float | None = None
    """The share of input tokens, 0 to 1, that an unbounded prefix cache would serve."""


class Plan(Struct, frozen=True, omit_defaults=True):
    conversations: tuple[Conversation, ...]
    """In order of sending. Either every first turn has a time (an open loop) or none has (a closed one)."""
    source: Source
    endpoint: Endpoint
    seed: int
    """Seeds the tokens of synthetic prompts."""
    concurrency: int | None = None
    duration_s: float | None = None
    """A closed loop starts no conversation after this."""

    @property
    def num_requests(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

    @property
    def is_open_loop(self) -> bool:
        return bool(self.conversations) and self.conversations[0].turns[0].at_s is not None

    @property
    def is_synthetic(self) -> bool:
        return any(isinstance(turn.prompt, Synthetic) for each in self.conversations for turn in each.turns)

    def digest(self) -> str:
        """Covers prompts and lengths alone, not arrivals or adapters, so that one hash spans a sweep."""
        digest = hashlib.sha256(str(self.seed).encode() if self.is_synthetic else b"")
        encode = msgspec.json.Encoder(order="sorted").encode
        for conversation in self.conversations:
            digest.update(
                encode([(turn.prompt, turn.max_tokens, turn.answer) for turn in conversation.turns])
            )
        return digest.hexdigest()
