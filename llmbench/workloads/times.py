"""A column of times as seconds from its earliest row."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from llmbench.config.workload import MAX_SPAN_S, UNITS_PER_SECOND, RecordingConfig
from llmbench.errors import UserError
from llmbench.workloads.arrivals import Floats
from llmbench.workloads.columns import UNIT_IN_NAME
from llmbench.workloads.files import RowFile

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EPOCH_RANGE_S = (1e9, 4e9)  # 2001 to 2096
DATES = "date and time"

ErrorAt = Callable[[int, str], UserError]


def read_times(
    file: RowFile, name: str, cells: Sequence[Any], rows: Sequence[int], workload: RecordingConfig
) -> tuple[Floats, str]:
    """The offsets, and the unit that was used. `rows` gives the index of each cell's row."""

    def error(index: int, problem: str) -> UserError:
        return file.error(rows[index], name, f"{str(cells[index])[:60]!r} {problem}")

    # What JSON usually holds is read without Arrow, which the light client lacks.
    if all((type(cell) in (int, float) and abs(cell) < 2**62) or _is_unix_ns(cell) for cell in cells):
        ticks = np.array([int(cell) if isinstance(cell, str) else cell for cell in cells])
        return offsets_s(ticks, workload.time_unit or UNIT_IN_NAME.get(name), error)
    with contextlib.suppress(ValueError, TypeError, IndexError):
        return offsets_s(np.array([_iso_us(cell) for cell in cells]), "us", error, are_dates=True)

    from llmbench.workloads.cells import Column, seconds

    return seconds(Column.of(file, name, cells, rows), workload)


def offsets_s(ticks: Any, unit: str | None, error: ErrorAt, *, are_dates: bool = False) -> tuple[Floats, str]:
    """With no unit, the ticks must be Unix times, whose size shows it."""
    if unit is None:
        fits = (each for each, per_s in UNITS_PER_SECOND.items() if _is_epoch(np.median(ticks) / per_s))
        if (unit := next(fits, None)) is None:
            raise error(len(ticks) - 1, "could be in any unit. Set workload.time_unit to s, ms, us or ns")
    label = DATES if are_dates else unit
    offsets = (ticks - ticks.min()) / UNITS_PER_SECOND[unit]
    if ticks.dtype.kind == "f" and not are_dates:  # drops the noise that subtraction leaves
        offsets = offsets.round(6 if ticks.max() / UNITS_PER_SECOND[unit] > 1e6 else 9)
    if offsets.max() > MAX_SPAN_S:
        outlier = int(np.abs(offsets - np.median(offsets)).argmax())
        raise error(outlier, f"makes the trace (in {label}) longer than a year, the limit")
    return offsets, label


def _is_epoch(time_s: float) -> bool:
    return bool(EPOCH_RANGE_S[0] <= time_s < EPOCH_RANGE_S[1])


def _is_unix_ns(cell: Any) -> bool:
    return isinstance(cell, str) and len(cell) == 19 and cell.isdecimal() and cell < "4"


def _iso_us(cell: str) -> int:
    if cell[4] != "-":
        raise ValueError("not ISO 8601")
    moment = datetime.fromisoformat(cell)
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)
