"""Turns what a file holds into a plan, whether that is requests, a table or a saved plan."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import (
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    DatasetConfig,
    FileConfig,
    RecordingConfig,
    TraceConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.paths import TRACES_DIR
from llmbench.core.plan import Conversation, Lane, Plan, Source, Stage, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources import downloads
from llmbench.sources.messages import brings_tool_result
from llmbench.sources.pipeline import read_file
from llmbench.sources.requests import FileRequests, Request, batch_turn
from llmbench.sources.sessions import join_sessions
from llmbench.workloads import shaping
from llmbench.workloads.arrivals import (
    Schedule,
    random_stream,
)
from llmbench.workloads.prefixes import Blocks, planned_reuse, recipe_blocks, scale_blocks
from llmbench.workloads.synthetic import LengthPlan
from llmbench.workloads.timing import schedule_rows, window_s, with_start
from llmbench.workloads.variation import lap_salt, varied

if TYPE_CHECKING:
    from llmbench.sources.table import Table

EXAMPLE_PATH = TRACES_DIR / "bursts.csv"
MAX_LABELS_LISTED = 50


def load_file(workload: TraceConfig | DatasetConfig, seed: int) -> Plan | Lane | LengthPlan:
    path = EXAMPLE_PATH if workload.path is None else Path(workload.path).expanduser()
    name = f"{path.name} (a generated example)" if path == EXAMPLE_PATH else path.name
    if isinstance(workload, TraceConfig) and workload.source is not None:
        require_choice("workload.source", name := workload.source, downloads.PUBLIC_TRACES)
        path = downloads.fetch(downloads.PUBLIC_TRACES[name])
    read = read_file(path, workload)
    if isinstance(read, FileRequests):
        lane = _load_requests(read.requests, read.source, workload, seed, is_log=read.is_log)
        return lane if read.seed is None else replace(lane, seed=read.seed)
    assert isinstance(workload, TraceConfig)
    if isinstance(read, Plan):
        return _load_saved(read, workload, seed)
    read.source = replace(read.source, name=name)
    return _load_table(read, workload, seed)


def _load_requests(
    requests: list[Request], source: Source, workload: TraceConfig | DatasetConfig, seed: int, *, is_log: bool
) -> Lane:
    if is_log:  # the window cuts a log's sessions, which can last far longer than it
        require_categories(wanted := workload.categories, {each.category for each in requests})
        requests.sort(key=lambda each: each.start_s)
        origin_s, total = requests[0].start_s, len(requests)
        for each in requests if origin_s else ():
            each.turns = (replace(each.turns[0], at_s=round(each.start_s - origin_s, 9)),)
        chosen = (each.turns for each in requests if not wanted or each.category in wanted)
        workload, source = with_start(workload, source, lambda: shaping.tokens_by_time(chosen))
        # If the window is empty, scheduling says so, with the file's span.
        start_s, end_s = window_s(workload)
        requests = [each for each in requests if start_s <= each.start_s < end_s] or requests
        if len(requests) < total:
            source = source.noting(f"The window holds {len(requests):,} of {total:,} requests.")
    rows = join_sessions(requests)
    requests.clear()  # a large log would otherwise be held twice
    if isinstance(workload, TraceConfig):
        return _replayed(shaping.resized(rows, workload), source, workload, seed)
    source = source.noting(*_data_set_notes(rows, workload, is_log))
    if workload.shuffle and (source.time_unit is None or not workload.keep_times):
        shuffled = (rows[at] for at in random_stream(seed, "subset").permutation(len(rows)))
        rows = [
            replace(each, turns=(replace(each.turns[0], at_s=None), *each.turns[1:])) for each in shuffled
        ]
    return _replayed(rows, source, workload, seed)


def _data_set_notes(rows: Sequence[Conversation], workload: DatasetConfig, is_log: bool) -> list[str]:
    """Refuses the keys that these rows give nothing to do."""
    if workload.split_turns and is_log:
        raise UserError("workload.split_turns is for transcripts. Each row of a gateway's log is one request")
    has_results = (brings_tool_result(turn.prompt) for each in rows for turn in each.turns[1:])
    if workload.tool_delay_s is not None and not any(has_results):
        raise UserError(
            "workload.tool_delay_s is the pause between a call of a tool and the request with its result, "
            f"and {workload.path} has no such pair. For the pause between turns, set workload.think_s"
        )
    if workload.output_len != "answers" or is_log:
        return []
    turns = [turn for each in rows for turn in each.turns if turn.max_tokens]
    missing = sum(not (turn.exact_output or (turn.recorded and turn.recorded.text)) for turn in turns)
    if missing == len(turns):
        raise UserError(
            f"workload.output_len=answers, but {workload.path} has no recorded answers. "
            "Name their column with +workload.columns.answer=NAME"
        )
    note = f"{missing:,} of {len(turns):,} turns have no recorded answer, and keep their usual limit."
    return [note] if missing else []


def _load_table(table: "Table", workload: TraceConfig, seed: int) -> Lane | LengthPlan:
    usable, times_s, source = table.usable, table.times_s, table.source
    if wanted := workload.categories:
        names, codes = table.labels.get("category", (np.array([None]), 0))
        require_categories(wanted, names.tolist())
        usable &= np.array([name in wanted for name in names])[codes]
    if times_s is not None:
        workload, source = with_start(
            workload, source, lambda: (times_s[usable], (table.inputs + table.outputs)[usable])
        )
    blocks, block_size = table.blocks and Blocks.from_counts(*table.blocks), 0
    input_scale, output_scale = workload.scales
    mean_output = workload.output_len or max(table.outputs.mean() * output_scale, 1)
    schedule = schedule_rows(times_s, usable, workload, seed, mean_output, lambda: blocks)
    rows = schedule.rows
    if blocks:
        source = source.noting(f"Each of the hash_ids is a shared block of {table.block_size} tokens.")
        blocks, block_size = scale_blocks(blocks.take(rows), table.block_size, input_scale)
    labels = {role: names[codes[rows]] for role, (names, codes) in table.labels.items()}
    endpoints = labels.pop("endpoint", None)
    inputs = shaping.scaled(table.inputs[rows], workload.input_len, input_scale, MAX_INPUT_TOKENS)
    outputs = shaping.scaled(table.outputs[rows], workload.output_len, output_scale, MAX_OUTPUT_TOKENS)
    source = source.noting(*shaping.scale_notes(workload))
    lengths = LengthPlan(inputs, outputs, schedule, source, "completions", seed, blocks, block_size, **labels)
    if not workload.resizes:  # the recorded latencies belong to the recorded lengths
        lengths.recorded_ms = {name: each[rows] for name, each in table.latencies_ms.items()}
    if endpoints is None:
        return lengths
    next_endpoint = iter(endpoints.tolist()).__next__

    def routed(turn: Turn) -> Turn:
        if ENDPOINTS[endpoint := next_endpoint()].generates or not isinstance(turn.prompt, Synthetic):
            return replace(turn, endpoint=endpoint)
        batch = batch_turn(turn.prompt.stream, endpoint, turn.prompt.length)
        return replace(batch, at_s=turn.at_s, recorded=turn.recorded)

    return lengths.to_lane().map_turns(routed)


def _load_saved(plan: Plan, workload: TraceConfig, seed: int) -> Plan:
    """Applies the keys that the user set to a saved plan."""
    if plan.mix and plan.is_open_loop:  # the tenants share one window
        rows = (each.turns for each in plan.conversations)
        workload, mix = with_start(workload, plan.mix, lambda: shaping.tokens_by_time(rows))
        plan = replace(plan, mix=mix)
    return plan.map_lanes(lambda lane: _replayed_lane(lane, workload, seed))


def _replayed_lane(lane: Lane, workload: TraceConfig, seed: int) -> Lane:
    is_retimed = (
        bool(workload.start_s or workload.rate or workload.burstiness or workload.stages)
        or not workload.keep_times
    )
    keeps_stages = not (is_retimed or workload.duration_s or (workload.concurrency and not lane.is_open_loop))
    if workload.keep_times and not workload.stages and (lane.is_open_loop or workload.rate is None):
        workload = dataclasses.replace(workload, concurrency=workload.concurrency or lane.concurrency)
        if not lane.is_open_loop:
            workload = dataclasses.replace(
                workload,
                concurrency=workload.concurrency or len(lane.conversations),
                duration_s=workload.duration_s or lane.duration_s,
                num_prompts=workload.num_prompts or 0,
            )

    def faster(stage: Stage) -> Stage:
        rate, to_rate = (
            each and each * workload.speedup * workload.multiply for each in (stage.rate, stage.to_rate)
        )
        start_s, end_s = stage.start_s / workload.speedup, stage.end_s / workload.speedup
        return replace(stage, start_s=start_s, end_s=end_s, rate=rate, to_rate=to_rate)

    # A saved plan's first request need not be at 0.
    again = _replayed(
        shaping.resized(lane.conversations, workload), lane.source, workload, seed, from_zero=is_retimed
    )
    stages = tuple(map(faster, lane.stages)) if keeps_stages else again.stages
    return replace(again, seed=lane.seed, stages=stages, corpus=lane.corpus, tenant=lane.tenant)


def _replayed(
    rows: Sequence[Conversation],
    source: Source,
    workload: RecordingConfig,
    seed: int,
    *,
    from_zero: bool = True,
) -> Lane:
    require_categories(wanted := workload.categories, {each.category for each in rows})
    usable, times_s = np.array([not wanted or each.category in wanted for each in rows]), None
    if rows[0].turns[0].at_s is not None:
        times_s = np.array([each.turns[0].at_s for each in rows])
        chosen = (rows[at].turns for at in np.flatnonzero(usable).tolist())
        workload, source = with_start(workload, source, lambda: shaping.tokens_by_time(chosen))
    mean_output = sum(each.turns[0].max_tokens for each in rows) / len(rows)
    schedule = schedule_rows(
        times_s, usable, workload, seed, mean_output, lambda: recipe_blocks(rows), from_zero
    )
    lane = assemble(rows, schedule, workload, source.noting(*shaping.scale_notes(workload)), seed)
    return replace(lane, source=replace(lane.source, ideal_prefix_reuse=planned_reuse(lane.conversations)))


def assemble(
    rows: Sequence[Conversation], schedule: Schedule, workload: FileConfig, source: Source, seed: int
) -> Lane:
    """The scheduled rows, with the turns that are kept, at their new times."""
    keeps_times = isinstance(workload, RecordingConfig) and workload.keep_times and not workload.stages
    tool_delay_s = workload.tool_delay_s if isinstance(workload, DatasetConfig) else None
    count = len(schedule.rows)
    starts_s, repeats = (
        [None] * count if each is None else each.tolist() for each in (schedule.at_s, schedule.repeats)
    )
    times_used, step = [0] * len(rows), shaping.next_copy_number(rows)
    conversations = []
    for index, start_s, repeat in zip(schedule.rows.tolist(), starts_s, repeats, strict=True):
        row = rows[index]
        first, *later = row.turns[: workload.max_turns]
        turns = [replace(first, at_s=start_s)]
        for turn in later:
            at_s, think_s = turn.at_s if keeps_times else None, turn.think_s or workload.think_s
            if at_s is not None and start_s is not None and (start_s, schedule.speedup) != (first.at_s, 1):
                at_s = start_s + (at_s - (first.at_s or 0)) / schedule.speedup
            if tool_delay_s is not None and brings_tool_result(turn.prompt):
                think_s = tool_delay_s
            turns.append(replace(turn, at_s=at_s, think_s=think_s))
        copy = times_used[index] * step
        times_used[index] += 1
        row = replace(row, id=f"{row.id}#{copy}" if copy else row.id, turns=tuple(turns))
        conversations.append(varied(row, lap_salt(repeat * step), keep_system=True) if repeat else row)
    return schedule.lane(conversations, source, seed)


def require_categories(wanted: Sequence[str], present: Collection[str | None]) -> None:
    labels = sorted(filter(None, present))
    if wanted and not labels:
        raise UserError("The selection is empty: workload.category is set, and the rows have no category")
    for category in wanted:
        if category not in labels:
            require_choice("workload.category", category, labels[:MAX_LABELS_LISTED])
