"""Turns columns of text into counts and seconds, however a spreadsheet or a log spelt them."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from llmbench.config.workload import RecordingConfig
from llmbench.errors import UserError
from llmbench.workloads.arrivals import Floats, Integers
from llmbench.workloads.columns import UNIT_IN_NAME
from llmbench.workloads.files import RowFile
from llmbench.workloads.times import offsets_s

NUMBER = r"^[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$"
GROUP_SPACES = "[ '’\u00a0\u202f]"
MINUTES_AND_SECONDS = r"(?P<hour>\d):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-6]\d(?:[.,]\d+)?))?"
DAY_AND_MONTH = re.compile(r"(?<![\d./-])(\d{1,2})([./-])(\d{1,2})\2\d{2,4}")


@dataclass
class Column:
    file: RowFile
    name: str
    values: Any
    """An Arrow array."""
    rows: Sequence[int] | None = None
    """The index of the row that each value is from. None: there is one value for each row."""

    @classmethod
    def of(
        cls, file: RowFile, name: str, cells: Sequence[Any], rows: Sequence[int] | None = None
    ) -> "Column":
        stripped = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        return cls(file, name, compact(to_arrow(stripped)), rows)

    def set_to_zero(self, where: Any) -> None:
        self.values = pc.if_else(where, "0", self.values.cast(pa.string()))

    def require(self, good: Any, problem: str) -> None:
        if not (good := np.asarray(good)).all():
            raise self.error(int(good.argmin()), problem)

    def error(self, index: int, problem: str) -> UserError:
        value = self.values[index].cast(pa.string()).as_py()
        row = index if self.rows is None else self.rows[index]
        return self.file.error(row, self.name, f"{value[:60]!r} {problem}" if value else "has no value")


def to_arrow(values: Sequence[Any]) -> Any:
    with contextlib.suppress(pa.ArrowException, OverflowError):
        array = pa.array(values)
        if not pa.types.is_nested(array.type):
            return array
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def compact(values: Any) -> Any:
    """Whole numbers and ISO dates leave text at once, which takes a third of the memory."""
    if pa.types.is_string(values.type):
        for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
            with contextlib.suppress(pa.ArrowInvalid):
                values[:1].cast(kind)  # a cast that fails on every row is slow
                return values.cast(kind)
    return values


def join_chunks(chunks: list[Any]) -> Any:
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.string()) for chunk in chunks]
    return pa.chunked_array(chunks)


def token_counts(column: Column, limit: int) -> Integers:
    counts = numbers(column, whole=True)
    column.require(
        (counts >= 0) & (counts <= limit) & (counts == np.floor(counts)),
        f"is not a whole number of tokens from 0 to the limit of {limit:,}",
    )
    return np.asarray(counts, np.int64)


def seconds(column: Column, workload: RecordingConfig, format_unit: str | None = None) -> tuple[Floats, str]:
    """Offsets from the earliest row, and the unit that was used."""
    column.require(column.values.is_valid(), "")
    kind, first = column.values.type, column.values[0].cast(pa.string()).as_py()
    if pa.types.is_duration(kind) or pa.types.is_timestamp(kind):
        return offsets_s(column.values.cast(pa.int64()).to_numpy(), kind.unit, column.error, are_dates=True)
    if not re.match(NUMBER, re.sub(GROUP_SPACES, "", first)) or DAY_AND_MONTH.fullmatch(first):
        return offsets_s(_parse_dates(column, workload.day_first), "us", column.error, are_dates=True)
    ticks = numbers(column, whole=False)
    column.require(np.abs(ticks) < 2**62, "is not a time")
    return offsets_s(ticks, workload.time_unit or UNIT_IN_NAME.get(column.name) or format_unit, column.error)


def numbers(column: Column, *, whole: bool) -> Any:
    """Arrow parses them, once the thousands separators are gone and the decimal mark is a point."""
    column.require(column.values.is_valid(), "")
    if pa.types.is_integer(column.values.type) or pa.types.is_floating(column.values.type):
        kind = pa.int64() if pa.types.is_signed_integer(column.values.type) else pa.float64()
        return column.values.cast(kind, safe=False).to_numpy()
    text = pc.utf8_trim_whitespace(column.values.cast(pa.string()))
    if not _matches(text, r"^\d+$").all():
        text = pc.replace_substring_regex(text, GROUP_SPACES + r"(\d{3})", r"\1")
        if mark := _thousands_mark(column, text, whole):
            text = pc.replace_substring(text, mark, "")
        text = pc.replace_substring(text, ",", ".")
        column.require(_matches(text, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), "is not a number")
    return text.cast(
        pa.int64() if _matches(text, r"^-?\d{1,18}$|^[1-8]\d{18}$").all() else pa.float64()
    ).to_numpy()


def _thousands_mark(column: Column, text: Any, whole: bool) -> str | None:
    """The mark that groups thousands in this column, as the comma does in 1,234, if one does."""
    file = column.file
    for mark, other in (",.", ".,"):
        marked = np.asarray(pc.match_substring(text, mark))
        grouped = rf"^[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d+)?$"
        if not marked.any() or not _matches(text.filter(marked), grouped).all():
            continue
        shown_by_a_cell = _matches(text, rf"[{mark}].*[.,]").any() or (
            mark == "." and _matches(text, ",").any()
        )
        if shown_by_a_cell or (
            whole and (not marked.all() or (file.container, file.separator) == ("csv", mark))
        ):
            return mark
        if whole and not _matches(text, r"[.,]000$").all():  # 1.200 is no whole number
            return mark
        if whole or mark != ("," if file.separator == ";" else "."):
            problem = "could have decimals or thousands. Save it without the separator"
            raise column.error(int(marked.argmax()), problem)
    return None


def _matches(text: Any, pattern: str) -> Any:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _parse_dates(column: Column, day_first: bool | None) -> Floats:
    """In microseconds. dateutil is slow, so it gets each distinct hour once, and the minutes are added after."""
    text = column.values.cast(pa.string())
    text = pc.replace_substring_regex(text, r"(/\d{4}):", r"\1 ")  # as in a web server's 16/Nov/2023:18:15
    column.require(_matches(text, MINUTES_AND_SECONDS), "is not a number, or a date with a time of day")
    is_clock_alone = _matches(text, r"^\d+:\d+([.,]\d+)?$")
    column.require(~is_clock_alone, "could be hours or minutes first. Save the whole date and time")
    clock = pc.extract_regex(pc.replace_substring(text, ",", "."), MINUTES_AND_SECONDS)
    minutes, within_minute_s = (
        pc.utf8_lpad(pc.struct_field(clock, part), 1, "0").cast(pa.float64()).to_numpy()
        for part in ("minutes", "seconds")
    )
    hours = pc.replace_substring_regex(text, MINUTES_AND_SECONDS, r"\1:00", max_replacements=1)
    distinct = pc.unique(hours)
    codes, spellings = pc.index_in(hours, distinct).to_numpy(), distinct.to_pylist()
    readings = [_unix_times_s(spellings, order)[codes] for order in _day_orders(spellings, day_first)]
    column.require(~np.isnan(readings[0]), "is not a date, or its zone is unclear. Use ISO 8601")
    starts_s, other_starts_s = (each - each.min() for each in (readings[0], readings[-1]))
    problem = "could be day or month first. Set workload.day_first to true or false"
    column.require(starts_s == other_starts_s, problem)
    return np.asarray((starts_s * 1e9 + ((60 * minutes + within_minute_s) * 1e9).round()) / 1e3)


def _day_orders(spellings: list[str], day_first: bool | None) -> list[bool]:
    """The values of `day_first` that are possible. dateutil would decide again for each date, and say nothing."""
    if day_first is not None:
        return [day_first]
    for date in filter(None, map(DAY_AND_MONTH.search, spellings)):
        if max(int(date[1]), int(date[3])) > 12 or date[2] == ".":
            return [int(date[3]) <= 12]
    return [False, True]


def _unix_times_s(spellings: list[str], day_first: bool) -> Floats:
    """NaN for what is no date. A zone's bare name, such as PST, has no known offset, so only one may appear."""
    from dateutil import parser  # type: ignore[import-untyped]

    zone_names: set[str] = set()

    def offset_s(name: str | None, offset: int | None) -> int:
        zone_names.update([name] if name and offset is None else [])
        return offset or 0

    times_s = np.full(len(spellings), np.nan)
    for index, text in enumerate(spellings):
        swapped = day_first and bool(DAY_AND_MONTH.search(text))
        with contextlib.suppress(ValueError, OverflowError):
            moment = parser.parse(text, default=datetime(2000, 1, 1), dayfirst=swapped, tzinfos=offset_s)
            times_s[index] = moment.timestamp() if len(zone_names) < 2 else np.nan
    return times_s
