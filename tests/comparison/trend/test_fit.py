import numpy as np
import pytest

from llmbench.comparison.trend import FALSE_ALARM_CHANCE
from llmbench.comparison.trend.fit import fit_series

METRICS = 6
NIGHTS = np.arange(30)


def fits(truth, tries, noise=0.03):
    noises = np.random.default_rng(0).normal(0, noise, (tries, len(truth)))
    return [fit_series((truth * (1 + each)).tolist(), FALSE_ALARM_CHANCE / METRICS) for each in noises]


def test_a_step_is_placed_within_one_night_and_its_interval_holds_its_size():
    found = [
        (fit, fit.shifts[0]) for _, fit in fits(np.where(NIGHTS < 18, 100, 90), 60) if len(fit.shifts) == 1
    ]
    assert sum(abs(step.first - 18) <= 1 and not step.is_creep for _, step in found) >= 54
    assert sum(fit.size(step, 0.05).low <= 0.9 <= fit.size(step, 0.05).high for fit, step in found) >= 52


def test_a_series_without_a_change_rarely_reports_one():
    assert sum(bool(fit.shifts) for _, fit in fits(np.full(30, 100), 180)) <= 2


def test_a_slow_creep_is_found_as_one():
    found = [fit for _, fit in fits(100 * 0.993**NIGHTS, 20, noise=0.015)]
    assert sum([each.is_creep for each in fit.shifts] == [True] for fit in found) >= 16
    assert np.median([fit.between(0, -1, 0.05).estimate for fit in found]) == pytest.approx(
        0.993**29, abs=0.02
    )


def test_one_bad_night_is_no_change_unless_it_is_the_last():
    for kept, fit in fits(np.where(NIGHTS == 12, 50, 100), 5):
        assert (set(NIGHTS) - set(kept), fit.shifts) == ({12}, ())
    for _, fit in fits(np.where(NIGHTS == 29, 50, 100), 5):
        assert fit.shifts == ((29, 29),)


@pytest.mark.parametrize("values", [[0.0] * 9, [5.0] * 9])
def test_equal_values_have_no_change(values):
    assert not fit_series(values, 0.05)[1].shifts
