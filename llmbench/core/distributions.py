"""Student's t distribution, for confidence intervals.

SciPy has it, but it would add half to the size of `llmbench-client`. The tests hold each function to SciPy's.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist

TOLERANCE = 1e-13
MAX_STEPS = 10_000
NORMAL_FROM_DF = 1e7  # beyond this, Student's t and the normal distribution agree to six digits
LOGIT_LIMIT = 700.0  # exp() of more would overflow


def t_cdf(df: float, t: float) -> float:
    """As `scipy.special.stdtr`."""
    if df > NORMAL_FROM_DF or t == 0 or not math.isfinite(t):
        return NormalDist().cdf(t)
    tail = _beta_cdf(df / 2, 0.5, math.log(df) - 2 * math.log(abs(t)))[0] / 2
    return tail if t < 0 else 1 - tail


def t_quantile(df: float, probability: float) -> float:
    """As `scipy.special.stdtrit`, for a probability strictly between 0 and 1. `df` may be fractional."""
    if df > NORMAL_FROM_DF or probability == 0.5:
        return NormalDist().inv_cdf(probability)
    logit = _beta_quantile_logit(df / 2, 0.5, 2 * min(probability, 1 - probability))
    return math.copysign(math.sqrt(df) * math.exp(-logit / 2), probability - 0.5)


def _beta_cdf(a: float, b: float, logit: float) -> tuple[float, float]:
    """The beta distribution's CDF at x, and its derivative in `logit`.

    The argument is logit = log(x / (1 - x)), which keeps both tails precise.
    """
    log_x = min(logit, 0) - math.log1p(math.exp(-abs(logit)))
    log_rest = log_x - logit
    slope = math.exp(a * log_x + b * log_rest + math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b))
    if logit < math.log((a + 1) / (b + 1)):
        return slope * _continued_fraction(a, b, math.exp(log_x)) / a, slope
    return 1 - slope * _continued_fraction(b, a, math.exp(log_rest)) / b, slope


def _continued_fraction(a: float, b: float, x: float) -> float:
    """The fraction of DLMF 8.17.22, evaluated by Lentz's method."""
    value, numerator, denominator = 1.0, 1.0, 0.0
    for step in range(1, MAX_STEPS):
        m = step // 2
        term = x * (-(a + m) * (a + b + m) if step % 2 else m * (b - m)) / ((a + step - 1) * (a + step))
        denominator = 1 / (1 + term * denominator)
        numerator = 1 + term / numerator
        value *= numerator * denominator
        if step % 2 and abs(numerator * denominator - 1) < TOLERANCE:
            break
    return 1 / value


@lru_cache(maxsize=4096)
def _beta_quantile_logit(a: float, b: float, probability: float) -> float:
    guess = math.log(a / b) + NormalDist().inv_cdf(probability) * math.sqrt(1 / a + 1 / b)
    return _solve(lambda logit: _beta_cdf(a, b, logit), probability, guess)


def _solve(value_and_slope: Callable[[float], tuple[float, float]], wanted: float, guess: float) -> float:
    """Newton's method on a rising function. A step that leaves the bracket is replaced by bisection."""
    low, high = -LOGIT_LIMIT, LOGIT_LIMIT
    for _ in range(MAX_STEPS):
        value, slope = value_and_slope(guess)
        low, high = (guess, high) if value < wanted else (low, guess)
        step = (wanted - value) / slope if slope else math.inf
        if min(abs(step), high - low) < 1e-10:
            break
        guess = guess + step if low < guess + step < high else (low + high) / 2
    return guess
