from dataclasses import asdict, replace
from random import Random

import numpy as np
import pytest
from scipy import stats

from llmbench.comparison.blocks import cut_block
from llmbench.comparison.changes import Change
from llmbench.comparison.comparison import compare
from llmbench.comparison.outlook import is_hopeless
from llmbench.comparison.pairing import Pairing, Side
from llmbench.comparison.rounds import ONE_SERVER, SEPARATE_SERVERS, uncertainty
from llmbench.comparison.schedule import Budget, PairedStudy
from llmbench.config.study import VerdictConfig
from llmbench.core.records import Block, Provenance
from llmbench.core.study import conduct
from llmbench.measure.measurement import measure_records
from llmbench.measure.metrics import find_metric
from tests.queueing import Simulation
from tests.report.saved_runs import record, save_run
from tests.simulated_pairing import QUICK, Scenario, compare_in_simulation, send


def width_of_mean(values, alpha=0.05, drift_prior=1e-9, load_s=120):
    found = uncertainty(lambda rounds: values[rounds].mean(), range(len(values)), drift_prior, load_s)
    return found and found.half_width(alpha)


@pytest.mark.parametrize("count", [2, 8, 32])
def test_independent_rounds_get_students_interval(count):
    values = np.random.default_rng(count).normal(size=count)
    assert width_of_mean(values) == pytest.approx(stats.t.ppf(0.975, count - 1) * stats.sem(values), rel=0.01)


def test_the_same_values_get_a_wider_interval_when_neighbours_are_alike():
    values = np.random.default_rng(0).normal(size=40)
    assert width_of_mean(np.sort(values), drift_prior=0.01) > 3 * width_of_mean(values, drift_prior=0.01)


def test_a_half_without_an_estimate_or_a_single_round_gives_no_interval():
    assert uncertainty(lambda rounds: 1.0 if 0 in rounds else None, range(8), 0.5, 120) is None
    assert width_of_mean(np.ones(1)) is None


@pytest.mark.parametrize("caution", [ONE_SERVER, SEPARATE_SERVERS])
def test_looking_whenever_the_load_has_grown_keeps_the_error_rate(caution):
    shares = 1.15 ** -np.arange(28)[::-1]
    steps = np.random.default_rng(0).normal(size=(20_000, len(shares))) * np.sqrt(np.diff(shares, prepend=0))
    z = np.abs(steps.cumsum(axis=1)) / np.sqrt(shares)
    limits = stats.norm.isf([caution.look_alpha(0.05, share) / 2 for share in shares])
    assert 0.03 < (z > limits).any(axis=1).mean() <= 0.05
    assert (z > 1.96).any(axis=1).mean() > 0.25  # a plain 95% interval at every look


def test_a_smooth_drift_that_lasts_half_the_comparison_stays_inside_the_interval():
    apart = np.abs(np.subtract.outer(np.arange(128), np.arange(128))) / 128
    paths = np.random.default_rng(0).multivariate_normal(np.zeros(128), np.exp(-apart / 0.6), 300)
    drifts = paths.reshape(300, 16, 8)[:, :, :4].mean(axis=2)  # a block averages half of its round
    holds = [
        abs(each.mean()) <= width_of_mean(each, SEPARATE_SERVERS.look_alpha(0.05, 1), 0.5) for each in drifts
    ]
    assert np.mean(holds) >= 0.92


def test_a_short_drift_gets_an_interval_near_the_narrowest_that_could_hold_it():
    apart_s = np.abs(np.subtract.outer(np.arange(128), np.arange(128))) * 600 / 128
    covariance = np.exp(-apart_s / 20)
    drifts = np.random.default_rng(0).multivariate_normal(np.zeros(128), covariance, 60)
    widths = np.array(
        [width_of_mean(each, SEPARATE_SERVERS.look_alpha(0.05, 1), 0.5, 600) for each in drifts]
    )
    assert np.median(widths) < 1.8 * 1.96 * np.sqrt(covariance.mean())
    assert np.mean(np.abs(drifts.mean(axis=1)) <= widths) >= 0.9


def paired_changes(path, slownesses, *, block_s=1.0, two_servers=False, settings=None, **verdict):
    """Each variant has its slowness in each round, and the baseline's is always 1. Returns the changes by metric."""
    runs = []
    for job, own in enumerate([[1] * len(slownesses[0]), *slownesses]):
        records = [record(at, 100 * each, 10 * each, gap_s=block_s, round=at) for at, each in enumerate(own)]
        blocks = [Block(at, at * block_s, block_s, 0.2 * each) for at, each in enumerate(own)]
        config = {"engine.max_batch" if two_servers else "seed": job + 1, **(settings or {})}
        config["verdict"] = asdict(VerdictConfig("paired", **verdict))
        runs.append(save_run(path / str(job), records, config, blocks=blocks, started_unix_s=0).folder)
    return {each.metric: each for each in compare(runs, is_running=True).comparisons}


def noisy(slowness, rounds):
    return (slowness * np.random.default_rng(0).lognormal(0, 0.01, rounds)).tolist()


@pytest.mark.parametrize(
    ("rounds", "options", "decision"),
    [
        (7, {}, "undecided"),
        (8, {}, "regression"),
        (7, {"budget_s": 28}, "regression"),
        (8, {"two_servers": True}, "undecided"),
        (8, {"two_servers": True, "block_s": 2}, "regression"),
    ],
)
def test_an_early_decision_needs_eight_rounds_and_on_two_servers_half_a_minute(
    tmp_path, rounds, options, decision
):
    change = paired_changes(tmp_path, [noisy(2, rounds)], **options)["output_throughput"]
    assert (change.design, change.verdict, change.decision) == ("paired", "worse", decision)
    assert change.change_pct == pytest.approx(-50, abs=1)


@pytest.mark.parametrize("slowness", [0.9, 1.1])
@pytest.mark.parametrize(("block_s", "passes"), [(1.5, False), (2, True)])
def test_a_pass_on_two_servers_needs_a_minute(tmp_path, slowness, block_s, passes):
    changes = paired_changes(
        tmp_path, [noisy(slowness, 16)], two_servers=True, block_s=block_s, margin_pct=20
    )
    assert changes["output_throughput"].no_worse == passes


@pytest.mark.parametrize(
    ("variants", "options"),
    [(3, {"budget_s": 32}), (1, {"budget_s": 600})],
)
def test_more_variants_or_an_earlier_look_widen_the_interval(tmp_path, variants, options):
    def width(name, variants, **options):
        change = paired_changes(tmp_path / name, [noisy(1, 16)] * variants, **options)["output_throughput"]
        return change.high_pct - change.low_pct

    assert width("wide", variants, **options) > 1.1 * width("plain", 1, budget_s=32)


def pairing_of(before_ms, after_ms, load_s=120, budget_s=120):
    """Each side has its TTFTs, with a row for each round."""
    blocks = [Block(at, at, 1, 1) for at in range(len(before_ms))]
    provenance, sides = Provenance(0, [], {}, {}, {}, {}, "", None, False, True, blocks=blocks), []
    for times_ms in (before_ms, after_ms):
        records = [record(at, each, round=at) for at, row in enumerate(times_ms.tolist()) for each in row]
        sides.append(Side(measure_records(records, {}, provenance), blocks))
    return Pairing(*sides, True, load_s, budget_s)


def test_a_change_of_the_median_alone_is_not_diluted_by_its_unchanged_neighbours():
    before_ms = np.tile([100.0] * 15 + [200.0] * 2 + [300.0] * 15, (8, 1))
    after_ms = np.where(before_ms == 200, 220, before_ms)
    evidence = pairing_of(before_ms, after_ms).evidence(find_metric("median_ttft_ms"), 0.05)
    assert evidence.interval == pytest.approx((1.1, 1.1))


@pytest.mark.parametrize(
    ("slowness", "margin_pct", "may_pass", "may_fail"),
    [(1, 10, True, False), (1.2, 10, False, True), (1, 0.1, False, False)],
)
def test_the_outlook_says_what_the_rest_of_the_budget_can_show(slowness, margin_pct, may_pass, may_fail):
    noise = np.random.default_rng(0).normal(0, 0.1, (32, 1))
    pairing = pairing_of(np.full((32, 1), 100.0), 100 * slowness * (1 + noise - noise.mean()), load_s=60)
    outlook = Change(variant="", metric="", baseline=1, value=1, change_pct=0, margin_pct=margin_pct)
    pairing.add_outlook(outlook, find_metric("mean_ttft_ms"), 0.05)
    assert (outlook.pass_chance > 0.9, outlook.fail_chance > 0.9) == (may_pass, may_fail)
    assert is_hopeless([outlook], 0.5) == (not may_pass and not may_fail)
    assert outlook.resolvable_pct == pytest.approx(100 * 3.3 * noise.std() / 64**0.5, rel=0.15)


def test_a_queue_in_an_open_loop_stretches_the_interval_away_from_no_change():
    def interval(window_s):
        """Its TTFTs spread widely, as waits in a queue do. Blocks without a window are a closed loop's."""
        blocks = [Block(at, at, 1, 1, window_s, lead_in_s=0.5) for at in range(16)]
        provenance, sides = Provenance(0, [], {}, {}, {}, {}, "", None, True, True, blocks=blocks), []
        for slownesses in ([1] * 16, noisy(1.2, 16)):
            records = [record(at, (100 + 20 * at) * each, round=at) for at, each in enumerate(slownesses)]
            sides.append(Side(measure_records(records, {}, provenance), blocks))
        return Pairing(*sides, True, 32, 32).evidence(find_metric("mean_ttft_ms"), 0.05).interval

    (low, high), (open_low, open_high) = interval(None), interval(1.0)
    assert 1.1 < low == open_low < 1.2 < high < 1.3 < 2 < open_high


def test_a_goodput_that_falls_to_zero_is_a_regression_and_no_failures_on_either_side_are_equivalent(tmp_path):
    options = {"settings": {"slo.e2el_ms": 300}, "metrics": ["request_goodput"]}
    change = paired_changes(tmp_path / "slo", [noisy(3, 8)], **options)["request_goodput"]
    assert (change.value, change.decision, change.high_pct) == (0, "regression", pytest.approx(-100))
    changes = paired_changes(tmp_path / "none", [noisy(3, 8)], metrics=["failure_rate"])
    assert changes["failure_rate"].decision == "equivalent"


def rounds_within(budget, pause_s, clock=None):
    """Each block of 0.5 s or more is followed by a pause. Returns the last round's shape, and the time by the clock."""
    scenario, clock = Scenario(), clock or [0.0]
    plan, server, shapes = scenario.plan(0), Simulation(scenario.model), []

    def take(chosen):
        blocks = {
            each: cut_block(plan, chosen.shape, chosen.number, lambda it, _: it) for each in chosen.order
        }
        for block in blocks.values():
            send(server, block, penalty=False)
            block.pause_s = pause_s
            clock[0] += block.load_s + pause_s
        shapes.append(chosen.shape)
        return blocks

    conduct(PairedStudy({0: plan, 1: plan}, budget, lambda: False, Random(0)), take)
    return shapes[-1], clock[0]


def test_long_pauses_between_blocks_make_the_blocks_longer():
    (quick, _), (slow, took_s) = (rounds_within(Budget(100), pause_s) for pause_s in (0.02, 0.4))
    assert (quick.conversations, slow.conversations > 40) == (8, True)
    assert took_s < 120


def test_a_deadline_shrinks_the_budget_so_that_the_last_round_is_the_last_look():
    clock = [0.0]
    budget = Budget(600, time_left_s=lambda: 50 - clock[0])
    assert 47 < rounds_within(budget, 0.06, clock)[1] <= 50
    assert 0.95 * budget.total_s < budget.spent_s < 46


def test_a_gate_that_cannot_decide_gives_up_early_and_one_that_can_needs_less_than_a_comparison():
    def load_s(**options):
        return compare_in_simulation(Scenario(replace(QUICK, penalty_cost=-0.03), budget_s=60, **options), 1)

    (gated, gate_s), (_, full_s) = load_s(is_gate=True), load_s()
    assert (gated.no_worse, gate_s < full_s / 2) == (True, True)
    changes = [
        compare_in_simulation(Scenario(budget_s=60, margin_pct=0.01, is_gate=True), seed) for seed in range(3)
    ]
    assert sorted(load_s for _, load_s in changes)[1] < 45
    assert all(0.3 < change.resolvable_pct < 3 for change, _ in changes)
