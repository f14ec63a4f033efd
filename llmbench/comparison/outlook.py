"""What the rest of a paired comparison's budget can still show, so that a hopeless one can stop early."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from llmbench.comparison.changes import Change
from llmbench.comparison.rounds import Uncertainty

MIN_SHARE_TO_GIVE_UP = 0.2  # of the budget; before that, too little is known of the noise
HOPELESS_CHANCE = 0.05
USUAL_CHANGE = 0.1  # the standard deviation of the log ratio, among builds that do change something
RESOLVING_CHANCE = 0.8
MAX_LOG_RATIO = math.log(100)
NORMAL = NormalDist()


class Outlook(NamedTuple):
    """Of one metric of one variant, if the whole budget is spent."""

    pass_chance: float
    fail_chance: float
    resolvable_pct: float


def foresee(
    log_change: float,
    uncertainty: Uncertainty,
    *,
    sign: int,
    margin_pct: float,
    spent_share: float,
    last_alpha: float,
    understatement: float,
) -> Outlook:
    """`sign` is 1 if a rise is a harm, and -1 if a fall is.

    The error is taken to shrink with the square root of the load. Most builds change nothing, so that has an even
    chance before the data is seen. Without that, a gate would give up on an unchanged build that began unluckily.
    """
    share = min(spent_share, 1 - 1e-6)
    error = max(uncertainty.half_width(2 * NORMAL.cdf(-1)), 1e-9)
    last_error, last_z = error * math.sqrt(share), -NORMAL.inv_cdf(last_alpha / 2)
    harm = sign * log_change
    # Where the last look's estimate will lie, if nothing changed and if something did.
    unchanged = NormalDist(share * harm, error * math.sqrt(share * (1 - share)))
    changed = NormalDist(harm, error * math.sqrt(1 - share))
    fit = NormalDist(0, error).pdf(harm)
    weight = fit and fit / (fit + NormalDist(0, math.hypot(error, USUAL_CHANGE)).pdf(harm))

    def chance_below(harm: float) -> float:
        return weight * unchanged.cdf(harm) + (1 - weight) * changed.cdf(harm)

    limit = sign * math.log(1 + sign * margin_pct / 100) if sign * margin_pct > -100 else math.inf
    # Early on, the error has heavy tails, which the rounds to come will trim. At the end, it keeps those that it has.
    untrimmed_width = uncertainty.half_width(last_alpha) * math.sqrt(share)
    last_width = share * untrimmed_width + (1 - share) * last_z * last_error
    needed = understatement * (last_width + NORMAL.inv_cdf(RESOLVING_CHANCE) * last_error)
    return Outlook(
        pass_chance=chance_below(limit / understatement - last_z * last_error),
        fail_chance=1 - chance_below(limit + last_z * last_error),
        resolvable_pct=100 * abs(math.expm1(sign * min(needed, MAX_LOG_RATIO))),
    )


def is_hopeless(changes: Sequence[Change], spent_share: float) -> bool:
    """Whether these undecided changes are unlikely all to pass, and unlikely to show a regression either."""
    to_pass = [each.pass_chance for each in changes if each.pass_chance is not None]
    if spent_share < MIN_SHARE_TO_GIVE_UP or not changes or len(to_pass) < len(changes):
        return False
    return min(to_pass) + sum(each.fail_chance or 0 for each in changes) < HOPELESS_CHANCE
