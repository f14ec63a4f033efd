import math

import numpy as np
import pytest
from scipy import stats

from llmbench.config.workload import PoissonConfig, SpecBenchConfig
from llmbench.core.errors import UserError
from llmbench.workloads.build import build_plan, warmup_plan


def times(plan):
    return [each.turns[0].at_s for each in plan.conversations]


@pytest.mark.parametrize("burstiness", [None, 0.25, 4.0])
def test_gaps_follow_a_gamma_of_the_asked_shape_and_rate(burstiness):
    gaps = np.diff(times(build_plan(PoissonConfig(num_prompts=5000, rate=8, burstiness=burstiness), 1)))
    shape = burstiness or 1
    assert stats.kstest(gaps, stats.gamma(shape, scale=1 / (8 * shape)).cdf).pvalue > 0.01
    assert stats.kstest(gaps, stats.gamma(1.5 * shape, scale=1 / (12 * shape)).cdf).pvalue < 0.001


def test_infinite_burstiness_is_even_and_an_infinite_rate_is_all_at_once():
    assert times(build_plan(PoissonConfig(num_prompts=3, rate=4, burstiness=math.inf), 0)) == [0, 0.25, 0.5]
    assert times(build_plan(PoissonConfig(num_prompts=3, rate=math.inf), 0)) == [0, 0, 0]


@pytest.mark.parametrize(
    ("workload", "is_open", "cap"),
    [
        (SpecBenchConfig(), False, 4),
        (SpecBenchConfig(rate=2), True, None),
        (SpecBenchConfig(rate=2, concurrency=4), True, 4),
        (SpecBenchConfig(concurrency=None), True, None),
        (PoissonConfig(), True, None),
        (PoissonConfig(concurrency=8), False, 8),
        (PoissonConfig(rate=10, concurrency=1), True, 1),
    ],
)
def test_a_rate_opens_the_loop_and_concurrency_alone_closes_it(workload, is_open, cap):
    plan = build_plan(workload, 0)
    assert (plan.is_open_loop, plan.lanes[0].concurrency) == (is_open, cap)
    assert any(note.startswith("Open loop" if is_open else "Closed loop") for note in plan.source.notes)


def test_one_seed_gives_one_plan():
    workload = PoissonConfig(input_len=[8, 64], rate=3)
    assert build_plan(workload, 5) == build_plan(workload, 5)
    assert times(build_plan(workload, 5)) != times(build_plan(workload, 6))


@pytest.mark.parametrize("seed", range(5))
def test_a_duration_keeps_exactly_the_arrivals_that_fall_within_it(seed):
    endless = times(build_plan(PoissonConfig(rate=20, burstiness=0.2, num_prompts=2000), seed))
    timed = times(build_plan(PoissonConfig(rate=20, burstiness=0.2, duration_s=10), seed))
    assert timed == [at_s for at_s in endless if at_s < 10]


def test_an_explicit_count_also_ends_a_duration():
    assert build_plan(PoissonConfig(rate=20, duration_s=10, num_prompts=7), 0).num_requests == 7


def test_a_closed_loop_with_a_duration_has_more_than_it_can_send():
    plan = build_plan(SpecBenchConfig(duration_s=5), 0)
    assert plan.lanes[0].duration_s == 5
    assert len({each.id for each in plan.conversations}) == len(plan.conversations) >= 10_000
    assert "repeated_prompts" not in plan.source.warnings


def test_prompts_that_repeat_to_fill_an_open_loop_are_flagged():
    plan = build_plan(SpecBenchConfig(rate=50, duration_s=4), 0)
    assert "repeated_prompts" in plan.source.warnings


@pytest.mark.parametrize("values", [{"rate": 1e9, "duration_s": 1e6}, {"rate": 1e-300}])
def test_an_absurd_load_is_refused(values):
    with pytest.raises(UserError, match="limit"):
        build_plan(PoissonConfig(**values), 0)


def test_a_range_of_lengths_includes_both_ends():
    plan = build_plan(PoissonConfig(num_prompts=200, input_len=[5, 8], output_len=[1, 2]), 0)
    turns = [each.turns[0] for each in plan.conversations]
    assert {turn.prompt.length for turn in turns} == {5, 6, 7, 8}
    assert {(turn.max_tokens, turn.exact_output) for turn in turns} == {(1, True), (2, True)}


def test_warm_up_is_a_short_closed_loop_on_the_same_endpoint():
    warmup = warmup_plan(build_plan(PoissonConfig(input_len=5000, output_len=500, endpoint="chat"), 0), 30)
    assert (warmup.num_requests, warmup.is_open_loop, warmup.endpoints[0]) == (30, False, "chat")
    assert {(each.turns[0].prompt.length, each.turns[0].max_tokens) for each in warmup.conversations} == {
        (128, 8)
    }
