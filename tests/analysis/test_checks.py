import pytest

from llmbench.records import Acceptance, PreflightFinding, WorkerStats
from tests.analysis.made_records import served, summary_of


def worker(clock="kernel", cpu_s=1.0, delay_ms=0.5):
    return [WorkerStats("host", clock, cpu_s, 10.0, delay_ms, delay_ms)]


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
        ("client_limit", {}, {"workers": worker(cpu_s=9.8)}),
        ("concurrency_cap", {"wait_s": 0.4}, {}),
        ("output_length", {"asked_output_tokens": 4}, {}),
        ("prompt_length", {"asked_prompt_tokens": 999}, {}),
        ("unplanned_cache_hits", {"cached_tokens": 900}, {}),
        ("token_counts", {"token_source": "chunks"}, {}),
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
    assert raised(record, **facts) == {name}


@pytest.mark.parametrize(
    ("record", "facts"),
    [
        ({}, {}),
        ({"chunk_ms": [9000, 9500]}, {}),
        ({"connect_s": 1.0}, {}),
        ({"merged_chunks": 2}, {}),
        ({}, {"workers": worker(delay_ms=30)}),
        ({"cached_tokens": 30}, {}),
        ({"cached_tokens": 900, "turn": 1}, {}),
        ({"cached_tokens": 900}, {"prefix_sharing": True}),
        ({"asked_output_tokens": 3, "asked_prompt_tokens": 1000}, {}),
    ],
    ids=[
        *("healthy", "slow server", "slow accept", "server bursts", "stall that the kernel covers"),
        *("cached template", "cached history", "planned sharing", "lengths as asked"),
    ],
)
def test_what_is_no_fault_raises_nothing(record, facts):
    assert raised(record, **facts) == set()


@pytest.mark.parametrize(("open_loop", "expected"), [(True, ["queue_growing"]), (False, [])])
def test_a_growing_queue_is_noticed_in_an_open_loop(open_loop, expected):
    summary = summary_of([served(at, [50 + 200 * at]) for at in range(30)], open_loop=open_loop)
    assert [check["name"] for check in summary["checks"]] == expected
