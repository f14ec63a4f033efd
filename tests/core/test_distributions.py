import pytest
from scipy import special

from llmbench.core.distributions import t_cdf, t_quantile

PROBABILITIES = [1e-9, 1e-4, 0.025, 0.3, 0.5, 0.5001, 0.9, 0.975, 1 - 1e-6]


@pytest.mark.parametrize("df", [0.7, 1, 2, 3.37, 10, 99.5, 5000, 1e6, 1e9, float("inf")])
def test_students_t_agrees_with_scipy(df):
    for probability in PROBABILITIES:
        expected = special.stdtrit(df, probability)
        assert t_quantile(df, probability) == pytest.approx(expected, rel=1e-5, abs=1e-9)
        assert t_cdf(df, expected) == pytest.approx(probability, rel=1e-5)
