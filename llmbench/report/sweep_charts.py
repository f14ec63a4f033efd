"""The charts of a sweep."""

import math
from itertools import cycle

from llmbench.comparison.comparison import Comparison, Variant
from llmbench.comparison.variants import short_name
from llmbench.measure.metrics import find_metric
from llmbench.report import charts
from llmbench.report.charts import Chart, chart

AXIS_UNITS = {
    "workload.rate": " (arrivals/s)",
    "workload.input_len": " (tokens)",
    "workload.output_len": " (tokens)",
}


def shown_metrics(comparison: Comparison) -> list[str]:
    return list(dict.fromkeys(key for variant in comparison.variants for key in variant.metrics))


def change_charts(comparison: Comparison) -> list[Chart]:
    """Each deciding metric's changes with their intervals, over a band that shows the margin."""
    found: list[Chart] = []
    for metric in map(find_metric, comparison.deciding):
        changes = [
            each for each in comparison.comparisons if each.metric == metric.key and each.high_pct is not None
        ]
        if not changes:
            continue
        title, height_in = f"Change in {metric.label_in_sentence}", charts.rows_height_in(len(changes))
        with chart(found, title, "Change from the baseline (%)", "", height_in=height_in) as axes:
            margin_pct = changes[0].margin_pct or 0
            axes.axvspan(
                -margin_pct,
                margin_pct,
                color=charts.GREY,
                alpha=0.2,
                linewidth=0,
                label=f"±{margin_pct:g}% margin",
            )
            for row, each in enumerate(changes):
                colour = charts.RED if each.decision == "regression" else charts.BLUE
                axes.plot([each.low_pct or 0, each.high_pct or 0], [row, row], "|-", color=colour)
                axes.plot([each.change_pct or 0], [row], "o", color=colour)
            charts.name_rows(axes, [each.variant for each in changes])
    return found


def metric_charts(comparison: Comparison) -> list[Chart]:
    """Lines along a swept number, or else a row for each variant."""
    found: list[Chart] = []
    axis = _numeric_axis(comparison.variants)
    for metric in shown_metrics(comparison):
        title, name = find_metric(metric).label, find_metric(metric).title
        variants = [variant for variant in comparison.variants if metric in variant.metrics]
        if axis is None:
            with chart(found, title, name, "", height_in=charts.rows_height_in(len(variants))) as axes:
                means, errors = _estimates(variants, metric)
                axes.barh(range(len(variants)), means, charts.BAR_HEIGHT, xerr=errors)
                charts.name_rows(axes, [each.label for each in variants])
                axes.set_xlim(0, None)
            continue
        with chart(found, title, axis + AXIS_UNITS.get(axis, ""), name) as axes:
            for (legend, line), marker in zip(_lines(variants, axis).items(), cycle(charts.MARKERS)):
                places = [float(variant.axes[axis]) for variant in line]
                axes.errorbar(places, *_estimates(line, metric), marker=marker, label=charts.label(legend))
            charts.scale_to_fit(axes, "x", [float(variant.axes[axis]) for variant in variants])
            charts.start_at_zero(axes, "y")
    return found


def tradeoff_charts(comparison: Comparison) -> list[Chart]:
    found: list[Chart] = []
    for metric in ("median_ttft_ms", "median_tpot_ms"):
        if not (
            variants := [
                each for each in comparison.variants if {metric, "output_throughput"} <= {*each.metrics}
            ]
        ):
            continue
        title, name = f"{find_metric(metric).label} against throughput", find_metric(metric).title
        with chart(
            found, title, find_metric("output_throughput").title, name, width="medium", height_in=3
        ) as axes:
            for variant, marker in zip(variants, cycle(charts.MARKERS)):
                x, x_error = _estimates([variant], "output_throughput")
                y, y_error = _estimates([variant], metric)
                axes.errorbar(x, y, y_error, x_error, marker, markersize=7, label=charts.label(variant.label))
            charts.scale_to_fit(axes, "y", [variant.metrics[metric].mean for variant in variants])
            charts.start_at_zero(axes, "xy")
    return found


def _estimates(variants: list[Variant], metric: str) -> tuple[list[float], list[float]]:
    estimates = [variant.metrics[metric] for variant in variants]
    return [each.mean for each in estimates], [each.half_width or math.nan for each in estimates]


def _short_names(variant: Variant) -> dict[str, str]:
    return {short_name(axis, variant.axes): axis for axis in variant.axes}


def _numeric_axis(variants: list[Variant]) -> str | None:
    """The swept number that has the most values, if it has more than two."""
    values = {axis: {variant.axes[axis] for variant in variants} for axis in variants[0].axes}
    numeric = [axis for axis, each in values.items() if len(each) > 2 and all(map(_is_number, each))]
    return max(numeric, key=lambda axis: len(values[axis]), default=None)


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _lines(variants: list[Variant], axis: str) -> dict[str, list[Variant]]:
    """The variants of each line, with one line for each setting of the other swept keys."""
    lines: dict[str, list[Variant]] = {}
    for variant in sorted(variants, key=lambda each: float(each.axes[axis])):
        others = [f"{name}={variant.axes[key]}" for name, key in _short_names(variant).items() if key != axis]
        lines.setdefault(" ".join(others), []).append(variant)
    return lines
