"""A run over time, in a bounded number of points."""

import numpy as np

from llmbench.measure.summary import Analysis
from llmbench.measure.table import TIMELINE_BIN_S
from llmbench.measure.telemetry import Series
from llmbench.measure.windows import time_since

MIN_BIN_S = 0.5  # a shorter bin shows single decoding steps instead of a rate


def over_time(analysis: Analysis, points: int) -> dict[str, Series]:
    """The client's view in equal bins, then each of the server's samples under its own name."""
    series = _client_series(analysis, points)
    for name, sampled in analysis.measurement.run.series.items():
        parts = np.array_split(np.transpose(sampled), min(points, len(sampled[0])))
        times_s, values = np.array([part.mean(axis=0) for part in parts]).T
        series[name] = (times_s, values)
    return series


def _client_series(analysis: Analysis, points: int) -> dict[str, Series]:
    table = analysis.table
    end_s = float(np.nanmax(table["ended_s"], initial=0))
    if not end_s:
        return {}
    edges = np.linspace(0, end_s, int(np.clip(end_s / MIN_BIN_S, 1, points)) + 1)
    middles, bin_s = (edges[:-1] + edges[1:]) / 2, edges[1]
    token_edges = np.minimum(np.arange(len(table.columns.tokens_by_bin) + 1) * TIMELINE_BIN_S, end_s)
    tokens = np.interp(edges, token_edges, np.concatenate([[0], np.cumsum(table.columns.tokens_by_bin)]))
    sent = np.isfinite(table["sent_s"] + table["ended_s"])
    busy_s = time_since(table["sent_s"][sent], edges) - time_since(table["ended_s"][sent], edges)
    series = {
        "output_throughput": (middles, np.diff(tokens) / bin_s),
        "in_flight": (middles, np.maximum(np.diff(busy_s), 0) / bin_s),
        "failures_per_s": (middles, np.histogram(table["ended_s"][table.failed], edges)[0] / bin_s),
    }
    latencies = analysis.measurement.run.latencies_ms
    for name in ("ttft", "tpot"):  # by when the request was sent
        known = np.isfinite(latencies[name])
        counts = np.histogram(table["sent_s"][known], edges)[0]
        sums = np.histogram(table["sent_s"][known], edges, weights=latencies[name][known])[0]
        series[f"mean_{name}_ms"] = (middles[counts > 0], sums[counts > 0] / counts[counts > 0])
    return series
