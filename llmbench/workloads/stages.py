"""Load that changes: the arithmetic of steps and ramps."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from llmbench.config.workload import WorkloadConfig
from llmbench.core.plan import Stage


def plan_stages(workload: WorkloadConfig) -> tuple[Stage, ...]:
    """A stage with no name is called by its number, from 1."""
    configs = workload.stage_configs
    bounds_s = [0.0, *accumulate(each.duration_s for each in configs)]
    return tuple(
        Stage(
            each.name or str(index + 1),
            start_s=bounds_s[index],
            end_s=bounds_s[index + 1],
            rate=each.rate,
            to_rate=each.to_rate,
            concurrency=each.concurrency,
            to_concurrency=each.to_concurrency,
        )
        for index, each in enumerate(configs)
    )


def user_seconds(stages: Sequence[Stage]) -> float:
    """An upper bound on the seconds that a closed loop's users are active, summed over the users."""
    return sum(
        (each.end_s - each.start_s) * max(each.concurrency or 0, each.to_concurrency or 0) for each in stages
    )


def expected_arrivals(stages: Sequence[Stage]) -> float:
    return float(_arrivals_by_end(stages)[-1])


def stretch_over(stages: Sequence[Stage], steady_s: NDArray[np.float64]) -> NDArray[np.float64]:
    """Turns arrivals at one a second into arrivals at the stages' rates.

    An arrival at `u` moves to the moment by which the stages expect `u` arrivals. Within a stage that is the
    root of `rate * t + slope * t² / 2 = u`.
    """
    by_end = _arrivals_by_end(stages)
    index = np.searchsorted(by_end, steady_s, side="right")
    within = steady_s - np.concatenate([[0.0], by_end])[index]
    start_s, length_s, rate, to_rate = _columns(stages)[:, index]
    rate_then = np.sqrt(np.maximum(rate**2 + 2 * (to_rate - rate) / length_s * within, 0))
    return np.asarray(start_s + 2 * within / np.where(within > 0, rate + rate_then, 1))


def _arrivals_by_end(stages: Sequence[Stage]) -> NDArray[np.float64]:
    _, length_s, rate, to_rate = _columns(stages)
    return np.cumsum(length_s * (rate + to_rate) / 2)


def _columns(stages: Sequence[Stage]) -> NDArray[np.float64]:
    rows = [
        (
            each.start_s,
            each.end_s - each.start_s,
            each.rate,
            each.rate if each.to_rate is None else each.to_rate,
        )
        for each in stages
    ]
    return np.array(rows, np.float64).T
