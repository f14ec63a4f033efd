"""Confidence intervals from repeated runs.

Each run counts as one sample, because runs differ from each other by more than their own requests suggest.
"""

import math
from collections.abc import Sequence
from statistics import covariance, fmean, stdev, variance

from llmbench.core.distributions import t_quantile

ALPHA = 0.05


def mean_half_width(values: Sequence[float]) -> float | None:
    """Half the width of Student's 95% interval for the mean. None for a single value."""
    if len(values) < 2:
        return None
    return t_quantile(len(values) - 1, 1 - ALPHA / 2) * math.sqrt(variance(values) / len(values))


def ratio_interval(
    baseline: Sequence[float], other: Sequence[float], alpha: float, *, paired: bool = False
) -> tuple[float, float]:
    """Fieller's interval for mean(other) / mean(baseline), of values that cannot be negative.

    It holds each ratio r for which a t test cannot tell mean(other) from r × mean(baseline), so it excludes 1
    exactly when the means differ. The test is Welch's, or the paired one if the values come in pairs. The upper
    end is infinite where the baseline may be zero.
    """
    base_mean, other_mean = fmean(baseline), fmean(other)
    base_error, other_error = variance(baseline) / len(baseline), variance(other) / len(other)
    shared_error = covariance(baseline, other) / len(other) if paired else 0.0
    freedom: float = min(len(baseline), len(other)) - 1
    # With unequal counts, Welch's degrees of freedom give too many false verdicts, so the smaller side's are kept.
    if not paired and len(baseline) == len(other) and base_error + other_error:
        freedom *= (base_error + other_error) ** 2 / (base_error**2 + other_error**2)
    t_squared = t_quantile(freedom, 1 - alpha / 2) ** 2
    # The ends solve a r² - 2 b r + c = 0.
    a = base_mean**2 - t_squared * base_error
    b = base_mean * other_mean - t_squared * shared_error
    c = other_mean**2 - t_squared * other_error
    spread = a * other_error + base_error * other_mean**2 - shared_error * (base_mean * other_mean + b)
    root = b + math.sqrt(max(t_squared * spread, 0))
    low = 0 if c <= 0 else c / root if root else math.inf
    high = root / a if a > 0 else math.inf
    return min(low, high), max(low, high)  # with no variance, rounding can swap them


def prediction_interval(earlier: Sequence[float], latest: float, alpha: float) -> tuple[float, float]:
    """The interval of latest / mean(earlier), assuming that `latest` varies as much as the earlier values do."""
    spread = stdev(map(math.log, earlier)) * math.sqrt(1 + 1 / len(earlier))
    factor = math.exp(min(t_quantile(len(earlier) - 1, 1 - alpha / 2) * spread, 700))
    return latest / fmean(earlier) / factor, latest / fmean(earlier) * factor
