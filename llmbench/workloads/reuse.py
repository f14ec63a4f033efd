"""The share of an agent's or a mix's input tokens that an unbounded prefix cache would serve."""

import json
from collections.abc import Hashable, Iterator
from functools import cache

from msgspec.structs import replace

from llmbench.core.plan import Conversation, Lane, Message, Plan, Source, Synthetic, Turn
from llmbench.workloads.context import input_tokens
from llmbench.workloads.prefixes import planned_reuse
from llmbench.workloads.prompts import as_messages, images_of
from llmbench.workloads.synthesis import ROUGH_TOKEN
from llmbench.workloads.tokenizer import Tokenizer, message_text

BLOCK_TOKENS = 16
USUAL_TOKENS_PER_MESSAGE = 5  # what a chat template adds, where there is no template to ask

Unit = tuple[Hashable, int]
"""A run of tokens that is cached whole or not at all, as its content and its number of tokens."""


def with_ideal_reuse(plan: Plan, tokenizer: Tokenizer | None) -> Plan:
    """Sets the ideal prefix reuse of agents and mixes. Any other plan keeps the figure that its reader gave."""
    shares_prefixes = plan.mix and any(lane.source.ideal_prefix_reuse for lane in plan.lanes)
    if not shares_prefixes and not any(map(_is_agent_step, plan.turns())):
        return plan
    counts = [counted for lane in plan.lanes if (counted := _count(lane, tokenizer))]
    if len(counts) < len(plan.lanes):
        return plan
    lanes = (
        replace(lane, source=_with_share(lane.source, *counted))
        for lane, counted in zip(plan.lanes, counts, strict=True)
    )
    mix = plan.mix and _with_share(plan.mix, *map(sum, zip(*counts, strict=True)))
    return replace(plan, lanes=tuple(lanes), mix=mix)


def _count(lane: Lane, tokenizer: Tokenizer | None) -> tuple[float, int] | None:
    """The input tokens that would be cached, and all input tokens. None if they can't be counted."""
    if any(images_of(turn) or turn.inputs for turn in lane.turns()):
        return None
    if not lane.is_synthetic:
        return _IdealCache(tokenizer).serve(lane)
    if not all(isinstance(turn.prompt, Synthetic) for turn in lane.turns()):
        return None
    requests = ((each, index) for each in lane.conversations for index in range(len(each.turns)))
    total = sum(input_tokens(*request, None) for request in requests)
    return (planned_reuse(lane.conversations) or 0) * total, total


def _is_agent_step(turn: Turn) -> bool:
    if isinstance(turn.prompt, Synthetic):
        return turn.prompt.follows
    has_result = isinstance(turn.prompt, list) and any(
        each["role"] in ("tool", "function") for each in turn.prompt
    )
    return has_result or turn.after is not None


def _with_share(source: Source, reused: float, total: float) -> Source:
    return replace(source, ideal_prefix_reuse=reused / total)


class _IdealCache:
    """Simulates an unbounded cache for text. It keeps a hash of each prefix of every prompt and live answer."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._prefixes: set[int] = set()
        self._blocks = cache(self._split)
        self._per_message, self._preamble = USUAL_TOKENS_PER_MESSAGE, 0
        if tokenizer is not None:
            question = as_messages("a")
            one = tokenizer.count_prompt(question)
            three = tokenizer.count_prompt([*question, *as_messages("a", "assistant"), *question])
            self._per_message = (three - one) // 2 - 1
            self._preamble = one - 1 - self._per_message

    def serve(self, lane: Lane) -> tuple[int, int]:
        reused = total = 0
        for conversation in lane.conversations:
            ends: list[tuple[int, int]] = []  # each prompt's hash and length
            for index, turn in enumerate(conversation.turns):
                prefix, tokens = hash(conversation.adapter), 0
                units = list(self._units(turn.prompt))
                if turn.has_history and (before := conversation.waits_for(index)):
                    prefix, tokens = ends[before[0]]
                    reused += tokens
                    units[:0] = self._answer(conversation, before[0], prefix)
                else:
                    units[:0] = self._opening(turn)
                for content, size in units:
                    prefix, tokens = hash((prefix, content)), tokens + size
                    reused += size * (prefix in self._prefixes)
                    self._prefixes.add(prefix)
                ends.append((prefix, tokens))
                total += tokens
        return reused, total

    def _answer(self, conversation: Conversation, index: int, prefix: int) -> list[Unit]:
        """A live answer was cached as it was generated. A recorded one is new to the server."""
        turn = conversation.turns[index]
        if turn.answer is not None:
            return list(self._units(as_messages(turn.answer, "assistant")))
        content = (conversation.id, index)
        self._prefixes.add(hash((prefix, content)))
        return [(content, turn.max_tokens)]

    def _opening(self, turn: Turn) -> list[Unit]:
        """The template's own first tokens, which include a default system prompt if there is none, and tools."""
        own = turn.sampling or {}
        tools = own.get("tools") or own.get("extra_body", {}).get("tools")
        has_system = isinstance(turn.prompt, list) and turn.prompt[0]["role"] == "system"
        return [
            ("start", 0 if has_system else self._preamble),
            *(self._blocks(json.dumps(tools)) if tools else ()),
        ]

    def _units(self, prompt: str | list[Message] | Synthetic) -> Iterator[Unit]:
        for message in () if isinstance(prompt, Synthetic) else as_messages(prompt):
            yield message["role"], self._per_message
            yield from self._blocks(message_text(message))
            for call in message.get("tool_calls") or ():
                yield from self._blocks(json.dumps(call.get("function", call)))

    def _split(self, text: str) -> list[Unit]:
        tokens = self._tokenizer.encode(text) if self._tokenizer else ROUGH_TOKEN.findall(text)
        blocks = (tuple(tokens[at : at + BLOCK_TOKENS]) for at in range(0, len(tokens), BLOCK_TOKENS))
        return [(hash(block), len(block)) for block in blocks]
