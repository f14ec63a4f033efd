"""What a release stored opens whole in every later one. Never regenerate a folder under tests/saved."""

import json
import re
import shutil
from pathlib import Path

import pytest

from llmbench import open_sweep
from tests.commands import attached, llmbench, new_mlflow_store
from tests.released.folders import leaves

FIXTURES = Path(__file__).parents[1] / "saved"
SAVED = sorted(FIXTURES.glob("format-*"))


@pytest.fixture(params=SAVED, ids=lambda path: path.name)
def sweep(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "sweep"))


def assert_kept(stored, rebuilt):
    """A later release may add keys and reword messages."""
    stored = {path: value for path, value in leaves(stored).items() if not {"message", "runs"} & {*path}}
    rebuilt = leaves(rebuilt)
    assert {path: rebuilt[path] for path in stored} == pytest.approx(stored)


def corrected(summary):
    """The first release divided a group's work by the whole run's length."""
    for group in (each for groups in summary["groups"].values() for each in groups.values()):
        if group["completed"] < summary["completed"]:
            group |= {key: None for key in group if key.endswith(("throughput", "goodput"))}
    return summary


@pytest.mark.slow
def test_report_rebuilds_every_stored_figure_from_the_records(sweep):
    stored = {path: json.loads(path.read_text()) for path in sweep.glob("*/summary.json")}
    for path in stored:
        path.unlink()
    result = llmbench("report", sweep)
    assert (result.status, len(stored)) == (0, 4), result.err
    for path, summary in stored.items():
        assert_kept(corrected(summary), json.loads(path.read_text()))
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


def test_an_unfinished_sweep_of_the_first_release_opens_whole_and_is_not_continued(tmp_path):
    folder = shutil.copytree(FIXTURES / "unfinished-format-1", tmp_path / "sweep")
    sweep = open_sweep(folder)
    assert (sweep.ok, [len(run.requests) for run in sweep.runs]) == (False, [2, 2])
    assert llmbench("report", folder).status == 0
    refused = llmbench("resume", folder)
    assert (refused.status, "Give the command again" in refused.err) == (2, True)


def test_a_sweep_of_searches_that_the_first_release_saved_opens_in_python():
    sweep = open_sweep(FIXTURES / "search-format-1")
    assert (sweep.ok, sweep.summaries["highest_met"].tolist()) == (True, [2])
