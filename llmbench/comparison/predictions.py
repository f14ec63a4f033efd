"""Compares with a prediction: two predictions by their ranges, and a prediction with the run that confirms it."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct

from llmbench.comparison.changes import Design, Evidence
from llmbench.comparison.variants import Repeats
from llmbench.measure.metrics import Metric

CONFIRMED_METRICS = (
    *("median_ttft_ms", "mean_ttft_ms", "p95_ttft_ms", "median_tpot_ms", "mean_tpot_ms"),
    *("median_e2el_ms", "mean_e2el_ms", "p95_e2el_ms", "output_throughput", "slo_attainment"),
)


class PredictionError(Struct):
    prediction: str
    measurement: str
    """The labels of the two variants."""
    metric: str
    predicted: float
    low: float
    high: float
    measured: float
    error_pct: float
    """By how much the prediction is above what was measured."""
    is_within: bool


def is_predicted(side: Repeats) -> bool:
    return any(run.summary.get("predicted") for run in side.runs)


def predicted_evidence(
    baseline: Repeats, variant: Repeats, metric: Metric, design: Design
) -> Evidence | None:
    """Repeats of a simulation agree exactly, so the interval comes from the ranges. It decides nothing."""
    before, after = (_figures(side, metric.key) for side in (baseline, variant))
    if not (before and after):
        return None
    interval = (after[1] / before[2], after[2] / before[1] if before[1] else math.inf) if before[0] else None
    return Evidence(design, before[0], after[0], interval, obstacle="A prediction decides nothing.")


def prediction_errors(baseline: Repeats, variant: Repeats) -> Iterator[PredictionError]:
    if is_predicted(baseline) == is_predicted(variant):
        return
    prediction, real = (baseline, variant) if is_predicted(baseline) else (variant, baseline)
    for key in CONFIRMED_METRICS:
        if (figures := _figures(prediction, key)) and (measured := fmean(real.values(key) or [0])):
            error_pct, is_within = 100 * (figures[0] / measured - 1), figures[1] <= measured <= figures[2]
            yield PredictionError(prediction.label, real.label, key, *figures, measured, error_pct, is_within)


def _figures(side: Repeats, key: str) -> tuple[float, float, float] | None:
    """The mean over the side's runs, and the ends of its range."""
    if not (values := side.values(key)):
        return None
    ranges: Sequence[list[float]] = [
        each for run in side.counted if (each := run.summary.get("prediction_range", {}).get(key))
    ] or [[fmean(values)] * 2]
    return fmean(values), fmean(low for low, _ in ranges), fmean(high for _, high in ranges)
