"""The interval of a change that was measured in rounds, each of which gave one block to every variant.

Percentiles don't average, so the change is always computed on pooled requests. Its uncertainty comes from
computing it again on halves of the rounds: the first half against the second, the outer quarters against the
inner ones, and so on down to alternate rounds. If rounds are independent, every such split differs about as
much. If the change itself drifts, the slow splits differ more, and the interval widens to match.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from llmbench.core.distributions import t_cdf, t_quantile

Floats = NDArray[np.float64]

MAX_GROUPS = 32  # neighbouring rounds are pooled into at most this many groups
# The drifts that are considered. Each has a share of the variance, and lasts for a share of the comparison's length.
# A share near 1 matters: without it, a smooth drift is taken for a short one, and the interval is far too narrow.
# A drift that outlasts the comparison is considered only where it is plain to see, or it would widen every interval.
DRIFTS = (*product((0.3, 0.7, 0.95, 0.995), (1 / 32, 1 / 12, 1 / 4, 1)), (0.995, 2))
# To pay for looking repeatedly, the last look divides the error rate by this factor, and earlier looks by more.
LAST_LOOK_COST = 3.0
EARLY_LOOK_EXPONENT = 0.2
MAX_EARLY_Z = 1.0
BISECTIONS = 12


def look_alpha(alpha: float, budget_share: float) -> float:
    """The error rate for one look, such that all the looks within a budget together keep to `alpha`.

    This is a Wang-Tsiatis boundary, with a cap so that an early look still gives a usable interval.
    """
    last_z = -NormalDist().inv_cdf(alpha / LAST_LOOK_COST / 2)
    z = last_z * min(max(budget_share, 1e-9), 1) ** -EARLY_LOOK_EXPONENT
    return 2 * NormalDist().cdf(-min(z, last_z + MAX_EARLY_Z))


def half_width(
    estimate: Callable[[list[int]], float | None], rounds: Sequence[int], alpha: float, drift_prior: float
) -> float | None:
    """Half the width of the interval around `estimate(rounds)`. None if some half of the rounds gives no estimate.

    `drift_prior` is the chance, before the data is seen, that neighbouring rounds are correlated.
    """
    if (splits := _split_differences(estimate, rounds)) is None:
        return None
    if np.abs(splits).max() < 1e-12:
        return 0.0
    precisions, log_determinants, variances = _drift_models(len(splits) + 1)
    drifts = len(variances) - 1
    priors = np.array([1 - drift_prior, *[drift_prior / drifts] * drifts])
    # Under each model the error follows Student's t. The models are weighed by how well they fit the splits.
    freedom, misfits = len(splits), np.einsum("i,mij,j->m", splits, precisions, splits)
    fits = np.log(priors) - (log_determinants + freedom * np.log(misfits)) / 2
    weights = np.exp(fits - np.logaddexp.reduce(fits))
    return _mixture_quantile(weights, np.sqrt(variances * misfits / freedom), freedom, alpha)


def _mixture_quantile(weights: Floats, errors: Floats, freedom: int, alpha: float) -> float:
    """The width that a weighted mixture of t distributions exceeds, on either side, with a chance of `alpha`."""
    likely = weights > alpha / 1000
    weights, errors = weights[likely], errors[likely]
    low, high = t_quantile(freedom, 1 - alpha / 2) * np.array([errors.min(), errors.max()])
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        beyond = 2 * weights @ [t_cdf(freedom, -middle / error) for error in errors.tolist()]
        low, high = (middle, high) if beyond > alpha else (low, middle)
    return float(high)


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


@cache
def _drift_models(groups: int) -> tuple[Floats, Floats, Floats]:
    """Three arrays, with an entry for independent rounds and then one for each of `DRIFTS`.

    They hold the splits' inverse covariance, the log determinant of that covariance, and the whole estimate's variance.
    """
    apart = np.abs(np.subtract.outer(np.arange(groups), np.arange(groups))) / groups
    between_groups = [
        (1 - share) * np.eye(groups) + share * np.exp(-apart / length) for share, length in [(0, 1), *DRIFTS]
    ]
    covariances = _splits(groups) @ np.array(between_groups) @ _splits(groups).T
    of_splits = covariances[:, 1:, 1:]
    precisions = np.asarray(np.linalg.inv(of_splits), np.float64)
    return precisions, np.linalg.slogdet(of_splits)[1], covariances[:, 0, 0]
