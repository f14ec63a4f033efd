"""Shared prefixes, as the ids of each prompt's leading blocks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, count

import numpy as np
from numpy.typing import NDArray

from llmbench.core.plan import Conversation, Synthetic
from llmbench.workloads.arrivals import Integers

MAX_BLOCK_ROUNDING = 0.05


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
