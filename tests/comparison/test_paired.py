"""Small seeded simulations. benchmarks/verdict_accuracy.py runs more scenarios, and more tries of each."""

from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from llmbench.comparison.blocks import cut_block
from llmbench.comparison.schedule import Budget, PairedStudy
from llmbench.core.errors import UserError
from llmbench.core.study import conduct
from tests.queueing import Simulation
from tests.simulated_pairing import QUICK, Scenario, compare_in_simulation, holds, send

OPEN_AT_85 = {"concurrency": None, "rate": 13.4, "metric": "median_e2el_ms"}


def costing(cost, **options):
    return Scenario(replace(QUICK, penalty_cost=cost), **options)


def changes_of(scenario, tries):
    return [compare_in_simulation(scenario, seed)[0] for seed in range(tries)]


def rounds_of(scenario, look=lambda: False, **options):
    plan, server, taken = scenario.plan(0), Simulation(scenario.model), []

    def take(chosen):
        blocks = {
            each: cut_block(plan, chosen.shape, chosen.number, lambda each, _: each) for each in chosen.order
        }
        for block in blocks.values():
            send(server, block, penalty=False)
        taken.append((chosen, blocks))
        return blocks

    study = PairedStudy(dict.fromkeys(range(3), plan), Budget(scenario.budget_s), look, Random(0), **options)
    conduct(study, take)
    return taken, study


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "decision"), [(0, "equivalent"), (0.08, "regression")])
def test_a_wandering_server_gets_the_right_decision_within_two_minutes(cost, decision):
    changes = changes_of(costing(cost), 10)
    assert sum(change.decision == decision for change in changes) >= 9
    assert sum(holds(change, 100 / (1 + cost) - 100) for change in changes) >= 9


@pytest.mark.slow
def test_servers_that_drift_apart_get_intervals_that_allow_for_it():
    changes = changes_of(costing(0, servers="apart", output_len=96), 8)
    assert all(holds(change, 0) for change in changes)
    assert not {"regression", "improvement"} & {change.decision for change in changes}


@pytest.mark.slow
def test_an_open_loop_near_capacity_gets_intervals_that_hold_what_long_runs_give():
    scenario = costing(0.08, **OPEN_AT_85)
    truth_pct = scenario.true_change_pct(1000)
    assert truth_pct > 30  # the queue magnifies the 8%
    assert sum(holds(change, truth_pct) for change in changes_of(scenario, 4)) == 4


def test_blocks_of_mixed_lengths_give_the_throughput_of_a_long_run():
    steady = Scenario(replace(QUICK, wander=0), output_len=(4, 44), budget_s=150)
    blocks = [block for chosen, blocks in rounds_of(steady)[0][1:] for block in blocks.values()]
    tokens = sum(record.output_tokens for block in blocks for record in block.measured_records)
    full_batch_s = 0.012 + 8 * 0.001 + 8 / 24 * 64 * 0.00005
    assert tokens / sum(block.span_s for block in blocks) == pytest.approx(8 / full_batch_s, rel=0.015)


def test_equal_lengths_need_no_padding_unless_prefixes_are_shared():
    for shares_prefixes in (False, True):
        taken, _ = rounds_of(Scenario(budget_s=10), shares_prefixes=shares_prefixes)
        assert {chosen.shape.is_padded for chosen, _ in taken[1:]} == {shares_prefixes}


def test_each_round_has_a_fresh_order_and_the_budget_is_kept():
    taken, study = rounds_of(Scenario(budget_s=60))
    assert [chosen.is_pilot for chosen, _ in taken[:2]] == [True, False]
    assert [chosen.number for chosen, _ in taken[1:]] == list(range(len(taken) - 1))
    assert len({tuple(chosen.order) for chosen, _ in taken}) == 6
    assert 57 < study.budget.spent_s < 60.5


def test_looks_become_rarer_so_that_their_cost_grows_only_in_proportion_to_the_rounds():
    looks = []
    taken, _ = rounds_of(Scenario(budget_s=300), look=lambda: looks.append(None))
    assert len(looks) < 32 < len(taken) / 4


def test_engines_that_are_launched_for_each_block_get_few_long_ones():
    taken, _ = rounds_of(Scenario(budget_s=120), relaunches=True)
    assert 6 <= len(taken) - 1 <= 9


def test_a_busier_open_loop_gets_longer_lead_ins():
    def lead_in_s(rate):
        taken, _ = rounds_of(Scenario(replace(QUICK, wander=0), None, rate, budget_s=200))
        return fmean(chosen.shape.lead_in_s for chosen, _ in taken[-3:])

    assert 0.35 < lead_in_s(3) < lead_in_s(14.5) / 2


def test_an_open_loop_cannot_be_paired_with_a_closed_one():
    plans = {0: Scenario().plan(0), 1: Scenario(**OPEN_AT_85).plan(0)}
    with pytest.raises(UserError, match="open loop and to a closed one"):
        PairedStudy(plans, Budget(60), lambda: False, Random(0))
