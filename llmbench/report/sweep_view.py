"""What is said of a comparison and of a capacity search, in every medium alike."""

from collections.abc import Iterator

from llmbench.analysis.capacity import Capacity
from llmbench.analysis.comparison import Change, Comparison, Estimate
from llmbench.analysis.variants import OPTION_KEYS
from llmbench.report.grid import ABSENT, Grid, number, percent
from llmbench.report.run_view import LATENCY_NAMES

METRIC_NAMES = {
    "output_throughput": "Output throughput (tok/s)",
    "median_ttft_ms": "Median TTFT (ms)",
    "median_tpot_ms": "Median TPOT (ms)",
    "median_e2el_ms": "Median end-to-end (ms)",
    "request_goodput": "Goodput (req/s)",
}
LOAD_UNITS = {"rate": "req/s", "concurrency": "requests in flight"}


def comparison_lead(comparison: Comparison) -> list[str]:
    if len(comparison.variants) == 1:
        return ["The runs share one config, so there is nothing to compare it with."]
    lines = [f"Baseline: {comparison.variants[0].label}."]
    if any(change.verdict != "needs_repeats" for change in comparison.comparisons):
        count = len(comparison.comparisons)
        lines.append(
            f"Intervals come from the repeats, and hold at 95% for all {count} comparisons together."
        )
    if any(change.verdict == "needs_repeats" for change in comparison.comparisons):
        lines.append(
            "A verdict takes two whole runs a side or more: sweep with -m repeat=0,1,2,3,4 listed first."
        )
    return lines


def comparison_grids(comparison: Comparison) -> Iterator[Grid]:
    yield from _verdict_grids(comparison)
    if comparison.speedups:
        yield _speedup_grid(comparison)
    labels, axes = [each.label for each in comparison.variants], comparison.variants[0].axes
    if comparison.differing.keys() - {OPTION_KEYS.get(axis, axis) for axis in axes}:
        rows = [list(row) for row in zip(labels, *comparison.differing.values(), strict=True)]
        yield Grid("Config keys that differ", ["", *comparison.differing], rows)


def means_grid(comparison: Comparison) -> Grid:
    metrics = shown_metrics(comparison)
    rows = [
        [variant.label, str(len(variant.runs)), *(_estimate(variant.metrics.get(each)) for each in metrics)]
        for variant in comparison.variants
    ]
    note = "Means over the runs, ± their 95% interval." if any("±" in row[2] for row in rows) else ""
    return Grid("Variants", ["", "runs", *(METRIC_NAMES[each] for each in metrics)], rows, note)


def shown_metrics(comparison: Comparison) -> list[str]:
    return [name for name in METRIC_NAMES if any(name in variant.metrics for variant in comparison.variants)]


def signed(pct: float | None) -> str:
    return ABSENT if pct is None else f"{pct:+,.1f}%"


def _estimate(estimate: Estimate | None) -> str:
    if estimate is None:
        return ABSENT
    return number(estimate.mean) + (
        "" if not estimate.half_width else f" ± {estimate.half_width / estimate.mean:.1%}"
    )


def _verdict_grids(comparison: Comparison) -> Iterator[Grid]:
    for variant in comparison.variants[1:]:
        changes = [change for change in comparison.comparisons if change.variant == variant.label]
        caveats = [f"* {text.capitalize()}." for text in {each.caveat: 0 for each in changes} if text]
        header = ["", "change", "95% interval", "verdict"]
        yield Grid(
            f"{variant.label} against the baseline",
            header,
            [_verdict_row(each) for each in changes],
            " ".join(caveats),
        )


def _verdict_row(change: Change) -> list[str]:
    high = "no bound" if change.high_pct is None else signed(change.high_pct)
    interval = ABSENT if change.low_pct is None else f"{signed(change.low_pct)} to {high}"
    figures = [signed(change.change_pct), interval]
    return [
        METRIC_NAMES[change.metric].partition(" (")[0],
        *figures,
        change.verdict.replace("_", " ") + "*" * bool(change.caveat),
    ]


def _speedup_grid(comparison: Comparison) -> Grid:
    groups = list(dict.fromkeys(name for speedup in comparison.speedups for name in speedup.groups))
    rows = [
        [
            each.variant,
            *(f"{each.groups[name]:.2f}×" if name in each.groups else ABSENT for name in groups),
            f"{each.overall:.2f}×",
            number(each.acceptance_length),
            percent(each.equal_output_share),
        ]
        for each in comparison.speedups
    ]
    note = (
        "Speed-up is the ratio of mean per-question speeds. Spec-Bench takes it greedily, at concurrency 1. "
        "It has no interval: the verdicts above say how far runs differ."
    )
    return Grid(
        "Speed-up by group", ["", *groups, "overall", "acceptance length", "equal outputs"], rows, note
    )


def capacity_lead(result: Capacity) -> list[str]:
    met, missed, unit = result.highest_met, result.lowest_missed, LOAD_UNITS[result.search]
    if met is None:
        finding = "No probe met the SLO." + (f" The lowest was {missed:g} {unit}." if missed else "")
    elif missed is None:
        finding = f"Capacity: at least {met:g} {unit}. No probe missed the SLO."
    else:
        finding = f"Capacity: {met:g} {unit} met the SLO, and {missed:g} missed it."
    limits = [f"{LATENCY_NAMES[name]} {limit:,.10g} ms" for name, limit in result.slo.limits_ms.items()]
    return [finding, f"SLO: {percent(result.slo.attainment)} of requests within {' and '.join(limits)}."]


def probes_grid(result: Capacity) -> Grid:
    rows = []
    for job, probe in enumerate(result.probes):
        signs = [
            name.replace("_", " ")
            for name in ("partial", "client_limit", "queue_growing")
            if getattr(probe, name)
        ]
        figures = [
            f"{probe.load:g}",
            number(probe.requests),
            percent(probe.attainment),
            number(probe.goodput),
        ]
        rows.append([str(job), *figures, "met" if probe.passed else "missed", ", ".join(signs)])
    return Grid(
        "Probes", ["job", result.search, "requests", "within SLO", "goodput (req/s)", "SLO", "notes"], rows
    )
