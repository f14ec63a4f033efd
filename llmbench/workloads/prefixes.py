"""Shared prefixes, as the ids of leading blocks, and the share of input that an unbounded cache would serve."""

import json
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain, count

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from llmbench.core.plan import Conversation, Lane, Message, Plan, Source, Synthetic, Turn
from llmbench.sources.cells import Integers
from llmbench.sources.messages import message_text
from llmbench.workloads.prompts import as_messages, images_of, input_tokens
from llmbench.workloads.synthesis import ROUGH_TOKEN
from llmbench.workloads.tokenizer import Tokenizer

MAX_BLOCK_ROUNDING = 0.05
BLOCK_TOKENS = 16
USUAL_TOKENS_PER_MESSAGE = 5  # what a chat template adds, where there is no template to ask

Unit = tuple[Hashable, int]
"""A run of tokens that is cached whole or not at all, as its content and its number of tokens."""


@dataclass
class Blocks:
    """Row i has `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Integers
    offsets: Integers

    @classmethod
    def from_counts(cls, ids: Integers, counts: Integers | Sequence[int]) -> "Blocks":
        return cls(ids, np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]))

    @property
    def counts(self) -> Integers:
        return np.diff(self.offsets)

    def spread(self, per_row: Integers) -> Integers:
        return np.repeat(per_row, self.counts)

    def positions(self) -> Integers:
        """The position of each block within its row."""
        return np.arange(len(self.ids)) - self.spread(self.offsets[:-1])

    def take(self, rows: Integers) -> "Blocks":
        counts = self.counts[rows]
        taken = Blocks.from_counts(np.empty(counts.sum(), np.int64), counts)
        taken.ids = self.ids[taken.spread(self.offsets[rows]) + taken.positions()]
        return taken

    def prefix_keys(self) -> NDArray[np.uint64]:
        """For each block, a 64-bit hash of its row up to and including it."""
        sums = np.cumsum(_mix(_mix(self.ids.astype(np.uint64)) + self.positions().astype(np.uint64)))
        before = np.concatenate([np.zeros(1, np.uint64), sums])[self.offsets[:-1]]
        return np.asarray(sums - np.repeat(before, self.counts))

    def families(self) -> Integers:
        """For each row, the first row of its session: of the few rows that share more than a common system prompt."""
        count = len(self.counts)
        _, firsts, key_of, sizes = np.unique(
            self.prefix_keys(), return_index=True, return_inverse=True, return_counts=True
        )
        owners, family = self.spread(np.arange(count)), np.arange(count)
        rare = np.flatnonzero(sizes[key_of] <= math.sqrt(count))
        rows, earliest = np.unique(owners[rare], return_index=True)
        family[rows] = owners[firsts[key_of[rare[earliest]]]]
        return family


def recipe_blocks(conversations: Sequence[Conversation]) -> Blocks:
    """The blocks that each conversation starts with."""
    lists = [getattr(each.turns[0].prompt, "blocks", ()) for each in conversations]
    return Blocks.from_counts(np.fromiter(chain.from_iterable(lists), np.int64), [*map(len, lists)])


def scale_blocks(blocks: Blocks, block_size: int, scale: float) -> tuple[Blocks, int]:
    """Scales the blocks with the prompts. Neighbouring blocks merge if rounding their size would distort the reuse."""
    sizes = ((merged, merged * block_size * scale) for merged in count(1))
    merged, size = next(each for each in sizes if abs(round(each[1]) / each[1] - 1) <= MAX_BLOCK_ROUNDING)
    if merged > 1:
        ends = blocks.positions() + 1
        closes_group = (ends % merged == 0) | (ends == blocks.spread(blocks.counts))
        ids = np.unique(blocks.prefix_keys()[closes_group], return_inverse=True)[1]
        blocks = Blocks.from_counts(ids, -(-blocks.counts // merged))
    return blocks, round(size)


def scale_recipe_blocks(recipe: Synthetic, scale: float) -> tuple[tuple[int, ...], int]:
    """As `scale_blocks`, for one recipe: its new blocks and their size.

    At a scale of 0.02, a block of 16 tokens is a third of a token, so each new block stands for about three.
    """
    exact = recipe.block_size * scale
    size = max(round(exact), 1)
    if not recipe.blocks or abs(size / exact - 1) <= MAX_BLOCK_ROUNDING:
        return recipe.blocks, recipe.block_size and size
    keys = list(accumulate(recipe.blocks, lambda key, block: hash((key, block))))
    ends = (
        min(math.ceil(size / exact * (at + 1)), len(keys)) for at in range(round(len(keys) * exact / size))
    )
    return tuple(hash((at, keys[end - 1])) % 2**63 for at, end in enumerate(ends)), size


def ideal_reuse(lengths: Integers, blocks: Blocks, block_size: int | Integers) -> float:
    """The share of input tokens that an earlier prompt already began with."""
    sizes = blocks.spread(np.broadcast_to(block_size, lengths.shape))
    tokens = np.clip(blocks.spread(lengths) - blocks.positions() * sizes, 0, sizes)
    keys = blocks.prefix_keys()
    order = np.argsort(keys, kind="stable")
    keys, tokens = keys[order], tokens[order]
    # A block may be a short tail first and whole later. Lifting each key's run above the last makes
    # one running maximum give the longest earlier copy of every block.
    floors = np.cumsum(keys[1:] != keys[:-1]) * (int(tokens.max(initial=0)) + 1)
    longest = np.maximum.accumulate(np.concatenate([tokens[:1], tokens[1:] + floors]))[:-1] - floors
    return float(np.clip(longest, 0, tokens[1:]).sum() / lengths.sum())


def planned_reuse(conversations: Iterable[Conversation]) -> float | None:
    """The ideal prefix reuse of synthetic prompts, or None if no prompt has blocks or follows another.

    A live answer counts as reused, because the server cached it while generating it.
    """
    recipes: list[Synthetic] = []
    carried = added = 0
    for each in conversations:
        ends: dict[int, int] = {}  # the tokens of each turn's whole prompt and answer
        for index, turn in enumerate(each.turns):
            if not isinstance(recipe := turn.prompt, Synthetic):
                continue
            before = 0
            if recipe.follows:
                before = sum(ends.get(earlier, 0) for earlier in each.waits_for(index)[:1])
                carried, added = carried + before, added + recipe.length
            else:
                recipes.append(recipe)
            ends[index] = before + recipe.length + turn.max_tokens
    if not recipes or not (carried or any(recipe.blocks for recipe in recipes)):
        return None
    ids = np.fromiter(chain.from_iterable(recipe.blocks for recipe in recipes), np.int64)
    lengths, sizes, counts = np.array(
        [(each.length, each.block_size, len(each.blocks)) for each in recipes]
    ).T
    share = ideal_reuse(lengths, Blocks.from_counts(ids, counts), sizes) if len(ids) else 0.0
    return float((share * lengths.sum() + carried) / (lengths.sum() + carried + added)) if added else share


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 step."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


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
