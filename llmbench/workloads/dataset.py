"""The user's own prompts: rows with `prompt` or `messages`, ShareGPT, and OpenAI batch files."""

import ast
import contextlib
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.sampling import SamplingConfig
from llmbench.config.workload import MAX_OUTPUT_TOKENS, MAX_REQUESTS, MAX_SPAN_S, DatasetConfig
from llmbench.errors import UserError
from llmbench.plan import Conversation, Endpoint, Message, Plan, Source, Turn
from llmbench.workloads.columns import describe_fields, find_columns, known_names, roles_for
from llmbench.workloads.conversations import assemble, schedule_conversations
from llmbench.workloads.files import Row, RowFile, file_digest, open_rows, plain_name
from llmbench.workloads.native import VERSION_FIELD, checked_sampling
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.tokenizer import message_text

DEFAULT_OUTPUT_TOKENS = 128
ROLES = "prompt messages answer session time think_s output_len max_tokens category adapter"
SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
MESSAGE_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
BATCH_ENDPOINTS: dict[str, Endpoint] = {"/v1/chat/completions": "chat", "/v1/completions": "completions"}
SAMPLING_FIELDS = {plain_name(each.name): each for each in fields(SamplingConfig)}
BODY_FIELDS = {
    plain_name(name): name for name in ("tools", "tool_choice", "response_format", "reasoning_effort")
}
CLIENT_FIELDS = {"model", "stream", "streamoptions", "n", "cachesalt"}
THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # in SPEED-Bench, until its script fills the row


@dataclass
class FieldError(Exception):
    field: str
    problem: str


def load_dataset(workload: DatasetConfig, seed: int) -> Plan:
    path = Path(str(workload.path)).expanduser()
    roles = roles_for(workload, ROLES)
    if "prompt" in workload.columns and "messages" not in workload.columns:
        del roles["messages"]
    file = open_rows(path, known_names(roles, workload))
    is_batch = {"body", "url"} <= {*map(plain_name, file.fields)}
    columns = find_columns(file, roles, workload)
    if VERSION_FIELD in file.fields or not (is_batch or {"prompt", "messages"} & {*columns}):
        raise UserError(
            f"No prompts: {describe_fields(file)}. Name their column with +workload.columns.prompt=NAME, "
            "or use workload=trace for lengths and for a saved plan"
        )
    if not workload.keep_times:
        columns = {role: name for role, name in columns.items() if role not in ("time", "date")}

    rows: list[Conversation | None] = []
    times, sessions, endpoints, seen = [], [], set[Endpoint](), set[str]()
    for index, row in enumerate(file.rows()):
        row.pop("", None)  # an unnamed column, such as the index that pandas saves
        if index == MAX_REQUESTS:
            raise UserError(f"{path} is past the limit of {MAX_REQUESTS:,} rows. Split it")
        try:
            if is_batch:
                row = _batch_row(row, endpoints)
            names = {role: name for role in roles for name in reversed(roles[role]) if name in row}
            rows.append(_conversation(str(index), row, names, workload, is_batch))
        except FieldError as error:
            raise file.error(index, error.field, error.problem) from None
        seen.update(row)
        sessions.append(None if "messages" in names else row.get(names.get("session", "")))
        time = row.get(columns.get("time", ""))
        times.append(f"{row.get('date')} {time}" if "date" in columns else time)

    unit = None
    if any(time is not None for time in times):
        rows, unit = _timed(rows, times, file, columns["time"], workload)
    conversations = _join_sessions(rows, sessions)
    if not conversations:
        raise UserError(f"{path} is empty: no row has a user's message")
    if workload.shuffle and unit is None:
        conversations = [
            conversations[at] for at in random_stream(seed, "subset").permutation(len(conversations))
        ]

    notes = file.notes()
    if left_out := rows.count(None):
        notes.append(f"Left out {left_out:,} of {len(rows):,} rows that have no user's message.")
    used = (
        known_names(roles, workload)
        | SAMPLING_FIELDS.keys()
        | BODY_FIELDS.keys()
        | {"sampling", "id", "customid"}
    )
    if unused := sorted(seen - used):
        notes.append(f"Fields that are not used: {', '.join(unused[:20])[:500]}.")
    layout = (
        "openai_batch"
        if is_batch
        else "sharegpt"
        if columns.get("messages") == "conversations"
        else "prompts"
    )
    source = Source(path.name, layout, file_digest(path), str(path), unit, tuple(notes))
    schedule = schedule_conversations(conversations, workload, seed)
    return assemble(conversations, schedule, workload, source, endpoints.pop() if endpoints else "chat", seed)


def _batch_row(row: Row, endpoints: set[Endpoint]) -> Row:
    """The body as a flat row. What llmbench has no name for is sent as it is."""
    body, endpoint = row.pop("body", None), BATCH_ENDPOINTS.get(str(row.pop("url", None)))
    if endpoint is None or endpoints - {endpoint}:
        raise FieldError("url", f"must be the same in every row: {' or '.join(BATCH_ENDPOINTS)}")
    if not isinstance(body, dict):
        raise FieldError("body", "must be an object")
    endpoints.add(endpoint)
    named = {"prompt", "messages", "maxtokens", "maxcompletiontokens", *SAMPLING_FIELDS, *CLIENT_FIELDS}
    flat = {plain_name(key): value for key, value in body.items() if value is not None}
    extras = {key: value for key, value in body.items() if plain_name(key) not in named}
    row.pop("method", None)
    return row | {key: flat[key] for key in flat.keys() & named} | ({"extrabody": extras} if extras else {})


def _conversation(
    row_id: str, row: Row, names: dict[str, str], workload: DatasetConfig, is_batch: bool
) -> Conversation | None:
    """`names` are the row's fields by role. None for a transcript with nothing to send."""
    exchanges: list[tuple[Any, str | None]]
    if "messages" in names:
        messages = _messages(names["messages"], row[names["messages"]])
        split = workload.split_turns
        if split is None:
            split = not is_batch and (names["messages"] != "messages" or _is_transcript(messages))
        exchanges = _split(messages) if split else _whole(messages)
    else:
        name = names.get("prompt", "prompt")
        prompt = row.get(name)
        if name == "instruction" and isinstance(row.get("input"), str):  # Alpaca's two parts
            prompt = f"{prompt}\n\n{row['input']}"
        if not isinstance(prompt, str) or not prompt.strip():
            raise FieldError(name, "must be a text" if prompt else "has no value")
        answer = row.get(names.get("answer", ""))
        exchanges = [(prompt, answer if isinstance(answer, str) else None)]
    for prompt, _ in exchanges:
        if (prompt if isinstance(prompt, str) else message_text(prompt[-1])).startswith(PLACEHOLDER):
            raise FieldError(
                names.get("messages", "prompt"), "is a placeholder. Run SPEED-Bench's script first"
            )

    max_tokens = workload.output_len or DEFAULT_OUTPUT_TOKENS
    if name := names.get("output_len") or names.get("max_tokens", ""):
        max_tokens = int(_number(name, row[name], 1, MAX_OUTPUT_TOKENS, whole=True))
    think_s = _number(names["think_s"], row[names["think_s"]], 0, MAX_SPAN_S) if "think_s" in names else 0.0
    sampling, recorded = _sampling(row), workload.answers == "recorded"
    turns = tuple(
        Turn(prompt, max_tokens, "output_len" in names, None, think_s, answer if recorded else None, sampling)
        for prompt, answer in exchanges
    )
    category, adapter = (
        str(row.get(names.get(role, ""), "")).strip() or None for role in ("category", "adapter")
    )
    return Conversation(row_id, turns, category, adapter) if turns else None


def _messages(field: str, value: Any) -> list[Message]:
    items = _unquoted(value)
    if not isinstance(items, list):
        raise FieldError(field, "must be a list of messages")
    messages = []
    for position, item in enumerate(items):
        if isinstance(item, str):
            item = {"role": "user", "content": item}
        if not isinstance(item, dict):
            raise FieldError(field, f"message {position + 1} must be an object with role and content")
        message = {key.strip().lower(): each for key, each in item.items() if each is not None}
        if "role" not in message or "value" in message:  # ShareGPT's own fields are not for a server
            speaker = message.get("from", message.get("role", ("user", "assistant")[position % 2]))
            message = {"role": speaker, "content": message.get("value", message.get("content"))}
        role = str(message["role"]).strip().lower()
        message["role"] = SPEAKERS.get(role, role)
        if message["role"] not in MESSAGE_ROLES:
            raise FieldError(field, f"message {position + 1} has the unknown role {role[:40]!r}")
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise FieldError(field, f"message {position + 1} has no content")
        messages.append(message)
    return messages


def _is_transcript(messages: list[Message]) -> bool:
    """One request's history has answers, and ends with what is to be answered next."""
    roles = [message["role"] for message in messages]
    return "assistant" not in roles or roles[-1] == "assistant"


def _whole(messages: list[Message]) -> list[tuple[Any, str | None]]:
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return [(messages, None)] if messages else []


def _split(messages: list[Message]) -> list[tuple[Any, str | None]]:
    """A turn for each user's message, with its recorded answer. Answers to nothing are dropped."""
    exchanges: list[tuple[Any, str | None]] = []
    instructions: list[Message] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            instructions.append(message)
        elif message["role"] == "user":
            exchanges.append(([*instructions, message], None))
            instructions = []
        elif message["role"] == "assistant" and exchanges:
            exchanges[-1] = (exchanges[-1][0], (exchanges[-1][1] or "") + message_text(message))
    return exchanges


def _sampling(row: Row) -> dict[str, Any] | None:
    if str(row.get("n", 1)) != "1":
        raise FieldError("n", "must be 1: each request is measured as one answer")
    nested = _unquoted(row.get("sampling", {}))
    if not isinstance(nested, dict):
        raise FieldError("sampling", "must be an object")
    values: dict[str, Any] = {}
    given = [(name, SAMPLING_FIELDS[name].name, row[name]) for name in row if name in SAMPLING_FIELDS]
    for field, key, value in given + [("sampling", key, value) for key, value in nested.items()]:
        if key != "stop" or str(value).startswith(('["', "['")):
            value = _unquoted(value)
        try:
            values |= checked_sampling({key: value})
        except ValueError as error:
            raise FieldError(field, str(error)) from None
    if extras := {BODY_FIELDS[name]: _unquoted(row[name]) for name in row if name in BODY_FIELDS}:
        values["extra_body"] = values.get("extra_body", {}) | extras
    return values or None


def _number(field: str, value: Any, low: int, high: int, *, whole: bool = False) -> float:
    if whole and isinstance(value, str) and THOUSANDS.fullmatch(value.strip()):
        if re.fullmatch(r"\d+[.,]000", value.strip()):
            raise FieldError(
                field, f"{value!r} could have decimals or thousands. Save it without the separator"
            )
        value = re.sub(r"\D", "", value)
    number = _unquoted(value)
    if type(number) not in (int, float) or not low <= number <= high or (whole and number % 1):
        raise FieldError(field, f"{str(value)[:60]!r} is not a {'whole ' * whole}number in [{low}, {high:,}]")
    return float(number)


def _unquoted(value: Any) -> Any:
    """A CSV cell holds a list or a number as text: JSON, as pandas prints it, or with a decimal comma."""
    if not isinstance(value, str):
        return value
    for spelling in (value, value.lower().replace(",", ".")):
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(spelling)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return msgspec.json.decode(msgspec.json.encode(ast.literal_eval(value.strip())))
    return value


def _timed(
    rows: list[Conversation | None], times: list[Any], file: RowFile, name: str, workload: DatasetConfig
) -> tuple[list[Conversation | None], str]:
    from llmbench.workloads.cells import Column, compact, seconds, to_arrow

    if None in times:
        raise file.error(times.index(None), name, "has no value. Fill it, or set workload.keep_times=false")
    cells = to_arrow([time.strip() if isinstance(time, str) else time for time in times])
    times_s, unit = seconds(Column(file, name, compact(cells)), workload)
    return [
        row and replace(row, turns=(replace(row.turns[0], at_s=at_s), *row.turns[1:]))
        for row, at_s in zip(rows, times_s.tolist(), strict=True)
    ], unit


def _join_sessions(rows: list[Conversation | None], sessions: list[Any]) -> list[Conversation]:
    """Prompts that share a session id are the turns of one conversation."""
    groups: dict[int | str, list[Conversation]] = {}
    for index, (row, session) in enumerate(zip(rows, sessions, strict=True)):
        if row is not None:
            groups.setdefault(index if session is None else str(session), []).append(row)
    for group in groups.values():
        group.sort(key=lambda row: row.turns[0].at_s or 0)
    return [
        replace(each[0], turns=tuple(turn for row in each for turn in row.turns)) for each in groups.values()
    ]
