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

from llmbench.config.workload import MAX_SPAN_S, UNITS_PER_SECOND, RecordingConfig
from llmbench.errors import UserError
from llmbench.workloads.arrivals import Floats, Integers
from llmbench.workloads.columns import UNIT_IN_NAME
from llmbench.workloads.files import RowFile

EPOCH_RANGE_S = (1e9, 4e9)  # 2001 to 2096
NUMBER = r"^[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?$"
GROUP_SPACES = "[ '’\u00a0\u202f]"
MINUTES_AND_SECONDS = r"(?P<hour>\d):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-6]\d(?:[.,]\d+)?))?"
DAY_AND_MONTH = re.compile(r"(?<![\d./-])(\d{1,2})([./-])(\d{1,2})\2\d{2,4}")


@dataclass
class Column:
    file: RowFile
    name: str
    values: Any
    """An Arrow array with one value for each row."""

    def require(self, good: Any, problem: str) -> None:
        if not (good := np.asarray(good)).all():
            raise self.error(int(good.argmin()), problem)

    def error(self, index: int, problem: str) -> UserError:
        value = self.values[index].cast(pa.string()).as_py()
        return self.file.error(index, self.name, f"{value[:60]!r} {problem}" if value else "has no value")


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
    numbers = _numbers(column, whole=True)
    column.require(
        (numbers >= 0) & (numbers <= limit) & (numbers == np.floor(numbers)),
        f"is not a whole number of tokens from 0 to the limit of {limit:,}",
    )
    return np.asarray(numbers, np.int64)


def seconds(column: Column, workload: RecordingConfig, format_unit: str | None = None) -> tuple[Floats, str]:
    """Offsets from the earliest row, and the unit that was used."""
    column.require(column.values.is_valid(), "")
    kind, first = column.values.type, column.values[0].cast(pa.string()).as_py()
    if pa.types.is_duration(kind) or pa.types.is_timestamp(kind):
        ticks, unit, label = column.values.cast(pa.int64()).to_numpy(), kind.unit, "date and time"
    elif re.match(NUMBER, re.sub(GROUP_SPACES, "", first)) and not DAY_AND_MONTH.fullmatch(first):
        ticks = _numbers(column, whole=False)
        column.require(np.abs(ticks) < 2**62, "is not a time")
        unit = (
            workload.time_unit or UNIT_IN_NAME.get(column.name) or format_unit or _epoch_unit(column, ticks)
        )
        label = unit
    else:
        ticks, unit, label = _parse_dates(column, workload.day_first), "us", "date and time"
    offsets_s = (ticks - ticks.min()) / UNITS_PER_SECOND[unit]
    if ticks.dtype.kind == "f" and label != "date and time":  # drops the noise that subtraction leaves
        offsets_s = offsets_s.round(6 if ticks.max() / UNITS_PER_SECOND[unit] > 1e6 else 9)
    if offsets_s.max() > MAX_SPAN_S:
        outlier = int(np.abs(offsets_s - np.median(offsets_s)).argmax())
        raise column.error(outlier, f"makes the trace (in {label}) longer than a year, the limit")
    return offsets_s, label


def _epoch_unit(column: Column, ticks: Any) -> str:
    for unit, per_second in UNITS_PER_SECOND.items():
        if EPOCH_RANGE_S[0] <= np.median(ticks) / per_second < EPOCH_RANGE_S[1]:
            return unit
    raise column.error(len(ticks) - 1, "could be in any unit. Set workload.time_unit to s, ms, us or ns")


def _numbers(column: Column, *, whole: bool) -> Any:
    column.require(column.values.is_valid(), "")
    if pa.types.is_integer(column.values.type) or pa.types.is_floating(column.values.type):
        kind = pa.int64() if pa.types.is_signed_integer(column.values.type) else pa.float64()
        return column.values.cast(kind, safe=False).to_numpy()
    text = column.values.cast(pa.string())
    if not _matches(text, r"^\d+(\.\d+)?$").all():
        text = pc.replace_substring_regex(pc.utf8_trim_whitespace(text), GROUP_SPACES + r"(\d{3})", r"\1")
        column.require(_matches(text, NUMBER), "is not a number")
    for mark in ",.":
        if _groups_thousands(column, text, mark, whole):
            text = pc.replace_substring(text, mark, "")
    text = pc.replace_substring(text, ",", ".")
    column.require(~_matches(text, r"\..*\."), "is not a number")
    with contextlib.suppress(pa.ArrowInvalid):
        text[:1].cast(pa.int64())
        return text.cast(pa.int64()).to_numpy()
    return text.cast(pa.float64()).to_numpy()


def _groups_thousands(column: Column, text: Any, mark: str, whole: bool) -> bool:
    """Whether `mark` in this column is as in 1,234 for 1234. The other cells usually show it."""
    marked = np.asarray(pc.match_substring(text, mark))
    other = "." if mark == "," else ","
    if not marked.any():
        return False
    grouped = _matches(text, rf"^[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d+)?$")
    if not grouped[marked].all():
        return False
    if _matches(text, rf"[{mark}].*[.,]").any() or (whole and not marked.all()):
        return True
    if mark == "." and _matches(text, ",").any():
        return True
    is_decimal_mark = mark == ("," if column.file.separator == ";" else ".")
    if is_decimal_mark and not whole:
        return False
    if whole and column.file.container == "csv" and mark == column.file.separator:
        return True
    raise column.error(
        int(marked.argmax()), "could have decimals or thousands. Save it without the separator"
    )


def _matches(text: Any, pattern: str) -> Any:
    return np.asarray(pc.match_substring_regex(text, pattern))


def _parse_dates(column: Column, day_first: bool | None) -> Floats:
    """In microseconds. Only each distinct hour goes through the slow, tolerant parser."""
    # A web server's log has 16/Nov/2023:18:15.
    text = pc.replace_substring_regex(column.values.cast(pa.string()), r"(/\d{4}):", r"\1 ")
    column.require(_matches(text, MINUTES_AND_SECONDS), "is not a number, or a date with a time of day")
    column.require(
        ~_matches(text, r"^\d+:\d+([.,]\d+)?$"),
        "could be hours or minutes first. Save the whole date and time",
    )
    clock = pc.extract_regex(text, MINUTES_AND_SECONDS)
    second_texts = pc.replace_substring(pc.struct_field(clock, "seconds"), ",", ".")
    within_s = pc.utf8_lpad(second_texts, 1, "0").cast(pa.float64()).to_numpy()
    within_s = within_s + 60 * pc.struct_field(clock, "minutes").cast(pa.int64()).to_numpy()
    hours = pc.replace_substring_regex(text, MINUTES_AND_SECONDS, r"\1:00", max_replacements=1)
    distinct = pc.unique(hours)
    codes = pc.index_in(hours, distinct).to_numpy()
    spellings: list[str] = distinct.to_pylist()

    zone_names: set[str] = set()

    def read(day_first: bool) -> Floats:
        starts_s = np.empty(len(spellings))
        for code, spelling in enumerate(spellings):
            if (start_s := _parse_hour(spelling, day_first, zone_names)) is None:
                raise column.error(
                    int((codes == code).argmax()), "is not a date, or its zone is unclear. Use ISO 8601"
                )
            starts_s[code] = start_s
        return np.asarray(starts_s - starts_s.min())

    if day_first is None:
        day_first = _shows_day_first(spellings)
    starts_s = read(bool(day_first))
    if day_first is None and (differs := starts_s != read(True)).any():
        raise column.error(
            int(differs[codes].argmax()),
            "could be day or month first. Set workload.day_first to true or false",
        )
    return np.asarray((starts_s[codes] * 1e9 + (within_s * 1e9).round()) / 1e3)


def _shows_day_first(spellings: list[str]) -> bool | None:
    for date in filter(None, map(DAY_AND_MONTH.search, spellings)):
        if int(date[3]) > 12:
            return False
        if int(date[1]) > 12 or date[2] == ".":
            return True
    return None


def _parse_hour(text: str, day_first: bool, zone_names: set[str]) -> float | None:
    """A zone's bare name, such as PST, has no known offset, which matters only once there are two."""
    from dateutil import parser  # type: ignore[import-untyped]

    def offset_s(name: str | None, offset: int | None) -> int:
        if name and offset is None:
            zone_names.add(name)
        return offset or 0

    day_first = day_first and bool(DAY_AND_MONTH.search(text))
    with contextlib.suppress(ValueError, OverflowError):
        moment: datetime = parser.parse(
            text, default=datetime(2000, 1, 1), dayfirst=day_first, tzinfos=offset_s
        )
        return moment.timestamp() if len(zone_names) < 2 else None
    return None
