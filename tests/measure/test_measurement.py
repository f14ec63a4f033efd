"""Metrics of a part of a run: its rounds, groups, stages and steady state, and what they cost."""

import numpy as np
import pytest
from msgspec.structs import replace

from llmbench.config.slo import SloConfig, Slos
from llmbench.core.errors import UserError
from llmbench.core.records import Acceptance, Block, Record, Sample, Stage, WorkerStats
from llmbench.measure.metrics import METRICS, find_metric
from tests import queueing
from tests.measure.made_records import assert_metrics, checks_of, measurement_of, served, summary_of
from tests.queueing import Model, Simulation

BLOCKS = [Block(round=each, started_s=100 * each, load_s=9, span_s=2 + each, window_s=2) for each in range(4)]


def paired_records():
    random = np.random.default_rng(0)
    return [
        served(
            block.started_s + index / 10,
            np.cumsum(random.integers(1, 20 * (block.round + 1), 6)).tolist(),
            round=block.round,
            tenant=["chat", "batch"][index % 2],
            prompt_tokens=int(random.integers(10, 99)),
        )
        for block in BLOCKS
        for index in range(12)
    ]


def test_a_wrong_name_is_refused_with_the_nearest_right_one():
    with pytest.raises(UserError, match="Did you mean p95_ttft_ms"):
        find_metric("p95_tft_ms")
    with pytest.raises(UserError, match="KIND is one of stage, tenant"):
        find_metric("groups.tenants.chat.p95_ttft_ms")
    with pytest.raises(UserError, match="only for a whole run"):
        find_metric("groups.tenant.chat.max_queued")


def test_a_group_key_reads_that_group_even_with_dots_in_its_name():
    summary = summary_of([served(0, [10, 20], adapter="v1.5"), served(1, [30, 40])])
    assert find_metric("groups.adapter.v1.5.median_ttft_ms").read(summary) == 10
    assert find_metric("groups.adapter.absent.median_ttft_ms").read(summary) is None


def test_some_rounds_give_every_metric_that_a_run_of_only_those_rounds_gives():
    records, config = paired_records(), {"engine": {"usd_per_hour": 2, "gpus": 2}, "slo": {"ttft_ms": 30}}
    part = measurement_of(records, config=config, blocks=BLOCKS).of_rounds([1, 3])
    alone = summary_of([each for each in records if each.round in (1, 3)], config=config, blocks=BLOCKS[1::2])
    metrics = [*METRICS.values(), find_metric("groups.tenant.chat.p95_itl_ms")]
    assert {each.key: each.value(part) for each in metrics} == pytest.approx(
        {each.key: each.read(alone) for each in metrics}
    )
    gaps = np.concatenate([np.diff(each.chunk_ms) for each in records if each.round in (1, 3)])
    assert_metrics(alone, duration=8, output_throughput=24 * 6 / 8, offered_request_rate=24 / 4)
    assert alone["p90_itl_ms"] == pytest.approx(np.percentile(gaps, 90))
    assert alone["groups"]["tenant"]["chat"]["request_throughput"] == 12 / 8


def test_figures_taken_once_for_a_run_have_no_value_for_some_of_its_rounds():
    workers = [WorkerStats("host", "kernel", 1, 10, 1, 1)]
    whole = measurement_of(
        paired_records(), blocks=BLOCKS, workers=workers, counter_acceptance=Acceptance(8, 4, 2)
    )
    for key in ("client_cpu_s", "spec_decode_acceptance_length"):
        assert METRICS[key].value(whole)
        assert METRICS[key].value(whole.of_rounds([0, 1])) is None


def test_a_round_that_never_ended_is_not_measured():
    assert_metrics(
        summary_of(paired_records(), blocks=BLOCKS[:3]), completed=36, skipped=12, request_throughput=4
    )


def test_a_group_that_ran_for_a_part_has_its_rate_over_that_part():
    records = [served(at, [500, 1000], category="early" if at < 2 else "late") for at in range(10)]
    groups = summary_of(records)["groups"]["category"]
    assert_metrics(groups["early"], duration=2, output_throughput=2)
    assert_metrics(groups["late"], duration=8, output_throughput=2)


def test_categories_that_shared_the_server_have_a_speed_for_each_user_and_no_throughput():
    slow = [served(at, [500, 1000], category="slow") for at in range(9)]
    groups = summary_of([*slow, served(3, [100, 200], category="fast")])["groups"]["category"]
    assert_metrics(groups["slow"], output_throughput=None, output_throughput_per_user=2)
    assert_metrics(groups["fast"], output_throughput=None, output_throughput_per_user=10)


@pytest.mark.parametrize("answer_s", [0.1, 30])
def test_the_offered_rate_of_conversations_does_not_depend_on_the_servers_speed(answer_s):
    records = [
        served(start + turn * answer_s, [1000 * answer_s], turn=turn, conversation=str(start))
        for start in range(10)
        for turn in range(3)
    ]
    assert_metrics(
        summary_of(records), offered_request_rate=3, median_task_ms=3000 * answer_s, num_task_samples=10
    )


def test_turns_with_times_of_their_own_count_at_those_times():
    records = [served(turn, [10], turn=turn, conversation="one", timed=True) for turn in range(5)]
    assert summary_of(records)["offered_request_rate"] == 1


def test_a_task_lasts_until_its_last_parallel_step_ends_and_a_failed_one_has_no_time():
    steps = [(0, 100), (0.1, 900), (0.1, 200)]
    records = [
        served(at, [ms], turn=turn, conversation=name) for name in "ab" for turn, (at, ms) in enumerate(steps)
    ]
    records[-1] = replace(records[-1], status="error")
    assert_metrics(summary_of(records), mean_task_ms=1000, num_task_samples=1)
    beside = [*(replace(each, tenant="agent") for each in records), served(5, [10], tenant="chat")]
    assert summary_of(beside)["mean_task_ms"] == pytest.approx(1000)
    assert "mean_task_ms" not in summary_of([served(0, [100])])


def test_each_tenant_has_the_times_of_its_own_tasks():
    records = [
        served(turn * took_s, [1000 * took_s], turn=turn, conversation=f"{tenant}:0", tenant=tenant)
        for tenant, took_s in (("agent", 5), ("chat", 1))
        for turn in (0, 1)
    ]
    tenants = summary_of(records)["groups"]["tenant"]
    assert [each["mean_task_ms"] for each in tenants.values()] == [10_000, 2000]


def test_skipping_gives_the_throughput_of_a_long_run():
    model, lengths = Model(slots=16), {"output_len": (10, 150)}
    truth = summary_of(queueing.closed_loop(model, 16, 600, **lengths))["output_throughput"]
    records = queueing.closed_loop(model, 16, 15, **lengths)
    assert summary_of(records)["output_throughput"] < 0.9 * truth
    steady = summary_of(records, config={"measure": {"skip_s": 2}}, open_loop=False)
    assert steady["output_throughput"] == pytest.approx(truth, rel=0.02)
    assert (
        steady["skipped"]
        == sum(each.scheduled_s < 2 for each in records)
        == len(records) - steady["completed"]
    )
    assert steady["checks"] == []


def test_skipped_requests_and_samples_stay_out_of_the_figures():
    records = [served(0, [900, 1000]), *(served(at, [10, 20]) for at in range(1, 12))]
    samples = [Sample(at, {"queued": 9 * (at == 0), "gpu_energy_j": 100 * at}) for at in range(20)]
    summary = summary_of(records, samples=samples, config={"measure": {"skip_s": 1}})
    assert_metrics(
        summary, p99_ttft_ms=10, p99_itl_ms=10, max_queued=0, duration=10, joules_per_output_token=50
    )


def test_later_turns_after_the_last_conversation_has_started_are_part_of_the_drain():
    records = [
        served(at + 20 * turn, [10], turn=turn, conversation=str(at)) for at in range(11) for turn in (0, 1)
    ]
    assert summary_of(records, config={"measure": {"skip_s": 1}})["duration"] == 9


def test_a_stage_that_a_kill_cut_short_has_its_rate_over_the_time_that_it_ran():
    records = [served(at, [1000], stage=0) for at in range(10)]
    stages = summary_of(records, stages=[Stage("long", 0, 100, 1)], state="killed")["groups"]["stage"]
    assert_metrics(stages["long"], duration=10, request_throughput=1)


def test_skipping_the_whole_run_gives_no_throughput_and_says_why():
    summary = summary_of([served(0, [10, 20]), served(1, [10, 20])], config={"measure": {"skip_s": 5}})
    assert summary["output_throughput"] is None
    assert "measure.skip_s" in METRICS["output_throughput"].why_unknown(summary)
    assert "short_steady_state" in checks_of(summary)


def staged(*stages, slo=None, seed=0):
    """Each stage is a duration and a rate. The server completes about 8 requests a second."""
    spans, arrivals, start_s = [], [], 0
    for index, (duration_s, rate) in enumerate(stages):
        spans.append(Stage(f"{9 - index}", start_s, start_s + duration_s, rate))
        if rate:
            arrivals.append(
                queueing.poisson(rate, duration_s, seed + index, start_s, labels={"stage": index})
            )
        start_s += duration_s
    records = list(Simulation(Model()).open_loop(queueing.merged(*arrivals)))
    return records, summary_of(records, slo, stages=spans)


def test_stages_are_in_order_and_an_overloaded_one_shows_what_was_served_not_what_was_sent():
    stages = staged((30, 2), (10, 20), (60, 2))[1]["groups"]["stage"]
    assert list(stages) == ["9", "8", "7"]
    assert stages["8"]["offered_request_rate"] == pytest.approx(20, rel=0.2)
    assert stages["8"]["request_throughput"] == pytest.approx(8.2, rel=0.05)


@pytest.mark.parametrize("slo", [None, SloConfig(ttft_ms=300), SloConfig(ttft_ms=1e6)])
@pytest.mark.parametrize("seed", [0, 10, 20])
def test_the_time_to_recover_is_that_of_the_backlog_and_a_spike_is_no_growing_queue(slo, seed):
    records, summary = staged((40, 2), (10, 20), (30, 2), slo=slo, seed=seed)
    last_queued_s = max(each.scheduled_s for each in records if each.ttft_ms > 500)
    assert summary["groups"]["stage"]["7"]["time_to_recover_s"] == pytest.approx(last_queued_s - 50, abs=2.5)
    assert summary["time_to_recover_s"] > 10
    assert "queue_growing" not in checks_of(summary)


def test_a_server_that_never_recovers_has_no_time_to_recover_and_one_never_overloaded_needs_none():
    summary = staged((10, 2), (20, 20), (10, 6))[1]
    assert (summary["time_to_recover_s"], "still slow" in summary["unknown"]["time_to_recover_s"]) == (
        None,
        True,
    )
    assert "time_to_recover_s" not in staged((20, 4), (20, 1))[1]


def test_in_a_pause_the_server_has_recovered_when_its_backlog_is_gone():
    records, summary = staged((10, 2), (10, 20), (60, 0))
    assert summary["time_to_recover_s"] == pytest.approx(max(each.ended_s for each in records) - 20)


TEN_SECONDS = [
    served(at, [500, 1000], output_tokens=100, prompt_tokens=400, replica=at % 2) for at in range(10)
]


def test_an_hourly_price_is_paid_for_every_replica():
    engine = {"usd_per_hour": 3.6, "gpus": 4, "url": ["a", "b"]}
    records = [*TEN_SECONDS[:5], *(replace(each, ttft_ms=900) for each in TEN_SECONDS[5:])]
    summary = summary_of(records, SloConfig(ttft_ms=600), config={"engine": engine})
    assert_metrics(summary, cost_usd=0.02, usd_per_million_output_tokens=20, usd_per_million_tokens=4)
    assert_metrics(summary, usd_per_1000_good_requests=4, output_throughput_per_gpu=12.5)
    assert_metrics(summary["groups"]["replica"]["0"], cost_usd=0.009, output_throughput_per_gpu=500 / 9 / 4)
    assert "cost_usd" not in summary["groups"]["adapter"]["base"]


def test_prices_per_token_charge_for_input_and_output_and_a_missing_one_is_not_taken_as_free():
    engine = {"usd_per_million_input_tokens": 1, "usd_per_million_output_tokens": 4}
    summary = summary_of(TEN_SECONDS, config={"engine": engine})
    assert_metrics(summary, cost_usd=0.008, usd_per_million_output_tokens=8, usd_per_1000_good_requests=0.8)
    assert summary_of([*TEN_SECONDS, served(0, [10])], config={"engine": engine})["cost_usd"] is None
    summary = summary_of(TEN_SECONDS, config={"engine": {"usd_per_million_output_tokens": 4}})
    assert summary["cost_usd"] is None
    assert "engine.usd_per_million_input_tokens" in summary["unknown"]["cost_usd"]
    assert summary_of(TEN_SECONDS)["usd_per_million_output_tokens"] is None


def test_each_tenant_is_held_to_its_own_slo_however_few_its_requests():
    tenants = {"chat": {"slo": {"ttft_ms": 100}}, "batch": {}, "free": {"slo": {"e2el_ms": None}}}
    config = {"slo": {"e2el_ms": 5000}, "workload": {"tenants": tenants}}
    records = [served(at, [900], tenant="batch") for at in range(98)]
    records += [served(0, [200], tenant="chat"), served(0, [9000], tenant="free")]
    summary = summary_of(records, config=config)
    groups = summary["groups"]["tenant"]
    assert_metrics(summary, slo_met=False, slo_attainment=98 / 99)
    assert [groups[name].get("slo_met") for name in tenants] == [False, True, None]
    assert summary["request_goodput"] * summary["duration"] == pytest.approx(99)
    assert summary["slo_miss"]["tenant"] == "chat"
    assert (
        summary_of([*records[:98], records[99], served(0, [50], tenant="chat")], config=config)["slo_met"]
        is True
    )
    without_chat = summary_of(records[:98], config=config)
    assert (without_chat["slo_met"], "Tenant chat" in without_chat["unknown"]["slo_met"]) == (None, True)


def whole_reply(at_s, e2el_ms, **fields):
    return replace(served(at_s, [e2el_ms], **fields), streamed=False, ttft_ms=None, chunk_ms=[])


def test_embeddings_have_inputs_a_second_and_null_with_a_reason_for_what_needs_a_stream():
    records = [whole_reply(at, 1000, inputs=16, prompt_tokens=800, output_tokens=None) for at in range(4)]
    summary = summary_of(records, SloConfig(e2el_ms=2000))
    assert_metrics(summary, inputs_per_s=16, input_token_throughput=800, output_throughput=None, slo_met=True)
    assert_metrics(summary, median_ttft_ms=None, median_tpot_ms=None)
    assert summary["checks"] == []
    assert "not streamed" in summary["unknown"]["p99_ttft_ms"]


def test_a_limit_on_what_needs_a_stream_never_passes_without_one():
    with pytest.raises(UserError, match=r"slo\.ttft_ms cannot be measured"):
        Slos(SloConfig(ttft_ms=5)).require_measurable(None, is_streamed=False)
    Slos(SloConfig(e2el_ms=5)).require_measurable(None, is_streamed=False)
    assert summary_of([whole_reply(0, 10)], SloConfig(ttft_ms=500))["slo_met"] is None
    mixed = [
        *(whole_reply(at, 10, endpoint="embeddings") for at in range(99)),
        served(0, [900], endpoint="chat"),
    ]
    summary = summary_of(mixed, SloConfig(ttft_ms=500))
    assert_metrics(summary, slo_met=False, slo_attainment=0)
    assert "99 of 100 requests were not streamed" in checks_of(summary)["slo_coverage"]
    assert list(summary["groups"]["endpoint"]) == ["chat", "embeddings"]


def test_users_who_give_up_are_no_failures_but_one_who_waited_past_a_limit_missed_it():
    def left(after_s, **fields):
        return Record("left", "gave_up", scheduled_s=0, sent_s=0, ended_s=after_s, **fields)

    records = [
        served(0, [50, 60]),
        left(2, ttft_ms=60, chunk_ms=[60, 900]),
        left(0.05),
        Record("unsent", "gave_up"),
    ]
    summary = summary_of(records, SloConfig(ttft_ms=100))
    assert_metrics(summary, completed=1, gave_up=3, failed=0, slo_attainment=1, p99_itl_ms=10)
    assert summary["errors"] == summary["checks"] == []
    slow_and_left = [served(0, [50, 9000]), records[1]]
    assert summary_of(slow_and_left, SloConfig(ttft_ms=100, e2el_ms=5000))["slo_attainment"] == 0
    assert summary["request_goodput"] == summary["request_throughput"]
    assert_metrics(
        summary_of([*records, left(1)], SloConfig(ttft_ms=100)), slo_attainment=2 / 3, slo_missed_ttft=1
    )


def test_valid_answers_cache_hits_and_recorded_latencies_are_reported():
    fields = {"prompt_tokens": 100, "cached_tokens": 30, "recorded_ttft_ms": 70}
    records = [served(at, [50], valid=valid, **fields) for at, valid in enumerate([True, True, False, None])]
    summary = summary_of(records, data={"name": "made", "ideal_prefix_reuse": 0.6})
    assert_metrics(summary, valid_share=2 / 3, cache_efficiency=0.5, median_recorded_ttft_ms=70)
