"""The one way from a file to requests: it finds the rows and their format, and accounts for what is left out."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Recorded, Source
from llmbench.sources import datasets, gateways, session_traces, spans
from llmbench.sources.cells import Column, parse_numbers, seconds
from llmbench.sources.columns import ROLES, find_columns, label, roles_for
from llmbench.sources.files import BATCH_ROWS, FieldError, file_digest, open_rows, plain_name
from llmbench.sources.ledger import REPEATED, UnusableRowError
from llmbench.sources.nested import Row, split_path
from llmbench.sources.requests import Reading, Request
from llmbench.sources.sessions import order_steps

TRACE_ROLES = (
    "time input_len output_len max_tokens hash_ids endpoint category adapter session think_s delay_ms"
)
LABEL_ROLES = ("category", "adapter", "session")
CONTENT_NAMES = {
    name
    for role in ("prompt", "messages", "body", "query", "input_len", "output_len")
    for name in ROLES[role]
}
LOG_HEADER_NAMES = {"calltype", "starttime", "modelparameters", "starttimeunixnano", "attributes", "spankind"}
LOG_COUNTS = re.compile(r"(tokens|tokencount\w+|usage)$")
LOG_SECONDS = re.compile(r"timetofirst")
JSON_BATCH_ROWS = 256  # a gateway's rows are large, and JSON seldom holds its numbers as text

RowReader = Callable[[Row], Request]


@dataclass(frozen=True)
class Format:
    name: str
    matches: Callable[[set[str]], object]
    """Takes the plain names of a file's fields."""
    reader: Callable[[Reading], RowReader] | None = None
    """None for a table of lengths, which is read by column."""
    only_for: type | None = None
    """The workload that can replay it. None for a gateway's log, which both can."""
    time_unit: str | None = None
    block_size: int | None = None
    category: str | None = None
    rows_of: Callable[[Row], Iterable[Row]] = lambda row: (row,)
    has_pauses_in_times: bool = False

    @property
    def is_log(self) -> bool:
        """Its rows are single requests, whose times also show what waited for what."""
        return self.only_for is None or self.has_pauses_in_times


def _has(*needs: str) -> Callable[[set[str]], bool]:
    """Each need is a name, or several with `|` between them."""
    return lambda names: all(names.intersection(each.split("|")) for each in needs)


def _is_span(names: set[str]) -> bool:
    has_columns = any(re.match("(attributes)?(genai|llm(input|token))", name) for name in names)
    has_attributes = has_columns or ("attributes" in names and not names & CONTENT_NAMES)
    return has_attributes and _has("starttime|starttimeunixnano")(names)


def _log(read: Callable[[Reading, Row], Request]) -> Callable[[Reading], RowReader]:
    return lambda reading: partial(read, reading)


_MOONCAKE = ("timestamp", "inputlength", "outputlength", "hashids")
_LANGFUSE = ("type", "starttime", "modelparameters|usagedetails|parentobservationid")
UNTIMED_ROWS = "(rows without a time)"
"""Stands among the names of a file's fields if some of its first rows have no time."""

# fmt: off
FORMATS = (  # the first that matches
    Format("litellm", _has("calltype", "starttime"), _log(gateways.read_litellm)),
    Format("langfuse", _has(*_LANGFUSE), _log(gateways.read_langfuse)),
    Format("opentelemetry", _is_span, _log(spans.read_span)),
    Format("weka", _has("requests", "blocksize"), session_traces.WekaReader, TraceConfig, "s",
           rows_of=session_traces.weka_requests, has_pauses_in_times=True),
    Format("aiperf", _has("sessionid", "inputlength", UNTIMED_ROWS), session_traces.AiperfReader, TraceConfig, "ms"),
    Format("bailian", _has("chatid", *_MOONCAKE), None, TraceConfig, "s", 16, category="type"),
    Format("mooncake", _has(*_MOONCAKE), None, TraceConfig, "ms", 512),
    Format("burstgpt", _has("timestamp", "model", "requesttokens", "responsetokens"), None, TraceConfig, "s",
           category="model"),
    Format("azure", _has("timestamp", "contexttokens", "generatedtokens"), None, TraceConfig),
    Format("table", _has(), None, TraceConfig),
    Format("openai_batch", _has("body", "url"), datasets.DatasetReader, DatasetConfig),
    Format("sharegpt", _has("conversations"), datasets.DatasetReader, DatasetConfig),
    Format("aiperf", _has("sessionid", "delay", "timestamp"), datasets.DatasetReader, DatasetConfig, "ms"),
    Format("prompts", _has(), datasets.DatasetReader, DatasetConfig),
)
# fmt: on
SELF_EVIDENT = FORMATS[:4]
"""The formats whose fields show that an object is a row, though they have no usual column of prompts or lengths."""


def open_source(path: Path, workload: TraceConfig | DatasetConfig) -> tuple[Reading, Format]:
    roles = roles_for(workload, TRACE_ROLES if isinstance(workload, TraceConfig) else datasets.ROLES)
    # A path into nested JSON counts by its first step.
    named = {role: plain_name("".join(split_path(column)[:1])) for role, column in workload.columns.items()}
    own_content = {name for role, name in named.items() if role not in LABEL_ROLES}

    def likeness(fields: Collection[str]) -> int:
        names = {*map(plain_name, fields)}
        is_format = any(each.matches(names) for each in SELF_EVIDENT)
        return 3 if names & own_content else 2 if is_format else int(bool(names & CONTENT_NAMES))

    known = {name for names in roles.values() for name in names} | {*named.values()}
    file = open_rows(path, known | LOG_HEADER_NAMES | {"prompt", "messages"}, workload.rows, likeness)
    reading = Reading(file, workload, roles, find_columns(file, roles, workload))
    names, time = {*map(plain_name, file.fields)}, reading.columns.get("time")
    if (
        "sessionid" in names
        and "inputlength" in names
        and any(time not in file.plain(row) for row in file.sample())
    ):
        names.add(UNTIMED_ROWS)
    # A user who names the prompts' or the lengths' columns reads a log as a plain table.
    usable = (
        each
        for each in FORMATS
        if (isinstance(workload, each.only_for) if each.only_for else not own_content)
    )
    return reading, next(each for each in usable if each.matches(names))


def source_of(reading: Reading, layout: Format, time_unit: str | None) -> Source:
    file, ledger = reading.file, reading.ledger
    under = [f"The rows are those under {'.'.join(file.wrapper)}."] if file.wrapper else []
    notes = (*file.notes(), *ledger.notes(), *under)
    return Source(
        file.path.name,
        layout.name,
        file_digest(file.path),
        str(file.path),
        time_unit,
        notes,
        ledger.warnings(),
    )


def read_requests(reading: Reading, layout: Format) -> tuple[list[Request], Source]:
    """The file's requests, with their times in seconds from the earliest."""
    assert layout.reader is not None
    file, ledger, is_gateways = reading.file, reading.ledger, layout.only_for is None
    read, requests, seen = layout.reader(reading), [], set[object]()
    labelled = [role for role in LABEL_ROLES if is_gateways and role in reading.workload.columns]
    for index, (number, page) in enumerate(_rows(reading, is_gateways)):
        try:
            for row in layout.rows_of(page):
                ledger.rows += 1
                if ledger.rows > MAX_REQUESTS:
                    raise UserError(f"{file.path} is past the limit of {MAX_REQUESTS:,} rows. Split it")
                try:
                    request = read(row)
                    if is_gateways and request.start is None:
                        raise UnusableRowError("have no start time")
                    if request.identity in seen:  # exports of neighbouring periods overlap
                        raise UnusableRowError(REPEATED)
                except UnusableRowError as reason:
                    ledger.leave_out(str(reason), [file.place(number)])
                    continue
                request.id, request.row = str(ledger.rows - 1), index
                if is_gateways:
                    request.category = request.model
                    for role in labelled:
                        setattr(request, role, label(file.plain(row).get(reading.columns[role])))
                    request.session = request.session if request.end else None  # its place can't be told
                if request.identity:
                    seen.add(request.identity)
                requests.append(request)
        except FieldError as error:
            raise file.error(index, error.field, error.problem) from None
    requests = _without_echoes(reading, requests)
    if not requests:
        problem = "has no request to replay" if layout.is_log else "is empty: it has no row to send"
        raise UserError(f"{file.path} {problem}. {' '.join([*file.notes(), *ledger.notes()])}".strip())
    is_timed = (layout.is_log or reading.workload.keep_times) and any(
        each.start is not None for each in requests
    )
    unit = _set_times(reading, requests, layout.time_unit) if is_timed else None
    return order_steps(file, requests), source_of(reading, layout, unit)


def _rows(reading: Reading, is_log: bool) -> Iterator[tuple[int, Row]]:
    """The numbered rows, with numbers in place of their text. In a batch, one cell can show how to read others."""
    file = reading.file
    kinds = {
        name: whole for role, whole in datasets.NUMBER_ROLES.items() for name in reading.roles.get(role, ())
    }
    if is_log:
        names = (
            name
            for name in map(plain_name, file.fields)
            if LOG_COUNTS.search(name) or LOG_SECONDS.search(name)
        )
        kinds = {name: not LOG_SECONDS.search(name) for name in names if name != "usage"}
    numbers = [(field, kinds[plain_name(field)]) for field in file.fields if plain_name(field) in kinds]
    rows, done = file.numbered_rows(), 0
    while batch := list(
        islice(rows, BATCH_ROWS if file.container == "csv" or not is_log else JSON_BATCH_ROWS)
    ):
        for field, whole in numbers:
            parse_numbers(
                file, field, {index: row for index, (_, row) in enumerate(batch, done)}, whole=whole
            )
        done += len(batch)
        yield from batch


def _without_echoes(reading: Reading, requests: list[Request]) -> list[Request]:
    traced = {each.trace for each in requests if each.trace and not each.is_servers_view}
    echoes = [f"row {each.row + 1}" for each in requests if each.is_servers_view and each.trace in traced]
    reading.ledger.leave_out(REPEATED, echoes, len(echoes))
    return [each for each in requests if not (each.is_servers_view and each.trace in traced)]


def _set_times(reading: Reading, requests: list[Request], format_unit: str | None) -> str:
    """All of a file's times are read as one column, so that they have one unit and one origin."""
    file, name, started = reading.file, reading.columns.get("time", "time"), set[object]()
    cells, rows = [], []
    for each in requests:
        if each.start is None and not each.after and (each.session is None or each.session not in started):
            raise file.error(each.row, name, "has no value. Fill it, or set workload.keep_times=false")
        started.add(each.session)
        own = [cell for cell in (each.start, each.end, each.first_token) if cell is not None]
        cells += own
        rows += [each.row] * len(own)
    times_s, unit = seconds(Column(file, name, cells, rows), reading.workload, format_unit)
    next_s = iter(times_s.tolist()).__next__
    for each in requests:
        start_s, *later_s = (
            None if cell is None else next_s() for cell in (each.start, each.end, each.first_token)
        )
        turn = replace(each.turns[0], at_s=start_s)
        if start_s is not None and later_s != [None, None]:
            e2el_ms, ttft_ms = (
                None if at_s is None or at_s < start_s else round((at_s - start_s) * 1e3, 3)
                for at_s in later_s
            )
            recorded = turn.recorded or Recorded()
            turn = replace(
                turn,
                recorded=replace(
                    recorded, e2el_ms=e2el_ms, ttft_ms=recorded.ttft_ms if ttft_ms is None else ttft_ms
                ),
            )
        each.turns, each.start, each.end, each.first_token = (turn, *each.turns[1:]), None, None, None
    return unit
