"""A command measures: it never prints a saved answer as new, and never pools evidence that differs."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmbench as api
from tests.commands import FEW, attached, llmbench, new_mlflow_store, wait_for
from tests.flawed import Flawed
from tests.ports import free_port
from tests.queueing import Queueing
from tests.released.folders import MODEL, copy_of
from tests.scripted import steady

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_blocks", "short_probes")]

PAIRED = [
    "-m",
    "verdict=paired",
    "verdict.margin_pct=0.00001",
    "verdict.budget_s=0.5",
    "answers.time_share=0",
]
SEARCH = [*FEW, "search=concurrency", "search.start=2", "search.max_probes=1", "slo.e2el_ms=60000"]


def versioned(serve, script=None):
    """Its version is `server.pages["/version"]`."""
    return serve(script, pages={"/version": {"version": "0.35.0"}})


def gate(folder):
    return llmbench("compare", folder, "--gate", "output_throughput:90").status


@pytest.mark.parametrize(
    "mistake", ["engine.url={nowhere}", "sampling.top_p=7", "workload.path=absent.jsonl"]
)
def test_a_sweep_that_cannot_start_leaves_no_old_pass_and_loses_nothing(serve, tmp_path, mistake):
    folder = copy_of("paired", tmp_path / "sweep")
    (folder / "notes.txt").write_text("mine")
    assert gate(folder) == 0
    load = ["workload=dataset", "workload.path=traces/prompts.jsonl", "sampling.top_k=1,2"]
    mistake = mistake.format(nowhere=f"http://127.0.0.1:{free_port()}")
    assert llmbench(*PAIRED, *attached(serve()), *load, mistake, folder=folder).status == 2
    (earlier,) = (folder / "earlier").iterdir()
    assert (gate(folder), gate(earlier), (folder / "notes.txt").read_text()) == (2, 0, "mine")


def test_a_used_folder_is_measured_afresh_and_compares_only_what_was_asked(serve, tmp_path):
    server = serve()
    for values in ("1,0.9,0.8", "1,0.9"):
        result = llmbench("-m", *attached(server), *FEW, f"sampling.top_p={values}", folder=tmp_path)
    assert (len(server.calls), result.json("comparison.json")["differing"]) == (
        30,
        {"sampling.top_p": ["1", "0.9"]},
    )
    (earlier,) = (tmp_path / "earlier").iterdir()
    assert len(api.open_sweep(earlier).runs) == 3


def test_a_finished_search_given_again_measures_the_server_as_it_is_now(serve, tmp_path):
    server = serve(script := Flawed())
    assert llmbench(*attached(server), *SEARCH, folder=tmp_path).json("capacity.json")["highest_met"] == 2
    script.failing_share = 1
    again = llmbench(*attached(server), *SEARCH, folder=tmp_path)
    assert (again.status, again.json("capacity.json")["highest_met"]) == (1, None)


def test_a_single_run_is_refused_a_sweeps_folder(serve, tmp_path):
    server, folder = serve(), copy_of("grid", tmp_path / "sweep")
    before = sorted(folder.iterdir())
    result = llmbench(*attached(server), *FEW, folder=folder)
    assert (result.status, "holds a sweep" in result.err, server.calls) == (2, True, [])
    assert sorted(folder.iterdir()) == before


def test_a_folder_in_use_is_locked(serve, tmp_path):
    may_answer = threading.Event()
    server = serve(lambda call: may_answer.wait(60) and steady()(call))
    command = [*attached(server), *FEW, "sampling.top_k=1,2", f"hydra.sweep.dir={tmp_path}"]
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(api.sweep, *command, quiet=True)
        wait_for(lambda: server.calls or first.done())
        try:
            for second in (lambda: api.sweep(*command), lambda: api.resume(tmp_path)):
                with pytest.raises(api.UserError, match="in use by another llmbench command"):
                    second()
        finally:
            may_answer.set()
        assert [len(run.requests) for run in first.result().runs] == [6, 6]


def test_quiet_on_one_thread_hides_no_print_of_another(serve, tmp_path, capsys):
    may_answer = threading.Event()
    server = serve(lambda call: may_answer.wait(60) and steady()(call))
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(api.run, *attached(server), *FEW, f"hydra.run.dir={tmp_path}", quiet=True)
        wait_for(lambda: server.calls or run.done())
        print("mine")
        may_answer.set()
        assert (run.result().ok, capsys.readouterr().out) == (True, "mine\n")


def test_resume_refuses_a_server_whose_version_has_changed(serve, tmp_path):
    server = versioned(serve)
    saved = llmbench(*attached(server), *SEARCH, folder=tmp_path).json("capacity.json")
    server.pages["/version"], sent = {"version": "0.36.0"}, len(server.calls)
    result = llmbench("resume", tmp_path, "search.max_probes=2")
    assert (result.status, "version was 0.35.0" in result.err, len(server.calls)) == (2, True, sent)
    assert api.open_sweep(tmp_path).capacity == saved


def test_resume_refuses_changed_data_and_changed_settings(serve, tmp_path):
    prompts, folder = tmp_path / "prompts.jsonl", tmp_path / "sweep"
    prompts.write_text('{"prompt": "one"}\n')
    load = ["workload=dataset", f"workload.path={prompts}", "workload.output_len=2", "sampling.top_k=1,2"]
    assert llmbench(*PAIRED, *attached(serve(Flawed())), *load, folder=folder).status == 0
    other = llmbench("resume", folder, "sampling.top_p=0.5")
    assert (other.status, "other settings (sampling.top_p)" in other.err) == (2, True)
    prompts.write_text('{"prompt": "two"}\n')
    other = llmbench("resume", folder, "verdict.budget_s=9")
    assert (other.status, "no longer holds the data" in other.err) == (2, True)


def test_resume_asks_only_for_the_secrets_that_were_masked(serve, tmp_path):
    server, secret = serve(), "+client.headers.X-Key=hunter2pass"
    llmbench(*attached(server), *SEARCH, secret, folder=tmp_path)
    refused = llmbench("resume", tmp_path, "search.max_probes=2")
    assert (refused.status, "client.headers.X-Key" in refused.err) == (2, True), refused.err
    server.calls.clear()
    assert llmbench("resume", tmp_path, "search.max_probes=2", secret).status == 0
    assert {call.headers["X-Key"] for call in server.calls} == {"hunter2pass"}


def test_a_lost_baseline_stops_a_paired_sweep_and_does_not_spoil_its_resumption(serve, tmp_path):
    script = Flawed(is_down=True)
    script.applies = lambda call: call.body["top_k"] == 1 and (tmp_path / "0/requests.jsonl").exists()
    server = serve(script)
    first = llmbench(
        *PAIRED, *attached(server), *FEW, "verdict.budget_s=600", "sampling.top_k=1,2", folder=tmp_path
    )
    assert (first.status, "stopped early" in first.err, script.struck < 50) == (1, True, True), first.err
    assert gate(tmp_path) == 3
    script.is_down, budget_s = False, first.json("comparison.json")["rounds"]["load_s"] + 1
    assert llmbench("resume", tmp_path, f"verdict.budget_s={budget_s}").status == 0
    assert [run.summary["failed"] for run in api.open_sweep(tmp_path).runs] == [0, 0]


@pytest.mark.parametrize(
    ("name", "more"),
    [("grid-interrupted", []), ("paired-interrupted", ["verdict.budget_s={}"]), ("search-interrupted", [])],
)
def test_what_the_release_left_unfinished_can_be_resumed(name, more, tmp_path, monkeypatch):
    monkeypatch.undo()  # the saved probes had their full lengths
    with Queueing(MODEL) as server:
        folder = copy_of(name, tmp_path / name, server)
        before = api.open_sweep(folder)
        assert not before.ok
        kept = {path: path.read_bytes() for path in folder.glob("0/requests.jsonl")}
        if more:
            more = [
                more[0].format(json.loads((folder / "comparison.json").read_text())["rounds"]["load_s"] + 3)
            ]
        elif name.startswith("search"):
            more = [f"search.max_probes={len(before.runs) + 1}"]
        result = llmbench("resume", folder, *more)
    assert (result.status, api.open_sweep(folder).ok) == (0, True), result.err
    assert server.bodies
    assert all(path.read_bytes().startswith(records) for path, records in kept.items())


def test_logging_a_failed_sweep_later_keeps_it_failed(serve, tmp_path):
    from mlflow import MlflowClient

    server = serve(Flawed(failing_share=1, applies=lambda call: call.body["top_k"] == 2))
    result = llmbench("-m", *attached(server), *FEW, "sampling.top_k=1,2", folder=tmp_path / "sweep")
    store = new_mlflow_store(tmp_path)
    run_id = re.search(r"runs/(\w{32})", llmbench("log", result.folder, "--tracking-uri", store).out)[1]
    assert (result.status, api.open_sweep(result.folder).status) == (1, "failed")
    assert MlflowClient(store).get_run(run_id).info.status == "FAILED"
