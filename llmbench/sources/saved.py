"""llmbench's own trace format: a header line, then one line for each conversation."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.workload import (
    MAX_BATCH_SIZE,
    MAX_CONCURRENCY,
    MAX_IMAGE_SIDE,
    MAX_IMAGES,
    MAX_INPUT_TOKENS,
    MAX_OUTPUT_TOKENS,
    MAX_REQUESTS,
    MAX_SPAN_S,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Endpoint, Images, Lane, Plan, Source, Stage, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.files import (
    HEAD_CHARS,
    MAX_LINE_BYTES,
    decode_json,
    file_digest,
    is_parquet,
    numbered_lines,
    open_text,
    open_to_write,
)
from llmbench.sources.recordings import RecordedRow, read_recorded
from llmbench.sources.requests import FileRequests, checked_sampling

FORMAT = "llmbench"
RECORDING_FORMAT = "recording"
VERSION_FIELD = "llmbench_trace"
VERSION = 1
RUN_FOLDER_FILE = "plan.jsonl"
MAX_ID = 2**63 - 1


class Tenant(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A lane of a mix, without its conversations."""

    source: Source
    seed: int
    concurrency: int | None = None
    duration_s: float | None = None
    stages: tuple[Stage, ...] = ()
    corpus: str | None = None


class Header(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The fields of a plan, with the number of its conversations in their place."""

    llmbench_trace: int
    endpoint: Endpoint
    seed: int = 0
    concurrency: int | None = None
    duration_s: float | None = None
    conversations: int | None = None
    """The number of conversations, which shows whether the file was cut short."""
    source: Source | None = None
    stream: bool = True
    stages: tuple[Stage, ...] = ()
    tenants: dict[str, Tenant] = {}
    corpus: str | None = None
    recorded_at: str | None = None
    """When `llmbench record` began. The lines of a recording are RecordedRows."""


_SECONDS, _USERS, _SIDE = (0, MAX_SPAN_S), (0, MAX_CONCURRENCY), (1, MAX_IMAGE_SIDE)
_LOAD = {"seed": (0, MAX_ID), "concurrency": (1, MAX_CONCURRENCY), "duration_s": (1e-9, MAX_SPAN_S)}
# fmt: off
RANGES: dict[type, Mapping[str, tuple[float, int]]] = {
    Header: _LOAD,
    Tenant: _LOAD,
    Stage: {"end_s": _SECONDS, "concurrency": _USERS, "to_concurrency": _USERS},
    Turn: {"max_tokens": (0, MAX_OUTPUT_TOKENS), "at_s": _SECONDS, "think_s": _SECONDS, "cancel_after_s": _SECONDS,
           "cancel_after_tokens": (1, MAX_OUTPUT_TOKENS)},
    Synthetic: {"length": (1, MAX_INPUT_TOKENS), "block_size": (0, MAX_INPUT_TOKENS), "stream": (0, MAX_ID),
                "count": (1, MAX_BATCH_SIZE)},
    Images: {"count": (1, MAX_IMAGES), "width": _SIDE, "height": _SIDE},
}
# fmt: on


def write_trace(plan: Plan, path: Path | str) -> None:
    """The header names the usual endpoint and streaming, and only the turns that differ name their own."""
    first = plan.lanes[0]
    usual = Counter(turn.endpoint for turn in first.turns()).most_common(1)
    endpoint = (usual and usual[0][0]) or "chat"
    stream = {turn.stream for turn in first.turns() if turn.max_tokens} != {False}
    loads = {
        lane.tenant: {key: getattr(lane, key) for key in Tenant.__struct_fields__} for lane in plan.lanes
    }
    fields = loads.get(None) or {"source": plan.source, "seed": plan.seed, "stages": plan.stages}
    tenants = {name: Tenant(**load) for name, load in loads.items() if name}
    header = Header(
        VERSION, endpoint, conversations=len(plan.conversations), stream=stream, tenants=tenants, **fields
    )

    def saved(turn: Turn) -> Turn:
        own_stream = turn.stream if turn.max_tokens and turn.stream != stream else None
        return replace(
            turn, endpoint="" if turn.endpoint in (endpoint, None) else turn.endpoint, stream=own_stream
        )

    encode = msgspec.json.Encoder().encode
    try:
        with open_to_write(Path(path)) as file:
            file.write(encode(header) + b"\n")
            for each in plan.conversations:
                file.write(encode(replace(each, turns=tuple(map(saved, each.turns)))) + b"\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}") from None


def is_trace(path: Path) -> bool:
    if is_parquet(path):
        return False
    with open_text(path) as text:
        head = text.read(HEAD_CHARS).lstrip()
        if head.startswith("{") and "\n" not in head:
            head += text.readline(MAX_LINE_BYTES)
    return head.startswith("{") and f'"{VERSION_FIELD}"' in head.partition("\n")[0]


def read_located(path: Path) -> Plan | FileRequests:
    """As `read_trace`, with this file as the source of every lane."""
    read = read_trace(path)
    place = {"digest": file_digest(path), "location": str(path), "time_unit": "s"}
    if isinstance(read, FileRequests):
        return replace(read, source=replace(read.source, **place))

    def located(source: Source) -> Source:
        return replace(source, format=FORMAT, notes=(f"A saved plan of {source.name}.",), **place)

    plan = read.map_lanes(lambda lane: replace(lane, source=located(lane.source)))
    return replace(plan, mix=plan.mix and located(plan.mix))


def read_trace(path: Path) -> Plan | FileRequests:
    """A saved plan exactly as it was written, or a recording's requests."""
    header, rows = _open(path)
    if header.recorded_at is not None:
        requests, notes, warnings = read_recorded(rows, header.endpoint)
        if not requests:
            raise UserError(f"{path} is a recording with no request to replay. {' '.join(notes)}".strip())
        notes.insert(0, f"Traffic that was recorded at {header.recorded_at}.")
        source = Source(path.name, RECORDING_FORMAT, notes=tuple(notes), warnings=warnings)
        return FileRequests(requests, source, is_log=True, seed=header.seed)
    conversations = tuple(row for _, row in rows)
    if not conversations:
        raise UserError(f"{path} is empty: it has no conversations")
    if header.conversations not in (None, len(conversations)):
        raise UserError(
            f"{path} has {len(conversations):,} conversations, and its first line says "
            f"{header.conversations:,}. If you edited it, remove that line's `conversations`"
        )

    def settled(turn: Turn) -> Turn:
        endpoint = turn.endpoint or header.endpoint
        is_asked = header.stream if turn.stream is None else turn.stream
        return replace(turn, endpoint=endpoint, stream=is_asked and ENDPOINTS[endpoint].generates)

    header.source = header.source or Source(path.name, FORMAT)
    loads: dict[Any, Header | Tenant] = {**header.tenants} or {None: header}
    lanes = (
        Lane(own, tenant=name, **{key: getattr(load, key) for key in Tenant.__struct_fields__}).map_turns(
            settled
        )
        for name, load in loads.items()
        if (own := tuple(each for each in conversations if each.tenant == name))
    )
    return Plan(tuple(lanes), header.source if header.tenants else None, header.seed)


def _open(path: Path) -> tuple[Header, Iterator[tuple[int, Any]]]:
    lines = ((number, line) for number, line in numbered_lines(path) if not line.isspace())
    number, line = next(lines, (1, ""))
    version = decode_json(msgspec.json.Decoder(dict), line, path, number).get(VERSION_FIELD)
    if version != VERSION:
        raise UserError(f"{path} has {VERSION_FIELD} {version!r}, and this llmbench reads version {VERSION}")
    header: Header = decode_json(msgspec.json.Decoder(Header), line, path, number)
    try:
        _require_endpoint(header.endpoint)
        loads: list[Header | Tenant] = [header, *header.tenants.values()]
        for load in loads:
            _require_ranges(load, *load.stages)
            if any(stage.end_s < stage.start_s for stage in load.stages):
                raise ValueError("stages: one ends before it starts")
    except ValueError as error:
        raise UserError(f"{path}, line {number}, field {error}") from None
    return header, _rows(path, header, lines)


def _rows(path: Path, header: Header, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Conversation]]:
    decoder = msgspec.json.Decoder(RecordedRow if header.recorded_at else Conversation)
    ids: set[str] = set()
    is_timed: dict[str | None, bool] = {}
    for number, line in lines:
        try:
            row: Conversation = decode_json(decoder, line, path, number)
        except UserError:
            if not header.recorded_at or line.endswith("\n"):
                raise
            yield number, RecordedRow("", (), unusable="were still being written")
            return
        try:
            check_conversation(row, header.endpoint)
            if row.id in ids:
                raise ValueError(f"id: {row.id!r} appears twice")
            if row.tenant not in (header.tenants or [None]):
                raise ValueError(f"tenant: {row.tenant!r} is not among the `tenants` of the first line")
            timed = row.turns[0].at_s is not None
            if is_timed.setdefault(row.tenant, timed) != timed:
                raise ValueError("at_s: either every first turn has a time, or none has")
        except ValueError as error:
            raise UserError(f"{path}, line {number}, field {error}") from None
        ids.add(row.id)
        if len(ids) > MAX_REQUESTS:
            raise UserError(f"{path} is past the limit of {MAX_REQUESTS:,} conversations. Split it")
        yield number, row


def check_conversation(conversation: Conversation, endpoint: Endpoint) -> None:
    """Raises ValueError, with a message that starts with the field's name."""
    if not conversation.turns:
        raise ValueError("turns: is empty")
    for index, turn in enumerate(conversation.turns):
        _require_endpoint(turn.endpoint or endpoint)
        if ENDPOINTS[turn.endpoint or endpoint].generates and not turn.max_tokens:
            raise ValueError("max_tokens: must be above 0")
        if turn.after and not all(0 <= earlier < index for earlier in turn.after):
            raise ValueError(f"after: turn {index} can wait only for earlier turns, not {list(turn.after)}")
        if not (turn.prompt or turn.inputs) or not _has_roles(turn.prompt):
            raise ValueError("prompt: must be a text, a recipe, or messages with role and content")
        if not _has_roles(turn.answer):
            raise ValueError("answer: must be a text, or messages with role and content")
        _require_ranges(turn, turn.prompt, turn.inputs, turn.images)
        for recipe in (turn.prompt, turn.inputs):
            if not isinstance(recipe, Synthetic) or not recipe.blocks:
                continue
            if not (recipe.block_size and 0 <= min(recipe.blocks) <= max(recipe.blocks) <= MAX_ID):
                raise ValueError(f"blocks: need a block_size, and ids in [0, {MAX_ID:,}]")
        try:
            checked_sampling(turn.sampling or {})
        except ValueError as error:
            raise ValueError(f"sampling: {error}") from None


def _has_roles(messages: object) -> bool:
    return not isinstance(messages, list) or all(isinstance(each.get("role"), str) for each in messages)


def _require_endpoint(name: str) -> None:
    if name not in ENDPOINTS:
        raise ValueError(f"endpoint: must be one of {', '.join(ENDPOINTS)}, not {name[:40]!r}")


def _require_ranges(*parts: object) -> None:
    for part in parts:
        for field, (low, high) in RANGES.get(type(part), {}).items():
            if (value := getattr(part, field)) is not None and not low <= value <= high:
                raise ValueError(f"{field}: must be in [{low:g}, {high:,}], not {value}")
