"""Traces of times and lengths: the public ones, recognised by their fields, and any table like them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.workload import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.paths import TRACES_DIR
from llmbench.core.plan import Lane, Plan, Source, Synthetic
from llmbench.endpoints import ENDPOINTS
from llmbench.workloads import downloads, native
from llmbench.workloads.arrivals import Integers, schedule_in_order, schedule_recorded
from llmbench.workloads.cells import seconds, token_counts
from llmbench.workloads.columns import describe_fields, find_columns, known_names, roles_for
from llmbench.workloads.conversations import require_categories
from llmbench.workloads.files import RowFile, file_digest, open_rows, plain_name
from llmbench.workloads.gateways import HEADER_NAMES, find_gateway
from llmbench.workloads.lengths import LengthPlan
from llmbench.workloads.logs import is_read_as_log, load_log
from llmbench.workloads.prefixes import Blocks, scale_blocks
from llmbench.workloads.row_sampling import batch_turn, endpoint_named

EXAMPLE_PATH = TRACES_DIR / "bursts.csv"


@dataclass(frozen=True)
class TraceFormat:
    name: str
    fields: str
    """The plain names that a file must have, to be of this format."""
    time_unit: str | None = None
    block_size: int | None = None
    category: str | None = None


FORMATS = (  # the first that matches
    TraceFormat("bailian", "chatid timestamp inputlength outputlength hashids", "s", 16, category="type"),
    TraceFormat("mooncake", "timestamp inputlength outputlength hashids", "ms", 512),
    TraceFormat("burstgpt", "timestamp model requesttokens responsetokens", "s", category="model"),
    TraceFormat("azure", "timestamp contexttokens generatedtokens"),
    TraceFormat("table", ""),
)


def load_trace(workload: TraceConfig, seed: int) -> Plan | Lane | LengthPlan:
    path = _locate(workload)
    if native.is_trace(path):
        return native.load_native(path, workload, seed)
    roles = roles_for(
        workload, "time input_len output_len max_tokens hash_ids endpoint category adapter session"
    )
    file = open_rows(path, known_names(roles, workload) | HEADER_NAMES | {"prompt", "messages"})
    columns = find_columns(file, roles, workload)
    if is_read_as_log(workload) and (gateway := find_gateway(file)):
        return load_log(file, gateway, columns, workload, seed)
    if columns.pop("session", None) and "session" in workload.columns:
        raise UserError(
            "workload.columns.session is for gateway logs. In a table, hash_ids show shared prefixes"
        )
    return _load_table(file, columns, workload, seed)


def _load_table(
    file: RowFile, columns: dict[str, str], workload: TraceConfig, seed: int
) -> Lane | LengthPlan:
    from llmbench.workloads.table import read_table  # it needs pyarrow, which the light client lacks

    path, present = file.path, {*map(plain_name, file.fields)}
    layout = next(each for each in FORMATS if present.issuperset(each.fields.split()))
    if cap := columns.pop("max_tokens", None):
        columns.setdefault("output_len", cap)
    if layout.category in present:
        columns.setdefault("category", layout.category)
    if not workload.keep_times and not workload.start_s and {"input_len", "output_len"} & {*columns}:
        columns = {role: name for role, name in columns.items() if role not in ("time", "date")}
    _require_columns(file, columns, workload)

    table = read_table(file, columns)
    count, cells, labels, blocks = table.rows, table.columns, table.labels, table.blocks
    notes = file.notes()
    endpoints = _endpoints(*labels.pop("endpoint")) if "endpoint" in labels else None
    generates = np.ones(count, np.bool_)
    if endpoints is not None:
        generates = np.isin(endpoints, [name for name, each in ENDPOINTS.items() if each.generates])
        if column := cells.get("output_len"):  # a row that generates nothing may leave it empty
            column.values = np.where(generates, np.asarray(column.values, object), 0).tolist()
        if unknown := np.count_nonzero(endpoints == ""):
            notes.append(f"Left out {unknown:,} of {count:,} rows whose endpoint llmbench doesn't send to.")
    is_sendable = np.ones(count, np.bool_) if endpoints is None else endpoints != ""
    inputs, outputs = (
        token_counts(cells.pop(role), limit) if role in cells else np.ones(count, np.int64)
        for role, limit in (("input_len", MAX_INPUT_TOKENS), ("output_len", MAX_OUTPUT_TOKENS))
    )
    usable = is_sendable & (inputs > 0) & ((outputs > 0) | ~generates)
    if not usable.any():
        raise UserError(f"The selection is empty: every row of {path} has no input or no output tokens")
    if failed := np.count_nonzero(is_sendable & ~usable):
        notes.append(
            f"Left out {failed:,} of {count:,} rows that have no input or no output tokens (failures)."
        )
    if "numimages" in present:
        notes.append("Images are not sent. Each prompt is text, with the length that ContextTokens gives.")
    if wanted := workload.categories:
        names, codes = labels.get("category", (np.array([None]), 0))
        require_categories(wanted, names.tolist())
        usable &= np.array([name in wanted for name in names])[codes]

    mean_output = workload.output_len or max(outputs.mean() * workload.length_scale, 1)
    if "time" in cells:
        times_s, unit = seconds(cells.pop("time"), workload, layout.time_unit)
        schedule = schedule_recorded(times_s, usable, workload, seed, mean_output)
    else:
        schedule, unit = schedule_in_order(np.flatnonzero(usable), workload, seed, mean_output), None
    rows = schedule.rows

    block_size = 0
    if blocks is not None:
        block_size = _block_size(
            file, columns["hash_ids"], blocks, inputs, workload.block_size or layout.block_size
        )
        notes.append(f"Each of the hash_ids is a shared block of {block_size} tokens.")
        blocks, block_size = scale_blocks(blocks.take(rows), block_size, workload.length_scale)
    if workload.length_scale != 1:
        notes.append(f"Lengths are scaled by {workload.length_scale:g}.")
    name = workload.source or (f"{path.name} (a generated example)" if path == EXAMPLE_PATH else path.name)
    lengths = LengthPlan(
        _resized(inputs[rows], workload.input_len, workload.length_scale, MAX_INPUT_TOKENS),
        _resized(outputs[rows], workload.output_len, workload.length_scale, MAX_OUTPUT_TOKENS),
        schedule,
        Source(name, layout.name, file_digest(path), str(path), unit, tuple(notes)),
        workload.endpoint or "completions",
        seed,
        blocks,
        block_size,
        **{role: names[codes[rows]] for role, (names, codes) in labels.items()},
    )
    return lengths if endpoints is None else _with_endpoints(lengths.to_lane(), endpoints[rows].tolist())


def _endpoints(labels: Any, codes: Any) -> Any:
    """Each row's API, or "" if llmbench doesn't send to it. None if the labels are not names of APIs at all."""
    names = np.array([endpoint_named(label or "completions") or "" for label in labels], object)
    are_apis = all(name or "/" in label for name, label in zip(names, labels, strict=True))
    return names[codes] if are_apis and any(labels) and np.mean(names[codes] != "") >= 0.5 else None


def _with_endpoints(plan: Lane, endpoints: list[str]) -> Lane:
    conversations = []
    for each, endpoint in zip(plan.conversations, endpoints, strict=True):
        turn = replace(each.turns[0], endpoint=endpoint)
        if not ENDPOINTS[endpoint].generates and isinstance(turn.prompt, Synthetic):
            turn = replace(batch_turn(turn.prompt.stream, endpoint, turn.prompt.length), at_s=turn.at_s)
        conversations.append(replace(each, turns=(turn,)))
    return replace(plan, conversations=tuple(conversations))


def _locate(workload: TraceConfig) -> Path:
    if workload.source is not None:
        require_choice("workload.source", workload.source, downloads.PUBLIC_TRACES)
        return downloads.fetch(downloads.PUBLIC_TRACES[workload.source])
    path = EXAMPLE_PATH if workload.path is None else Path(workload.path).expanduser()
    return path / native.RUN_FOLDER_FILE if (path / native.RUN_FOLDER_FILE).is_file() else path


def _require_columns(file: RowFile, columns: dict[str, str], workload: TraceConfig) -> None:
    for role, needed, other_way in (
        ("input_len", workload.input_len is None, "use workload=dataset for a file of prompts"),
        ("output_len", workload.output_len is None, "set workload.output_len"),
        (
            "time",
            workload.keep_times or not {"input_len", "output_len"} & {*columns},
            "set workload.keep_times=false",
        ),
    ):
        if needed and role not in columns:
            raise UserError(
                f"No column for {role}: {describe_fields(file)}. "
                f"Name one with +workload.columns.{role}=NAME, or {other_way}"
            )
    if "hash_ids" in columns and "input_len" not in columns:
        raise UserError("hash_ids need each row's input length: set +workload.columns.input_len=NAME")


def _block_size(file: RowFile, name: str, blocks: Blocks, inputs: Integers, size: int | None) -> int:
    if size is None:
        raise UserError(f"{file.path} has hash_ids of an unknown size. Set workload.block_size")
    # Too many ids mean a smaller block. One to spare allows for a template that the length leaves out.
    if (too_many := (blocks.counts > -(-inputs // size) + 1) & (inputs > 0)).any():
        row = int(too_many.argmax())
        problem = f"{blocks.counts[row]} blocks of {size} tokens exceed the input of {inputs[row]}"
        raise file.error(row, name, f"{problem}. Set workload.block_size, and check workload.time_unit")
    return size


def _resized(lengths: Integers, fixed: int | None, scale: float, limit: int) -> Integers:
    if fixed is not None:
        return np.full_like(lengths, fixed)
    if scale == 1:
        return lengths
    if lengths.max() * scale > limit:
        raise UserError(f"workload.length_scale={scale:g} makes a length past the limit of {limit:,} tokens")
    return np.asarray(np.maximum(np.rint(lengths * scale), 1), np.int64)
