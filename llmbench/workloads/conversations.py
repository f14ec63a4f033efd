"""Turns the conversations of a file into a plan: the selection, the turns kept and the times."""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import DatasetConfig, FileConfig, RecordingConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Endpoint, Lane, Source
from llmbench.workloads.arrivals import Schedule, schedule_in_order, schedule_recorded
from llmbench.workloads.transcripts import brings_tool_result
from llmbench.workloads.variation import lap_salt, varied

MAX_LABELS_LISTED = 50


def require_categories(wanted: Sequence[str], present: Collection[str | None]) -> None:
    labels = sorted(filter(None, present))
    if wanted and not labels:
        raise UserError("The selection is empty: workload.category is set, and the rows have no category")
    for category in wanted:
        if category not in labels:
            require_choice("workload.category", category, labels[:MAX_LABELS_LISTED])


def schedule_conversations(rows: Sequence[Conversation], workload: RecordingConfig, seed: int) -> Schedule:
    wanted = workload.categories
    require_categories(wanted, {each.category for each in rows})
    usable = np.array([not wanted or each.category in wanted for each in rows])
    mean_output = sum(each.turns[0].max_tokens for each in rows) / len(rows)
    if rows[0].turns[0].at_s is not None:
        times_s = np.array([each.turns[0].at_s for each in rows])
        return schedule_recorded(times_s, usable, workload, seed, mean_output)
    return schedule_in_order(np.flatnonzero(usable), workload, seed, mean_output)


def assemble(
    rows: Sequence[Conversation],
    schedule: Schedule,
    workload: FileConfig,
    source: Source,
    endpoint: Endpoint,
    seed: int,
) -> Lane:
    keeps_times = isinstance(workload, RecordingConfig) and workload.keep_times and not workload.stages
    has_tool_delay = isinstance(workload, DatasetConfig) and workload.tool_delay_s is not None
    starts_s = [None] * len(schedule.rows) if schedule.at_s is None else schedule.at_s.tolist()
    times_used = [0] * len(rows)
    conversations = []
    for index, start_s in zip(schedule.rows.tolist(), starts_s, strict=True):
        row = rows[index]
        first, *later = row.turns[: workload.max_turns]
        turns = [replace(first, at_s=start_s)]
        for turn in later:
            at_s = turn.at_s if keeps_times else None
            if at_s is not None and start_s is not None and (start_s, schedule.speedup) != (first.at_s, 1):
                at_s = start_s + (at_s - (first.at_s or 0)) / schedule.speedup
            keeps_pause = turn.think_s or (has_tool_delay and brings_tool_result(turn.prompt))
            turns.append(replace(turn, at_s=at_s, think_s=turn.think_s if keeps_pause else workload.think_s))
        turns = [turn if turn.endpoint else replace(turn, endpoint=endpoint) for turn in turns]
        lap = times_used[index]
        times_used[index] += 1
        conversation = replace(row, id=f"{row.id}#{lap}" if lap else row.id, turns=tuple(turns))
        if lap and schedule.lap_rows:
            conversation = varied(conversation, lap_salt(lap), keep_system=True)
        conversations.append(conversation)
    source = schedule.annotate(source)
    return Lane(
        tuple(conversations),
        source,
        seed,
        schedule.concurrency,
        schedule.duration_s,
        stages=schedule.stages,
    )
