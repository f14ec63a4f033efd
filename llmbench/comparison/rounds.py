"""The interval of a change that was measured in rounds, each of which gave one block to every variant.

Percentiles don't average, so the change is always computed on pooled requests. Its uncertainty comes from
computing it again on halves of the rounds: the first half against the second, the outer quarters against the
inner ones, and so on down to alternate rounds. If rounds are independent, every such split differs about as
much. If the change itself drifts, the slow splits differ more, and the interval widens to match.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import product
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from llmbench.core.distributions import t_cdf, t_quantile

Floats = NDArray[np.float64]

MAX_GROUPS = 32  # neighbouring rounds are pooled into at most this many groups
# The drifts that are considered. Each has a share of the variance, and a correlation time in seconds. A slow drift is
# considered only with a share near 1, where it is plain to see, or it would widen every interval.
DRIFTS = (*product((0.5, 0.9, 0.99, 0.999), (8, 20, 50)), (0.99, 120), (0.999, 120), (0.99, 240))
OUTLASTING_DRIFT = (0.9995, 2.5)  # one more, whose time is this multiple of the comparison's length
# Outside this range of lengths, the drifts' times shrink or grow with the comparison.
USUAL_LENGTHS_S = (120.0, 600.0)
EARLY_LOOK_COST = 70.0  # no look divides the error rate by more than this
BISECTIONS = 12


@dataclass(frozen=True)
class Caution:
    """How an interval allows for drift, and for being looked at again and again."""

    drift_prior: float
    """The chance, before the data is seen, that neighbouring rounds are correlated."""
    last_look_cost: float
    """The last look divides the error rate by this factor."""
    early_look_exponent: float

    def look_alpha(self, alpha: float, budget_share: float) -> float:
        """The error rate for one look, such that all the looks within a budget together keep to `alpha`.

        This is a Wang-Tsiatis boundary, with a cap so that an early look still gives a usable interval.
        """
        last_z = -NormalDist().inv_cdf(alpha / self.last_look_cost / 2)
        z = last_z * min(max(budget_share, 1e-9), 1) ** -self.early_look_exponent
        return 2 * NormalDist().cdf(-min(z, -NormalDist().inv_cdf(alpha / EARLY_LOOK_COST / 2)))


# On one server the random order nearly rules drift out, and early looks often decide.
ONE_SERVER = Caution(drift_prior=0.01, last_look_cost=2.5, early_look_exponent=0.22)
# Servers that drift apart show how they drift only late, so most of the error rate is kept for the last look.
SEPARATE_SERVERS = Caution(drift_prior=0.5, last_look_cost=1.5, early_look_exponent=0.6)


@dataclass(frozen=True)
class Uncertainty:
    """The distribution of an estimate's error: a mixture of Student's t, with one part for each model of drift."""

    weights: Floats
    errors: Floats
    freedom: int

    def half_width(self, alpha: float) -> float:
        """The width that the error exceeds, on either side, with a chance of `alpha`."""
        likely = self.weights > alpha / 1000
        weights, errors = self.weights[likely], self.errors[likely]
        if not errors.any():
            return 0.0
        low, high = t_quantile(self.freedom, 1 - alpha / 2) * np.array([errors.min(), errors.max()])
        for _ in range(BISECTIONS):
            middle = math.sqrt(low * high)
            beyond = 2 * weights @ [t_cdf(self.freedom, -middle / error) for error in errors.tolist()]
            low, high = (middle, high) if beyond > alpha else (low, middle)
        return float(high)


def uncertainty(
    estimate: Callable[[list[int]], float | None], rounds: Sequence[int], drift_prior: float, load_s: float
) -> Uncertainty | None:
    """Of `estimate(rounds)`, which took `load_s`. None if some half of the rounds gives no estimate."""
    if (splits := _split_differences(estimate, rounds)) is None:
        return None
    freedom = len(splits)
    if np.abs(splits).max() < 1e-12:
        return Uncertainty(np.ones(1), np.zeros(1), freedom)
    precisions, log_determinants, variances = _drift_models(
        freedom + 1, float(np.clip(load_s, *USUAL_LENGTHS_S))
    )
    drifts = len(variances) - 1
    priors = np.array([1 - drift_prior, *[drift_prior / drifts] * drifts])
    # The models are weighed by how well they fit the splits.
    misfits = np.einsum("i,mij,j->m", splits, precisions, splits)
    fits = np.log(priors) - (log_determinants + freedom * np.log(misfits)) / 2
    return Uncertainty(
        np.exp(fits - np.logaddexp.reduce(fits)), np.sqrt(variances * misfits / freedom), freedom
    )


def _split_differences(estimate: Callable[[list[int]], float | None], rounds: Sequence[int]) -> Floats | None:
    """For each way to halve the rounds, the difference between the halves' estimates.

    The differences are scaled so that, with independent rounds, each varies as much as the whole estimate does.
    """
    if len(rounds) < 2:
        return None
    groups = min(1 << (len(rounds).bit_length() - 1), MAX_GROUPS)
    numbers, group_of = np.array(rounds), np.arange(len(rounds)) * groups // len(rounds)
    differences = []
    for signs in _splits(groups)[1:]:
        inside = signs[group_of] > 0
        one, other = estimate(numbers[inside].tolist()), estimate(numbers[~inside].tolist())
        if one is None or other is None:
            return None
        differences.append((one - other) * math.sqrt(inside.mean() * (1 - inside.mean())))
    return np.array(differences)


@cache
def _splits(groups: int) -> Floats:
    """Orthogonal rows of 1 and -1. The first row is all 1, and stands for the whole estimate."""
    if groups == 1:
        return np.ones((1, 1))
    return np.asarray(np.kron([[1, 1], [1, -1]], _splits(groups // 2)), np.float64)


@lru_cache(maxsize=8)
def _drift_models(groups: int, length_s: float) -> tuple[Floats, Floats, Floats]:
    """Three arrays, with an entry for independent rounds and then one for each drift.

    They hold the splits' inverse covariance, the log determinant of that covariance, and the whole estimate's variance.
    """
    drifts = [(0, 1), *((share, time_s / length_s) for share, time_s in DRIFTS), OUTLASTING_DRIFT]
    between_groups = [
        (1 - share) * np.eye(groups) + share * _correlations(groups, length) for share, length in drifts
    ]
    covariances = _splits(groups) @ np.array(between_groups) @ _splits(groups).T
    of_splits = covariances[:, 1:, 1:]
    precisions = np.asarray(np.linalg.inv(of_splits), np.float64)
    return precisions, np.linalg.slogdet(of_splits)[1], covariances[:, 0, 0]


def _correlations(groups: int, length: float) -> Floats:
    """Between the groups' means of an Ornstein-Uhlenbeck process, whose time is `length` comparisons.

    A mean is smoother than a sample. Without allowing for that, a short drift would be taken for a long one.
    """
    step = 1 / groups / length
    apart = np.abs(np.subtract.outer(np.arange(groups), np.arange(groups)))
    neighbours = math.expm1(-step) ** 2 / (2 * (step + math.expm1(-step)))
    return np.where(apart, neighbours * np.exp(-step * (apart - 1)), 1.0)
