"""Exact statistics of more whole numbers than memory could hold one by one."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Tally:
    """Keeps each distinct value once, with its count."""

    def __init__(self) -> None:
        self._parts: list[tuple[Integers, Integers]] = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        self._unmerged = 0

    @classmethod
    def of(cls, values: Integers, counts: Integers) -> "Tally":
        """A value may be given several times, and its counts are then added."""
        tally = cls()
        tally._parts.append((values, counts))
        return tally

    def add(self, values: Integers) -> None:
        distinct, counts = np.unique(values, return_counts=True)
        self._parts.append((distinct, counts))
        self._unmerged += len(distinct)
        if self._unmerged > 2 * len(self._parts[0][0]):  # merging costs no more than the adding did
            self.counted()

    def counted(self) -> tuple[Integers, Integers]:
        """The distinct values in order, and how often each came."""
        if len(self._parts) > 1:
            values, counts = map(np.concatenate, zip(*self._parts, strict=True))
            order = np.argsort(values, kind="stable")  # quick on runs that are already sorted
            values, counts = values[order], counts[order]
            firsts = np.flatnonzero(np.diff(values, prepend=values[:1] - 1))
            self._parts, self._unmerged = [(values[firsts], np.add.reduceat(counts, firsts))], 0
        return self._parts[0]

    def __len__(self) -> int:
        return int(self.counted()[1].sum())

    def mean_and_std(self) -> tuple[float, float]:
        values, counts = self.counted()
        mean = float(np.average(values, weights=counts))
        return mean, float(np.average((values - mean) ** 2, weights=counts) ** 0.5)

    def percentiles(self, percents: Iterable[float]) -> NDArray[np.float64]:
        """Interpolated linearly between ranks, as `numpy.percentile` does."""
        values, counts = self.counted()
        ranks_ends = np.cumsum(counts)
        ranks = np.array(list(percents)) / 100 * (ranks_ends[-1] - 1)
        below = values[np.searchsorted(ranks_ends, np.floor(ranks), side="right")]
        above = values[np.searchsorted(ranks_ends, np.ceil(ranks), side="right")]
        return np.asarray(below + (above - below) * (ranks % 1), dtype=float)
