"""Faster means the same work, and a gate passes only what its evidence supports. The runs have known figures."""

import pytest

from llmbench.comparison.comparison import compare
from llmbench.comparison.gate import GateStatus, gate_status
from llmbench.comparison.margins import parse_margins
from llmbench.core.checks import Check
from llmbench.report.comparison_view import answer
from tests.report.saved_runs import failure, record, save_run

JITTER = (1.0, 1.002, 0.999, 1.001)
FORCED = {"tokens": 32, "asked_output_tokens": 32, "max_tokens": 32, "finish_reason": "length"}
EXACT = {"prompt_tokens": 400, "asked_prompt_tokens": 400, "endpoint": "completions"}


def requests(slowness, count=20, **fields):
    return [record(index, 100 * slowness, 10 * slowness, gap_s=slowness, **fields) for index in range(count)]


def sweep(path, baseline, variant, settings=None, **provenance):
    """Each side is a function from its slowness to its records. The sides take turns."""
    return [
        save_run(
            path / str(2 * repeat + side),
            records(JITTER[repeat] ** (side + 1)),
            {"repeat": repeat, "sampling.top_k": side + 1, **(settings or {})},
            **provenance,
        ).folder
        for repeat in range(len(JITTER))
        for side, records in enumerate((baseline, variant))
    ]


def gate(runs, margins="median_e2el_ms:5"):
    comparison = compare(runs, margins_pct=parse_margins(margins))
    return gate_status(comparison), " ".join(answer(comparison)), comparison.comparisons


@pytest.mark.parametrize(
    ("usual", "flaw", "check", "words"),
    [
        (FORCED, {"tokens": 16}, "shorter_answers", "served 50% of the output that was asked for"),
        ({}, {"text": ""}, "more_blanks", "gave a blank answer to 80 of 80 requests, against 0"),
        (EXACT, {"prompt_tokens": 340}, "shorter_prompts", "prompts of 340 tokens on average, against 400"),
    ],
)
def test_less_work_is_never_better_and_the_headline_says_why(tmp_path, usual, flaw, check, words):
    runs = sweep(
        tmp_path,
        lambda pace: requests(pace, **usual),
        lambda pace: requests(pace / 2, **usual | flaw),
        forces_length=True,
    )
    status, headline, (change,) = gate(runs)
    assert (status, change.stopped_by, words in headline) == (GateStatus.CANNOT_TELL, check, True), headline
    assert all(
        each.verdict != "better" and each.decision != "improvement" for each in compare(runs).comparisons
    )


def test_a_shorter_template_and_a_length_that_neither_side_can_force_are_no_fault(tmp_path):
    free = FORCED | {"tokens": 20, "finish_reason": "stop", "endpoint": "chat"}
    runs = sweep(
        tmp_path,
        lambda pace: requests(pace, prompt_tokens=60, **free),
        lambda pace: requests(pace / 2, prompt_tokens=28, **free),
    )
    status, _, (change,) = gate(runs)
    assert (status, change.decision) == (GateStatus.PASSED, "improvement")


@pytest.mark.parametrize(("allowed", "status"), [(0.01, GateStatus.CANNOT_TELL), (0.7, GateStatus.PASSED)])
def test_nothing_passes_while_both_sides_fail_more_than_is_allowed(tmp_path, allowed, status):
    def mostly_failing(pace):
        return [*requests(pace, 8), *map(failure, range(8, 20))]

    runs = sweep(tmp_path, mostly_failing, mostly_failing, {"client.max_failure_rate": allowed})
    assert gate(runs)[0] == status


@pytest.mark.parametrize("check", ["client_bound", "unplanned_cache_hits", "drafter_memory", "never_idle"])
def test_a_check_of_the_runs_reaches_the_gate(tmp_path, check):
    runs = sweep(tmp_path, requests, requests, checks=[Check(check, "The evidence.")])
    status, headline, (change,) = gate(runs, "output_throughput:5")
    assert (status, change.stopped_by, "The evidence." in headline) == (GateStatus.CANNOT_TELL, check, True)


def test_where_free_answers_differ_in_length_an_open_loop_decides_on_ttft_and_tpot(tmp_path):
    runs = sweep(
        tmp_path,
        lambda pace: requests(pace, tokens=40),
        lambda pace: requests(pace, tokens=20),
        open_loop=True,
    )
    comparison = compare(runs)
    decisions = {each.metric: each.decision for each in comparison.comparisons}
    assert comparison.deciding == ["median_ttft_ms", "median_tpot_ms"]
    assert [decisions[f"median_{name}_ms"] for name in ("ttft", "tpot", "e2el")] == [
        "equivalent",
        "equivalent",
        "undecided",
    ]
    assert (gate(runs)[0], gate(runs, "median_tpot_ms:5")[0]) == (GateStatus.CANNOT_TELL, GateStatus.PASSED)


def test_a_small_tenant_that_loses_its_slo_fails_a_gate_on_the_whole_mix(tmp_path):
    def mix(slowness_of_chat):
        return lambda pace: [
            record(
                index, 160 * pace * (slowness_of_chat if tenant == "chat" else 1), 10 * pace, tenant=tenant
            )
            for index, tenant in enumerate(["chat", *["batch"] * 4] * 10)
        ]

    tenants = {"chat": {"workload": {}, "slo": {"e2el_ms": 500}}, "batch": {"workload": {}}}
    runs = sweep(tmp_path, mix(1), mix(10), {"workload.name": "mix", "workload.tenants": tenants})
    assert set(compare(runs).deciding) == {f"groups.tenant.{each}.median_e2el_ms" for each in tenants}
    for margins in ("median_e2el_ms:10", "output_throughput:50"):
        status, headline, _ = gate(runs, margins)
        assert (status, "misses the SLO of tenant chat" in headline) == (GateStatus.REGRESSION, True), (
            headline
        )
