"""Reads a table of times and lengths by column, in batches, so that millions of rows need no object for each."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from llmbench.config.workload import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Source
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.cells import Column, Floats, Integers, numbers, seconds, token_counts
from llmbench.sources.columns import block_ids
from llmbench.sources.files import BATCH_ROWS, TOTAL_LABEL, FieldError, RowFile, open_parquet, plain_name
from llmbench.sources.formats import Format
from llmbench.sources.requests import Reading, endpoint_named

MAX_ROWS = 50_000_000
LABEL_ROLES = ("category", "adapter", "endpoint")
LATENCY_ROLES = ("ttft_ms", "e2el_ms")
# Whole numbers and ISO dates are converted batch by batch, which takes a third of the memory that text does.
COMPACT_TYPES = (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC"))

Batch = dict[str, Any]
"""The values of each column, by its plain name, as an Arrow array or a list."""
Columns = tuple[dict[str, Column], dict[str, tuple[Any, Any]], tuple[Integers, Integers] | None]
"""The times and lengths by role, the labels and the blocks."""


@dataclass
class Table:
    inputs: Integers
    outputs: Integers
    times_s: Floats | None
    usable: NDArray[np.bool_]
    labels: dict[str, tuple[Any, Any]]
    """For each of LABEL_ROLES that the file has: the distinct labels, and each row's index among them."""
    blocks: tuple[Integers, Integers] | None
    """All the `hash_ids`, renumbered from 0 in order of appearance, and how many each row has."""
    block_size: int
    latencies_ms: dict[str, Floats]
    """For each of LATENCY_ROLES that the file has: each row's recorded latency, or NaN."""
    source: Source


def read_table(reading: Reading, layout: Format, workload: TraceConfig) -> Table:
    file, ledger = reading.file, reading.ledger
    cells, labels, blocks = _read_columns(file, _chosen_columns(reading, layout, workload))
    ledger.rows = count = len(next(iter(cells.values())).values)

    def leave_out(reason: str, rows: NDArray[np.bool_]) -> None:
        ledger.leave_out(reason, (f"row {each + 1}" for each in np.flatnonzero(rows)), int(rows.sum()))

    is_sendable = generates = np.ones(count, np.bool_)
    if "endpoint" in labels and (apis := _endpoints(*labels.pop("endpoint"))):
        names, codes = labels["endpoint"] = apis
        is_sendable = (names != "")[codes]
        generates = np.array([bool(name) and ENDPOINTS[name].generates for name in names])[codes]
        if column := cells.get("output_len"):  # a row that generates nothing may leave it empty
            column.values = np.where(generates, np.asarray(column.values, object), 0).tolist()
        leave_out("go to an endpoint that llmbench doesn't send to", ~is_sendable)
    inputs, outputs = (
        token_counts(cells.pop(role), limit) if role in cells else np.ones(count, np.int64)
        for role, limit in (("input_len", MAX_INPUT_TOKENS), ("output_len", MAX_OUTPUT_TOKENS))
    )
    usable = is_sendable & (inputs > 0) & ((outputs > 0) | ~generates)
    if not usable.any():
        raise UserError(f"The selection is empty: every row of {file.path} has no input or no output tokens")
    leave_out("have no input or no output tokens", is_sendable & ~usable)
    if "numimages" in map(plain_name, file.fields):
        ledger.remarks[
            "Images are not sent. Each prompt is text, with the length that ContextTokens gives."
        ] = None
    times_s, unit = (
        seconds(cells.pop("time"), workload, layout.time_unit) if "time" in cells else (None, None)
    )
    block_size = (
        _block_size(reading, blocks[1], inputs, workload.block_size or layout.block_size) if blocks else 0
    )
    latencies_ms = {role: _latencies_ms(cells[role]) for role in LATENCY_ROLES if role in cells}
    source = reading.source(layout.name, unit)
    return Table(inputs, outputs, times_s, usable, labels, blocks, block_size, latencies_ms, source)


def _latencies_ms(column: Column) -> Floats:
    if isinstance(column.values, np.ndarray):
        values = np.array(numbers(column, whole=False), float)
    else:
        rows = [row for row, text in enumerate(column.texts()) if re.search(r"\d", text)]
        values = np.full(len(column.values), np.nan)
        values[rows] = numbers(
            Column(column.file, column.name, [column.values[row] for row in rows], rows), whole=False
        )
    return np.where(np.isfinite(values) & (values >= 0), values, np.nan)


def _chosen_columns(reading: Reading, layout: Format, workload: TraceConfig) -> dict[str, str]:
    file, columns = reading.file, reading.columns
    for role in ("session", "think_s", "delay_ms"):
        if columns.pop(role, None) and role in workload.columns:
            raise UserError(
                f"workload.columns.{role} is for logs and sessions. Each row of a table is sent at its own time"
            )
    if "max_tokens" in columns:
        columns.setdefault("output_len", columns.pop("max_tokens"))
    if layout.category and layout.category in map(plain_name, file.fields):
        columns.setdefault("category", layout.category)
    has_lengths = bool({"input_len", "output_len"} & {*columns})
    for role, is_needed, other_way in (
        ("input_len", workload.input_len is None, "use workload=dataset for a file of prompts"),
        ("input_len", "hash_ids" in columns, "remove the hash_ids, which need each row's input length"),
        ("output_len", workload.output_len is None, "set workload.output_len"),
        ("time", workload.keep_times or not has_lengths, "set workload.keep_times=false"),
    ):
        if is_needed and role not in columns:
            raise UserError(
                f"No column for {role}: {file.describe()}. Name one with +workload.columns.{role}=NAME, or {other_way}"
            )
    reading.ledger.unused_fields |= reading.unused_columns()
    needs_times = workload.keep_times or workload.start_s or not has_lengths
    return {role: name for role, name in columns.items() if needs_times or role not in ("time", "date")}


def _endpoints(labels: Any, codes: Any) -> tuple[Any, Any] | None:
    """Each label's API, or "" if llmbench doesn't send to it. None if the labels are not names of APIs at all."""
    names = np.array([endpoint_named(label or "completions") or "" for label in labels], object)
    are_apis = all(name or "/" in label for name, label in zip(names, labels, strict=True))
    return (names, codes) if are_apis and any(labels) and np.mean(names[codes] != "") >= 0.5 else None


def _block_size(reading: Reading, counts: Integers, inputs: Integers, size: int | None) -> int:
    if size is None:
        raise UserError(f"{reading.file.path} has hash_ids of an unknown size. Set workload.block_size")
    # Too many ids mean a smaller block. One to spare allows for a template that the length leaves out.
    if (too_many := (counts > -(-inputs // size) + 1) & (inputs > 0)).any():
        row = int(too_many.argmax())
        problem = f"{counts[row]} blocks of {size} tokens exceed the input of {inputs[row]}"
        raise reading.file.error(
            row,
            reading.columns["hash_ids"],
            f"{problem}. Set workload.block_size, and check workload.time_unit",
        )
    return size


def _read_columns(file: RowFile, columns: dict[str, str]) -> Columns:
    names = set(columns.values())
    if file.container == "parquet" and not file.paths:
        return _collect(file, columns, _parquet_batches(file, names))
    if (
        file.container == "csv"
        and file.path.suffix != ".xz"
        and not (file.paths or file.fenced or file.spaced)
    ):
        # Arrow is fast, but reads only clean tables. The row reader reads the others, or names the bad line.
        with contextlib.suppress(pa.ArrowInvalid, OSError):
            return _collect(file, columns, _csv_batches(file, names))
    return _collect(file, columns, _row_batches(file, names))


def _collect(file: RowFile, columns: dict[str, str], batches: Iterator[Batch]) -> Columns:
    chunks: dict[str, list[Any]] = defaultdict(list)
    numbering: dict[Any, int] = defaultdict(count().__next__)
    block_counts: list[int] = []
    numbered, rows = [], 0
    for batch in batches:
        for role, name in columns.items():
            values = batch[name]
            if role == "hash_ids":
                cells = values if isinstance(values, list) else values.to_pylist()
                lists = [_block_list(file, rows + index, name, cell) for index, cell in enumerate(cells)]
                numbered.append(np.array([numbering[each] for ids in lists for each in ids], np.int64))
                block_counts += map(len, lists)
            else:
                values = _to_arrow(values) if isinstance(values, list) else values
                keeps_text = role in LABEL_ROLES or (role in ("date", "time") and "date" in columns)
                chunks[role].append(values.cast(pa.string()) if keeps_text else _cast(values, *COMPACT_TYPES))
        rows += len(values)
        if rows > MAX_ROWS:
            raise UserError(f"{file.path} is past the limit of {MAX_ROWS:,} rows. Split it")
    if not rows:
        raise UserError(f"{file.path} is empty: it has no rows under its header")
    arrays = {role: _joined(chunks.pop(role)) for role in list(chunks)}
    if "date" in arrays:
        arrays["time"] = pc.binary_join_element_wise(arrays.pop("date"), arrays["time"], " ")
    if "time" in arrays and file.separator != ";":  # beside semicolons, a point may group thousands
        arrays["time"] = _cast(arrays["time"], pa.float64())
    labels = {role: _labels(arrays.pop(role)) for role in LABEL_ROLES if role in arrays}
    values = {role: Column(file, columns[role], _from_arrow(arrays.pop(role))) for role in list(arrays)}
    return values, labels, (np.concatenate(numbered), np.array(block_counts)) if numbered else None


def _to_arrow(values: list[Any]) -> Any:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if not pa.types.is_nested(array.type):
            return array
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _cast(values: Any, *kinds: Any) -> Any:
    """Converts text to the first of these types that fits every cell. Other values are returned as they are."""
    for kind in kinds if pa.types.is_string(values.type) else ():
        with contextlib.suppress(pa.ArrowInvalid):
            values[:1].cast(kind)  # a cast that fails on every row is slow
            return values.cast(kind)
    return values


def _joined(chunks: list[Any]) -> Any:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks)


def _from_arrow(values: Any) -> Any:
    kind = values.type
    if values.null_count:
        return values.cast(pa.string()).to_pylist()
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return values.to_numpy()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return values.cast(
            pa.int64() if pa.types.is_signed_integer(kind) else pa.float64(), safe=False
        ).to_numpy()
    return values.to_pylist()


def _labels(values: Any) -> tuple[Any, Any]:
    encoded = values.fill_null("").combine_chunks().dictionary_encode()
    names = [name.strip() or None for name in encoded.dictionary.to_pylist()]
    return np.array(names, object), encoded.indices.to_numpy()


def _block_list(file: RowFile, index: int, name: str, cell: Any) -> list[Any]:
    try:
        return block_ids(name, cell)
    except FieldError as error:
        raise file.error(index, name, error.problem) from None


def _csv_batches(file: RowFile, names: set[str]) -> Iterator[Batch]:
    positions = [str(position) for position in range(len(file.fields))]
    with pyarrow.csv.open_csv(
        file.path,
        pyarrow.csv.ReadOptions(column_names=positions, skip_rows=file.header_line, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=file.separator),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
    ) as reader:
        for batch in reader:
            if any(pc.any(pc.match_substring(column, "\n")).as_py() for column in batch.columns):
                raise pa.ArrowInvalid("An unclosed quote may have swallowed rows")
            cells = [pc.utf8_trim_whitespace(column) for column in batch.columns]
            filled = np.any([np.asarray(pc.binary_length(column)) for column in cells], axis=0)
            if filled.any():
                last = int(np.flatnonzero(filled)[-1])
                ends = (column[row].as_py() for column in cells for row in (0, last))
                repeats_header = pc.any(
                    pc.equal(cells[-1], pa.scalar(file.fields[-1].strip() or None, pa.string()))
                ).as_py()
                if repeats_header or any(re.match(f"{TOTAL_LABEL}|:?---", cell) for cell in ends):
                    raise pa.ArrowInvalid("A row may not be data")
                named = zip(map(plain_name, file.fields), cells, strict=True)
                yield {name: column.filter(filled) for name, column in named if name in names}


def _parquet_batches(file: RowFile, names: set[str]) -> Iterator[Batch]:
    with open_parquet(file.path) as table:
        for batch in table.iter_batches(columns=[each for each in file.fields if plain_name(each) in names]):
            yield {plain_name(name): batch[name] for name in batch.schema.names}


def _row_batches(file: RowFile, names: set[str]) -> Iterator[Batch]:
    rows = file.rows()
    while batch := list(islice(rows, BATCH_ROWS)):
        yield {name: [row.get(name) for row in batch] for name in names}
