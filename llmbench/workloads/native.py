"""Our own trace format: a header line, then one line for each conversation."""

import dataclasses
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from llmbench.config.sampling import SamplingConfig
from llmbench.config.workload import (
    MAX_CONCURRENCY,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_REQUESTS,
    MAX_SPAN_S,
    TraceConfig,
)
from llmbench.errors import UserError
from llmbench.plan import Conversation, Endpoint, Plan, Source, Synthetic, Turn
from llmbench.workloads.conversations import assemble, schedule_conversations
from llmbench.workloads.files import decode_json, file_digest, numbered_lines, open_to_write
from llmbench.workloads.prefixes import planned_reuse

FORMAT = "llmbench"
VERSION_FIELD = "llmbench_trace"
VERSION = 1
RUN_FOLDER_FILE = "plan.jsonl"
RUN_ONLY_SAMPLING = ("logit_bias_file", "random_bias_count", "random_bias_value")
LINES_PER_WRITE = 4096


class Header(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    llmbench_trace: int
    endpoint: Endpoint
    seed: int = 0
    concurrency: int | None = None
    duration_s: float | None = None
    conversations: int | None = None
    """Shows when a file was cut short."""
    source: Source | None = None


def write_trace(plan: Plan, path: Path | str) -> None:
    count = len(plan.conversations)
    header = Header(VERSION, plan.endpoint, plan.seed, plan.concurrency, plan.duration_s, count, plan.source)
    encoder = msgspec.json.Encoder()
    try:
        with open_to_write(Path(path)) as file:
            file.write(encoder.encode_lines([header]))
            for start in range(0, count, LINES_PER_WRITE):
                file.write(encoder.encode_lines(plan.conversations[start : start + LINES_PER_WRITE]))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}") from None


def read_trace(path: Path) -> Plan:
    """The plan exactly as it was written."""
    lines = ((number, line) for number, line in numbered_lines(path) if not line.isspace())
    number, line = next(lines)
    version = decode_json(msgspec.json.Decoder(dict), line, path, number).get(VERSION_FIELD)
    if version != VERSION:
        raise UserError(f"{path} has {VERSION_FIELD} {version!r}, and this llmbench reads version {VERSION}")
    header: Header = decode_json(msgspec.json.Decoder(Header), line, path, number)
    decoder = msgspec.json.Decoder(Conversation)
    conversations: dict[str, Conversation] = {}
    try:
        _require("seed", header.seed, 0, 2**63 - 1)
        _require("concurrency", header.concurrency, 1, MAX_CONCURRENCY)
        _require("duration_s", header.duration_s, 1e-9, MAX_SPAN_S)
        for number, line in islice(lines, MAX_REQUESTS + 1):
            each: Conversation = decode_json(decoder, line, path, number)
            _check(each, next(iter(conversations.values()), each))
            if conversations.setdefault(each.id, each) is not each:
                raise ValueError(f"id: {each.id!r} appears twice")
    except ValueError as error:
        raise UserError(f"{path}, line {number}, field {error}") from None
    if not 0 < len(conversations) <= MAX_REQUESTS:
        raise UserError(f"{path} is empty, or past the limit of {MAX_REQUESTS:,} conversations")
    if header.conversations not in (None, len(conversations)):
        raise UserError(
            f"{path} has {len(conversations):,} conversations, and its first line says "
            f"{header.conversations:,}. If you edited it, remove that line's `conversations`"
        )
    source = header.source or Source(path.name, FORMAT)
    rows = tuple(conversations.values())
    return Plan(rows, source, header.endpoint, header.seed, header.concurrency, header.duration_s)


def load_native(path: Path, workload: TraceConfig, seed: int) -> Plan:
    """The saved plan, with whatever keys the user set on top."""
    saved = read_trace(path)
    rows = saved.conversations
    if (workload.length_scale, workload.input_len, workload.output_len) != (1, None, None):
        rows = tuple(
            replace(each, turns=tuple(_resize(turn, workload) for turn in each.turns)) for each in rows
        )
    if workload.keep_times and (saved.is_open_loop or workload.rate is None):
        workload = dataclasses.replace(workload, concurrency=workload.concurrency or saved.concurrency)
        if not saved.is_open_loop:
            workload = dataclasses.replace(
                workload,
                concurrency=workload.concurrency or len(rows),
                duration_s=workload.duration_s or saved.duration_s,
                num_prompts=workload.num_prompts or 0,
            )
    schedule = schedule_conversations(rows, workload, seed)
    retimed = workload.start_s or workload.rate or workload.burstiness or not workload.keep_times
    if schedule.at_s is not None and not retimed:  # a saved plan's first request need not be at 0
        schedule.at_s = np.array([rows[row].turns[0].at_s for row in schedule.rows]) / schedule.speedup
    note = f"A saved plan of {saved.source.name}."
    source = Source(
        saved.source.name, FORMAT, file_digest(path), str(path), "s", (note,), saved.source.warnings
    )
    plan = assemble(rows, schedule, workload, source, saved.endpoint, saved.seed)
    return replace(plan, source=replace(plan.source, ideal_prefix_reuse=planned_reuse(plan.conversations)))


def checked_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """With numbers of the right types. Raises ValueError for what the `sampling` group would refuse."""
    for name in values:
        if name not in SamplingConfig.__dataclass_fields__ or name in RUN_ONLY_SAMPLING:
            raise ValueError(f"{name} is no sampling key of a row. Put other fields in extra_body")
    try:
        config = msgspec.convert(values, SamplingConfig, strict=False)
    except UserError as error:
        raise ValueError(str(error)) from None
    # JSON's keys are text, so a bias keeps its own and a saved plan reads back equal.
    return {name: value if name == "logit_bias" else getattr(config, name) for name, value in values.items()}


def _check(conversation: Conversation, first: Conversation) -> None:
    if not conversation.turns:
        raise ValueError("turns: is empty")
    timed = conversation.turns[0].at_s is not None
    if timed != (first.turns[0].at_s is not None):
        raise ValueError("at_s: either every first turn has a time, or none has")
    for turn in conversation.turns:
        _require("max_tokens", turn.max_tokens, 1, MAX_OUTPUT_TOKENS)
        _require("at_s", turn.at_s, 0, MAX_SPAN_S)
        _require("think_s", turn.think_s, 0, MAX_SPAN_S)
        if isinstance(recipe := turn.prompt, Synthetic):
            _require("length", recipe.length, 1, MAX_INPUT_TOKENS)
            _require("block_size", recipe.block_size, 1 if recipe.blocks else 0, MAX_INPUT_TOKENS)
            _require("stream", recipe.stream, 0, 2**63 - 1)
            for extreme in (min, max):
                _require("blocks", extreme(recipe.blocks, default=0), 0, 2**63 - 1)
        elif not recipe or (isinstance(recipe, list) and not all("role" in each for each in recipe)):
            raise ValueError("prompt: must be a text, a recipe, or messages with role and content")
        if turn.sampling:
            try:
                checked_sampling(turn.sampling)
            except ValueError as error:
                raise ValueError(f"sampling: {error}") from None


def _require(field: str, value: float | None, low: float, high: int) -> None:
    if value is not None and not low <= value <= high:
        raise ValueError(f"{field}: must be in [{low:g}, {high:,}], not {value}")


def _resize(turn: Turn, workload: TraceConfig) -> Turn:
    def scaled(length: int, limit: int) -> int:
        return min(max(round(length * workload.length_scale), 1), limit)

    prompt = turn.prompt
    if isinstance(prompt, Synthetic):
        length = workload.input_len or scaled(prompt.length, MAX_INPUT_TOKENS)
        block_size = prompt.block_size and scaled(prompt.block_size, MAX_INPUT_TOKENS)
        prompt = replace(prompt, length=length, block_size=block_size)
    elif workload.input_len or workload.length_scale != 1:
        raise UserError("workload.length_scale and workload.input_len can't resize a saved plan's text")
    return replace(
        turn, prompt=prompt, max_tokens=workload.output_len or scaled(turn.max_tokens, MAX_OUTPUT_TOKENS)
    )
