"""The charts of one run."""

import numpy as np

from llmbench.analysis.metrics import latencies_ms
from llmbench.analysis.series import over_time
from llmbench.analysis.summary import Analysis
from llmbench.analysis.tally import Tally
from llmbench.records import Metrics
from llmbench.report import charts
from llmbench.report.charts import Chart, chart
from llmbench.report.run_view import LATENCY_NAMES, shown_groups

CURVE_PERCENTS = np.concatenate([np.linspace(0, 99, 199), np.linspace(99.1, 100, 10)])
MAX_TIMELINE_ROWS = 300
SERIES_POINTS = 200
MAX_BARS = 20
TIME_LABEL = "Time from the start (s)"
# Title, the axis with its unit, a factor, and each series with its name in the legend.
TIME_CHARTS = [
    ("Output throughput", "Tokens/s", 1, {"output_throughput": ""}),
    ("Load", "Requests", 1, {"in_flight": "in flight", "running": "running", "queued": "queued"}),
    ("TTFT by time of sending", "Mean TTFT (ms)", 1, {"mean_ttft_ms": ""}),
    ("Failures", "Requests/s", 1, {"failures_per_s": ""}),
    ("Server use", "Use (%)", 100, {"kv_cache_usage": "KV cache", "gpu_utilization": "GPU"}),
    ("Preemptions", "Since the server started", 1, {"preemptions": ""}),
    ("GPU memory", "GiB", 1, {"gpu_memory_gib": ""}),
    ("GPU power", "W", 1, {"gpu_power_w": ""}),
]
GROUP_CHARTS = {"median_ttft_ms": "Median TTFT (ms)", "median_tpot_ms": "Median TPOT (ms)"}


def distribution_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    latencies = latencies_ms(analysis.table)
    curves = {
        name: np.nanpercentile(latencies[name], CURVE_PERCENTS)
        for name in ("ttft", "tpot", "e2el", "scheduled_ttft", "scheduled_e2el")
        if np.isfinite(latencies[name]).any()
    }
    if len(gaps_us := Tally.merged(pool.gaps_us for pool in analysis.table.pools.values())):
        curves["itl"] = gaps_us.percentiles(CURVE_PERCENTS) / 1000
    for name, title in LATENCY_NAMES.items():
        if name not in curves:
            continue
        with chart(found, title, f"{title} (ms)", "Percentile") as axes:
            axes.plot(curves[name], CURVE_PERCENTS)
            scheduled = curves.get(f"scheduled_{name}", curves[name])
            if not np.allclose(scheduled, curves[name], rtol=0.02, atol=2):
                axes.plot(scheduled, CURVE_PERCENTS, "--", label="from schedule")
            if limit_ms := analysis.config["slo"].get(f"{name}_ms"):
                axes.axvline(limit_ms, color=charts.RED, linestyle=":", label="SLO")
            charts.scale_to_fit(axes, "x", [*curves[name], *scheduled, limit_ms or scheduled[0]])
    return found


def timeline_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    table = analysis.table
    order = np.argsort(table["scheduled_s"], kind="stable")
    if not len(order):
        return found
    places = np.unique(np.linspace(0, len(order) - 1, MAX_TIMELINE_ROWS).astype(int))
    rows = order[places]
    scheduled, sent, ended = (table[name][rows] for name in ("scheduled_s", "sent_s", "ended_s"))
    first, ok = sent + table["ttft_ms"][rows] / 1000, table.ok[rows]
    phases = [
        ("waiting in the client", charts.GREY, scheduled, sent, np.isfinite(sent)),
        ("until the first token", charts.ORANGE, sent, first, ok),
        ("streaming", charts.BLUE, first, ended, ok),
    ]
    title = (
        "Each request"
        if len(rows) == len(order)
        else f"{len(rows)} of {len(order):,} requests, evenly spaced"
    )
    with chart(found, title, TIME_LABEL, "Request, in order of schedule", wide=True, height_in=3.4) as axes:
        width = float(np.clip(140 / len(rows), 1, 6))
        for name, colour, starts, ends, shown in phases:
            axes.hlines(places[shown], starts[shown], ends[shown], colour, linewidth=width, label=name)
        if not ok.all():
            axes.hlines(places[~ok], sent[~ok], ended[~ok], charts.RED, linewidth=width / 2)
            axes.plot(ended[~ok], places[~ok], "x", color=charts.RED, label="failed")
        axes.locator_params(axis="y", integer=True)
        axes.invert_yaxis()
    return found


def time_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    series = {name: each for name, each in over_time(analysis, SERIES_POINTS).items() if each[1].any()}
    for title, unit, factor, names in TIME_CHARTS:
        if series.keys() & names.keys():
            with chart(found, title, TIME_LABEL, unit) as axes:
                for (name, legend), colour, style in zip(
                    names.items(), charts.COLOURS, ("-", "--", ":"), strict=False
                ):
                    if name in series:
                        times_s, values = series[name]
                        marker = "." if len(values) < 30 else ""
                        axes.plot(times_s, factor * values, style, marker=marker, color=colour, label=legend)
                axes.set(xlim=(0, None), ylim=(0, 1.05 * axes.get_ylim()[1]))
    return found


def group_charts(summary: Metrics) -> list[Chart]:
    found: list[Chart] = []
    for kind in ("category", "adapter"):
        groups = shown_groups(summary, kind, MAX_BARS)
        for key, name in GROUP_CHARTS.items() if groups and summary["completed"] else ():
            title = f"{name.removesuffix(' (ms)')} by {kind}"
            with chart(found, title, name, "", height_in=charts.rows_height_in(len(groups))) as axes:
                axes.barh(range(len(groups)), [group[key] or 0 for group in groups.values()], height=0.6)
                charts.name_rows(axes, list(groups))
    return found


def acceptance_charts(summary: Metrics) -> list[Chart]:
    found: list[Chart] = []
    if rates := summary.get("spec_decode_per_position_acceptance_rates"):
        with chart(
            found, "Acceptance by position", "Position in the draft", "Drafts accepted this far (%)"
        ) as axes:
            axes.bar(range(1, len(rates) + 1), 100 * np.array(rates), width=0.6)
            axes.set_ylim(0, 100)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            axes.grid(False, axis="x")
    return found
