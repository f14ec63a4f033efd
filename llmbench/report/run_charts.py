"""The charts of one run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from llmbench.core.records import Metrics
from llmbench.measure.metrics import LATENCIES, LIMITS, METRICS
from llmbench.measure.series import over_time
from llmbench.measure.slo import JUDGED_LATENCY
from llmbench.measure.summary import Analysis
from llmbench.measure.table import Floats
from llmbench.report import charts
from llmbench.report.charts import Chart, chart

if TYPE_CHECKING:
    from matplotlib.axes import Axes

CURVE_PERCENTS = np.concatenate([np.linspace(0, 99, 199), np.linspace(99.1, 100, 10)])
MAX_TIMELINE_ROWS = 300
SERIES_POINTS = 200
MAX_BARS = 20
MAX_STAGE_LINES = 24
MAX_SLO_CHARTS = 8
SLO_BINS = 100
CHARTED_GROUPS = ("tenant", "category", "adapter")
LATENCY_NAMES = {name: each.label[0].upper() + each.label[1:] for name, each in LATENCIES.items()}
# Each latency's chart, and the other curves that it shows where they differ.
DISTRIBUTIONS = {
    "ttft": {"scheduled_ttft": "from schedule", "recorded_ttft": "recorded"},
    "tpot": {"decode_tpot": "after the first chunk"},
    "itl": {},
    "e2el": {"scheduled_e2el": "from schedule", "recorded_e2el": "recorded"},
    "task": {},
}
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
GROUP_CHARTS = (METRICS["median_ttft_ms"], METRICS["median_tpot_ms"])


def distribution_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    slos = analysis.measurement.slos
    for name, companions in DISTRIBUTIONS.items():
        if (curve := _curve_ms(analysis, name)) is None:
            continue
        title, drawn = LATENCY_NAMES[name], [*curve]
        with chart(found, title, f"{title} (ms)", "Percentile") as axes:
            axes.plot(curve, CURVE_PERCENTS)
            for companion, legend in companions.items():
                other = _curve_ms(analysis, companion)
                if other is not None and not np.allclose(other, curve, rtol=0.02, atol=2):
                    axes.plot(other, CURVE_PERCENTS, "--", label=legend)
                    drawn += [*other]
            if not slos.tenants and (limit_ms := slos.run.limits_ms.get(name)):
                axes.axvline(limit_ms, color=charts.RED, linestyle=":", label="SLO")
                drawn.append(limit_ms)
            charts.scale_to_fit(axes, "x", drawn)
    return found


def _curve_ms(analysis: Analysis, name: str) -> Floats | None:
    if not analysis.measurement.statistics_ms(name)["samples"]:  # as where only a summary was imported
        return None
    if analysis.summary.get(f"mean_{name}_ms") is None:
        return None
    if name == "itl":
        return analysis.measurement.requests.gaps_us.percentiles(CURVE_PERCENTS) / 1000
    values_ms = analysis.measurement.latency_ms(name)
    return np.asarray(np.percentile(np.sort(values_ms[np.isfinite(values_ms)]), CURVE_PERCENTS))


def timeline_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    table = analysis.table
    order = np.argsort(table["scheduled_s"], kind="stable")
    if not len(order):
        return found
    places = np.unique(np.linspace(0, len(order) - 1, MAX_TIMELINE_ROWS).astype(int))
    rows = order[places]
    unit_s, time_label = _time_unit(analysis)
    scheduled, sent, ended = (table[name][rows] / unit_s for name in ("scheduled_s", "sent_s", "ended_s"))
    first = np.fmin(sent + table["ttft_ms"][rows] / 1000 / unit_s, ended)
    failed, gave_up = table.failed[rows], table.has("status", "gave_up")[rows]
    phases = [
        ("waiting in the client", charts.GREY, scheduled, sent, np.isfinite(sent)),
        ("waiting for the reply", charts.ORANGE, sent, first, ~failed),
        ("streaming", charts.BLUE, first, ended, ~failed & (first < ended)),
    ]
    title = (
        "Each request"
        if len(rows) == len(order)
        else f"{len(rows)} of {len(order):,} requests, evenly spaced"
    )
    with chart(
        found, title, time_label, "Request, in order of schedule", width="wide", height_in=3.4
    ) as axes:
        width = float(np.clip(140 / len(rows), 1, 6))
        for name, colour, starts, ends, shown in phases:
            if shown.any():
                axes.hlines(places[shown], starts[shown], ends[shown], colour, linewidth=width, label=name)
        if failed.any():
            axes.hlines(places[failed], sent[failed], ended[failed], charts.RED, linewidth=width / 2)
            axes.plot(ended[failed], places[failed], "x", color=charts.RED, label="failed")
        if gave_up.any():
            axes.plot(ended[gave_up], places[gave_up], "|", color="black", label="user gave up")
        _mark_time(axes, analysis, unit_s)
        axes.locator_params(axis="y", integer=True)
        axes.invert_yaxis()
    return found


def slo_charts(analysis: Analysis) -> list[Chart]:
    """For each limit, the latency that it judges over time, at the percentile that the SLO asks for."""
    found: list[Chart] = []
    table, slos = analysis.table, analysis.measurement.slos
    unit_s, time_label = _time_unit(analysis)
    limits = [
        (tenant, slo, name)
        for tenant, slo in (slos.tenants or {"": slos.run}).items()
        for name in slo.limits_ms
    ]
    for tenant, slo, name in limits[:MAX_SLO_CHARTS]:
        values_ms = analysis.measurement.run.latencies_ms[JUDGED_LATENCY[name]]
        rows = np.isfinite(values_ms + table["scheduled_s"]) & (
            table.has("tenant", tenant) if tenant else True
        )
        if not rows.any() or analysis.summary.get(f"mean_{JUDGED_LATENCY[name]}_ms") is None:
            continue
        times_s, highs_ms = _quantile_over_time(table["scheduled_s"][rows], values_ms[rows], slo.attainment)
        title = f"{LATENCY_NAMES[name]}{f' of {tenant}' * bool(tenant)} against its limit"
        with chart(found, title, time_label, f"p{100 * slo.attainment:.10g} {LIMITS[name]} (ms)") as axes:
            axes.plot(times_s / unit_s, highs_ms, marker="." if len(times_s) < 30 else "")
            axes.axhline(slo.limits_ms[name], color=charts.RED, linestyle=":", label="SLO limit")
            _mark_time(axes, analysis, unit_s)
            axes.set_xlim(0, None)
            charts.scale_to_fit(axes, "y", [*highs_ms, slo.limits_ms[name]])
            charts.start_at_zero(axes, "y")
    return found


def _quantile_over_time(times_s: Floats, values: Floats, share: float) -> tuple[Floats, Floats]:
    parts = np.array_split(np.argsort(times_s, kind="stable"), min(SLO_BINS, len(times_s)))
    quantiles = [np.quantile(values[part], share, method="inverted_cdf") for part in parts]
    return np.array([times_s[part].mean() for part in parts]), np.array(quantiles)


def time_charts(analysis: Analysis) -> list[Chart]:
    found: list[Chart] = []
    series = {name: each for name, each in over_time(analysis, SERIES_POINTS).items() if each[1].any()}
    unit_s, time_label = _time_unit(analysis)
    for title, unit, factor, names in TIME_CHARTS:
        if not series.keys() & names.keys():
            continue
        with chart(found, title, time_label, unit) as axes:
            for (name, legend), colour, style in zip(
                names.items(), charts.COLOURS, ("-", "--", ":"), strict=False
            ):
                if name in series:
                    times_s, values = series[name]
                    marker = "." if len(values) < 30 else ""
                    axes.plot(
                        times_s / unit_s, factor * values, style, marker=marker, color=colour, label=legend
                    )
            _mark_time(axes, analysis, unit_s)
            axes.set_xlim(0, None)
            charts.start_at_zero(axes, "y")
    return found


def _time_unit(analysis: Analysis) -> tuple[float, str]:
    """The unit that keeps the ticks short, in seconds, and the axis's label."""
    end_s = np.nanmax(analysis.table["ended_s"], initial=0)
    unit_s, name = (3600, "h") if end_s > 18_000 else (60, "min") if end_s > 600 else (1, "s")
    return unit_s, f"Time from the start ({name})"


def timeline_note(analysis: Analysis) -> str:
    run = analysis.measurement.run
    notes = {
        "A grey line marks the start of a stage.": 1 < len(run.stages) <= MAX_STAGE_LINES,
        "Throughput leaves out the shaded start and drain.": run.skip_s is not None,
        "The gaps between rounds hold requests that were not measured.": run.blocks,
    }
    return " ".join(note for note, applies in notes.items() if applies)


def _mark_time(axes: "Axes", analysis: Analysis, unit_s: float) -> None:
    """A line where each stage begins, grey over what `measure.skip_s` leaves out, and red where the SLO was missed."""
    measurement, limits = analysis.measurement, axes.get_xlim()
    if len(stages := measurement.run.stages) <= MAX_STAGE_LINES:
        for stage in stages[1:]:
            axes.axvline(stage.start_s / unit_s, color=charts.GREY, linewidth=0.8)
    if measurement.run.skip_s is not None and (steady := measurement.windows.get(None)):
        axes.axvspan(limits[0], steady.start_s / unit_s, color=charts.GREY, alpha=0.15, linewidth=0)
        axes.axvspan(steady.end_s / unit_s, limits[1], color=charts.GREY, alpha=0.15, linewidth=0)
    if (miss := analysis.summary["slo_miss"]) and miss["start_s"] is not None:
        period = miss["start_s"] / unit_s, miss["end_s"] / unit_s
        axes.axvspan(*period, color=charts.RED, alpha=0.12, label="SLO missed")
    axes.set_xlim(limits)


def group_charts(groups_by_kind: Mapping[str, Mapping[str, Metrics]]) -> list[Chart]:
    found: list[Chart] = []
    for kind, groups in groups_by_kind.items():
        for metric in GROUP_CHARTS:
            if any(values := [metric.read(group) or 0 for group in groups.values()]):
                height_in = charts.rows_height_in(len(groups))
                with chart(found, f"{metric.label} by {kind}", metric.title, "", height_in=height_in) as axes:
                    axes.barh(range(len(groups)), values, charts.BAR_HEIGHT)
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
