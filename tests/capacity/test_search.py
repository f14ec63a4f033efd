"""The search runs against the queueing model in simulated time. benchmarks/search_accuracy.py does so at length."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from llmbench.capacity.conclusion import conclude
from llmbench.capacity.estimate import estimate_capacity, speed_wander
from llmbench.capacity.probe_evidence import judge_probe
from llmbench.capacity.probe_plan import ProbePlan
from llmbench.capacity.result import Misses, Probe, ProbeEvidence, Stretch
from llmbench.capacity.search import CapacitySearch
from llmbench.capacity.searched_load import SearchedLoad, Trace
from llmbench.capacity.state import SearchState
from llmbench.capacity.typical_arrivals import most_typical
from llmbench.config.slo import SloConfig, Slos
from llmbench.config.study import SearchConfig
from llmbench.measure.cost import Prices
from llmbench.measure.measurement import measure_records
from llmbench.report.capacity_view import capacity_answer
from llmbench.workloads.arrivals import draw_times
from tests.queueing import Model, Request, Simulation, merged, poisson
from tests.simulated_search import Case, run_search, true_capacity

TTFT = SloConfig(ttft_ms=500)
SHORT = {"output_len": 2}  # few steps make a simulation quick
SLOTS = Model(slots=12, step_s=0.4, per_sequence_s=0, prefill_s=0)  # it completes at most 15 req/s
QUEUE = Case(SLOTS, SloConfig(ttft_ms=1200), SHORT)


@pytest.fixture(scope="module")
def truth():
    return true_capacity(QUEUE, 11, 15, 1500)


def caveats(result):
    return [each.name for each in result.caveats]


def holds(result, truth):
    return result.capacity_low <= truth <= (result.capacity_high or np.inf)


@pytest.mark.slow
def test_it_is_within_a_tenth_from_any_start_in_five_minutes_and_its_interval_holds_the_truth(truth):
    found = [run_search(QUEUE, seed, start=start) for seed, start in enumerate([0.02, 9, 14, 400])]
    assert [each.capacity for each in found] == pytest.approx([truth] * 4, rel=0.1)
    assert all(holds(each, truth) for each in found)
    assert all(each.capacity_high < 1.4 * each.capacity_low for each in found)
    assert max(sum(probe.took_s for probe in each.probes) for each in found) < 300


@pytest.mark.parametrize("budget_s", [4, 12, 25, 60])
def test_a_small_budget_gives_a_wide_interval_that_is_not_wrong(truth, budget_s):
    for seed, start in enumerate([1, 17, 60]):
        result = run_search(QUEUE, seed, start=start, budget_s=budget_s)
        assert holds(result, truth)
        assert "unfinished" in caveats(result)
        assert sum(probe.took_s for probe in result.probes) < budget_s + 5


def test_a_load_whose_queue_grows_is_not_sustained_although_every_request_meets_a_loose_limit():
    result = run_search(replace(QUEUE, slo=SloConfig(ttft_ms=600_000)), start=20)
    assert all(probe.attainment == 1 for probe in result.probes)
    assert not any(
        probe.passed for probe in result.probes if probe.offered_load > 15.5 and not probe.is_scout
    )
    assert result.capacity == pytest.approx(15, rel=0.07)


def test_a_scout_that_leaves_a_backlog_has_not_passed_however_short_it_was():
    case = replace(QUEUE, slo=SloConfig(ttft_ms=600_000))
    records = list(case.send(Simulation(SLOTS), 400, 0.5, seed=0))
    probe = judge_probe(ProbePlan(400, None, 0.5), case.searched, measure_records(records, case.config))
    assert (probe.attainment, probe.passed, probe.completed_rate) == (1, False, pytest.approx(15, rel=0.1))


def test_an_overloaded_probe_stops_early_and_those_near_the_limit_last_long():
    probes = run_search(QUEUE, start=200).probes
    assert probes[0].took_s < 10 < 50 < max(each.duration_s for each in probes)
    assert probes[0].cancelled > 500
    assert probes[0].failed == 0


def evidence_at(load, missed, wander=0.0, **fields):
    """Of 2,000 requests. The server decodes more slowly at a higher load, and by `wander` every other stretch."""
    stretches = [Stretch(250, load, 5 * load * np.exp(wander * sign)) for sign in (1, -1) * 4]
    fields = {"least_load": load, "most_load": load, "in_flight": 2, "stretches": stretches} | fields
    return ProbeEvidence(misses={"": Misses(2000, missed, 0.05, missed)}, **fields)


def estimate_from(*probes):
    estimate = estimate_capacity(probes, is_trace=False)[""]
    return estimate.quantile(0.5), *estimate.interval()


def steep_curve(wander=0.0, **fields):
    """5% miss at a load of 10."""
    return [evidence_at(*each, wander, **fields) for each in ((9, 5), (9.7, 42), (10.3, 230), (10.6, 450))]


def test_a_speed_that_follows_the_load_is_not_taken_for_a_wandering_one():
    assert [speed_wander(steep_curve(each)) for each in (0, 0.1)] == pytest.approx([0.02, 0.1], abs=0.001)


def test_a_wandering_speed_lowers_the_capacity_and_widens_its_interval():
    capacity, low, high = estimate_from(*steep_curve())
    assert (capacity, low < 10 < high < 1.12 * low) == (pytest.approx(10, rel=0.01), True)
    capacity, wide_low, wide_high = estimate_from(*steep_curve(0.1))
    assert capacity < 9.85
    assert wide_high - wide_low > 2 * (high - low)


def test_more_probes_cannot_rule_out_a_slow_spell_that_lasts_through_them_all():
    _, low, high = estimate_from(*steep_curve(0.1) * 10)
    assert high > 1.11 * low


def test_misses_that_come_in_bursts_are_less_evidence():
    (_, low, high), (_, wide_low, wide_high) = (
        estimate_from(*steep_curve(in_flight=each)) for each in (2, 200)
    )
    assert wide_high - wide_low > 1.3 * (high - low)


def test_one_probe_that_met_a_stall_does_not_move_the_capacity():
    assert estimate_from(*steep_curve(), evidence_at(5, 1500))[0] == pytest.approx(10, rel=0.03)


def state_after(*probes):
    return SearchState(SearchConfig("rate"), Slos(QUEUE.slo), QUEUE.searched, probes)


def test_the_lower_end_is_never_above_a_load_that_nearly_held():
    passed = Probe(2, True, 2000, evidence=evidence_at(2, 0))
    missed = [Probe(each.most_load, False, 2000, evidence=each) for each in steep_curve()[2:]]
    assert state_after(passed, *missed).low == 2


@pytest.mark.parametrize(("latency_s", "budget_s"), [(1, 260), (2.5, 260), (10, 1500)])
def test_the_default_budget_grows_only_for_slow_requests_and_ends_the_last_probe(latency_s, budget_s):
    queued = {"latency_s": 20, "first_latency_s": latency_s, "took_s": 60}
    state = state_after(Probe(2, True, 2000, evidence=evidence_at(2, 0), **queued))
    assert state.budget_s == budget_s
    assert CapacitySearch(state).choose().deadline_s == pytest.approx(1.1 * budget_s - 60)


CROWD = Case(SLOTS, SloConfig(ttft_ms=10_000), SHORT, "concurrency")  # it holds up to 156 users


def test_a_closed_loop_does_not_pass_on_the_users_at_the_head_of_its_queue():
    result = run_search(CROWD, start=300, max_probes=4)
    assert not result.probes[0].passed
    assert result.capacity_low <= 156 <= result.capacity_high
    assert result.capacity < result.lowest_missed
    assert run_search(CROWD, start=300, budget_s=5).capacity_low <= 156


def test_a_probe_reports_the_rate_that_it_offered():
    first = run_search(QUEUE, start=4, max_probes=1).probes[0]
    times_s = draw_times(first.requests, 4, None, seed=0)
    judged = times_s[times_s > times_s[-1] / 2]
    assert first.offered_load == pytest.approx(len(judged) / (times_s[-1] / 2))
    assert first.offered_load != pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("slots", [1, 3, 8])
def test_a_concurrency_is_a_whole_number(slots):
    case = Case(replace(SLOTS, slots=slots), SloConfig(ttft_ms=1000), SHORT, "concurrency")
    result = run_search(case, min=1, max=4096)
    assert (result.capacity_low, result.capacity, caveats(result)) == (slots, slots, [])
    assert result.capacity_high in (slots, slots + slots // 8)
    assert (result.highest_met, result.lowest_missed) == (slots, slots + 1)
    assert result.request_rate == pytest.approx(slots / 0.8, rel=0.02)


def test_a_server_that_holds_at_the_highest_load_has_no_upper_end():
    result = run_search(QUEUE, max=5)
    assert (caveats(result), result.capacity_high, result.highest_met) == (["no_upper_end"], None, 5)
    assert 4.5 <= result.capacity <= 5.5


def test_a_server_that_is_too_slow_at_any_load_has_no_capacity_and_that_is_found_quickly():
    result = run_search(replace(QUEUE, slo=SloConfig(ttft_ms=100)))
    assert (result.capacity, caveats(result), not result.faults) == (None, ["no_lower_end"], True)
    assert sum(probe.requests for probe in result.probes) < 20


def test_a_server_that_fails_every_request_gives_no_answer():
    result = run_search(replace(QUEUE, failure_share=1))
    assert (result.capacity, "requests_failed" in caveats(result), not result.faults) == (None, True, False)


def test_a_target_rate_gives_replicas_and_their_cost():
    result = run_search(QUEUE, prices=Prices(usd_per_hour=2, gpus=4), target_rate=100, budget_s=100)
    capacity, low, high = result.interval("capacity")
    replicas = [np.ceil(100 / each) for each in (capacity, high, low)]
    assert [*result.interval("replicas")] == replicas
    assert ([*result.interval("usd_per_hour")], result.gpus) == (
        [2 * each for each in replicas],
        4 * replicas[0],
    )
    per_million = [2 / 3600 / (2 * each) * 1e6 for each in (capacity, high, low)]
    assert result.interval("usd_per_million_output_tokens") == pytest.approx(per_million)
    assert result.output_throughput_per_gpu == pytest.approx(2 * capacity / 4)


def test_a_search_of_two_replicas_sizes_a_deployment_by_one():
    result = run_search(QUEUE, prices=Prices(usd_per_hour=2, replicas=2), target_rate=100, budget_s=60)
    assert result.replicas == np.ceil(100 / (result.capacity / 2))
    assert result.usd_per_1000_requests == pytest.approx(4 / 3.6 / result.capacity)


def test_a_cost_from_prices_per_token_is_as_uncertain_as_the_mean_length():
    case, prices = replace(QUEUE, lengths={"output_len": (1, 3)}), Prices(None, None, 0, 10)
    cost, low, high = run_search(case, prices=prices, budget_s=40).interval("usd_per_1000_requests")
    assert 0.7 * cost < low < 1000 * 2 * 10 / 1e6 < high < 1.3 * cost


def test_a_target_rate_counts_every_turn_of_a_conversation():
    records = list(QUEUE.send(Simulation(SLOTS), 3, 60, seed=0))[:150]
    for number, record in enumerate(records):
        record.conversation = str(number // 3)
    probe = judge_probe(ProbePlan(1, 50, 50), QUEUE.searched, measure_records(records, QUEUE.config))
    state = SearchState(SearchConfig("rate", target_rate=30), Slos(QUEUE.slo), QUEUE.searched, (probe,))
    result = conclude(state, Prices())
    assert (result.request_rate, probe.output_tokens) == (pytest.approx(3 * result.capacity, rel=0.01), 2)
    assert result.replicas == np.ceil(30 / result.request_rate)
    assert "conversations/s" in capacity_answer(result)[0]


def test_prices_per_token_do_not_depend_on_the_capacity():
    prices = Prices(usd_per_million_input_tokens=1, usd_per_million_output_tokens=10)
    result = run_search(QUEUE, prices=prices, target_rate=100, budget_s=60)
    assert result.interval("usd_per_hour") == pytest.approx([100 * 3600 * (64 + 2 * 10) / 1e6] * 3)


@dataclass(frozen=True)
class Mix(Case):
    """The batch tenant is searched and has no limits. Only the chat tenant, at a fixed rate, can miss."""

    def arrivals(self, load, duration_s, seed):
        rates = {"batch": load, "chat": 4}
        own = (
            poisson(rate, duration_s, f"{name}{seed}", labels={"tenant": name}, **SHORT)
            for name, rate in rates.items()
        )
        return merged(*own)

    config = property(
        lambda self: {"workload": {"tenants": {"batch": {}, "chat": {"slo": {"ttft_ms": 1200}}}}}
    )
    searched = SearchedLoad(1.0, ["batch"])


def test_scaling_one_tenant_holds_the_slo_of_another(truth):
    result = run_search(Mix(SLOTS, SloConfig()))
    assert result.capacity + 4 == pytest.approx(truth, rel=0.08)
    assert list(result.tenant_slos) == ["batch", "chat"]


def test_a_tenant_with_no_limits_misses_by_failing():
    case = Mix(SLOTS, SloConfig())
    records = list(case.send(Simulation(SLOTS), 2, 20, seed=0))
    for record in records:
        record.status = "error" if record.tenant == "batch" else "ok"
    assert not judge_probe(ProbePlan(2, 20, 20), case.searched, measure_records(records, case.config)).passed


# Nine quiet minutes, and then a tenth of the requests at five times the rate.
RECORDED_S = np.concatenate([np.arange(0, 540, 1.0), np.arange(540, 552, 0.2)])


@dataclass(frozen=True)
class Replay(Case):
    def arrivals(self, load, duration_s, seed):
        laps = max(round(duration_s * load / 552), 1)
        return [((552 * lap + at_s) / load, Request(64, 2)) for lap in range(laps) for at_s in RECORDED_S]

    searched = SearchedLoad(600 / 552, trace=Trace(552, RECORDED_S, (np.ones(600),)))


@pytest.mark.parametrize("budget_s", [None, 60])
def test_a_trace_is_held_to_its_busiest_part_even_when_the_budget_ends_before_it(budget_s):
    case = Replay(SLOTS, SloConfig(ttft_ms=1000), search="speedup")
    truth = true_capacity(case, 1, 16, 1)
    result = run_search(case, budget_s=budget_s)
    assert holds(result, truth)
    assert budget_s or result.capacity == pytest.approx(truth, rel=0.07)
    assert ("part_of_trace" in caveats(result)) == bool(budget_s)


def test_the_most_typical_draw_of_arrivals_offers_the_rate_that_was_asked_for():
    def picked(first_seed):
        draws = [draw_times(200, 2, None, first_seed + each) for each in range(100)]
        return np.count_nonzero(draws[most_typical(draws, 0, 30, 1, 0.05)] < 30)

    assert [picked(1000 * each) for each in range(10)] == pytest.approx([60] * 10, abs=7)  # any draw: 60 ± 8
