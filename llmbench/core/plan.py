"""What to send. A plan holds nothing about the engine, the run's sampling or headers."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

Endpoint = str
"""A key of `endpoints.ENDPOINTS`."""
Message = dict[str, Any]
"""In the shape of OpenAI's chat API, whatever the endpoint: parts, images, tool calls and tool results."""
Prompt = str | list[int] | list[Message]
"""A prompt as it is sent: text or token ids for completions, and messages for chat."""


class Synthetic(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """A recipe for exactly `length` generated tokens, so that a large trace never holds its prompts.

    The prompt is `blocks` in order, each of `block_size` tokens, then tokens unique to `stream`, cut at
    `length`. Equal block ids are equal tokens, which makes shared prefixes.
    """

    length: int
    stream: int
    blocks: tuple[int, ...] = ()
    block_size: int = 0
    follows: bool = False
    """The recipe is a further user's message after the conversation so far, and not the whole prompt. `length` is
    then the number of tokens that it adds, including those of the chat template."""
    system: bool = False
    """The blocks are sent as a system message."""
    count: int = 1
    """When the recipe is a turn's `inputs`, it makes this many different texts, each of `length` tokens."""


class Images(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """A recipe for images that are added to the turn's last message. Another `stream` gives other images."""

    count: int
    width: int
    height: int
    stream: int


class Recorded(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """The outcome of the original request. A replay reports it beside its own."""

    status: str | None = None
    ttft_ms: float | None = None
    e2el_ms: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    text: str | None = None


class Turn(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One request."""

    prompt: str | list[Message] | Synthetic
    """What this turn adds to the conversation. A text is one user's message. With `inputs`, the prompt is the query
    that they are ranked against, or "" for embeddings."""
    max_tokens: int
    """0 on an endpoint that generates nothing."""
    exact_output: bool = False
    """Force `max_tokens` tokens where the server can."""
    at_s: float | None = None
    """When to send the request, in seconds from the run's start. With None, it is sent when a user is free, or when
    the turns that it waits for have ended."""
    think_s: float = 0.0
    """The pause of a user or a tool after the earlier turns have ended. It applies only if `at_s` is None."""
    answer: str | list[Message] | None = None
    """A recorded answer, which later turns carry in place of the live one. An empty list adds nothing."""
    sampling: dict[str, Any] | None = None
    """The row's own values, under the `sampling` group's key names. They override the run's."""
    whole: bool = False
    """`prompt` is the complete request, so no history is put before it."""
    after: tuple[int, ...] | None = None
    """The earlier turns that this turn waits for. None means the turn before it, and () means that it starts when
    the conversation does. It takes its history from the first turn named."""
    endpoint: Endpoint = ""
    """A plan always has it. A file or a user's code may leave it to the workload."""
    stream: bool | None = None
    """Whether the reply is streamed. Like `endpoint`, it is settled when the plan is built."""
    inputs: tuple[str, ...] | Synthetic | None = None
    """The texts to embed or the documents to rank. Without them, `prompt` is the one text to embed."""
    images: Images | None = None
    cancel_after_s: float | None = None
    """The user gives up this long after the request was sent."""
    cancel_after_tokens: int | None = None
    """The user gives up after this many output tokens. With both limits, the first one reached counts."""
    recorded: Recorded | None = None
    reference: str | None = None
    """The answer that a scorer expects."""
    verbatim: bool = False
    """The turn is a request's body, so the run adds only the sampling keys that the user set."""

    @property
    def has_history(self) -> bool:
        return self.prompt.follows if isinstance(self.prompt, Synthetic) else not self.whole


class Conversation(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A user's chat, or an agent's whole task."""

    id: str
    turns: tuple[Turn, ...]
    category: str | None = None
    adapter: str | None = None
    tenant: str | None = None
    model: str | None = None
    """The model that a log names. It is used as the adapter if the engine has one of that name."""

    def request_id(self, turn: int) -> str:
        return f"{self.id}/{turn}"

    @property
    def is_sequential(self) -> bool:
        """Whether each turn waits for just the one before it."""
        return all(turn.after is None for turn in self.turns)

    def waits_for(self, turn: int) -> tuple[int, ...]:
        after = self.turns[turn].after
        return after if after is not None else (turn - 1,) if turn else ()

    def history(self, turn: int) -> list[int]:
        """The earlier turns whose prompts and answers come before this turn's prompt, oldest first."""
        earlier = []
        while self.turns[turn].has_history and (before := self.waits_for(turn)):
            turn = before[0]
            earlier.append(turn)
        return earlier[::-1]

    def live_answers(self, turn: int) -> list[int]:
        """The earlier turns whose live answers this turn carries. It can't be sent if one of them failed."""
        return [each for each in self.history(turn) if self.turns[each].answer is None]


class Stage(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One step, ramp or spike of a load that changes. Rates are already drawn into the turns' times."""

    name: str
    start_s: float
    end_s: float
    rate: float | None = None
    to_rate: float | None = None
    concurrency: int | None = None
    to_concurrency: int | None = None

    def user_steps(self) -> list[tuple[float, int]]:
        """Each moment at which the number of users changes. A ramp gives each number an equal time."""
        if self.concurrency is None:
            return []
        last = self.concurrency if self.to_concurrency is None else self.to_concurrency
        direction = 1 if last >= self.concurrency else -1
        counts = range(self.concurrency, last + direction, direction)
        each_s = (self.end_s - self.start_s) / len(counts)
        return [(self.start_s + step * each_s, users) for step, users in enumerate(counts)]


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
    """A message for each check's name. These are facts that a reader of the results must not miss."""
    ideal_prefix_reuse: float | None = None
    """The share of input tokens, 0 to 1, that an unbounded prefix cache would serve."""
    repeats_after: int | None = None
    """How many conversations there are, if their prompts then repeat unchanged to fill the run."""

    def noting(self, *notes: str, **warnings: str) -> "Source":
        return replace(self, notes=(*self.notes, *notes), warnings=self.warnings | warnings)


class Lane(Struct, frozen=True):
    """Conversations that share one load: a tenant of a mix, or the whole of any other workload."""

    conversations: tuple[Conversation, ...]
    """In order of sending. Either every first turn has a time (an open loop) or none has (a closed loop)."""
    source: Source
    seed: int = 0
    """Seeds synthetic prompts and images."""
    concurrency: int | None = None
    """A closed loop's users (with stages, the most at any time), or an open loop's cap on requests."""
    duration_s: float | None = None
    """A closed loop starts no conversation after this."""
    stages: tuple[Stage, ...] = ()
    """The stages follow one another from 0."""
    corpus: str | None = None
    """Real text that synthetic prompts are cut from, in place of random tokens."""
    tenant: str | None = None
    lap_s: float | None = None
    """How long one lap lasts, if the arrivals don't show it. A share of a window's sessions may span only a part."""

    def turns(self) -> Iterator[Turn]:
        return (turn for conversation in self.conversations for turn in conversation.turns)

    @property
    def num_requests(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

    @property
    def is_open_loop(self) -> bool:
        return bool(self.conversations) and self.conversations[0].turns[0].at_s is not None

    @property
    def is_synthetic(self) -> bool:
        return any(Synthetic in (type(turn.prompt), type(turn.inputs)) for turn in self.turns())

    @property
    def endpoints(self) -> list[Endpoint]:
        """The endpoints that the turns use, in order of first use."""
        return list(dict.fromkeys(turn.endpoint for turn in self.turns()))

    def user_steps(self) -> list[tuple[float, int]]:
        """Each moment at which a closed loop's number of users changes, with the new number. The first is at 0."""
        steps = [step for stage in self.stages for step in stage.user_steps()]
        return steps or [(0.0, self.concurrency or len(self.conversations))]

    def noting(self, *notes: str, **warnings: str) -> "Lane":
        return replace(self, source=self.source.noting(*notes, **warnings))

    def map_conversations(self, change: Callable[[Conversation], Conversation]) -> "Lane":
        return replace(self, conversations=tuple(map(change, self.conversations)))

    def map_turns(self, change: Callable[[Turn], Turn]) -> "Lane":
        return self.map_conversations(lambda each: replace(each, turns=tuple(map(change, each.turns))))


class Plan(Struct, frozen=True, dict=True):
    lanes: tuple[Lane, ...]
    """They are sent side by side. A plan that is not a mix has one."""
    mix: Source | None = None
    """What is said of a mix as a whole."""
    seed: int = 0
    """Seeds the warm-up."""

    @classmethod
    def of(cls, lane: Lane) -> "Plan":
        return cls((lane,), seed=lane.seed)

    @cached_property
    def source(self) -> Source:
        """A mix passes on its tenants' notes and warnings under their names."""
        if self.mix is None:
            return self.lanes[0].source
        notes, warnings = dict.fromkeys(self.mix.notes), dict(self.mix.warnings)
        for lane in self.lanes:
            notes |= dict.fromkeys(f"Tenant {lane.tenant}: {note}" for note in lane.source.notes)
            for check, message in lane.source.warnings.items():
                if (line := f"Tenant {lane.tenant}: {message}") not in warnings.get(check, ""):
                    warnings[check] = f"{warnings.get(check, '')} {line}".lstrip()
        return replace(self.mix, notes=tuple(notes), warnings=warnings)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that label requests. Where lanes differ, a stage ends when any lane's does."""
        schedules = [lane.stages for lane in self.lanes if lane.stages]
        if len(set(schedules)) <= 1:
            return schedules[0] if schedules else ()
        ends_s = sorted({stage.end_s for stages in schedules for stage in stages})
        names = [str(number) for number in range(1, len(ends_s) + 1)]
        if len(schedules[0]) == len(ends_s):
            names = [stage.name for stage in schedules[0]]
        return tuple(map(Stage, names, [0.0, *ends_s], ends_s))

    @cached_property
    def conversations(self) -> tuple[Conversation, ...]:
        return tuple(chain.from_iterable(lane.conversations for lane in self.lanes))

    def turns(self) -> Iterator[Turn]:
        return chain.from_iterable(lane.turns() for lane in self.lanes)

    @property
    def num_requests(self) -> int:
        return sum(lane.num_requests for lane in self.lanes)

    @property
    def is_open_loop(self) -> bool:
        return all(lane.is_open_loop for lane in self.lanes)

    @property
    def ends_by_time(self) -> bool:
        """Whether a closed loop's duration may leave conversations unsent."""
        return any(lane.duration_s is not None and not lane.is_open_loop for lane in self.lanes)

    @property
    def endpoints(self) -> list[Endpoint]:
        return list(dict.fromkeys(turn.endpoint for turn in self.turns()))

    def map_lanes(self, change: Callable[[Lane], Lane]) -> "Plan":
        return replace(self, lanes=tuple(map(change, self.lanes)))

    def stage_at(self, at_s: float) -> int | None:
        """The index of the stage that holds this moment. None after the last stage, or with no stages."""
        index = bisect_right(self.stages, at_s, key=lambda stage: stage.end_s)
        return index if index < len(self.stages) else None

    def digest(self) -> str:
        """A hash of the prompts and lengths. It leaves out arrivals and adapters, so a sweep's runs share one hash."""
        digest = hashlib.sha256()
        encode = msgspec.json.Encoder(order="sorted").encode
        for lane in self.lanes:
            digest.update(str(lane.seed).encode() if lane.is_synthetic else b"")
            digest.update((lane.corpus or "").encode())
            for conversation in lane.conversations:
                digest.update(encode([_content(turn) for turn in conversation.turns]))
        return digest.hexdigest()


def _content(turn: Turn) -> tuple[Any, ...]:
    """The rarer fields count only where they are set, so that saved runs of plain plans keep their hash."""
    rarer = (turn.whole or None, turn.after, turn.inputs, turn.images)
    return (turn.prompt, turn.max_tokens, turn.answer, *(() if rarer == (None,) * 4 else rarer))
