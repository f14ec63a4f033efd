"""The charts of a sweep."""

import math
from itertools import cycle

from llmbench.analysis.capacity import Capacity
from llmbench.analysis.comparison import Comparison, Variant
from llmbench.analysis.variants import short_name
from llmbench.report import charts
from llmbench.report.charts import Chart, chart
from llmbench.report.sweep_view import LOAD_UNITS, METRIC_NAMES, shown_metrics

AXIS_UNITS = {
    "workload.rate": " (req/s)",
    "workload.input_len": " (tokens)",
    "workload.output_len": " (tokens)",
}


def metric_charts(comparison: Comparison) -> list[Chart]:
    """Lines along a swept number, or else a row for each variant."""
    found: list[Chart] = []
    axis = _numeric_axis(comparison.variants)
    for metric in shown_metrics(comparison):
        name = METRIC_NAMES[metric]
        title = name.partition(" (")[0]
        variants = [variant for variant in comparison.variants if metric in variant.metrics]
        if axis is None:
            with chart(found, title, name, "", height_in=charts.rows_height_in(len(variants))) as axes:
                means, errors = _estimates(variants, metric)
                axes.barh(range(len(variants)), means, 0.6, xerr=errors)
                charts.name_rows(axes, [" ".join(each.axes.values()) or each.label for each in variants])
                axes.set(xlim=(0, None), ylabel=charts.label(", ".join(_short_names(variants[0]))))
            continue
        with chart(found, title, axis + AXIS_UNITS.get(axis, ""), name) as axes:
            for (legend, line), marker in zip(_lines(variants, axis).items(), cycle(charts.MARKERS)):
                places = [float(variant.axes[axis]) for variant in line]
                axes.errorbar(places, *_estimates(line, metric), marker=marker, label=charts.label(legend))
            charts.scale_to_fit(axes, "x", [float(variant.axes[axis]) for variant in variants])
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    return found


def tradeoff_charts(comparison: Comparison) -> list[Chart]:
    found: list[Chart] = []
    for metric in ("median_ttft_ms", "median_tpot_ms"):
        if not (variants := [variant for variant in comparison.variants if metric in variant.metrics]):
            continue
        name = METRIC_NAMES[metric]
        title = f"{name.partition(' (')[0]} against throughput"
        with chart(found, title, METRIC_NAMES["output_throughput"], name, wide=True) as axes:
            for variant, marker in zip(variants, cycle(charts.MARKERS)):
                x, x_error = _estimates([variant], "output_throughput")
                y, y_error = _estimates([variant], metric)
                axes.errorbar(x, y, y_error, x_error, marker, markersize=7, label=charts.label(variant.label))
            charts.scale_to_fit(axes, "y", [variant.metrics[metric].mean for variant in variants])
    return found


def capacity_charts(result: Capacity) -> list[Chart]:
    found: list[Chart] = []
    x_label = f"Load ({LOAD_UNITS[result.search]})"
    with chart(found, "Attainment at each probe", x_label, "Requests within the SLO (%)", wide=True) as axes:
        for passed, style, colour, legend in (
            (True, "o", charts.BLUE, "met"),
            (False, "X", charts.RED, "missed"),
        ):
            probes = [probe for probe in result.probes if probe.passed == passed]
            shares = [100 * (probe.attainment or 0) for probe in probes]
            axes.plot(
                [probe.load for probe in probes], shares, style, color=colour, markersize=7, label=legend
            )
        axes.axhline(100 * result.slo.attainment, color=charts.GREY, linestyle=":", label="needed")
        axes.set_ylim(-5, 105)
        charts.scale_to_fit(axes, "x", [probe.load for probe in result.probes])
    return found


def _estimates(variants: list[Variant], metric: str) -> tuple[list[float], list[float]]:
    estimates = [variant.metrics[metric] for variant in variants]
    return [each.mean for each in estimates], [each.half_width or math.nan for each in estimates]


def _short_names(variant: Variant) -> dict[str, str]:
    return {short_name(axis, variant.axes): axis for axis in variant.axes}


def _numeric_axis(variants: list[Variant]) -> str | None:
    """The one with the most values, if it has over two."""
    values = {axis: {variant.axes[axis] for variant in variants} for axis in variants[0].axes}
    numeric = [axis for axis, each in values.items() if len(each) > 2 and all(map(_is_number, each))]
    return max(numeric, key=lambda axis: len(values[axis]), default=None)


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _lines(variants: list[Variant], axis: str) -> dict[str, list[Variant]]:
    """One for each setting of the other axes."""
    lines: dict[str, list[Variant]] = {}
    for variant in sorted(variants, key=lambda each: float(each.axes[axis])):
        others = [f"{name}={variant.axes[key]}" for name, key in _short_names(variant).items() if key != axis]
        lines.setdefault(" ".join(others), []).append(variant)
    return lines
