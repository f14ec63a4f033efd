"""Copies of conversations that look the same to a model and different to a cache."""

import hashlib

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, MAX_SPAN_S
from llmbench.core.errors import UserError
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
    return replace(
        plan,
        conversations=tuple(varied(each, number, keep_system=keep_system) for each in plan.conversations),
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


def lap_length_s(plan: Plan) -> float:
    """The time from one lap's first arrival to the next lap's: the span of the arrivals, plus one mean gap."""
    starts_s = [at_s for each in plan.conversations if (at_s := each.turns[0].at_s) is not None]
    if not starts_s or min(starts_s) == max(starts_s):
        raise UserError("Replaying rows in laps needs rows that have at least two different times")
    return (max(starts_s) - min(starts_s)) * len(starts_s) / (len(starts_s) - 1)


def in_laps(plan: Plan, laps: int) -> Plan:
    """Replays an open loop several times in a row. Each lap gets new prompts, or it would only hit the cache."""
    length_s = lap_length_s(plan)
    if plan.stages or not plan.is_open_loop:
        raise UserError(
            "workload.laps repeats rows that have times, so it can't go with stages or a closed loop"
        )
    if laps * len(plan.conversations) > MAX_REQUESTS or laps * length_s > MAX_SPAN_S:
        raise UserError(f"workload.laps={laps} is past the limit of {MAX_REQUESTS:,} conversations or a year")
    conversations = list(plan.conversations)
    for lap in range(1, laps):
        salt = lap_salt(lap)
        for each in plan.conversations:
            turns = (
                turn if turn.at_s is None else replace(turn, at_s=turn.at_s + lap * length_s)
                for turn in varied(each, salt, keep_system=True).turns
            )
            conversations.append(replace(each, id=f"{each.id}#{lap}", turns=tuple(turns)))
    looped = replace(plan, conversations=tuple(conversations))
    return looped.with_tenants(looped.by_tenant()).noting(f"The rows are replayed in {laps} laps.")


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
