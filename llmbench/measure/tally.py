"""Exact statistics of more whole numbers than memory could hold one by one."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

NONE = np.zeros(0, np.int64)
MIN_MERGE = 4_000_000


class Tally:
    """Keeps each distinct value once, with its count."""

    def __init__(self, values: Integers = NONE, counts: Integers = NONE) -> None:
        """A value may be given several times, and its counts are then added."""
        self._counted = _summed(values, counts)
        self._pending: list[Integers] = []
        self._pending_size = 0

    def add(self, values: Integers) -> None:
        self._pending.append(values)
        self._pending_size += len(values)
        # Values wait until there are so many that merging them costs less than sorting them.
        if self._pending_size > max(MIN_MERGE, 2 * len(self._counted[0])):
            self.counted()

    def counted(self) -> tuple[Integers, Integers]:
        """The distinct values in order, and how often each came."""
        if self._pending:
            added = np.unique(np.concatenate(self._pending), return_counts=True)
            self._counted = _summed(*map(np.concatenate, zip(self._counted, added, strict=True)))
            self._pending, self._pending_size = [], 0
        return self._counted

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


def _summed(values: Integers, counts: Integers) -> tuple[Integers, Integers]:
    order = np.argsort(values, kind="stable")  # quick on runs that are already sorted
    values, counts = values[order], counts[order]
    firsts = np.flatnonzero(np.diff(values, prepend=values[:1] - 1))
    return values[firsts], np.add.reduceat(counts, firsts)
