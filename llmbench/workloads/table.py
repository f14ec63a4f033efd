"""Reads chosen columns of a large file in batches, and keeps them compact."""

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

from llmbench.core.errors import UserError
from llmbench.workloads.cells import Column
from llmbench.workloads.files import BATCH_ROWS, TOTAL_LABEL, RowFile, open_parquet, plain_name
from llmbench.workloads.prefixes import Blocks

MAX_ROWS = 50_000_000
LABEL_ROLES = ("category", "adapter", "endpoint")
# Whole numbers and ISO dates are converted batch by batch, which takes a third of the memory that text does.
COMPACT_TYPES = (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC"))

Batch = dict[str, Any]
"""The values of each column, by its plain name, as an Arrow array or a list."""


@dataclass
class Table:
    rows: int
    columns: dict[str, Column]
    """The times and the lengths, by role."""
    labels: dict[str, tuple[Any, Any]]
    """For each of LABEL_ROLES that the file has: the distinct labels, and each row's index among them."""
    blocks: Blocks | None
    """The `hash_ids`, renumbered from 0 in order of appearance."""


def read_table(file: RowFile, columns: dict[str, str]) -> Table:
    """`columns` gives the plain name of the column for each role."""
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


def _collect(file: RowFile, columns: dict[str, str], batches: Iterator[Batch]) -> Table:
    chunks: dict[str, list[Any]] = defaultdict(list)
    numbering: dict[Any, int] = defaultdict(count().__next__)
    block_counts: list[int] = []
    block_ids, rows = [], 0
    for batch in batches:
        for role, name in columns.items():
            values = batch[name]
            if role == "hash_ids":
                cells = values if isinstance(values, list) else values.to_pylist()
                lists = [_block_list(file, rows + index, name, cell) for index, cell in enumerate(cells)]
                block_ids.append(np.array([numbering[each] for ids in lists for each in ids], np.int64))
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
    blocks = Blocks.from_counts(np.concatenate(block_ids), block_counts) if block_ids else None
    return Table(rows, values, labels, blocks)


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
    if cell is None or isinstance(cell, str):
        return re.findall(r"[-\w]+", cell or "")
    if not isinstance(cell, list) or not {*map(type, cell)} <= {int, str, float}:
        raise file.error(index, name, "must be a list of ids")
    return cell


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
