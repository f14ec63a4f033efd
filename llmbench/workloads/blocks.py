"""Keeps the blocks of a paired comparison from finding their prompts in a server's cache."""

import secrets
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from llmbench.core.plan import Conversation, Synthetic, Turn
from llmbench.workloads.variation import salt_of, varied

MARKS = 10**6  # text is marked with a salt's last six digits

# The numbers start at random, since an earlier command had blocks too.
_block_numbers = count(secrets.randbelow(MARKS))


def block_variation(*, is_salted: bool) -> Callable[[Conversation, int], Conversation]:
    """Returns a function that gives a conversation as this block sends it on a given lap of the plan.

    A salted block shares no prefix with any other block, which is needed when a server's cache can't be cleared. A
    later lap shares only what the plan shares on purpose: system prompts and synthetic prefixes.
    """
    block = next(_block_numbers)

    def vary(conversation: Conversation, lap: int) -> Conversation:
        if lap:
            turns = zip(
                conversation.turns,
                varied(conversation, _salt("lap", lap), keep_system=True).turns,
                strict=True,
            )
            conversation = replace(conversation, turns=tuple(_with_prefix_of(*pair) for pair in turns))
        return varied(conversation, _salt("block", block)) if is_salted else conversation

    return vary


def _salt(kind: str, number: int) -> int:
    """A random number whose last six digits count up, so that no two blocks put the same digits before a text."""
    return salt_of(kind, number) // MARKS // 2 * MARKS + number % MARKS


def _with_prefix_of(first: Turn, again: Turn) -> Turn:
    """Restores the shared prefix. A trace's prompt consists of blocks alone, so restoring them would repeat it."""
    old, new = first.prompt, again.prompt
    if (
        isinstance(old, Synthetic)
        and isinstance(new, Synthetic)
        and len(old.blocks) * old.block_size < old.length
    ):
        return replace(again, prompt=replace(new, blocks=old.blocks))
    return again
