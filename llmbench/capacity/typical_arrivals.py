"""Picks, of many random draws of arrivals, the one that is most like a long run.

Near its capacity a server misses the SLO in bursts of arrivals, and a probe has time for only a few of them. So one
draw may be much calmer or much rougher than the process is in the long run, and that would be the search's largest
error. The draw that is picked is still an ordinary one, which its seed gives again.
"""

from collections.abc import Sequence

import numpy as np

from llmbench.measure.table import Floats

WINDOW_LATENCIES = (1, 2, 4, 8)
WINDOW_SHARES = (1 / 32, 1 / 8)  # of the probe, since a queue can remember for many times a request's latency


def most_typical(
    draws: Sequence[Floats], start_s: float, end_s: float, latency_s: float, allowed: float
) -> int:
    """The index of the draw that has the usual number of arrivals from `start_s` to `end_s`, as crowded as usual."""
    places = [np.flatnonzero((each >= start_s) & (each < end_s)) for each in draws]
    features = [[float(len(each)) for each in places]]
    windows_s = [*(latency_s * each for each in WINDOW_LATENCIES), *(end_s * each for each in WINDOW_SHARES)]
    for window_s in windows_s:
        # An arrival's crowd is the number of others that came in the window before it.
        crowds = [
            own - draw.searchsorted(draw[own] - window_s) for draw, own in zip(draws, places, strict=True)
        ]
        if len(pooled := np.concatenate(crowds)):
            for threshold in np.quantile(pooled, [max(1 - 3 * allowed, 0), 1 - allowed]):
                features.append([float(np.count_nonzero(each > threshold)) for each in crowds])
    table = np.array(features)
    deviations = (table - table.mean(axis=1, keepdims=True)) / (table.std(axis=1, keepdims=True) + 1e-9)
    return int(np.argmin((deviations**2).sum(axis=0)))
