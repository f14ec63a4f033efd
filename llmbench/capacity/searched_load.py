"""The number that a capacity search varies, and how it relates to the requests that are sent."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from llmbench.capacity.probe_plan import STRETCHES
from llmbench.measure.table import Floats

LEAD_IN_LATENCIES = 2  # the server starts empty, so it serves the first requests faster than later ones
LEAD_IN_SHARE = 0.1


@dataclass(frozen=True)
class Trace:
    """One lap of a recorded workload, at its own pace."""

    span_s: float
    at_s: Floats
    work: tuple[Floats, ...]
    """Ways to weigh each conversation: as one, by its input and by its output."""

    @property
    def rate(self) -> float:
        return len(self.at_s) / self.span_s

    def compare_start(self, length_s: float) -> tuple[float, float]:
        """How busy the trace's first `length_s` are, as a multiple of its busiest part and of its mean."""
        busiest, usual = [], []
        for work in self.work:
            totals = np.concatenate([[0], np.cumsum(work)])
            for window_s in (length_s, length_s / STRETCHES):
                sums = totals[np.searchsorted(self.at_s, self.at_s + window_s)] - totals[:-1]
                sent = sums[self.at_s <= self.at_s[0] + length_s - window_s].max()
                busiest.append(sent / sums.max())
                usual.append(sent / (totals[-1] * window_s / self.span_s))
        return float(min(busiest)), float(max(usual))


@dataclass(frozen=True)
class SearchedLoad:
    rate_per_load: float | None
    """Conversations a second for each unit of load. None in a closed loop, where the server sets the rate."""
    tenants: Collection[str] = ()
    """In a mix, the tenants whose requests make up the searched load."""
    trace: Trace | None = None
    skip_s: float = 0.0
    draw_arrivals: Callable[[int, float, int], Floats] | None = None
    """Gives arrival times for a count, a rate and a seed. None unless the arrivals are random."""
    other_traces: Collection[str] = ()
    """The tenants of a mix that replay some other trace than `trace`."""
    keeps_pace: bool = False
    """A higher load sends more of the trace's sessions over the same time, and not the same ones faster."""

    @property
    def is_closed_loop(self) -> bool:
        return self.rate_per_load is None

    def rate_at(self, load: float) -> float | None:
        return self.rate_per_load and load * self.rate_per_load

    def lap_s(self, load: float) -> float | None:
        """How long one replay of the trace takes."""
        if self.trace and self.keeps_pace:
            return self.trace.span_s
        return len(self.trace.at_s) / rate if self.trace and (rate := self.rate_at(load)) else None

    def laps(self, conversations: int, load: float) -> float:
        """How many replays of the trace these conversations make."""
        assert self.trace is not None
        if not self.keeps_pace:
            return conversations / len(self.trace.at_s)
        return conversations / max(int((self.rate_at(load) or 0) * self.trace.span_s), 1)

    def lead_in_s(self, length_s: float, latency_s: float) -> float:
        """How much of a probe's start is left out when it is judged."""
        return min(max(LEAD_IN_LATENCIES * latency_s, LEAD_IN_SHARE * length_s, self.skip_s), length_s / 2)
