"""The one way from a file to requests, with an account of every row that is left out."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from llmbench.config.workload import MAX_REQUESTS, DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Plan
from llmbench.sources import datasets, saved
from llmbench.sources.cells import Column, parse_numbers, seconds
from llmbench.sources.columns import label
from llmbench.sources.files import BATCH_ROWS, FieldError, plain_name
from llmbench.sources.formats import LABEL_ROLES, Format, open_source
from llmbench.sources.ledger import REPEATED, UnusableRowError
from llmbench.sources.nested import Row
from llmbench.sources.requests import NOTHING_RECORDED, FileRequests, Reading, Request
from llmbench.sources.sessions import order_steps

if TYPE_CHECKING:
    from llmbench.sources.table import Table

LOG_COUNTS = re.compile(r"(tokens|tokencount\w+|.usage)$")
LOG_SECONDS = re.compile(r"timetofirst")
JSON_BATCH_ROWS = 256  # a gateway's rows are large, and JSON seldom holds its numbers as text


def read_file(path: Path, workload: TraceConfig | DatasetConfig) -> "FileRequests | Table | Plan":
    """A file's single requests. A table of lengths stays in columns, and a saved plan is a plan already."""
    path = path / saved.RUN_FOLDER_FILE if (path / saved.RUN_FOLDER_FILE).is_file() else path
    if saved.is_trace(path):
        if not isinstance(workload, TraceConfig):
            raise UserError(
                f"{path} is not a file of prompts. Use workload=trace for a saved plan or a recording"
            )
        return saved.read_located(path)
    reading, layout = open_source(path, workload)
    if layout.reader is None and isinstance(workload, TraceConfig):
        from llmbench.sources.table import read_table  # it needs pyarrow, which the light client lacks

        return read_table(reading, layout, workload)
    return _read_requests(reading, layout)


def _read_requests(reading: Reading, layout: Format) -> FileRequests:
    """The requests have their times in seconds from the earliest."""
    file, ledger = reading.file, reading.ledger
    requests = _each_once(reading, list(_requests(reading, layout)))
    if not requests:
        problem = "has no request to replay" if layout.is_log else "is empty: it has no row to send"
        raise UserError(f"{file.path} {problem}. {' '.join([*file.notes(), *ledger.notes()])}".strip())
    needs_times = layout.is_log or reading.workload.keep_times
    is_timed = needs_times and any(each.start is not None for each in requests)
    unit = _set_times(reading, requests, layout.time_unit) if is_timed else None
    return FileRequests(order_steps(file, requests), reading.source(layout.name, unit), layout.is_log)


def _requests(reading: Reading, layout: Format) -> Iterator[Request]:
    assert layout.reader is not None
    file, ledger, is_gateways = reading.file, reading.ledger, layout.only_for is None
    read, seen = layout.reader(reading), set[object]()
    labelled = [role for role in LABEL_ROLES if role in reading.workload.columns]

    def complete_logged(request: Request, row: Row) -> None:
        if request.start is None:
            raise UnusableRowError("have no start time")
        if request.identity and request.identity in seen:  # exports of neighbouring periods overlap
            raise UnusableRowError(REPEATED)
        seen.add(request.identity)
        request.category = request.model
        for role in labelled:
            setattr(request, role, label(file.plain(row).get(reading.columns[role])))
        if not request.end:  # its place in its session can't be told
            request.session = None

    for index, (number, page) in enumerate(_rows(reading, is_gateways)):
        try:
            for row in layout.rows_of(page):
                ledger.rows += 1
                if ledger.rows > MAX_REQUESTS:
                    raise UserError(f"{file.path} is past the limit of {MAX_REQUESTS:,} rows. Split it")
                try:
                    request = read(row)
                    if is_gateways:
                        complete_logged(request, row)
                except UnusableRowError as reason:
                    ledger.leave_out(str(reason), [file.place(number)])
                    continue
                request.id, request.row = str(ledger.rows - 1), index
                yield request
        except FieldError as error:
            raise file.error(index, error.field, error.problem) from None


def _rows(reading: Reading, is_log: bool) -> Iterator[tuple[int, Row]]:
    """The numbered rows, with numbers in place of their text. In a batch, one cell can show how to read others."""
    file = reading.file
    kinds = {
        name: whole for role, whole in datasets.NUMBER_ROLES.items() for name in reading.roles.get(role, ())
    }
    if is_log:
        names = [*map(plain_name, file.fields)]
        kinds = dict.fromkeys(filter(LOG_COUNTS.search, names), True)
        kinds |= dict.fromkeys(filter(LOG_SECONDS.search, names), False)
    numbers = [(field, kinds[plain_name(field)]) for field in file.fields if plain_name(field) in kinds]
    rows, done = file.numbered_rows(), 0
    batch_rows = JSON_BATCH_ROWS if is_log and file.container != "csv" else BATCH_ROWS
    while batch := list(islice(rows, batch_rows)):
        by_index = {index: row for index, (_, row) in enumerate(batch, done)}
        for field, whole in numbers:
            parse_numbers(file, field, by_index, whole=whole)
        done += len(batch)
        yield from batch


def _each_once(reading: Reading, requests: list[Request]) -> list[Request]:
    """A framework, its SDK and the server may each log the same call, in spans that hold one another.

    The innermost of the client's spans is kept, because it is closest to what was sent.
    """

    def tokens(request: Request) -> int:
        return (request.turns[0].recorded or NOTHING_RECORDED).prompt_tokens or 0

    traced = {each.trace for each in requests if each.trace and not each.is_servers_view}
    within = Counter[object]()
    for each in requests:
        if each.parent and not each.is_servers_view:
            within[each.parent] += tokens(each)

    def is_repeat(request: Request) -> bool:
        if request.is_servers_view:
            return request.trace in traced
        return request.identity in within and tokens(request) in (0, within[request.identity])

    repeats = [f"row {each.row + 1}" for each in requests if is_repeat(each)]
    reading.ledger.leave_out(REPEATED, repeats, len(repeats))
    return [each for each in requests if not is_repeat(each)] if repeats else requests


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

    def after_ms(start_s: float | None, cell: object) -> float | None:
        at_s = None if cell is None else next_s()
        return None if start_s is None or at_s is None or at_s < start_s else round((at_s - start_s) * 1e3, 3)

    for each in requests:
        start_s, recorded = None if each.start is None else next_s(), each.turns[0].recorded
        if (e2el_ms := after_ms(start_s, each.end)) is not None:
            recorded = replace(recorded or NOTHING_RECORDED, e2el_ms=e2el_ms)
        if (ttft_ms := after_ms(start_s, each.first_token)) is not None:
            recorded = replace(recorded or NOTHING_RECORDED, ttft_ms=ttft_ms)
        each.turns = (replace(each.turns[0], at_s=start_s, recorded=recorded), *each.turns[1:])
        each.start = each.end = each.first_token = None
    return unit
