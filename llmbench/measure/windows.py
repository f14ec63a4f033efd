"""Stretches of a run's time, and what falls in them."""

from dataclasses import dataclass

import numpy as np

from llmbench.measure.table import Floats, Mask, RequestTable


@dataclass(frozen=True)
class Window:
    start_s: float
    end_s: float

    @property
    def length_s(self) -> float:
        return max(self.end_s - self.start_s, 0.0)

    def within(self, other: "Window") -> "Window":
        return Window(max(self.start_s, other.start_s), min(self.end_s, other.end_s))


def span(table: RequestTable) -> Window | None:
    """From the first request's scheduled time to the end of the last reply."""
    if np.isnan(table["ended_s"]).all() or np.isnan(table["scheduled_s"]).all():
        return None
    return Window(float(np.nanmin(table["scheduled_s"])), float(np.nanmax(table["ended_s"])))


def steady_window(table: RequestTable, start_s: float) -> Window:
    """Ends when the last conversation starts. After that the server only drains."""
    return Window(start_s, float(np.nanmax(table["scheduled_s"][table["turn"] == 0], initial=start_s)))


def share_within(table: RequestTable, window: Window) -> Floats:
    """The share of each request's output that arrived in the window, taking its tokens as evenly spaced.

    A reply that was not streamed counts whole, at its end.
    """
    ended_s = table["ended_s"]
    first_s = table["sent_s"] + table["ttft_ms"] / 1000
    is_spread: Mask = ended_s > first_s
    overlap_s = np.minimum(ended_s, window.end_s) - np.maximum(first_s, window.start_s)
    shares = np.maximum(overlap_s, 0) / np.where(is_spread, ended_s - first_s, 1)
    return np.where(is_spread, shares, (window.start_s < ended_s) & (ended_s <= window.end_s))


def count_until(moments_s: Floats, times_s: Floats) -> Floats:
    """For each time, how many of the moments are not later."""
    return np.searchsorted(np.sort(moments_s), times_s, "right").astype(float)


def time_since(moments_s: Floats, times_s: Floats) -> Floats:
    """For each time, the sum of the time that has passed since every earlier moment."""
    moments_s = np.sort(moments_s)
    passed = np.searchsorted(moments_s, times_s)
    return np.asarray(passed * times_s - np.concatenate([[0], np.cumsum(moments_s)])[passed])
