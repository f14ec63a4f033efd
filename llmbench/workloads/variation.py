"""Copies of conversations that look the same to a model and different to a cache."""

import hashlib

from msgspec.structs import replace

from llmbench.core.plan import Conversation, Message, Plan, Synthetic, Turn

MARKS = 10**6
MARK_TOKENS = 8  # the most that the digits before a text can add
INSTRUCTION_ROLES = ("system", "developer")


def salt_of(*parts: object) -> int:
    """A 63-bit hash of the parts, which is the same in every process."""
    return int.from_bytes(hashlib.shake_128(repr(parts).encode()).digest(8)) >> 1


def lap_salt(lap: int) -> int:
    """A salt that ends in the lap's number, so that no two laps put the same digits before a text."""
    return salt_of("lap", lap) // (2 * MARKS) * MARKS + lap % MARKS


def fresh(plan: Plan, salt: object, *, keep_system: bool = False) -> Plan:
    """The plan with prompts that are unique to this salt. Prefixes that its prompts share stay shared."""
    number = salt_of(salt)
    return plan.map_lanes(
        lambda lane: lane.map_conversations(lambda each: varied(each, number, keep_system=keep_system))
    )


def varied(conversation: Conversation, salt: int, *, keep_system: bool = False) -> Conversation:
    """Synthetic prompts and images are drawn anew at the same sizes. Text gains six digits at its start.

    With `keep_system`, the digits go after the system prompt, which a server in production has cached too.
    """
    mark = f"{salt % MARKS:06d} "

    def vary(index: int, turn: Turn) -> Turn:
        prompt, inputs = turn.prompt, turn.inputs
        if isinstance(prompt, Synthetic):
            prompt = _redrawn(prompt, salt, keep_system)
        elif prompt and not (turn.has_history and conversation.waits_for(index)):
            prompt = mark + prompt if isinstance(prompt, str) else _marked(prompt, mark, keep_system)
        if isinstance(inputs, Synthetic):
            inputs = _redrawn(inputs, salt, keep_system)
        elif inputs:
            inputs = tuple(mark + text for text in inputs)
        images = turn.images and replace(turn.images, stream=turn.images.stream ^ salt)
        return replace(turn, prompt=prompt, inputs=inputs, images=images)

    return replace(conversation, turns=tuple(vary(*each) for each in enumerate(conversation.turns)))


def _redrawn(recipe: Synthetic, salt: int, keep_system: bool) -> Synthetic:
    blocks = (
        recipe.blocks if keep_system and recipe.system else tuple(block ^ salt for block in recipe.blocks)
    )
    return replace(recipe, stream=recipe.stream ^ salt, blocks=blocks)


def _marked(messages: list[Message], mark: str, keep_system: bool) -> list[Message]:
    places = (
        at for at, each in enumerate(messages) if not (keep_system and each["role"] in INSTRUCTION_ROLES)
    )
    at = next(places, 0)
    content = messages[at].get("content") or ""
    content = [{"type": "text", "text": mark}, *content] if isinstance(content, list) else mark + content
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]
