"""Copies of conversations that look the same to a model and different to a cache."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from llmbench.core.plan import Conversation, Lane, Message, Plan, Synthetic, Turn

MARKS = 10**6
MARK = re.compile(r"\d{6} ", re.ASCII)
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


def redrawn(plan: Plan, salt: int) -> Plan:
    """The plan with other synthetic prompts and images, at the same sizes. Prefixes that they share stay shared."""
    return plan.map_lanes(lambda lane: replace(lane, seed=salt_of(lane.seed, salt)))


def marked(plan: Plan, number: int, *, replaces: bool = False) -> Plan:
    """The plan with six digits before each text. With `replaces`, digits that stand there already are changed."""

    def mark(text: str) -> str:
        if replaces and MARK.match(text):
            return f"{(int(text[:6]) + number) % MARKS:06d}{text[6:]}"
        return f"{number % MARKS:06d} {text}"

    return plan.map_lanes(lambda lane: lane.map_conversations(lambda each: _with_marks(each, mark, False)))


def with_distinct_repeats(plan: Plan) -> Plan:
    """Where prompts repeat only to fill the run, each repeat starts differently. The first stays as it is."""

    def vary(lane: Lane) -> Lane:
        laps: Counter[bytes] = Counter()

        def on_next_lap(conversation: Conversation) -> Conversation:
            first = conversation.turns[0]
            texts = first.inputs if isinstance(first.inputs, tuple) else [first.inputs or first.prompt]
            keys = [hashlib.sha256(msgspec.msgpack.encode(each)).digest() for each in texts]
            lap = max(laps[key] for key in keys)
            for key in keys:
                laps[key] = lap + 1
            return on_lap(conversation, lap)

        return lane.map_conversations(on_next_lap) if repeats_to_fill(lane) else lane

    return plan.map_lanes(vary)


def repeats_to_fill(lane: Lane) -> bool:
    return lane.source.repeats_after is not None or "repeated_prompts" in lane.source.warnings


def on_lap(conversation: Conversation, lap: int) -> Conversation:
    """For a block that outlasts its plan. A later lap shares only system prompts and synthetic prefixes."""
    if not lap:
        return conversation
    turns = zip(conversation.turns, varied(conversation, lap_salt(lap), keep_system=True).turns, strict=True)
    return replace(conversation, turns=tuple(_with_prefix_of(*pair) for pair in turns))


def varied(conversation: Conversation, salt: int, *, keep_system: bool = False) -> Conversation:
    """Synthetic prompts and images are drawn anew at the same sizes. Text gains six digits at its start.

    With `keep_system`, the digits go after the system prompt, which a server in production has cached too.
    """

    def redraw(turn: Turn) -> Turn:
        prompt, inputs = (
            _redrawn(each, salt, keep_system) if isinstance(each, Synthetic) else each
            for each in (turn.prompt, turn.inputs)
        )
        images = turn.images and replace(turn.images, stream=turn.images.stream ^ salt)
        return replace(turn, prompt=prompt, inputs=inputs, images=images)

    conversation = replace(conversation, turns=tuple(map(redraw, conversation.turns)))
    return _with_marks(conversation, lambda text: f"{salt % MARKS:06d} {text}", keep_system)


def _with_marks(conversation: Conversation, mark: Callable[[str], str], keep_system: bool) -> Conversation:
    def marked_turn(index: int, turn: Turn) -> Turn:
        prompt, inputs = turn.prompt, turn.inputs
        opens = not (turn.has_history and conversation.waits_for(index))
        if prompt and opens and not isinstance(prompt, Synthetic):
            prompt = mark(prompt) if isinstance(prompt, str) else _marked(prompt, mark, keep_system)
        if isinstance(inputs, tuple):
            inputs = tuple(map(mark, inputs))
        return (
            turn
            if prompt is turn.prompt and inputs is turn.inputs
            else replace(turn, prompt=prompt, inputs=inputs)
        )

    return replace(conversation, turns=tuple(marked_turn(*each) for each in enumerate(conversation.turns)))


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


def _redrawn(recipe: Synthetic, salt: int, keep_system: bool) -> Synthetic:
    blocks = (
        recipe.blocks if keep_system and recipe.system else tuple(block ^ salt for block in recipe.blocks)
    )
    return replace(recipe, stream=recipe.stream ^ salt, blocks=blocks)


def _marked(messages: list[Message], mark: Callable[[str], str], keep_system: bool) -> list[Message]:
    places = (
        at for at, each in enumerate(messages) if not (keep_system and each["role"] in INSTRUCTION_ROLES)
    )
    at = next(places, 0)
    content = messages[at].get("content") or ""
    content = [{"type": "text", "text": mark("")}, *content] if isinstance(content, list) else mark(content)
    return [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]
