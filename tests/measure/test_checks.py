import pytest

from llmbench.config.slo import SloConfig
from llmbench.core.records import Acceptance, PreflightFinding, Record, Sample
from tests.measure.made_records import assert_metrics, bursts, checks_of, served, summary_of, worker


def raised(record=None, **facts):
    records = [
        served(at / 3, **{"chunk_ms": [50, 60, 70], "prompt_tokens": 1000} | (record or {}))
        for at in range(30)
    ]
    return {check["name"] for check in summary_of(records, **{"workers": worker()} | facts)["checks"]}


@pytest.mark.parametrize(
    ("name", "record", "facts"),
    [
        ("client_limit", {"late_s": 0.02}, {}),
        ("client_limit", {"merged_chunks": 1}, {"workers": worker(delay_ms=30)}),
        ("client_limit", {}, {"workers": worker("process", delay_ms=30)}),
        ("client_limit client_bound", {}, {"workers": worker(cpu_s=9.8)}),
        ("concurrency_cap", {"wait_s": 0.4}, {}),
        ("output_length", {"asked_output_tokens": 4}, {}),
        ("prompt_length", {"asked_prompt_tokens": 999}, {}),
        ("prompt_length", {"asked_prompt_tokens": 1150}, {}),  # another tokenizer's count, and not a cut
        ("unplanned_cache_hits", {"cached_tokens": 900}, {}),
        (
            "unplanned_cache_hits",
            {"cached_tokens": 990, "least_prompt_tokens": 900},
            {"shared_text_share": 0.6, "prefix_sharing": True},
        ),
        (
            "client_limit",
            {"chunk_ms": bursts(90, 90, 9, 9), "merged_chunks": 16},
            {"workers": worker(delay_ms=90)},
        ),
        ("large_first_chunk", {"chunk_ms": bursts(440, 20, 20, *[1] * 11)}, {}),
        ("large_first_chunk", {"output_tokens": 22, "first_chunk_tokens": 20}, {}),
        ("large_first_chunk", {"chunk_ms": [900, 1500], "output_tokens": 70, "first_chunk_tokens": 40}, {}),
        ("slow_upload", {"chunk_ms": [2990, 3000], "upload_ms": 2950, "request_bytes": 200_000}, {}),
        (
            "slow_upload",
            {"chunk_ms": [230, 240], "request_bytes": 200_000},
            {"engine": {"upload_bytes_per_s": 1e6}},
        ),
        ("prompt_truncated", {"least_prompt_tokens": 4500}, {}),
        ("prompt_truncated", {"asked_prompt_tokens": 6000}, {}),
        ("output_limit_ignored", {"output_tokens": 200, "max_tokens": 16, "asked_output_tokens": 16}, {}),
        ("implausible_usage", {"chunk_ms": range(50, 500, 10), "output_tokens": 1}, {}),
        ("implausible_usage", {"prompt_tokens": 0, "least_prompt_tokens": 500}, {}),
        ("finish_reasons", {"finish_reason": "recitation"}, {}),
        ("finish_reasons", {"finish_reason": "content_filter"}, {}),
        ("invalid_answers", {"valid": False}, {}),
        (
            "counter_reset",
            {},
            {"samples": [Sample(at, {"preemptions": n}) for at, n in enumerate([5, 0, 9])]},
        ),
        ("busy_host", {}, {"samples": [Sample(9, {"other_cpu_cores": 1, "host_busy_share": 0.95})]}),
        ("early_first_chunk", {"chunk_ms": [5, 400, 410, 420, 430]}, {}),
        ("late_finish", {"chunk_ms": [50, 60, 70, 80], "output_tokens": 5, "e2el_ms": 400}, {}),
        ("large_first_chunk", {"chunk_ms": [350, 750], "output_tokens": 32, "first_chunk_tokens": 5}, {}),
        ("token_counts", {"output_tokens": None, "token_source": None}, {}),
        ("token_counts", {"token_source": "chunks"}, {}),
        # Another tokenizer may count more than the server generated, so the limit was not ignored.
        ("token_counts", {"token_source": "tokenizer", "output_tokens": 22, "max_tokens": 16}, {}),
        ("hidden_reasoning", {"hidden_reasoning_tokens": 5}, {}),
        ("speculation_on_synthetic", {"acceptance": Acceptance(4, 1, 1)}, {"synthetic": True}),
        ("speculation_statistics", {"acceptance": Acceptance(4, 1)}, {}),
        ("speculation_statistics", {}, {"engine": {"speculates": True}}),
        ("preflight", {}, {"preflight": [PreflightFinding("adapter a", "not_shown")]}),
        ("partial", {}, {"state": "running"}),
        ("sample", {}, {"data": {"name": "made", "warnings": {"sample": "not the real data"}}}),
    ],
)
def test_a_fault_raises_its_check_and_no_other(name, record, facts):
    assert raised(record, **facts) == set(name.split())


HEALTHY = {
    "plain": ({}, {}),
    "slow server": ({"chunk_ms": [9000, 9500]}, {}),
    "slow accept": ({"connect_s": 1.0}, {}),
    "server bursts": ({"merged_chunks": 2}, {}),
    "stall that the kernel covers": ({}, {"workers": worker(delay_ms=30)}),
    "busy host that delayed nothing": ({}, {"workers": worker(cpu_wait_s=3, host_cpu_share=1)}),
    "other work on a large host": (
        {},
        {"samples": [Sample(9, {"other_cpu_cores": 4, "host_busy_share": 0.2})]},
    ),
    "cached template": ({"cached_tokens": 30}, {}),
    "cached template of a short prompt": ({"cached_tokens": 48, "prompt_tokens": 100}, {}),
    "cached history": ({"cached_tokens": 900, "turn": 1}, {}),
    "a long template or tools": ({"cached_tokens": 900, "least_prompt_tokens": 80}, {}),
    "shared text": ({"cached_tokens": 600, "least_prompt_tokens": 900}, {"shared_text_share": 0.6}),
    "planned sharing": ({"cached_tokens": 900}, {"prefix_sharing": True}),
    "lengths as asked": ({"asked_output_tokens": 3, "asked_prompt_tokens": 1000, "max_tokens": 3}, {}),
    "end token past the limit": ({"max_tokens": 2, "finish_reason": "length"}, {}),
    "speculation, an event for each token": ({"chunk_ms": bursts(500, 40, 1, 16, 16, 16)}, {}),
    "speculation, an event for each step": ({"output_tokens": 12, "first_chunk_tokens": 1}, {}),
    "four tokens in every event": ({"output_tokens": 12, "first_chunk_tokens": 4}, {}),
    "four events in every write": ({"chunk_ms": bursts(500, 40, 4, 4, 4)}, {}),
    "a token and the end token": ({"chunk_ms": [500], "output_tokens": 2}, {}),
    "forced length that ends in tokens without text": (
        {"chunk_ms": [50, 60, 70, 80], "output_tokens": 128, "first_chunk_tokens": 32, "e2el_ms": 1320},
        {},
    ),
    "instant mock server": ({"chunk_ms": bursts(2, 0, 50)}, {}),
    "long prefill on a fast link": (
        {"chunk_ms": [2990, 3000], "upload_ms": 60, "request_bytes": 200_000},
        {},
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_what_is_no_fault_raises_nothing(case):
    record, facts = HEALTHY[case]
    assert raised(record, **facts) == set()


@pytest.mark.parametrize("early", [{"first_chunk_tokens": 20}, {"hidden_reasoning_tokens": 19}])
def test_tokens_made_before_the_first_chunk_do_not_help_to_meet_a_tpot_limit(early):
    summary = summary_of([served(0, range(400, 621, 20), output_tokens=31, **early)], SloConfig(tpot_ms=10))
    tpot_ms = 20 if "hidden_reasoning_tokens" in early else None
    assert_metrics(summary, median_tpot_ms=tpot_ms, median_decode_tpot_ms=20, output_throughput_per_user=50)
    assert summary["slo_met"] is False


def test_one_chunk_followed_by_tokens_without_text_is_still_held_to_a_tpot_limit():
    record = served(0, [100], output_tokens=11, first_chunk_tokens=11, e2el_ms=300)
    assert_metrics(summary_of([record], SloConfig(tpot_ms=10)), median_decode_tpot_ms=20, slo_met=False)


def test_uploads_queue_behind_each_other_on_a_slow_link():
    records = [served(0, [30 + 200 * place], request_bytes=200_000) for place in range(1, 16)]
    message = checks_of(summary_of(records, engine={"upload_bytes_per_s": 1e6}))["slow_upload"]
    assert "1,600 ms of the 1,630 ms" in message


@pytest.mark.parametrize(
    ("stats", "remedy"),
    [
        ({"cpu_s": 3, "cpu_wait_s": 6, "host_cpu_share": 1}, "The host was busy"),
        ({"cpu_s": 9.5, "cpu_wait_s": 0.1, "host_cpu_share": 1, "host_cores": 8}, "client.workers=2"),
        ({"cpu_s": 9.5, "cpu_wait_s": 0.1, "host_cpu_share": 1, "host_cores": 1}, "Every core has a worker"),
        ({"cpu_s": 0.5, "cpu_wait_s": 0, "host_cpu_share": 0.1}, "would not help"),
    ],
)
def test_a_late_client_is_told_to_add_workers_only_where_that_helps(stats, remedy):
    message = checks_of(summary_of([served(0, [50], late_s=0.05)], workers=worker(**stats)))["client_limit"]
    assert remedy in message
    assert ("client.workers=" in message) == ("client.workers=" in remedy)


def test_refusals_for_a_rate_limit_are_counted_apart_with_their_retry_after():
    refused = [Record("r", "error", "HTTP 429", 429, retry_after_s=wait_s) for wait_s in (1, 2, 30, None)]
    summary = summary_of([served(0, [50]), Record("e", "error", "HTTP 500", 500), *refused])
    assert_metrics(summary, failed=5, rate_limited=4, max_retry_after_s=30)
    assert "2 s at the median and 30 s at most" in checks_of(summary)["rate_limited"]


def test_finish_reasons_are_counted_and_a_total_that_fell_gives_no_figure():
    records = [served(at, [50], finish_reason=reason) for at, reason in enumerate(["stop", "odd", "stop"])]
    summary = summary_of(records, samples=[Sample(at, {"preemptions": n}) for at, n in enumerate([5, 0, 9])])
    assert summary["finish_reasons"] == {"stop": 2, "odd": 1}
    assert "preemptions" not in summary


def test_a_spike_that_the_server_recovered_from_is_no_growing_queue():
    waits_ms = [50 + at for at in range(200)] + [20_000] * 96 + [50] * 4
    assert checks_of(summary_of([served(at, [wait_ms]) for at, wait_ms in enumerate(waits_ms)])) == {}


def test_waits_that_triple_but_stay_tiny_are_no_growing_queue():
    assert checks_of(summary_of([served(at, [10 + 2 * at]) for at in range(30)])) == {}


def test_a_pause_after_the_first_chunk_of_half_the_replies_is_only_another_requests_prefill():
    chunks = [[5, 400, 410, 420, 430], [5, 15, 25, 35, 45]]
    assert checks_of(summary_of([served(at, chunks[at % 2]) for at in range(30)])) == {}


def test_a_tenants_growing_queue_is_noticed_beside_a_closed_loop():
    records = [served(at, [50 + 200 * at], tenant="chat", timed=True) for at in range(30)]
    records += [served(at / 9, [50], tenant="batch") for at in range(300)]
    assert "of tenant chat" in checks_of(summary_of(records, open_loop=False))["queue_growing"]


@pytest.mark.parametrize(("open_loop", "expected"), [(True, ["queue_growing"]), (False, [])])
def test_a_growing_queue_is_noticed_in_an_open_loop(open_loop, expected):
    summary = summary_of([served(at, [50 + 200 * at]) for at in range(30)], open_loop=open_loop)
    assert [check["name"] for check in summary["checks"]] == expected
