"""The files in peers/ were written by the real tools, and then trimmed.

They come from vllm bench serve 0.32, vllm-rs 0.36, SGLang 1.0.1, GuideLLM 0.8.1 and AIPerf 0.13. vllm.json measured
llama.cpp. The others measured a scripted server that sends two tokens in a chunk, so that ITL is twice TPOT.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import llmbench as api
from llmbench.core.run_folder import RunFolder
from llmbench.measure.measurement import measure_records
from llmbench.measure.metrics import find_metric
from tests.commands import blank_charts, llmbench, new_mlflow_store
from tests.report.saved_runs import at_pace, save_run

PEERS = Path(__file__).parent / "peers"
KEYS = ("completed", "failed", "output_throughput", "median_ttft_ms", "mean_tpot_ms", "median_itl_ms")
# What each tool printed in its terminal, for those keys.
PRINTED = {
    "vllm.json": ("vllm bench serve", "11 1 1.93 3949.77 657.75 559.34"),
    "vllm-detailed.json": ("vllm bench serve", "10 2 68.32 84.46 13.76 30.82"),
    "vllm-rs.json": ("vllm-rs bench serve", "12 0 104.11 73.43 13.56 29.95"),
    "vllm-rs-detailed.json": ("vllm-rs bench serve", "10 2 68.27 76.92 14.01 32.15"),
    "sglang.jsonl": ("SGLang's benchmark", "12 - 104.40 76.00 13.48 30.29"),
    "sglang-detailed.jsonl": ("SGLang's benchmark", "10 2 65.76 75.60 13.64 30.05"),
    "guidellm.json": ("GuideLLM 0.8.1", "10 2 87.0 70.6 13.0 -"),
    "aiperf": ("AIPerf 0.13.0", "10 2 67.68 86.18 14.12 32.51"),
}


def imported(folder, *files):
    result = llmbench("import", *(PEERS / each for each in files), "--output", folder)
    result.folder = folder
    return result


def edited(tmp_path, name, new_name=None, **fields):
    path = tmp_path / (new_name or Path(name).name)
    path.write_text(json.dumps(json.loads((PEERS / name).read_text()) | fields))
    return path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("imported")
    return {name: imported(root / Path(name).stem, name) for name in PRINTED}


@pytest.mark.parametrize("name", PRINTED)
def test_a_real_file_gives_the_figures_that_its_tool_printed_and_names_the_tool(runs, name):
    run, (tool, printed) = runs[name], PRINTED[name]
    assert run.status == 0
    assert run.summary["measured_by"] == tool
    assert f"{tool} measured this run" in run.out
    for key, text in zip(KEYS, printed.split(), strict=True):
        value = run.summary[key]
        assert ("-" if value is None else f"{value:.{len(text.partition('.')[2])}f}") == text, key


@pytest.mark.parametrize("name", ["vllm-detailed.json", "vllm-rs-detailed.json", "guidellm.json", "aiperf"])
def test_the_imported_requests_alone_give_the_same_figures_by_our_definitions(runs, name):
    measured = measure_records(RunFolder(runs[name].folder).read_records(), {})
    for key in ("completed", "failed", "total_output_tokens", "mean_ttft_ms", "mean_tpot_ms", "mean_itl_ms"):
        assert find_metric(key).value(measured) == (
            runs[name].summary[key] and pytest.approx(runs[name].summary[key], rel=0.025)
        ), key


def test_requests_give_what_the_tool_did_not_print_and_the_rest_is_null_with_a_reason(runs):
    short, detailed = runs["vllm.json"].summary, runs["vllm-detailed.json"].summary
    assert short["median_e2el_ms"] == pytest.approx(12890.096)  # the failed request's 0 is left out
    assert detailed["p90_ttft_ms"] < detailed["p95_ttft_ms"] < detailed["p99_ttft_ms"]
    for key in (
        "p95_ttft_ms",
        "max_concurrent_requests",
        "rate_limited",
        "resent",
        "median_scheduled_ttft_ms",
    ):
        assert short[key] is None
        assert "does not hold it" in short["unknown"][key]


def test_report_keeps_the_figures_and_judges_an_slo_only_where_the_file_has_the_requests(runs):
    for name, attainment in (("vllm-detailed.json", 4 / 12), ("vllm-rs.json", None), ("sglang.jsonl", None)):
        folder, before = runs[name].folder, runs[name].summary
        assert llmbench("report", folder).status == 0
        assert runs[name].summary == before
        with blank_charts():
            judged = api.open_run(folder, "slo.ttft_ms=80").summary
        assert judged["slo_attainment"] == attainment  # vLLM's own --goodput ttft:80 counted four
        assert judged["output_throughput"] == before["output_throughput"]
    assert "does not hold the requests" in llmbench("rerun", runs["aiperf"].folder).err


def test_a_difference_between_two_tools_is_never_put_down_to_the_server(tmp_path):
    slow = dict.fromkeys(("mean_ttft_ms", "median_ttft_ms"), 500.0) | {"completed": 2, "failed": 10}
    imported(tmp_path / "rust", *(edited(tmp_path, "vllm-rs.json", f"{n}.json", **slow) for n in range(3)))
    for number in range(3):
        save_run(tmp_path / "own" / str(number), at_pace(1 + number / 100, count=50), {"repeat": number})
    for sides in (("own", "rust"), ("rust", "own")):
        result = llmbench(
            "compare", *(tmp_path / each for each in sides), "--gate", "median_ttft_ms:5", "--json"
        )
        comparison = json.loads(result.out)
        (change,) = comparison["comparisons"]
        assert (result.status, change["decision"], change["stopped_by"]) == (
            3,
            "undecided",
            "different_tools",
        )
        assert change["verdict"] not in ("better", "worse")


@pytest.mark.parametrize(
    ("after", "status"),
    [({}, 0), ({"output_throughput": 50.0}, 1), ({"total_output_tokens": 70}, 3), ({"completed": 11}, 3)],
)
def test_the_lines_of_a_file_are_repeats_that_a_gate_can_judge_unless_their_work_differs(
    tmp_path, after, status
):
    line = json.loads((PEERS / "sglang.jsonl").read_text())
    for side, fields in (("before", {}), ("after", after)):
        lines = [json.dumps(line | fields | {"duration": 1 + number}) for number in range(3)]
        (tmp_path / f"{side}.jsonl").write_text("\n".join(lines))
        os.utime(tmp_path / f"{side}.jsonl", (0, 1e9 + 1000 * (side == "after")))
        assert (
            "dated by when the file last changed" in imported(tmp_path / side, tmp_path / f"{side}.jsonl").err
        )
    gate = llmbench("gate", tmp_path / "before", tmp_path / "after", "--margins", "output_throughput:20")
    assert gate.status == status


def test_several_loads_become_a_sweep_and_cut_off_requests_are_no_failures(tmp_path):
    with blank_charts():
        sweep = api.import_result(PEERS / "guidellm-two-loads.json", output=tmp_path / "sweep", quiet=True)
    assert [run.config["workload"]["concurrency"] for run in sweep.runs] == [1, 3]
    assert [run.summary["output_throughput"] for run in sweep.runs] == pytest.approx([49.0, 133.8])
    assert sweep.ok


def test_a_year_of_files_is_followed_by_its_own_dates_and_other_lengths_are_another_series(tmp_path):
    files = [
        edited(
            tmp_path,
            "vllm-rs.json",
            f"{day}.json",
            date=f"202603{day:02}-030000",
            output_throughput=100.0 if day < 17 else 80.0,
            commit=f"c{day}",
            total_input_tokens=112 if day > 11 else 9000,
        )
        for day in range(21, 10, -1)
    ]
    imported(tmp_path / "year", *files)
    trend = api.trend(tmp_path / "year").to_dict()
    (change,) = trend["changes"]
    assert (change["first_run"], round(change["change_pct"])) == ("4", -20)
    assert change["also_changed"] == [{"what": "tag.commit", "before": "c16", "after": "c17", "run": "4"}]
    assert [len(each["runs"]) for each in trend["series"]] == [10, 1]


def test_an_imported_run_is_logged_with_its_tool_and_its_tags(runs, tmp_path):
    from mlflow import MlflowClient

    uri = new_mlflow_store(tmp_path)
    for name in ("sglang.jsonl", "vllm-detailed.json"):
        assert llmbench("log", runs[name].folder, "--tracking-uri", uri).status == 0
    logged = {each.data.tags["measured_by"]: each.data for each in MlflowClient(uri).search_runs(["1"])}
    assert logged["vllm bench serve"].tags["commit"] == "abc123"
    assert logged["SGLang's benchmark"].metrics["output_throughput"] == pytest.approx(104.40, abs=0.01)


def test_what_sglang_measures_otherwise_is_null_and_its_servers_secrets_stay_behind(tmp_path):
    info = {"version": "1.0.1", "model_path": "org/model", "api_key": "hunter2-hunter2"}
    path = edited(
        tmp_path, "sglang-detailed.jsonl", backend="sglang-oai", accept_length=2.5, server_info=info
    )
    run = imported(tmp_path / "run", path)
    assert (run.summary["median_itl_ms"], run.json("provenance.json")["engine"]["version"]) == (None, "1.0.1")
    assert not any(b"hunter2" in each.read_bytes() for each in run.folder.iterdir())


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("guidellm.json", {"metadata": {"version": 3}}, "has version 3, and llmbench reads version 2"),
        ("aiperf/profile_export_aiperf.json", {"schema_version": "2.0"}, "has version '2.0'"),
        ("aiperf/profile_export_aiperf.json", {"request_latency": {"unit": "sec"}}, "Expected the unit 'ms'"),
        ("guidellm.json", {"benchmarks": [{}]}, "has a shape that llmbench does not know"),
        ("guidellm.json", {"benchmarks": []}, "holds no benchmark"),
        ("vllm.json", {"duration": "long"}, "$.duration"),
        ("vllm.json", {"request_rate": "n/a"}, "'n/a'"),
        ("vllm.json", {"median_ttft_ms": -1}, "$.median_ttft_ms"),
        ("vllm.json", {"date": "Monday"}, "has a shape that llmbench does not know"),
        ("vllm-detailed.json", {"ttfts": [0.1]}, "differ in length"),
    ],
)
def test_an_unknown_version_or_shape_is_refused_and_leaves_nothing(tmp_path, name, fields, words):
    result = imported(tmp_path / "out", "vllm.json", edited(tmp_path, name, **fields))
    assert (result.status, result.folder.exists()) == (2, False)
    assert words in result.err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a,b\n1,2\n", "is not JSON"),
        (b'{"date": "2026', "is not JSON, or is cut short"),
        (b"[" * 100_000, "is not JSON"),
        (b"", "holds no benchmark"),
        (b'{"latency": 3}', "not the result of a benchmark that llmbench knows"),
    ],
    ids=["csv", "cut", "deep", "empty", "other"],
)
def test_any_other_file_is_refused_with_the_tools_that_are_known(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    result = imported(tmp_path / "out", tmp_path / "file")
    assert result.status == 2
    assert words in result.err
    assert "GuideLLM" in result.err


def test_an_import_overwrites_nothing_and_takes_a_time_and_tags(tmp_path):
    shutil.copy(PEERS / "sglang.jsonl", tmp_path)
    assert "is not empty" in imported(tmp_path, "sglang.jsonl").err
    flags = ("--time", "2026-01-02T03:00Z", "--tag", "commit=0123")
    result = llmbench("import", tmp_path / "sglang.jsonl", "--output", tmp_path / "run", *flags)
    assert "2026-01-02 03:00 UTC" in result.out
    assert "commit=0123" in result.out
