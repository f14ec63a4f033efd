"""Joins logged requests into conversations, and works out which request waited for which."""

import heapq
import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from llmbench.config.workload import (
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    DatasetConfig,
    RecordingConfig,
    TraceConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Synthetic, Turn
from llmbench.workloads.prefixes import scale_recipe_blocks
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.transcripts import brings_tool_result

MAX_JOINED = 64
"""A request waits for at most this many others. If more came before it, it waits for the last ones to end."""


@dataclass
class LoggedRequest:
    id: str
    turn: Turn
    """The turn holds the whole prompt and the request's time."""
    model: str | None = None
    category: str | None = None
    adapter: str | None = None
    session: str | None = None
    """The session id in a gateway's log. Within a session, the times show which request waited for which."""
    continues: str | None = None
    """From a recording: the id of the request whose messages this one extends."""
    added_tokens: int | None = None
    """The tokens that it adds to that request's prompt and answer. Set only if it carries both and has no text."""
    after_tool: bool = False
    """Whether the request brings a tool's result."""

    @property
    def start_s(self) -> float:
        return self.turn.at_s or 0.0

    @property
    def end_s(self) -> float:
        e2el_ms = self.turn.recorded.e2el_ms if self.turn.recorded else None
        return math.inf if e2el_ms is None else self.start_s + e2el_ms / 1e3


def in_window(requests: Sequence[LoggedRequest], workload: RecordingConfig) -> list[LoggedRequest]:
    """The requests in the window, in order of time. The window cuts sessions, which can last far longer than it."""
    ordered = sorted(requests, key=lambda request: request.start_s)
    origin_s = ordered[0].start_s
    for request in ordered:
        request.turn = replace(request.turn, at_s=round(request.start_s - origin_s, 9))
    end_s = workload.start_s + ((workload.keep_times and workload.duration_s) or math.inf)
    # If the window is empty, scheduling says so, with the file's span.
    return [each for each in ordered if workload.start_s <= each.start_s < end_s] or ordered


def join_requests(requests: Sequence[LoggedRequest], tool_delay_s: float | None = None) -> list[Conversation]:
    """`requests` are in order of time. A conversation has one model, so a session with two models is two."""
    groups: dict[Hashable, list[LoggedRequest]] = {}
    group_of: dict[str | None, Hashable] = {}
    for each in requests:
        own = (each.session, each.model, each.adapter, each.category)
        key = own if each.session and each.end_s < math.inf else group_of.get(each.continues, each.id)
        group_of[each.id] = key
        groups.setdefault(key, []).append(each)
    return [_conversation(group, tool_delay_s) for group in groups.values()]


def _conversation(group: list[LoggedRequest], tool_delay_s: float | None) -> Conversation:
    first = group[0]
    waits = _ended_before(group) if first.session else _continued(group)
    turns = []
    for index, (request, after) in enumerate(zip(group, waits, strict=True)):
        free_s = max((group[each].end_s for each in after), default=first.start_s)
        turn = replace(
            request.turn,
            think_s=round(max(request.start_s - free_s, 0.0), 6),
            after=None if not index or after == (index - 1,) else after,
        )
        if after and request.after_tool:  # an agent goes on when its tools end, and not by the clock
            turn = replace(turn, at_s=None, think_s=turn.think_s if tool_delay_s is None else tool_delay_s)
        if after and request.added_tokens and isinstance(turn.prompt, Synthetic):
            turn = replace(turn, prompt=Synthetic(request.added_tokens, turn.prompt.stream, follows=True))
        turns.append(turn)
    return Conversation(first.id, tuple(turns), first.category, first.adapter, model=first.model)


def _continued(group: list[LoggedRequest]) -> list[tuple[int, ...]]:
    index_of: dict[str | None, int] = {each.id: index for index, each in enumerate(group)}
    return [(), *((index_of[each.continues],) for each in group[1:])]


def _ended_before(group: list[LoggedRequest]) -> list[tuple[int, ...]]:
    """The earlier requests that each one waits for. Requests that overlapped in the log run in parallel again."""
    running: list[tuple[float, int]] = []
    unjoined: deque[int] = deque(maxlen=MAX_JOINED)
    waits: list[tuple[int, ...]] = []
    for index, request in enumerate(group):
        while running and running[0][0] <= request.start_s:
            ended = heapq.heappop(running)[1]
            while unjoined and group[unjoined[0]].end_s <= group[ended].start_s:
                unjoined.popleft()  # `ended` has already waited for it
            unjoined.append(ended)
        waits.append(tuple(reversed(unjoined)))
        heapq.heappush(running, (request.end_s, index))
    return waits


def shuffled(conversations: Sequence[Conversation], seed: int) -> list[Conversation]:
    """The conversations in a seeded order, without their times."""
    order = random_stream(seed, "subset").permutation(len(conversations))
    chosen = (conversations[at] for at in order)
    return [replace(each, turns=(replace(each.turns[0], at_s=None), *each.turns[1:])) for each in chosen]


def require_tool_results(conversations: Sequence[Conversation], workload: DatasetConfig) -> None:
    has_results = (brings_tool_result(turn.prompt) for each in conversations for turn in each.turns[1:])
    if workload.tool_delay_s is not None and not any(has_results):
        raise UserError(
            "workload.tool_delay_s is the pause between a call of a tool and the request with its result, "
            f"and {workload.path} has no such pair. For the pause between turns, set workload.think_s"
        )


def resized(conversations: Sequence[Conversation], workload: TraceConfig) -> Sequence[Conversation]:
    """Applies `workload.length_scale`, `input_len` and `output_len`."""
    if (workload.length_scale, workload.input_len, workload.output_len) == (1, None, None):
        return conversations

    def scaled(length: int, limit: int) -> int:
        return min(max(round(length * workload.length_scale), 1), limit)

    def recipe(whole: Synthetic) -> Synthetic:
        length = workload.input_len or scaled(whole.length, MAX_INPUT_TOKENS)
        follows = whole.follows and not workload.input_len  # every prompt is then that long, history included
        blocks, block_size = scale_recipe_blocks(whole, workload.length_scale)
        block_size = min(block_size, MAX_INPUT_TOKENS)
        return replace(whole, length=length, blocks=blocks, block_size=block_size, follows=follows)

    def resize(turn: Turn) -> Turn:
        if isinstance(turn.inputs, Synthetic):
            turn = replace(turn, inputs=recipe(turn.inputs))
        elif isinstance(turn.prompt, Synthetic):
            turn = replace(turn, prompt=recipe(turn.prompt))
        elif workload.input_len or workload.length_scale != 1:
            raise UserError("workload.length_scale and workload.input_len can't resize a saved plan's text")
        max_tokens = turn.max_tokens and (workload.output_len or scaled(turn.max_tokens, MAX_OUTPUT_TOKENS))
        cancel_after = turn.cancel_after_tokens and scaled(turn.cancel_after_tokens, MAX_OUTPUT_TOKENS)
        # The recorded latencies are dropped, because they belong to other lengths.
        return replace(turn, max_tokens=max_tokens, cancel_after_tokens=cancel_after, recorded=None)

    return [replace(each, turns=tuple(map(resize, each.turns))) for each in conversations]
