import math

import numpy as np
import pytest

from llmbench.config.workload import PoissonConfig, SpecBenchConfig, TraceConfig
from llmbench.workloads.build import build_plan


def times(plan):
    return np.array([each.turns[0].at_s for each in plan.conversations])


def test_even_arrivals_follow_steps_pauses_and_ramps():
    stages = [
        {"duration_s": 1, "rate": 0},
        {"duration_s": 2, "rate": 1},
        {"duration_s": 5, "rate": 0},
        {"duration_s": 2, "rate": 0, "to_rate": 4},
        {"duration_s": 1, "rate": 4, "to_rate": 0, "name": "down"},
    ]
    plan = build_plan(PoissonConfig(stages=stages, burstiness=math.inf), 0)
    assert times(plan) == pytest.approx([1, 2, 8, 9, 8 + 2**0.5, 8 + 3**0.5, 10, 11 - 0.5**0.5])
    assert [stage.name for stage in plan.stages] == ["1", "2", "3", "4", "down"]
    assert [plan.stage_at(at_s) for at_s in (0, 1, 2.9, 3, 10.5, 11)] == [0, 1, 1, 2, 4, None]


@pytest.mark.parametrize("seed", range(3))
def test_random_arrivals_have_each_moments_rate_and_poisson_gaps(seed):
    stages = [{"duration_s": 100, "rate": 20}, {"duration_s": 100, "rate": 20, "to_rate": 200}]
    at_s = times(build_plan(PoissonConfig(stages=stages), seed))
    counts, _ = np.histogram(at_s, [0, 100, 150, 200, math.inf])
    assert counts == pytest.approx([2000, 3250, 7750, 0], rel=0.08)
    gaps = np.diff(at_s[at_s < 100])
    assert gaps.std() / gaps.mean() == pytest.approx(1, abs=0.1)


def test_stages_of_concurrency_are_a_closed_loop_whose_users_change():
    stages = [
        {"duration_s": 2, "concurrency": 1},
        {"duration_s": 6, "concurrency": 4, "to_concurrency": 2},
        {"duration_s": 1, "concurrency": 0},
    ]
    plan = build_plan(SpecBenchConfig(stages=stages), 0)
    assert plan.lanes[0].user_steps() == [(0, 1), (2, 4), (4, 3), (6, 2), (8, 0)]
    assert (plan.is_open_loop, plan.lanes[0].concurrency, plan.lanes[0].duration_s, plan.ends_by_time) == (
        False,
        4,
        9,
        True,
    )


def test_stages_replace_a_traces_times_and_keep_its_lengths(write):
    stages = [{"duration_s": 3, "rate": 1}]
    trace = write("time_s,isl,osl\n0,10,1\n50,20,1\n")
    plan = build_plan(TraceConfig(path=trace, stages=stages, burstiness=math.inf), 0)
    assert list(times(plan)) == [0, 1, 2]
    assert [turn.prompt.length for turn in plan.turns()] == [10, 20, 10]
