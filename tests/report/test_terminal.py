import re

import pytest

from llmbench.comparison.comparison import compare
from llmbench.core.checks import Check
from llmbench.core.records import Acceptance, PreflightFinding, Sample, Stage
from llmbench.report.comparison_view import comparison_page
from llmbench.report.grid import number, percent
from llmbench.report.run_view import run_page
from llmbench.report.terminal import (
    plain,
    print_outputs,
    print_page,
    print_plan,
)
from tests.report.saved_runs import HOSTILE, failure, record, save_run, save_sweep


@pytest.fixture
def printed(tmp_path, capsys):
    def run(*arguments, **provenance):
        print_page(run_page(save_run(tmp_path, *arguments, **provenance)))
        return capsys.readouterr().out

    return run


def row(output, label):
    return next(line for line in output.splitlines() if line.startswith(label)).removeprefix(label).split()


def test_percentiles_with_too_few_samples_are_marked(printed):
    output = printed([record(index) for index in range(10)])
    assert row(output, "TTFT") == ["100", "100", "100", "100*", "100*"]
    assert row(output, "ITL") == ["10.0"] * 5  # a hundred gaps
    assert "Too few samples" in output


def test_a_healthy_run_of_one_group_has_no_warning_and_no_breakdown(printed):
    output = printed([record(index, category="qa") for index in range(3)])
    assert "3 completed, 0 failed, in 1.20 s" in output
    assert "27.5 output tok/s" in output
    assert not re.search("WARNING|By category|By adapter|from schedule|Speculation|SLO|GPU", output)


def test_each_category_and_adapter_has_its_own_row(printed):
    output = printed(
        [record(0, category="qa"), record(1, 300, category="rag", adapter="sql"), failure(2, category="rag")]
    )
    assert row(output, "qa")[:4] == ["1", "0", "100", "100*"]  # tokens a second per user
    assert row(output, "rag")[:4] == ["1", "1", "100", "300*"]
    assert row(output, "sql")[:2] == ["1", "0"]
    assert "1 x  HTTP 500: out of memory" in output


def test_queueing_in_the_client_and_the_missed_limit_are_shown(printed):
    records = [record(0), record(1, scheduled_s=0.0)]
    output = " ".join(printed(records, {"slo.ttft_ms": 200, "slo.tpot_ms": 50}).split())
    assert "TTFT from schedule 350 350" in output
    assert output.startswith(
        "The SLO was missed: 1 of 2 requests (50.0%) were within 200 ms TTFT and 50 ms TPOT, and 95% must be. "
        "The likely cause is the client."
    )
    assert "1 request exceeded the TTFT limit. They waited a median of 500 ms in the client" in output


def test_an_slo_that_was_met_while_the_queue_grew_says_so_in_its_first_line(printed):
    records = [record(index, 50 + 100 * index) for index in range(30)]
    first_line = printed(records, {"slo.ttft_ms": 5000, "slo.attainment": 0.9999}, open_loop=True).split(
        "\n"
    )[1]
    assert first_line.startswith("The SLO was met: 30 of 30 requests")
    assert "99.99% must be. But the queue was still growing" in first_line


@pytest.mark.parametrize(
    ("load", "turns", "words"),
    [
        ({"rate": 2, "to_rate": 8}, 1, "up: 2 to 8 req/s from 1 s"),
        ({"rate": 2}, 2, "up: 2 conversations/s from 1 s"),
        ({"concurrency": 4}, 2, "up: 4 users from 1 s"),
        ({}, 1, "up: from 1 s"),
    ],
)
def test_a_stage_is_named_with_its_load_in_the_right_unit(printed, load, turns, words):
    records = [record(index, stage=index // 2, turn=index % turns) for index in range(4)]
    assert words in printed(records, stages=[Stage("a", 0, 1, **load), Stage("up", 1, 2, **load)])


def test_the_data_the_preflight_the_cache_and_the_energy_are_stated(printed):
    data = {"name": "day.csv", "format": "azure", "time_unit": "ms", "notes": ["2 rows left out"]}
    output = printed(
        [record(0, cached_tokens=5, asked_prompt_tokens=19)],
        samples=[Sample(0, {"gpu_energy_j": 100}), Sample(1, {"gpu_energy_j": 122})],
        data=data | {"ideal_prefix_reuse": 0.4},
        preflight=[PreflightFinding("logit_bias", "applied")],
    )
    assert "day.csv, format azure, time unit ms" in output
    assert "2 rows left out" in output
    assert "logit_bias applied" in output
    assert "20 served, 19 asked for" in output
    assert "25.0% of the input was cached, an unlimited cache would serve 40.0%" in output
    assert "22.0 J in all, 2.00 J per output token" in output


def test_the_answer_comes_first_then_the_warnings_and_then_the_detail(printed):
    output = printed([record(0), failure(1)], {"engine.usd_per_hour": 36})
    assert output.strip().startswith("The server delivered 15.7 output tokens/s")
    assert "At this load it costs $636 per million output tokens" in output
    assert output.index("50.0% of requests failed") < output.index("WARNING") < output.index("1 completed")


def test_a_mix_names_the_tenant_that_missed(printed):
    tenants = {"chat": {"slo": {"ttft_ms": 50}}, "batch": {"slo": {"e2el_ms": 900}}}
    output = printed(
        [record(0, tenant="chat", endpoint="chat"), record(1, tenant="batch", endpoint="completions")],
        {"workload.tenants": tenants},
    )
    assert output.strip().startswith(
        "The SLO was missed for tenant chat: 0 of 1 requests (0.0%) were within 50 ms"
    )
    assert "The SLO was met for batch." in output
    assert "By endpoint" not in output  # its rows would repeat the tenants'
    assert (row(output, "chat")[0], row(output, "batch")[0]) == ("no", "yes")


def test_a_replay_has_the_recorded_latencies_beside_its_own(printed):
    output = printed([record(index, recorded_ttft_ms=70, recorded_e2el_ms=150) for index in range(3)])
    assert "When this traffic was recorded, it had a median TTFT of 70.0 ms" in output
    assert row(output, "Recorded end-to-end")[:2] == ["150", "150"]


def test_speculation_is_shown_overall_and_per_category(printed):
    records = [
        record(0, category="qa", acceptance=Acceptance(8, 2, 4, [2, 0])),
        record(1, category="rag", acceptance=Acceptance(8, 6, 4, [4, 2])),
    ]
    table, positions = printed(records).split("Speculation")[1].split("by draft position")
    assert row(table, "overall") == ["8", "16", "8", "50.0", "2.00", "1.67"]
    assert row(table, "rag") == ["4", "8", "6", "75.0", "2.50", "2.50"]
    assert row(positions, "qa") == ["50.0%", "0.0%"]


@pytest.mark.parametrize("columns", [60, 80, 100])
def test_a_narrow_terminal_splits_a_table_and_cuts_no_figure(printed, monkeypatch, columns):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    records = [
        record(index, 12_345_678, 1_234_567, category=name) for index, name in enumerate(["long" * 30, "b"])
    ]
    output = re.sub(r"\x1b\[[\d;]*m", "", printed(records, {"slo.ttft_ms": 1}))
    assert max(map(len, output.splitlines())) <= columns
    assert "…" not in output
    assert output.split("By category")[1].count("12,345,678*") == 4
    assert output.split("By category")[1].count("24,691,348*") == 2


@pytest.mark.parametrize("records", [[], [failure(0)]])
def test_a_run_with_no_good_request_still_prints(printed, records):
    assert "0 completed" in printed(records, {"slo.ttft_ms": 1}, state="killed")


def test_foreign_text_is_neither_an_escape_nor_markup(printed, capsys):
    records = [
        record(0, category=HOSTILE, adapter=HOSTILE, text=HOSTILE),
        failure(1, HOSTILE + "\nWARNING forged"),
    ]
    output = printed(records, checks=[Check("server", HOSTILE)], engine={"name": "openai", "model": HOSTILE})
    print_outputs(records)
    print_plan({"categories": {HOSTILE: 2}, "notes": [HOSTILE], "warnings": {"data": HOSTILE}})
    output += capsys.readouterr().out
    assert not re.search("[\x1b\x9b\u202e]|^WARNING forged", output, re.M)
    assert f"Answer: {plain(HOSTILE)}" in output
    assert "[bold]$\\frac$|\\x1b[2J\\x9b\\u202e" in output


def test_figures_keep_three_digits_and_never_round_to_none_or_all():
    assert [number(each) for each in (None, 7, 0.0, 0.01234, 1.234, 12.34, 1234.5678)] == [
        *("-", "7", "0", "0.0123", "1.23", "12.3", "1,235")
    ]
    assert [percent(each) for each in (0, 0.0001, 0.9999, 1)] == ["0.0%", "<0.1%", ">99.9%", "100.0%"]


@pytest.mark.parametrize(
    ("low_pct", "high_pct", "words"),
    [
        (-100, None, "vary too much to give an interval"),
        (-100, 80, "at most +80.0%"),
        (9, None, "at least +9.0%"),
    ],
)
def test_an_interval_without_a_bound_is_put_in_words(tmp_path, capsys, low_pct, high_pct, words):
    comparison = compare(save_sweep(tmp_path, [({"seed": 0}, 1), ({"seed": 1}, 2)]))
    for change in comparison.comparisons:
        change.low_pct, change.high_pct = low_pct, high_pct
    print_page(comparison_page(comparison))
    output = capsys.readouterr().out
    assert (words in output.split("\n")[1], "-100.0%" in output) == (True, False)


def test_a_comparison_shows_each_change_and_how_to_get_a_verdict(tmp_path, capsys):
    jobs = [({"repeat": 0}, 1), ({"repeat": 1}, 1), *(({"seed": 1, "repeat": each}, 2) for each in (0, 1))]
    print_page(comparison_page(compare(save_sweep(tmp_path, [*jobs, ({"seed": HOSTILE}, 1)]))))
    output = capsys.readouterr().out
    assert "regression +100.0% +100.0% to +100.0%" in " ".join(row(output, "Median TTFT "))
    assert "needs repeats" in output
    assert "verdict=paired" in output
    assert "\x1b" not in output
