"""The exit statuses and flags of `compare`. The statistics behind them are tested in tests/comparison."""

import json

import pytest

from llmbench import compare
from tests.commands import llmbench
from tests.report.saved_runs import at_pace, failure, save_run, save_sweep

STATUSES = ["passed", "regression", "nothing_to_compare", "cannot_tell"]


def interleaved(path, slownesses):
    """Each repeat's variant is this many times slower than its baseline."""
    jobs = [
        ({"repeat": repeat, "seed": seed}, (1 + repeat / 100) * (slowness if seed else 1))
        for repeat, slowness in enumerate(slownesses)
        for seed in (0, 1)
    ]
    save_sweep(path, jobs)
    return path


def night(path, slowness):
    save_sweep(path, [({"repeat": repeat}, slowness * (1 + repeat / 1000)) for repeat in range(3)])
    (path / "sweep.json").write_text('{"swept": ["repeat"]}')
    return path


@pytest.mark.parametrize(
    ("slownesses", "status"), [([1, 1.001, 0.999, 1], 0), ([2, 2.01, 1.99, 2], 1), ([0.6, 1.7, 1.1], 3)]
)
def test_a_gate_exits_by_what_is_shown_and_writes_its_files_first(tmp_path, slownesses, status):
    sweep, markdown = interleaved(tmp_path / "sweep", slownesses), tmp_path / "result.md"
    result = llmbench(
        "compare", sweep, "--gate", "median_e2el_ms:10,output_throughput:5", "--markdown", markdown
    )
    assert (result.status, markdown.exists()) == (status, True), result.out
    assert compare(sweep, gate={"median_e2el_ms": 10, "output_throughput": 5}).status == STATUSES[status]


def test_one_variant_is_nothing_to_compare_and_failed_requests_are_a_regression(tmp_path):
    flag = "--gate=median_e2el_ms:10"
    before = save_run(tmp_path / "before", at_pace(1, 24)).folder.path
    after = save_run(tmp_path / "after", [*at_pace(1), *map(failure, range(4, 24))], {"seed": 1}).folder.path
    assert llmbench("compare", before, flag).status == 2
    result = llmbench("compare", before, after, flag)
    assert (result.status, "20 of its 24 requests failed" in result.out + result.err) == (1, True)


def test_earlier_nights_settle_what_one_night_cannot(tmp_path):
    *nights, tonight = (night(tmp_path / str(day), 1 + day % 3 / 500) for day in range(7))
    gate = ["--gate", "median_e2el_ms:5"]
    assert llmbench("compare", nights[-1], tonight, *gate).status == 3
    assert llmbench("compare", nights[-1], tonight, *gate, "--drift-pct", "0").status == 0
    assert llmbench("compare", tonight, "--baseline", *nights, *gate).status == 0
    assert llmbench("compare", night(tmp_path / "slow", 1.2), *gate, "--baseline", *nights).status == 1


def test_any_metric_can_be_compared(tmp_path):
    result = llmbench(
        "compare", interleaved(tmp_path, [2, 2]), "--metrics", "p99_ttft_ms, mean_itl_ms", "--json"
    )
    changes = {each["metric"]: each["change_pct"] for each in json.loads(result.out)["comparisons"]}
    assert changes == pytest.approx({"p99_ttft_ms": 100, "mean_itl_ms": 100}, abs=0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gate p95_ttft:3", "p95_ttft_ms"),
        ("--fail-on-regression 3", "--fail-on-regression"),
        ("--gate p95_ttft_ms:3 --metrics p99_ttft_ms", "either"),
        ("--drift-pct=-1", "at least 0"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, message):
    result = llmbench("compare", interleaved(tmp_path, [1]), *flags.split())
    assert (result.status, message in result.err) == (2, True)
