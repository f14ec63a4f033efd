import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from llmbench.config.slo import SloConfig
from llmbench.core.records import Acceptance, Record, Sample
from llmbench.measure import tabulation
from llmbench.measure.metrics import has_enough_samples
from llmbench.measure.speculation import Speculation
from llmbench.measure.tabulation import tabulate
from llmbench.measure.tally import Tally
from tests.measure.made_records import assert_metrics, served, summary_of


def test_the_metrics_equal_hand_computed_values():
    summary = summary_of(
        [
            served(0, [100, 110, 120], prompt_tokens=10),
            served(1, [300, 330, 360, 390, 420], prompt_tokens=30),
            Record("bad", "error", "no", scheduled_s=1.5, sent_s=1.5, ended_s=2.0),
        ]
    )
    assert_metrics(
        summary, completed=2, failed=1, failure_rate=1 / 3, duration=2.0, max_concurrent_requests=1
    )
    assert_metrics(
        summary, total_input_tokens=40, total_output_tokens=8, request_throughput=1, output_throughput=4
    )
    assert_metrics(summary, total_token_throughput=24, mean_ttft_ms=200, p90_ttft_ms=280, std_ttft_ms=100)
    assert_metrics(summary, mean_tpot_ms=20, p99_tpot_ms=29.8, median_e2el_ms=270)
    assert_metrics(summary, mean_itl_ms=140 / 6, median_itl_ms=30, num_itl_samples=6)


def test_a_failure_stays_out_of_the_latencies_even_with_times():
    cut = replace(served(1, [5, 6]), status="error", error="cut")
    assert_metrics(
        summary_of([served(0, [100, 110]), cut]), mean_ttft_ms=100, mean_e2el_ms=110, mean_tpot_ms=10
    )


def test_the_duration_counts_from_the_first_scheduled_time_however_late_it_left():
    assert_metrics(summary_of([served(1, [500, 1000], connect_s=1)]), duration=2, output_throughput=1)


def test_ttft_is_no_gap():
    assert_metrics(
        summary_of([served(0, range(1000, 1101, 10))]), num_itl_samples=10, p99_itl_ms=10, mean_tpot_ms=10
    )


def test_a_chunk_is_not_a_token():
    records = [served(0, range(40, 4001, 40), output_tokens=400)]
    assert_metrics(summary_of(records), median_itl_ms=40, mean_tpot_ms=3960 / 399)
    assert tabulate(records).columns.tokens_by_bin.sum() == pytest.approx(400)
    assert tabulate(records).columns.tokens_by_bin[:2].tolist() == [8, 8]


def test_one_token_has_no_tpot_and_meets_any_tpot_limit():
    summary = summary_of([served(0, [50])], slo=SloConfig(tpot_ms=1))
    assert_metrics(summary, mean_ttft_ms=50, mean_tpot_ms=None, mean_itl_ms=None, slo_attainment=1)


def test_with_no_good_request_every_latency_is_missing():
    summary = summary_of([Record("0", "empty", scheduled_s=0, sent_s=0, ended_s=1)])
    assert {value for key, value in summary.items() if key.endswith(("ttft_ms", "e2el_ms", "itl_ms"))} == {
        None
    }
    assert_metrics(summary, completed=0, failed_empty=1, output_throughput=None)
    assert summary_of([])["duration"] is None


def test_slos_count_from_the_scheduled_time_and_failures_miss_them():
    records = [
        served(0, [100, 110]),
        served(0, [100, 110], wait_s=0.5),
        served(0, [100, 200]),
        Record("bad", "timeout", scheduled_s=0, sent_s=0, ended_s=2),
    ]
    summary = summary_of(records, slo=SloConfig(ttft_ms=100, tpot_ms=50, e2el_ms=5000, attainment=0.25))
    assert_metrics(summary, request_goodput=0.5, slo_attainment=0.25, slo_met=True, p99_ttft_ms=100)
    assert_metrics(
        summary, slo_missed_ttft=1, slo_missed_tpot=1, slo_missed_e2el=0, mean_scheduled_ttft_ms=800 / 3
    )
    assert not summary_of(records, slo=SloConfig(e2el_ms=500, attainment=0.6))["slo_met"]


@pytest.mark.parametrize(
    ("drafts", "draft_tokens", "accepted", "length"),
    [(31_214, 93_642, 37_294, 2.19), (8_433, 25_299, 9_193, 2.09), (4_963, 14_889, 7_701, 2.55)],
)
def test_vllms_published_acceptance_lengths_come_out(drafts, draft_tokens, accepted, length):
    speculation = Speculation(Acceptance(draft_tokens, accepted, drafts), None)
    assert round(speculation.acceptance_length, 2) == length
    assert speculation.acceptance_pct == pytest.approx(100 * accepted / draft_tokens)


def test_speculation_is_reported_for_each_category_from_one_run():
    summary = summary_of(
        [
            served(
                0, [1, 2], output_tokens=33, category="qa", acceptance=Acceptance(12, 10, 3, [3, 3, 2, 2])
            ),
            served(0, [1, 2], output_tokens=9, category="rag", acceptance=Acceptance(4, 1, 1, [1, 0, 0, 0])),
        ]
    )
    assert_metrics(summary, spec_decode_acceptance_length=3.75, spec_decode_tokens_per_step=40 / 29)
    assert summary["spec_decode_per_position_acceptance_rates"] == [1, 0.75, 0.5, 0.5]
    assert_metrics(
        summary["groups"]["category"]["qa"], spec_decode_num_drafts=3, spec_decode_tokens_per_step=32 / 22
    )
    assert summary["groups"]["category"]["rag"]["spec_decode_per_position_acceptance_rates"] == [1, 0, 0, 0]


def test_counters_stand_in_where_requests_report_nothing():
    summary = summary_of([served(0, [1, 2], category="qa")], counter_acceptance=Acceptance(8, 4, 2, [2, 2]))
    assert summary["spec_decode_acceptance_length"] == 3
    assert "spec_decode_acceptance_length" not in summary["groups"]["category"]["qa"]
    assert "speculation_statistics" in {check["name"] for check in summary["checks"]}


def test_energy_and_totals_are_differences_and_gauges_are_peaks():
    samples = [
        Sample(
            0,
            {
                "gpu_energy_j": 1000,
                "preemptions": 7,
                "queued": 9,
                "prefix_cache_hits": 5,
                "prefix_cache_queries": 10,
            },
        ),
        Sample(
            1,
            {
                "gpu_energy_j": 1008,
                "preemptions": 9,
                "queued": 2,
                "prefix_cache_hits": 6,
                "prefix_cache_queries": 20,
            },
        ),
    ]
    summary = summary_of([served(0, [1, 2])], samples=samples)
    assert_metrics(
        summary, output_tokens_per_joule=0.25, preemptions=2, max_queued=9, prefix_cache_hit_rate=0.1
    )


def test_a_percentile_needs_a_sample_beyond_it():
    assert [has_enough_samples(99, 99), has_enough_samples(99, 100), has_enough_samples(90, 10)] == [
        False,
        True,
        True,
    ]


def test_groups_add_up_and_batches_change_nothing(monkeypatch):
    random = np.random.default_rng(0)
    records = [
        served(
            at,
            np.cumsum(random.integers(1, 50, random.integers(1, 9))).tolist(),
            adapter=random.choice([None, "a"]),
        )
        for at in range(50)
    ]
    summary = summary_of(records)
    adapters = summary["groups"]["adapter"]
    for key in ("completed", "total_output_tokens", "num_itl_samples"):
        assert adapters["a"][key] + adapters["base"][key] == pytest.approx(summary[key])
    gaps = np.concatenate([np.diff(record.chunk_ms) for record in records if record.adapter])
    assert adapters["a"]["p90_itl_ms"] == pytest.approx(np.percentile(gaps, 90))
    monkeypatch.setattr(tabulation, "BATCH_RECORDS", 7)
    assert summary_of(records) == summary


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 30), min_size=1), min_size=1, max_size=6), st.floats(0, 100))
def test_a_tally_agrees_with_numpy(batches, percent):
    tally, values = Tally(), np.concatenate(batches)
    for batch in batches:
        tally.add(np.array(batch))
        if len(batch) % 2:
            tally.counted()
    assert tally.percentiles([percent])[0] == pytest.approx(np.percentile(values, percent))
    assert tally.mean_and_std() == pytest.approx((values.mean(), values.std()))
