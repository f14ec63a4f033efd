"""The server's and the GPUs' samples, as a series for each name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from llmbench.core.records import Sample
from llmbench.measure.table import Floats
from llmbench.measure.windows import Window

Series = tuple[Floats, Floats]
"""Seconds from the run's origin, and the values there."""


def series_by_name(samples: Iterable[Sample]) -> dict[str, Series]:
    pairs: dict[str, list[tuple[float, float]]] = {}
    for sample in samples:
        for name, value in sample.values.items():
            pairs.setdefault(name, []).append((sample.at_s, value))
    return {name: tuple(np.array(each, dtype=float).T) for name, each in pairs.items()}


@dataclass(frozen=True)
class Telemetry:
    series: dict[str, Series]
    windows: Sequence[Window] | None = None
    """None takes every sample."""

    def values(self, name: str) -> Floats:
        times_s, values = self.series.get(name, (np.zeros(0), np.zeros(0)))
        if self.windows is None:
            return values
        inside = np.zeros(len(values), bool)
        for window in self.windows:
            inside |= (window.start_s <= times_s) & (times_s <= window.end_s)
        return values[inside]

    def peak(self, name: str) -> float | None:
        return float(values.max()) if len(values := self.values(name)) else None

    def mean(self, name: str) -> float | None:
        return float(values.mean()) if len(values := self.values(name)) else None

    def growth(self, name: str) -> float | None:
        """How much a running total grew. None if it fell at some point, as it does when the server restarts."""
        times_s, totals = self.series.get(name, (np.zeros(0), np.zeros(0)))
        if len(totals) < 2 or self.has_reset(name):
            return None
        if self.windows is None:
            return float(totals[-1] - totals[0])
        edges_s = [(each.start_s, each.end_s) for each in self.windows if each.length_s]
        return float(np.diff(np.interp(edges_s, times_s, totals)).sum()) if edges_s else None

    def has_reset(self, name: str) -> bool:
        return name in self.series and bool((np.diff(self.series[name][1]) < 0).any())
