import numpy as np
import pytest
from scipy import stats

from llmbench.analysis.rounds import half_width, look_alpha


def width_of_mean(values, alpha=0.05, drift_prior=1e-9):
    return half_width(lambda rounds: values[rounds].mean(), range(len(values)), alpha, drift_prior)


@pytest.mark.parametrize("count", [2, 8, 32])
def test_independent_rounds_get_students_interval(count):
    values = np.random.default_rng(count).normal(size=count)
    assert width_of_mean(values) == pytest.approx(stats.t.ppf(0.975, count - 1) * stats.sem(values), rel=0.01)


def test_the_same_values_get_a_wider_interval_when_neighbours_are_alike():
    values = np.random.default_rng(0).normal(size=40)
    assert width_of_mean(np.sort(values), drift_prior=0.01) > 3 * width_of_mean(values, drift_prior=0.01)


def test_a_half_without_an_estimate_or_a_single_round_gives_no_interval():
    assert half_width(lambda rounds: 1.0 if 0 in rounds else None, range(8), 0.05, 0.5) is None
    assert width_of_mean(np.ones(1)) is None


def test_looking_whenever_the_load_has_grown_keeps_the_error_rate():
    shares = 1.15 ** -np.arange(28)[::-1]
    steps = np.random.default_rng(0).normal(size=(20_000, len(shares))) * np.sqrt(np.diff(shares, prepend=0))
    z = np.abs(steps.cumsum(axis=1)) / np.sqrt(shares)
    limits = stats.norm.isf([look_alpha(0.05, share) / 2 for share in shares])
    assert 0.03 < (z > limits).any(axis=1).mean() <= 0.05
    assert (z > 1.96).any(axis=1).mean() > 0.25  # a plain 95% interval at every look
