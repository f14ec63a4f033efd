"""Confidence intervals from repeats. Runs differ by more than their own requests suggest, so only runs count."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

ALPHA = 0.05


def mean_half_width(values: Sequence[float]) -> float | None:
    """Of the 95% Student interval. None for a single value."""
    if len(values) < 2:
        return None
    return _t_quantile(len(values) - 1, ALPHA) * math.sqrt(variance(values) / len(values))


def ratio_interval(baseline: Sequence[float], other: Sequence[float], alpha: float) -> tuple[float, float]:
    """Fieller's interval for mean(other) / mean(baseline), of values that cannot be negative.

    It holds each ratio r for which Welch's test cannot tell mean(other) from r × mean(baseline), so it
    excludes 1 exactly when the means differ. The upper end is infinite where the baseline may be zero.
    """
    base_mean, other_mean = fmean(baseline), fmean(other)
    base_error, other_error = variance(baseline) / len(baseline), variance(other) / len(other)
    freedom: float = min(len(baseline), len(other)) - 1
    # With unequal counts Welch's degrees of freedom give too many false verdicts, so there the least stand.
    if len(baseline) == len(other) and base_error + other_error:
        freedom *= (base_error + other_error) ** 2 / (base_error**2 + other_error**2)
    t_squared = _t_quantile(freedom, alpha) ** 2
    # The ends solve a r² - 2 b r + c = 0.
    a = base_mean**2 - t_squared * base_error
    b = base_mean * other_mean
    c = other_mean**2 - t_squared * other_error
    root = b + math.sqrt(max(t_squared * (a * other_error + base_error * other_mean**2), 0))
    low = 0 if c <= 0 else c / root if root else math.inf
    high = root / a if a > 0 else math.inf
    return min(low, high), max(low, high)  # with no variance, rounding can swap them


def _t_quantile(freedom: float, alpha: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2))
