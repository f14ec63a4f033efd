"""What a release stored opens whole in every later one. Never regenerate a folder under tests/saved."""

import json
import re
import shutil
from pathlib import Path

import pytest

from llmbench import open_sweep
from tests.commands import attached, llmbench, new_mlflow_store

FIXTURES = Path(__file__).parents[1] / "saved"
SAVED = sorted(FIXTURES.glob("format-*"))
# The commands that made two of the folders, after the arguments of `attached`.
SWEEP = ["workload=poisson", "workload.concurrency=2", "workload.num_prompts=2", "workload.output_len=2"]
SWEEP += ["workload.input_len=8", "-m", "repeat=0,1", "sampling.top_k=1,2"]
SEARCH = ["workload=poisson", "workload.num_prompts=3", "workload.output_len=1", "slo.ttft_ms=60000"]
SEARCH += ["search=concurrency", "search.start=2", "search.max=3"]


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def sweep(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "sweep"))


def copy_for(server, name, folder):
    """Copies a saved folder as if it had been measured on this server."""
    for config in Path(shutil.copytree(FIXTURES / name, folder)).rglob("config.yaml"):
        config.write_text(re.sub(r"http://127.0.0.1:\d+", server.url, config.read_text()))
    return folder


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, each in items for key, leaf in leaves(each, (*path, name)).items()}


def was_corrected(path):
    """A group's rates were once divided by the whole run's length, and offered rates counted later turns."""
    name = str(path[-1])
    is_group_rate = path[0] == "groups" and name.endswith(("throughput", "goodput"))
    return is_group_rate or name in ("offered_request_rate", "sent_request_rate")


def assert_kept(stored, rebuilt):
    """A later release may add keys and reword messages."""
    stored = {path: value for path, value in leaves(stored).items() if not {"message", "runs"} & {*path}}
    stored = {path: value for path, value in stored.items() if not was_corrected(path)}
    rebuilt = leaves(rebuilt)
    assert {path: rebuilt[path] for path in stored} == pytest.approx(stored)


@pytest.mark.slow
def test_report_rebuilds_every_stored_figure_from_the_records(sweep):
    stored = {path: json.loads(path.read_text()) for path in sweep.glob("*/summary.json")}
    for path in stored:
        path.unlink()
    result = llmbench("report", sweep)
    assert (result.status, len(stored)) == (0, 4), result.err
    for path, summary in stored.items():
        assert_kept(summary, json.loads(path.read_text()))
        assert "<svg" in path.with_name("report.html").read_text()


def test_compare_gives_the_stored_verdicts(sweep):
    result = llmbench("compare", sweep, "--json")
    assert_kept(json.loads((sweep / "comparison.json").read_text()), json.loads(result.out))


@pytest.mark.slow
def test_its_plan_replays_and_its_config_composes(sweep, serve, tmp_path):
    stored = json.loads((sweep / "1/summary.json").read_text())
    plan = ["workload=trace", f"workload.path={sweep / '1'}", "workload.adapter_mix=base"]
    replay = llmbench(*attached(serve()), *plan, folder=tmp_path / "replay")
    assert (replay.summary["plan_hash"], replay.summary["completed"]) == (
        stored["plan_hash"],
        stored["completed"],
    )
    assert "sampling.top_p must be" in llmbench("rerun", sweep / "1", "sampling.top_p=2").err


@pytest.mark.slow
def test_it_runs_again_with_its_saved_settings(sweep, serve, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])  # its data's path is relative
    server = serve()
    elsewhere = [*attached(server), "engine/lora=none", "engine/speculative=none", "workload.base_share=0"]
    again = llmbench("rerun", sweep / "1", *elsewhere, folder=tmp_path / "again")
    assert again.status == 0, again.err
    assert again.summary["plan_hash"] == json.loads((sweep / "1/summary.json").read_text())["plan_hash"]
    assert {call.body["frequency_penalty"] for call in server.calls} == {0.1}


@pytest.mark.slow
def test_it_is_logged_to_mlflow_and_opens_from_there(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_mlflow_store(tmp_path / "outputs")
    logged = llmbench("log", sweep)
    run_id = re.search(r"runs/(\w{32})", logged.out)[1]
    fetched, saved = open_sweep(run_id), open_sweep(sweep)
    assert [run.summary for run in fetched.runs] == [run.summary for run in saved.runs]
    assert (logged.status, len(fetched.runs), len(fetched.runs[0].requests)) == (0, 4, 5)
    assert fetched.comparisons.equals(saved.comparisons)


@pytest.mark.slow
def test_a_sweep_that_the_first_release_began_goes_on_with_its_missing_jobs(serve, tmp_path):
    server = serve()
    folder = copy_for(server, "unfinished-format-1", tmp_path / "sweep")
    result = llmbench(*attached(server), *SWEEP, folder=folder)
    assert (result.status, [call.body["top_k"] for call in server.calls]) == (0, [1, 1, 2, 2]), result.err
    comparison = result.json("comparison.json")
    assert list(comparison["differing"]) == ["sampling.top_k"]
    assert [len(each["runs"]) for each in comparison["variants"]] == [2, 2]
    assert result.json("0/summary.json").keys() >= result.json("2/summary.json").keys()  # it was rebuilt
    assert (llmbench(*attached(server), *SWEEP, folder=folder).status, len(server.calls)) == (0, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["seed=1", "client.workers=auto", "workload.stream=false", "measure.skip_s=1"]
)
def test_that_sweep_is_refused_with_another_value_of_an_old_key_or_a_new_one(serve, tmp_path, change):
    server = serve()
    folder = copy_for(server, "unfinished-format-1", tmp_path / "sweep")
    result = llmbench(*attached(server), *SWEEP, change, folder=folder)
    assert (result.status, f"({change.partition('=')[0]})" in result.err) == (2, True), result.err


@pytest.mark.slow
@pytest.mark.parametrize(("part", "flags"), [("0", []), (".", ["-m"])], ids=["search", "sweep of searches"])
def test_a_search_that_the_first_release_finished_gives_its_answer_again(serve, tmp_path, part, flags):
    server = serve()
    folder = copy_for(server, "search-format-1", tmp_path / "old") / part
    result = llmbench(*flags, *attached(server), *SEARCH, folder=folder)
    assert (result.status, server.calls, "2 concurrent users" in result.out) == (0, [], True), result.err
    assert llmbench(*flags, *attached(server), *SEARCH, "slo.ttft_ms=5", folder=folder).status == 2


@pytest.mark.slow
@pytest.mark.parametrize(("part", "flags"), [("0", []), (".", ["-m"])], ids=["search", "sweep of searches"])
def test_a_search_that_the_first_release_began_starts_again_and_keeps_its_probes(
    serve, tmp_path, part, flags
):
    server = serve(lambda call: None)  # it drops every request, which ends a search at once
    old = copy_for(server, "search-format-1", tmp_path / "old")
    (old / "0/capacity.json").unlink()
    result = llmbench(*flags, *attached(server), *SEARCH, folder=old / part)
    assert json.loads((old / "0/capacity.json").read_text())["probes"][0]["fault"], result.err
    assert len(list((old / part).glob(".*-unfinished-*/**/requests.jsonl"))) == 2


def test_a_sweep_of_searches_that_the_first_release_saved_opens_in_python():
    sweep = open_sweep(FIXTURES / "search-format-1")
    assert (sweep.ok, sweep.summaries["highest_met"].tolist()) == (True, [2])
