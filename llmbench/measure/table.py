"""A run's records as columns, from which any set of requests can be selected cheaply."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llmbench.measure.tally import Integers, Tally

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

TIMELINE_BIN_S = 0.1


@dataclass(frozen=True)
class Label:
    """One field that sorts requests into kinds, such as `status` or `tenant`."""

    code_of_value: dict[Any, int]
    code_of_cell: Integers


@dataclass(frozen=True)
class Columns:
    """Everything that is kept of a run's records.

    A cell is the set of requests that agree in every label. Chunk gaps are too many to keep for each request,
    so they are counted for each cell.
    """

    numbers: dict[str, Floats]
    """Each has one value for each request, with NaN where it is missing."""
    cell_of_row: Integers
    labels: dict[str, Label]
    gaps_us: dict[int, tuple[Integers, Integers]]
    """For each cell, the distinct gaps between output chunks, and how often each came, times its reply's weight."""
    accepted_per_position: dict[int, Counter[int]]
    tokens_by_bin: Floats
    """The output tokens received in each `TIMELINE_BIN_S` from the run's origin."""
    errors: Counter[str]
    invalid_reasons: Counter[str]


@dataclass(frozen=True, eq=False)
class RequestTable:
    """Some of a run's requests. `table["ttft_ms"]` gathers a column only when it is asked for."""

    columns: Columns
    rows: Integers | slice = field(default_factory=lambda: slice(None))
    _gathered: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, name: str) -> Floats:
        if name not in self._gathered:
            self._gathered[name] = self.columns.numbers[name][self.rows]
        return self._gathered[name]

    def has(self, label: str, *values: Any) -> Mask:
        """Which requests have one of `values` as their `label`."""
        known, codes = self.columns.labels[label].code_of_value, self._codes(label)
        found = np.zeros(len(self), bool)
        for value in values:
            if value in known:
                found |= codes == known[value]
        return found

    @cached_property
    def ok(self) -> Mask:
        return self.has("status", "ok")

    @cached_property
    def failed(self) -> Mask:
        return ~self.has("status", "ok", "gave_up")

    @cached_property
    def stopped(self) -> Mask:
        """The failed requests that were in flight when llmbench ended the run, as a search ends a probe."""
        return self.has("status", "cancelled") & np.isfinite(self["ended_s"])

    @property
    def commonest_error(self) -> str:
        """The most frequent error of the whole run, which must have had a failure."""
        return self.columns.errors.most_common(1)[0][0]

    def count_by(self, label: str) -> Counter[Any]:
        values = list(self.columns.labels[label].code_of_value)
        codes, counts = np.unique(self._codes(label), return_counts=True)
        return Counter({values[code]: int(count) for code, count in zip(codes, counts, strict=True)})

    def select(self, rows: Mask | Integers) -> "RequestTable":
        if rows.dtype == bool and rows.all():
            return self
        return RequestTable(self.columns, self.row_numbers[rows])

    def split(self, label: str) -> Iterator[tuple[Any, "RequestTable"]]:
        """The requests of each value of `label`, in the order of the values. None is left out."""
        values, codes = list(self.columns.labels[label].code_of_value), self._codes(label)
        if len(values) == 1:
            parts = {values[0]: self} if len(self) else {}
        else:
            order = np.argsort(codes, kind="stable")
            pieces = np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)
            parts = {values[codes[rows[0]]]: self.select(rows) for rows in pieces if len(rows)}
        return ((value, parts[value]) for value in sorted(parts.keys() - {None}))

    @cached_property
    def row_numbers(self) -> Integers:
        """Each request's place in `requests.jsonl`."""
        return np.arange(len(self)) if isinstance(self.rows, slice) else self.rows

    @cached_property
    def gaps_us(self) -> Tally:
        """The completed requests' chunk gaps. Select the table by labels only, so that it holds whole cells."""
        parts = [part for cell in self._ok_cells if (part := self.columns.gaps_us.get(cell))]
        return Tally(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def accepted_per_position(self) -> list[int]:
        """Like `gaps_us`, this needs whole cells."""
        counts = Counter[int]()
        for cell in self._ok_cells:
            counts.update(self.columns.accepted_per_position.get(cell, ()))
        return [counts[position] for position in range(len(counts))]

    @cached_property
    def _cells(self) -> Integers:
        return self.columns.cell_of_row[self.rows]

    @cached_property
    def _ok_cells(self) -> list[int]:
        return list(np.unique(self._cells[self.ok]).tolist())

    def _codes(self, label: str) -> Integers:
        return self.columns.labels[label].code_of_cell[self._cells]


def ratio(part: float | None, whole: float | None, times: float = 1) -> float | None:
    return None if part is None or not whole else times * part / whole
