"""Traffic of the same shape at another size: more sessions, more laps, other lengths, or its busiest window."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec.structs import replace

from llmbench.config.workload import (
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_REQUESTS,
    MAX_SPAN_S,
    RecordingConfig,
    TraceConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan, Synthetic, Turn
from llmbench.sources.cells import Floats, Integers
from llmbench.sources.nested import as_text
from llmbench.sources.recordings import USUAL_BYTES_PER_TOKEN
from llmbench.workloads.arrivals import random_stream
from llmbench.workloads.prefixes import Blocks, scale_recipe_blocks
from llmbench.workloads.variation import lap_salt, varied

GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def multiplied(
    at_s: Floats, factor: float, blocks: Blocks | None, seed: int
) -> tuple[Integers, Floats, Integers]:
    """`factor` times the arrivals over the same time: the row of each, its time, and a number for each copy.

    A copy comes after its row by a random part of the shorter of the row's two gaps. So a burst keeps its length,
    and rows that came one at a time are not sent in lockstep.
    """
    count = len(at_s)
    if count * factor > MAX_REQUESTS:
        raise UserError(
            f"workload.multiply={factor:g} is past the limit of {MAX_REQUESTS:,} conversations. "
            "Cut a window with workload.start_s and workload.duration_s"
        )
    whole, share = divmod(factor, 1)
    rows = np.concatenate([np.tile(np.arange(count), int(whole)), _share_of(count, share, blocks, seed)])
    rows = rows if len(rows) else np.zeros(1, np.int64)
    copies = np.arange(len(rows)) // count
    gaps_s = np.pad(np.diff(at_s), 1, "edge") if count > 1 else np.zeros(2)
    room_s = np.minimum(gaps_s[:-1], gaps_s[1:])[rows] * (copies > 0)
    times_s = at_s[rows] + room_s * random_stream(seed, "copies").random(len(rows))
    times_s = np.minimum(times_s, 2 * at_s[-1] - times_s)  # the last row's copies come before it
    order = np.argsort(times_s, kind="stable")
    # The numbers differ from those of laps, and from those that multiplied these rows before they were saved.
    return rows[order], times_s[order], np.where(copies, -count * math.ceil(factor) - copies, 0)[order]


def _share_of(count: int, share: float, blocks: Blocks | None, seed: int) -> Integers:
    """A share of the rows, taken session by session. A larger share includes all the rows of a smaller one.

    Sessions are ranked by multiples of the golden ratio, which spread any share evenly over time.
    """
    session_of = np.unique(np.arange(count) if blocks is None else blocks.families(), return_inverse=True)[1]
    ranks = (session_of * GOLDEN_RATIO + random_stream(seed, "share").random()) % 1
    return np.sort(np.argsort(ranks, kind="stable")[: round(share * count)])


def busiest_start_s(times_s: Floats, tokens: Integers, duration_s: float) -> float:
    order = np.argsort(times_s, kind="stable")
    times_s, totals = times_s[order], np.concatenate([[0], np.cumsum(tokens[order])])
    return float(times_s[np.argmax(totals[np.searchsorted(times_s, times_s + duration_s)] - totals[:-1])])


def tokens_by_time(rows: Iterable[Sequence[Turn]]) -> tuple[Floats, Integers]:
    """When each row starts, and its input and output tokens. Text that the file did not count is estimated."""

    def tokens(turn: Turn) -> int:
        if isinstance(given := turn.inputs or turn.prompt, Synthetic):
            return given.length * given.count + turn.max_tokens
        counted = turn.recorded and turn.recorded.prompt_tokens
        return (counted or len(as_text(given)) // USUAL_BYTES_PER_TOKEN) + turn.max_tokens

    times_s, counts = zip(*((turns[0].at_s, sum(map(tokens, turns))) for turns in rows), strict=True)
    return np.array(times_s, float), np.array(counts)


def scaled(lengths: Integers, fixed: int | None, scale: float, limit: int) -> Integers:
    if fixed is not None or scale == 1:
        return lengths if fixed is None else np.full_like(lengths, fixed)
    _scaled(lengths.max(), scale, limit)  # refuses a scale that makes any of them too long
    return np.asarray(np.maximum(np.rint(lengths * scale), 1), np.int64)


def _scaled(length: int, scale: float, limit: int) -> int:
    if length * scale > limit:
        raise UserError(
            f"A scale of {scale:g} makes a length past the limit of {limit:,} tokens. Lower workload.length_scale"
        )
    return max(round(length * scale), 1)


def scale_notes(workload: RecordingConfig) -> list[str]:
    scales = workload.scales if isinstance(workload, TraceConfig) else (1, 1)
    return [f"Inputs are scaled by {scales[0]:g}, and outputs by {scales[1]:g}."] * (scales != (1, 1))


def resized(conversations: Sequence[Conversation], workload: TraceConfig) -> Sequence[Conversation]:
    """Applies the keys that scale or replace lengths."""
    if not workload.resizes:
        return conversations
    input_scale, output_scale = workload.scales

    def recipe(whole: Synthetic) -> Synthetic:
        length = workload.input_len or _scaled(whole.length, input_scale, MAX_INPUT_TOKENS)
        follows = whole.follows and not workload.input_len  # every prompt is then that long, history included
        blocks, block_size = scale_recipe_blocks(whole, input_scale)
        return replace(
            whole, length=length, blocks=blocks, block_size=min(block_size, MAX_INPUT_TOKENS), follows=follows
        )

    def resize(turn: Turn) -> Turn:
        if isinstance(turn.inputs, Synthetic):
            turn = replace(turn, inputs=recipe(turn.inputs))
        elif isinstance(turn.prompt, Synthetic):
            turn = replace(turn, prompt=recipe(turn.prompt))
        elif workload.input_len or input_scale != 1:
            raise UserError(
                "workload.length_scale, input_scale and input_len can't resize a saved plan's text"
            )
        max_tokens = turn.max_tokens and (
            workload.output_len or _scaled(turn.max_tokens, output_scale, MAX_OUTPUT_TOKENS)
        )
        gives_up = turn.cancel_after_tokens and _scaled(
            turn.cancel_after_tokens, output_scale, MAX_OUTPUT_TOKENS
        )
        # The recorded latencies are dropped, because they belong to other lengths.
        return replace(turn, max_tokens=max_tokens, cancel_after_tokens=gives_up, recorded=None)

    return [replace(each, turns=tuple(map(resize, each.turns))) for each in conversations]


def next_copy_number(conversations: Iterable[Conversation]) -> int:
    """Copies have ids such as `7#2`. New ones count in steps of this number, so that none repeats a saved copy."""
    endings = (each.id.rpartition("#")[2] for each in conversations if "#" in each.id)
    return 1 + max((int(each) for each in endings if each.isdecimal() and len(each) < 10), default=0)


def lap_length_s(plan: Plan) -> float:
    """The time from one lap's first arrival to the next lap's: the span of the arrivals, plus one mean gap."""
    if known_s := max(lane.lap_s or 0 for lane in plan.lanes):
        return known_s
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

    step = next_copy_number(plan.conversations)

    def looped(lane: Lane) -> Lane:
        conversations = list(lane.conversations)
        for lap in range(1, laps):
            salt = lap_salt(lap * step)
            for each in lane.conversations:
                turns = (
                    turn if turn.at_s is None else replace(turn, at_s=turn.at_s + lap * length_s)
                    for turn in varied(each, salt, keep_system=True).turns
                )
                conversations.append(replace(each, id=f"{each.id}#{lap * step}", turns=tuple(turns)))
        return replace(lane, conversations=tuple(conversations), lap_s=None).noting(
            f"The rows are replayed in {laps} laps."
        )

    return plan.map_lanes(looped)
