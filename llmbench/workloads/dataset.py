"""The user's own prompts: rows with `prompt` or `messages`, ShareGPT, OpenAI batch files and logs."""

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, DatasetConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Source, Turn
from llmbench.workloads.cells import Column, parse_numbers, seconds
from llmbench.workloads.columns import Roles, describe_fields, find_columns, known_names, roles_for
from llmbench.workloads.conversations import assemble, schedule_conversations
from llmbench.workloads.dataset_rows import BODY_FIELDS, SAMPLING_FIELDS, DatasetRow, read_row
from llmbench.workloads.files import FieldError, Row, RowFile, file_digest, open_rows
from llmbench.workloads.gateways import HEADER_NAMES, find_gateway
from llmbench.workloads.left_out import LeftOut, UnusableRowError
from llmbench.workloads.logs import is_read_as_log, load_log
from llmbench.workloads.native import RUN_FOLDER_FILE, is_trace
from llmbench.workloads.nested import parse_cell
from llmbench.workloads.row_images import ImageReader
from llmbench.workloads.sessions import require_tool_results, shuffled

ROLES = (
    "prompt messages body endpoint system answer images query documents session step after "
    "time think_s output_len max_tokens status ttft_ms e2el_ms category adapter"
)
NUMBER_ROLES = {"output_len": True, "max_tokens": True, "think_s": False, "ttft_ms": False, "e2el_ms": False}
"""The roles that hold numbers, and whether each must be a whole number."""
OTHER_KNOWN_FIELDS = {"sampling", "id", "customid", "method"}


@dataclass
class _Entry:
    index: int
    conversation: Conversation
    time: Any
    session: str | None
    step: str
    after: Any


def load_dataset(workload: DatasetConfig, seed: int) -> Lane:
    path = Path(str(workload.path)).expanduser()
    if (path / RUN_FOLDER_FILE).is_file() or is_trace(path):
        raise UserError(
            f"{path} is not a file of prompts. Use workload=trace for a saved lane or a recording"
        )
    roles = roles_for(workload, ROLES)
    if named := {"prompt", "messages", "body"} & {*workload.columns}:
        roles = {
            role: names for role, names in roles.items() if role not in {"prompt", "messages", "body"} - named
        }
    file = open_rows(path, known_names(roles, workload) | HEADER_NAMES)
    columns = find_columns(file, roles, workload)
    if is_read_as_log(workload) and (gateway := find_gateway(file)):
        return load_log(file, gateway, columns, workload, seed)
    if not {"prompt", "messages", "body", "query"} & {*columns}:
        raise UserError(
            f"No prompts: {describe_fields(file)}. Name their column with +workload.columns.prompt=NAME, "
            "or use workload=trace for a file of lengths"
        )

    entries, notes, warnings = _read_entries(file, roles, columns, workload)
    unit = None
    if workload.keep_times and any(entry.time is not None for entry in entries):
        unit = _set_times(file, columns.get("time", "time"), entries, workload)
    conversations = _join_sessions(file, entries)
    require_tool_results(conversations, workload)
    if workload.shuffle and unit is None:
        conversations = shuffled(conversations, seed)
    layout = "sharegpt" if columns.get("messages") == "conversations" else "prompts"
    if columns.get("body") == "body" and columns.get("endpoint") == "url":
        layout = "openai_batch"
    source = Source(path.name, layout, file_digest(path), str(path), unit, tuple(notes), warnings)
    schedule = schedule_conversations(conversations, workload, seed)
    return assemble(conversations, schedule, workload, source, "chat", seed)


def _read_entries(
    file: RowFile, roles: Roles, columns: dict[str, str], workload: DatasetConfig
) -> tuple[list[_Entry], list[str], dict[str, str]]:
    role_of = {name: role for role, names in roles.items() for name in names}
    rank = {name: position for names in roles.values() for position, name in enumerate(names)}
    entries, left_out, seen, images = [], LeftOut(), set[str](), ImageReader(file.path.parent)
    for index, number, cells in _rows(file, roles):
        cells.pop("", None)  # an unnamed column, such as the index that pandas saves
        seen.update(cells)
        preferred_last = sorted(cells.keys() & rank.keys(), key=rank.__getitem__, reverse=True)
        names = {role_of[name]: name for name in preferred_last}
        names |= {role: columns[role] for role in workload.columns if columns[role] in cells}
        row = DatasetRow(cells, names, is_step="after" in columns and "session" in columns)
        try:
            conversation = read_row(str(index), row, workload, images)
        except FieldError as error:
            raise file.error(index, error.field, error.problem) from None
        except UnusableRowError as reason:
            left_out.add(str(reason), file.place(number))
            continue
        time = (
            f"{cells.get('date')} {row.get('time')}"
            if "date" in columns
            else cells.get(columns.get("time", ""))
        )
        is_turn = "prompt" in row.names and "messages" not in row.names and conversation.turns[0].max_tokens
        session = row.label("session") if is_turn or row.is_step else None
        after = row.get("after") if row.is_step else None
        entries.append(_Entry(index, conversation, time, session, row.label("step") or str(index), after))

    total = len(entries) + left_out.count
    notes = [*file.notes(), *left_out.notes(total)]
    if not entries:
        raise UserError(f"{file.path} is empty: it has no row to send. {' '.join(notes)}".strip())
    used = known_names(roles, workload) | SAMPLING_FIELDS.keys() | BODY_FIELDS.keys() | OTHER_KNOWN_FIELDS
    used |= {"context"} if "instruction" in seen else set()
    if not any(entry.conversation.turns[0].inputs for entry in entries):
        used -= {*roles["documents"]}
    if unused := sorted(seen - used):
        notes.append(f"Fields that are not used: {', '.join(unused[:20])[:500]}.")
    if "system" in columns:
        notes.append(f"The field {columns['system']} is sent as the system prompt.")
    if workload.output_len == "answers":
        notes += _answer_notes(file, entries)
    return entries, notes, left_out.warnings(total)


def _rows(file: RowFile, roles: Roles) -> Iterator[tuple[int, int, Row]]:
    """Each row's index, its number and its cells by plain name, with numbers in place of their text."""
    for batch in file.batches(MAX_REQUESTS):
        rows = {index: file.plain(row) for index, _, row in batch}
        present = {name for row in rows.values() for name in row}
        for role, whole in NUMBER_ROLES.items():
            for name in present.intersection(roles[role]):
                parse_numbers(file, name, rows, whole=whole)
        yield from ((index, number, rows[index]) for index, number, _ in batch)


def _answer_notes(file: RowFile, entries: list[_Entry]) -> list[str]:
    turns = [turn for entry in entries for turn in entry.conversation.turns if turn.max_tokens]
    missing = sum(not (turn.exact_output or (turn.recorded and turn.recorded.text)) for turn in turns)
    if missing == len(turns):
        raise UserError(
            f"workload.output_len=answers, but {file.path} has no recorded answers. "
            "Name their column with +workload.columns.answer=NAME"
        )
    return (
        [f"{missing:,} of {len(turns):,} turns have no recorded answer, and keep their usual limit."]
        if missing
        else []
    )


def _set_times(file: RowFile, name: str, entries: list[_Entry], workload: DatasetConfig) -> str:
    for entry in entries:
        if entry.time is None and not entry.after:  # a later step needs no time of its own
            raise file.error(entry.index, name, "has no value. Fill it, or set workload.keep_times=false")
    timed = [entry for entry in entries if entry.time is not None]
    column = Column(file, name, [each.time for each in timed], [each.index for each in timed])
    times_s, unit = seconds(column, workload)
    for entry, at_s in zip(timed, times_s.tolist(), strict=True):
        first, *later = entry.conversation.turns
        entry.conversation = replace(entry.conversation, turns=(replace(first, at_s=at_s), *later))
    return unit


def _join_sessions(file: RowFile, entries: list[_Entry]) -> list[Conversation]:
    """Prompts that share a session id are the turns of one conversation."""
    groups: dict[int | str, list[_Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.index if entry.session is None else entry.session, []).append(entry)
    conversations = []
    for group in groups.values():
        if any(entry.after is not None for entry in group):
            conversations.append(_join_steps(file, group))
        else:
            group.sort(key=lambda entry: entry.conversation.turns[0].at_s or 0)
            turns = tuple(turn for entry in group for turn in entry.conversation.turns)
            conversations.append(replace(group[0].conversation, turns=turns))
    return conversations


def _join_steps(file: RowFile, group: list[_Entry]) -> Conversation:
    """Joins a session's steps. A step waits for the steps that its `after` names, or else for the row above it."""
    steps: dict[str, _Entry] = {}
    waits: dict[str, list[str]] = {}
    for entry in group:
        if entry.step in steps:
            raise file.error(entry.index, None, f"the step {entry.step!r} appears twice in its session")
        named = parse_cell(entry.after)
        named = named if isinstance(named, list) else str(entry.after).replace(";", ",").split(",")
        waits[entry.step] = (
            list(islice(reversed(steps), 1)) if entry.after is None else [str(each).strip() for each in named]
        )
        steps[entry.step] = entry
    for step, earlier in waits.items():
        for unknown in set(earlier) - steps.keys():
            raise file.error(steps[step].index, "after", f"{unknown!r} is not a step of the row's session")
    try:
        order = list(TopologicalSorter(dict.fromkeys(steps, ()) | waits).static_order())
    except CycleError as error:
        cycle = " and ".join(dict.fromkeys(error.args[1]))
        raise file.error(group[0].index, "after", f"the steps {cycle[:200]} wait for each other") from None

    first = min(
        (step for step in order if not waits[step]),
        key=lambda step: steps[step].conversation.turns[0].at_s or 0,
    )
    last_turn: dict[str, int] = {}
    turns: list[Turn] = []
    for step in [first, *(each for each in order if each != first)]:
        opening, *later = steps[step].conversation.turns
        after = tuple(last_turn[each] for each in waits[step])
        is_next = not turns or after == (len(turns) - 1,)
        turns += [replace(opening, after=None if is_next else after), *later]
        last_turn[step] = len(turns) - 1
    return replace(steps[first].conversation, turns=tuple(turns))
