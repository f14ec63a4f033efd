import math

import numpy as np
import pytest
from scipy import stats

from llmbench.comparison.intervals import mean_half_width, ratio_interval


def test_a_mean_has_students_interval():
    assert mean_half_width([9, 10, 11]) == pytest.approx(4.303 / math.sqrt(3), rel=1e-3)
    assert mean_half_width([9]) is None


def test_the_interval_excludes_one_exactly_when_welchs_test_rejects():
    random, rejections = np.random.default_rng(0), []
    for _ in range(200):
        before, after = random.normal(100, 2, 4).tolist(), random.normal(106, 4, 4).tolist()
        low, high = ratio_interval(before, after, 0.05)
        rejections.append(stats.ttest_ind(before, after, equal_var=False).pvalue < 0.05)
        assert (not low <= 1 <= high) == rejections[-1]
    assert 50 < sum(rejections) < 150


@pytest.mark.parametrize(
    ("counts", "ratio"), [((2, 2), 1), ((5, 5), 1.1), ((5, 5), 3), ((2, 10), 1), ((8, 3), 0.5)]
)
def test_the_interval_covers_the_true_ratio(counts, ratio):
    random, covered = np.random.default_rng(1), 0
    for _ in range(2000):
        before, after = (
            mean * random.lognormal(0, 0.05, count) for mean, count in zip((1, ratio), counts, strict=True)
        )
        low, high = ratio_interval(before.tolist(), after.tolist(), 0.05)
        covered += low <= ratio <= high
    assert covered / 2000 > 0.935  # three standard errors below 95%


@pytest.mark.parametrize(
    ("before", "after", "interval"),
    [
        ([2, 2], [3, 3], (1.5, 1.5)),
        ([0, 0], [0, 0], (0, math.inf)),
        ([0, 0, 0], [5, 5.1, 5.2], (math.inf, math.inf)),
        ([5, 5.1, 5.2], [0, 0, 0], (0, 0)),
        ([1, 9], [1, 9], (0, math.inf)),
    ],
)
def test_zeros_and_constants_have_intervals_too(before, after, interval):
    assert ratio_interval(before, after, 0.05) == interval
