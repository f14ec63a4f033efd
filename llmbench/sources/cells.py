"""Reads a column as numbers or as times, however a spreadsheet or a log spelt it.

`1,500` and `01/02/2024` each have two meanings, and libraries pick one for each cell without saying so. Here the
whole column is read both ways. If both readings fit and their results differ, the user is asked.
"""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmbench.config.workload import MAX_SPAN_S, UNITS_PER_SECOND, RecordingConfig
from llmbench.core.errors import UserError
from llmbench.sources.columns import UNIT_IN_NAME
from llmbench.sources.files import RowFile, plain_name
from llmbench.sources.nested import Row

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

NUMBER = re.compile(
    r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"  # 1234.5 or 1.2e3
    r"|[1-9]\d{0,2}([,\s'’])\d{3}(?:\1\d{3})*(?:\.\d*)?)"  # 1,234.5 or 1 234.5
)
SWAP_MARKS = str.maketrans(".,", ",.")
DAY_AND_MONTH = re.compile(r"(?<![\d./-])(\d{1,2})([./-])(\d{1,2})\2\d{2,4}")
MINUTES_AND_SECONDS = re.compile(r"(?<=\d):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?")
# dateutil refuses the first colon of 16/Nov/2023:18:15, and reads GMT+0100 as an hour behind UTC.
MISREAD_BY_DATEUTIL = re.compile(r"(?<=/\d{4}):|(GMT|UTC)(?=[-+]\d)")
UNIX_TIMES_S = (1e9, 4e9)  # the years 2001 to 2096
DATES = "date and time"


@dataclass
class Column:
    file: RowFile
    name: str
    values: Any
    """A NumPy array if the values are known to be numbers or times, and otherwise a list of cells."""
    rows: Sequence[int] | None = None
    """The index of the row that each value is from. The default is one value for each row."""

    def texts(self) -> list[str]:
        return ["" if cell is None else str(cell).strip() for cell in self.values]

    def require(self, good: Any, problem: str) -> None:
        if not (good := np.asarray(good)).all():
            raise self.error(int(good.argmin()), problem)

    def error(self, index: int, problem: str) -> UserError:
        text = "" if self.values[index] is None else str(self.values[index]).strip()
        row = index if self.rows is None else self.rows[index]
        return self.file.error(row, self.name, f"{text[:60]!r} {problem}" if text else "has no value")


def word(cell: Any) -> str:
    return str(cell or "").strip().lower()


def is_true(cell: Any) -> bool:
    return cell is True or (bool(cell) and word(cell) in ("true", "t", "1"))


def token_counts(column: Column, limit: int) -> Integers:
    counts = numbers(column, whole=True)
    column.require(
        (counts >= 0) & (counts <= limit) & (counts == np.floor(counts)),
        f"is not a whole number of tokens from 0 to the limit of {limit:,}",
    )
    return np.asarray(counts, np.int64)


def numbers(column: Column, *, whole: bool) -> Any:
    """`whole` says that the column holds counts, so that 1.200 can only mean 1200."""
    if isinstance(column.values, np.ndarray) and column.values.dtype.kind in "if":
        return column.values
    if (kinds := {*map(type, column.values)}) <= {int, float} and float in kinds:
        return np.array(column.values, np.float64)
    texts = column.texts()
    with contextlib.suppress(ValueError, OverflowError):
        return np.array([int(text) for text in texts], np.int64)  # a float would round Unix nanoseconds
    point = np.array([_number(text) for text in texts])
    comma = np.array([_number(text.translate(SWAP_MARKS)) for text in texts])
    as_decimals = np.where(np.isnan(point) | (np.abs(comma) < np.abs(point)), comma, point)
    column.require(~np.isnan(as_decimals), "is not a number")
    if np.isnan(point).any() != np.isnan(comma).any():  # a cell such as 0,5 shows the decimal mark
        return comma if np.isnan(point).any() else point
    unclear = np.abs(point - comma) > 0
    if not unclear.any():
        return as_decimals
    mark, separator = "." if "." in texts[unclear.argmax()] else ",", column.file.separator
    if whole and ((as_decimals % 1).any() or not unclear.all() or mark == separator):
        return np.fmax(point, comma)
    is_usual_decimal_mark = not whole and mark == ("," if separator == ";" else ".")
    column.require(
        ~unclear | is_usual_decimal_mark,
        "could have decimals or thousands. Save the file without thousands separators",
    )
    return as_decimals


def parse_numbers(file: RowFile, name: str, rows: dict[int, Row], *, whole: bool) -> None:
    """Converts the field `name` to a number in each row that holds it as text. `rows` are keyed by their index."""
    if spelt := [index for index, row in rows.items() if _has_digit(row.get(name))]:
        column = Column(file, plain_name(name), [rows[index][name] for index in spelt], spelt)
        for index, number in zip(spelt, numbers(column, whole=whole).tolist(), strict=True):
            rows[index][name] = number


def _has_digit(cell: Any) -> bool:
    """Other text, such as NULL, is left for the format to judge."""
    return isinstance(cell, str) and any(map(str.isdigit, cell))


def _number(text: str) -> float:
    return float(re.sub(r"[,\s'’]", "", text)) if NUMBER.fullmatch(text) else math.nan


def seconds(column: Column, workload: RecordingConfig, format_unit: str | None = None) -> tuple[Floats, str]:
    """Each row's seconds after the earliest row, and the unit in which the file gave its times."""
    first = str(column.values[0]).strip()
    ticks: Any
    if isinstance(column.values, np.ndarray) and column.values.dtype.kind in "mM":
        ticks, unit, label = column.values.view(np.int64), np.datetime_data(column.values.dtype)[0], DATES
    elif NUMBER.fullmatch(first) or NUMBER.fullmatch(first.translate(SWAP_MARKS)):
        ticks = numbers(column, whole=False)
        column.require(np.abs(ticks) < 2**62, "is not a time")
        named = workload.time_unit or UNIT_IN_NAME.get(column.name)
        unit = label = (
            named or unix_unit(ticks.min() if format_unit else np.median(ticks)) or format_unit or ""
        )
        if not unit:
            problem = (
                "could be in any unit. Set workload.time_unit to s, ms, us or ns. "
                "If it is a spreadsheet's count of days, format the column as a date and time instead"
            )
            raise column.error(len(ticks) - 1, problem)
    else:
        ticks, unit, label = _dates_s(column, workload.day_first), "s", DATES
    offsets_s = (ticks - ticks.min()) / UNITS_PER_SECOND[unit]
    if ticks.dtype.kind == "f":  # drops the noise that subtraction leaves
        offsets_s = offsets_s.round(6 if ticks.max() / UNITS_PER_SECOND[unit] > 1e6 else 9)
    if offsets_s.max() > MAX_SPAN_S:
        outlier = int(np.abs(offsets_s - np.median(offsets_s)).argmax())
        advice = "" if label == DATES else f". If the times are not in {unit}, set workload.time_unit"
        raise column.error(outlier, f"makes the trace longer than a year, which is the limit{advice}")
    return offsets_s, label


def unix_unit(time: float) -> str | None:
    """The unit in which this number is a Unix time of this century, if there is one."""
    low, high = UNIX_TIMES_S
    return next((unit for unit, per_s in UNITS_PER_SECOND.items() if low <= time / per_s < high), None)


def _dates_s(column: Column, day_first: bool | None) -> Floats:
    from dateutil import parser  # type: ignore[import-untyped]

    zone_names: set[str] = set()  # a bare name, such as PST, has no known offset, so only one may appear

    def zone_offset_s(name: str | None, offset_s: int | None) -> int:
        zone_names.update([name] if name and offset_s is None else [])
        return offset_s or 0

    @cache
    def hour_s(text: str, day_first: bool) -> float:
        date = DAY_AND_MONTH.search(text)
        with contextlib.suppress(ValueError, OverflowError):
            moment = parser.parse(
                text, default=datetime(2000, 1, 1), dayfirst=bool(date and day_first), tzinfos=zone_offset_s
            )
            if len(zone_names) < 2 and (not date or moment.day == int(date[1 if day_first else 3])):
                return float(moment.timestamp())
        return math.nan

    # dateutil is slow, so it reads each distinct hour once, and the minutes and seconds are added afterwards.
    hours, within_s = [], []
    for index, cell in enumerate(column.texts()):
        hour, *clock = MINUTES_AND_SECONDS.split(MISREAD_BY_DATEUTIL.sub(" ", cell), maxsplit=1)
        if not (clock or re.match(r"\d{4}-\d\d-\d\d", cell)):
            raise column.error(index, "is neither a number nor a date with a time of day")
        minute, second, rest = clock or ("0", None, "")
        if hour.isdecimal() and not second and re.fullmatch(r"[.,\d]*", rest):
            raise column.error(index, "could start with hours or minutes. Save the whole date and time")
        hours.append(f"{hour}:00{rest}" if clock else hour)
        within_s.append(60 * int(minute) + float((second or "0").replace(",", ".")))

    orders = [False, True] if day_first is None else [day_first]
    readings = [np.array([hour_s(hour, order) for hour in hours]) for order in orders]
    best = min(reversed(readings), key=lambda each: np.isnan(each).sum())
    column.require(
        ~np.isnan(best),
        "is not a date, or its zone or order of day and month differs from other rows'. Use ISO 8601",
    )
    other = readings[0] - readings[0].min()
    # A date with dots, such as 01.02.2024, always has the day first.
    if not np.isnan(other).any() and not re.search(r"\d\.\d+\.\d", hours[0]):
        problem = "could have the day or the month first. Set workload.day_first to true or false"
        column.require(best - best.min() == other, problem)
    return np.asarray(best - best.min() + within_s)
