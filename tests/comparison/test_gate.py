"""Decisions on whole runs, and the gate that rests on them."""

import numpy as np
import pytest

from llmbench.comparison.changes import Evidence, Failures, judge
from llmbench.comparison.comparison import compare
from llmbench.comparison.gate import GateStatus, gate_status
from llmbench.comparison.intervals import prediction_interval, ratio_interval
from llmbench.comparison.margins import parse_margins
from llmbench.core.errors import UserError
from llmbench.measure.metrics import find_metric
from llmbench.report.comparison_view import answer
from tests.comparison.saved import find_runs, regressions
from tests.report.saved_runs import at_pace, failure, record, save_run, save_sweep

PENALTY = "sampling.frequency_penalty"
DRIFT = (1.0, 1.2, 0.85, 1.1)
JITTER = (1.0, 1.002, 0.999, 1.001)


def gate(runs, text="p95_ttft_ms:10,output_throughput:3", **options):
    comparison = compare(runs, margins_pct=parse_margins(text), **options)
    return gate_status(comparison), comparison


def interleaved(path, slowness):
    return save_sweep(
        path,
        [
            ({"repeat": repeat, PENALTY: penalty}, drift * factor)
            for repeat, drift in enumerate(DRIFT)
            for penalty, factor in ((0, 1), (1, slowness * JITTER[repeat]))
        ],
    )


def night(path, slowness, penalties=None):
    """`penalties` gives each variant's own slowness."""
    return save_sweep(
        path,
        [
            ({"repeat": repeat, PENALTY: penalty}, slowness * jitter * own)
            for repeat, jitter in enumerate(JITTER[:3])
            for penalty, own in (penalties or {0: 1}).items()
        ],
    )


@pytest.mark.parametrize(
    ("key", "interval", "decision", "no_worse"),
    [
        ("output_throughput", (0.975, 1.025), "equivalent", True),
        ("output_throughput", (0.9, 0.965), "regression", False),
        ("output_throughput", (0.9, 0.975), "undecided", False),
        ("output_throughput", (0.98, 1.2), "undecided", True),
        ("output_throughput", (1.035, 1.2), "improvement", True),
        ("p99_itl_ms", (1.035, 1.2), "regression", False),
        ("p99_itl_ms", (0.9, 0.965), "improvement", True),
        ("mean_input_tokens", (1.035, 1.2), "undecided", False),
    ],
)
def test_a_decision_needs_the_whole_interval_on_one_side_of_the_margin(key, interval, decision, no_worse):
    change = judge(Evidence("paired", 1, sum(interval) / 2, interval), find_metric(key), 3, Failures())
    assert (change.decision, change.no_worse) == (decision, no_worse)


def test_an_interval_twice_too_wide_needs_four_times_the_load():
    evidence = Evidence("paired", 1, 1, (0.94, 1.06), load_s=100)
    assert judge(evidence, find_metric("output_throughput"), 3, Failures()).more_s == 300


def test_an_interval_without_an_upper_end_forecasts_no_load():
    evidence = Evidence("paired", 1, 1, (0.1, np.inf), load_s=100)
    assert judge(evidence, find_metric("median_e2el_ms"), 3, Failures()).more_s is None


@pytest.mark.parametrize(
    ("failures", "decision"),
    [
        (Failures((0, 24), (20, 24)), "regression"),
        (Failures((0, 240), (1, 240)), "undecided"),
        (Failures((0, 100), (1, 1000)), "undecided"),
        (Failures((10, 1000), (20, 1000)), "undecided"),
        (Failures((10, 1000), (11, 1000)), "equivalent"),
        (Failures((20, 24), (0, 24)), "equivalent"),
    ],
)
def test_a_variant_that_fails_more_cannot_pass(failures, decision):
    change = judge(Evidence("paired", 1, 1, (0.99, 1.01)), find_metric("median_ttft_ms"), 3, failures)
    assert (change.decision, change.no_worse) == (decision, decision == "equivalent")


@pytest.mark.parametrize(
    ("slowness", "status"),
    [
        (1, GateStatus.PASSED),
        (0.5, GateStatus.PASSED),
        (1.05, GateStatus.REGRESSION),
        (1.031, GateStatus.CANNOT_TELL),
    ],
)
def test_repeats_that_took_turns_are_pairs_so_drift_cancels(tmp_path, slowness, status):
    found, comparison = gate(interleaved(tmp_path, slowness))
    assert (found, {each.design for each in comparison.comparisons}) == (status, {"interleaved"})
    assert [(each.metric, each.margin_pct) for each in comparison.comparisons] == [
        ("p95_ttft_ms", 10),
        ("output_throughput", 3),
    ]


@pytest.mark.parametrize("count", [2, 5])
def test_the_paired_interval_holds_the_truth_19_times_in_20(count):
    random = np.random.default_rng(count)
    drifts, noises = random.lognormal(0, 0.1, (2000, 1, count)), random.normal(1, 0.02, (2000, 2, count))
    intervals = [
        ratio_interval(a.tolist(), (1.05 * b).tolist(), 0.05, paired=True) for a, b in drifts * noises
    ]
    assert np.mean([low <= 1.05 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("slowness", "status"), [(1.1, GateStatus.CANNOT_TELL), (2, GateStatus.REGRESSION)])
def test_one_night_against_another_leaves_room_for_drift_and_says_so(tmp_path, slowness, status):
    runs = [*night(tmp_path / "before", 1), *night(tmp_path / "after", slowness)]
    found, comparison = gate(runs)
    assert (found, [each.name for each in comparison.warnings]) == (status, ["different_times"])
    assert gate(runs, drift_pct=0)[0] == GateStatus.REGRESSION


@pytest.mark.parametrize("key", ["median_ttft_ms", "output_throughput"])
def test_an_unchanged_value_cannot_pass_a_margin_that_unseen_drift_could_hide(key):
    evidence = Evidence("apart", 1, 1, (0.99, 1.01), unseen_drift=1.15)
    passes = [judge(evidence, find_metric(key), margin_pct, Failures()).no_worse for margin_pct in (10, 20)]
    assert passes == [False, True]


@pytest.mark.parametrize(
    ("spread", "tonight", "status"),
    [
        (0.001, 1, GateStatus.PASSED),
        (0.001, 1.08, GateStatus.REGRESSION),
        (0.05, 1.08, GateStatus.CANNOT_TELL),
    ],
)
def test_earlier_nights_show_how_much_nights_differ(tmp_path, spread, tonight, status):
    nights = [run for at in (-1, 0, 1, 0.5) for run in night(tmp_path / f"night{at}", 1 + at * spread)]
    found, comparison = gate(night(tmp_path / "tonight", tonight), nights=nights)
    assert (found, {each.design for each in comparison.comparisons}) == (status, {"nights"})
    assert [each.label for each in comparison.variants] == ["4 earlier results", "tonight"]


@pytest.mark.parametrize("count", [2, 7])
def test_an_unchanged_night_falls_outside_the_earlier_nights_interval_once_in_twenty(count):
    nights = np.random.default_rng(count).lognormal(0, 0.05, (2000, count + 1)).tolist()
    intervals = [prediction_interval(each[:-1], each[-1], 0.05) for each in nights]
    assert np.mean([low <= 1 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)


def test_two_sweeps_are_matched_variant_by_variant(tmp_path):
    night(tmp_path / "before", 1, {0: 1, 1: 3})
    night(tmp_path / "after", 1, {1: 6, 0: 1})
    comparison = compare(find_runs([tmp_path / "before", tmp_path / "after"]))
    ttft = [each for each in comparison.comparisons if each.metric == "median_ttft_ms"]
    assert [(each.baseline_variant, each.variant, round(each.change_pct)) for each in ttft] == [
        ("before: frequency_penalty=1", "after: frequency_penalty=1", 100),
        ("before: frequency_penalty=0", "after: frequency_penalty=0", 0),
    ]
    assert {each.variant for each in regressions(comparison)} == {"after: frequency_penalty=1"}


def test_sweeps_that_only_add_repeats_are_pooled(tmp_path):
    runs = [
        run
        for repeat in range(2)
        for run in save_sweep(
            tmp_path / f"part{repeat}", [({"repeat": repeat, PENALTY: each}, 1) for each in (0, 1)]
        )
    ]
    assert [len(each.runs) for each in compare(runs).variants] == [2, 2]


def test_a_gate_cannot_pass_what_it_did_not_compare(tmp_path):
    runs = [*night(tmp_path / "before", 1, {0: 1, 1: 1}), *night(tmp_path / "after", 1)]
    status, comparison = gate(runs, drift_pct=0)
    assert status == GateStatus.CANNOT_TELL
    assert "Only one side ran before: frequency_penalty=1, so it is not compared." in answer(comparison)
    status, comparison = gate(interleaved(tmp_path / "sweep", 1), "output_throughput:3,request_goodput:3")
    assert (status, "no value for request_goodput" in answer(comparison)[-1]) == (
        GateStatus.CANNOT_TELL,
        True,
    )
    assert gate(find_runs([tmp_path / "after"]))[0] == GateStatus.NOTHING_TO_COMPARE


def test_a_candidate_whose_requests_mostly_fail_is_a_regression_however_fast_the_rest_are(tmp_path):
    runs = [
        save_run(tmp_path / "before", at_pace(1, 24)).folder,
        save_run(tmp_path / "after", at_pace(0.1) + [failure(0) for _ in range(20)]).folder,
    ]
    status, comparison = gate(runs)
    assert (status, bool(regressions(compare(runs)))) == (GateStatus.REGRESSION, True)
    assert "20 of its 24 requests failed" in answer(comparison)[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("p95_ttft:10", "Did you mean p95_ttft_ms"),
        ("p95_ttft_ms:ten", "margin in percent"),
        ("p95_ttft_ms:-1", "margin in percent"),
        ("p95_ttft_ms:1,p95_ttft_ms:2", "twice"),
        ("mean_input_tokens:1", "neither more nor less"),
    ],
)
def test_a_bad_gate_names_its_fault(text, message):
    with pytest.raises(UserError, match=message):
        parse_margins(text)


def test_jobs_that_differ_only_in_a_secret_are_variants(tmp_path):
    runs = save_sweep(tmp_path, [({"repeat": each // 2}, 1 + each % 2) for each in range(4)])
    assert [(each.label, len(each.runs)) for each in compare(runs).variants] == [
        ("variant=1", 2),
        ("variant=2", 2),
    ]


def test_a_ttft_behind_a_buffering_proxy_cannot_pass(tmp_path):
    held = {"chunk_ms": [700.0] * 40, "ttft_ms": 700.0, "tpot_ms": 0, "tokens": 40, "merged_chunks": 39}
    runs = [
        save_run(tmp_path / str(job), [record(each, **held) for each in range(9)], settings).folder
        for job, settings in enumerate(
            {"repeat": repeat, PENALTY: each} for repeat in range(3) for each in (0, 1)
        )
    ]
    status, comparison = gate(runs, "median_ttft_ms:10")
    assert (status, "buffered" in answer(comparison)[0]) == (GateStatus.CANNOT_TELL, True)
    assert gate(runs, "median_e2el_ms:10")[0] == GateStatus.PASSED


def test_a_variant_whose_users_give_up_more_cannot_pass_on_the_latency_of_those_who_stayed(tmp_path):
    gone = [record(each, status="gave_up", e2el_ms=None) for each in range(6)]
    runs = [
        save_run(tmp_path / str(job), at_pace(1) + gone * settings[PENALTY], settings).folder
        for job, settings in enumerate(
            {"repeat": repeat, PENALTY: each} for repeat in range(3) for each in (0, 1)
        )
    ]
    status, comparison = gate(runs, "median_e2el_ms:10")
    assert (status, "gave up, and the latencies leave" in answer(comparison)[0]) == (
        GateStatus.CANNOT_TELL,
        True,
    )


def test_a_metric_that_stays_at_zero_passes(tmp_path):
    assert gate(interleaved(tmp_path, 1), "failure_rate:1")[0] == GateStatus.PASSED


def test_a_baseline_may_have_the_candidates_folder_name(tmp_path):
    monday, tuesday = (night(tmp_path / day / "bench", 1) for day in ("monday", "tuesday"))
    status, comparison = gate(tuesday, nights=monday, drift_pct=0)
    assert (status, [each.label for each in comparison.variants]) == (
        GateStatus.PASSED,
        ["earlier bench", "bench"],
    )


def test_a_sweep_that_lost_its_last_run_is_still_compared_in_pairs(tmp_path):
    status, comparison = gate(interleaved(tmp_path, 1.05)[:-1])
    assert (status, comparison.comparisons[0].design) == (GateStatus.REGRESSION, "interleaved")
    assert comparison.comparisons[0].change_pct == pytest.approx(5, abs=0.1)
