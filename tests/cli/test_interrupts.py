import json
import signal
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from tests.commands import attached, finish, line_count, llmbench, new_mlflow_store, start, wait_for
from tests.scripted import steady

pytestmark = pytest.mark.slow

LONG = ["workload=poisson", "workload.rate=25", "workload.num_prompts=2000", "workload.output_len=2"]
LAUNCHED = ["engine=vllm", f"engine.command=[{sys.executable},-m,tests.queueing]", "engine.model=queueing"]
UNCHECKED = ["warmup=0", "preflight=false", "mlflow.enabled=false"]


@contextmanager
def after_five_records(folder, action):
    """Calls `action` on another thread, while the block runs a command in this process."""

    def act():
        wait_for(lambda: line_count(folder / "requests.jsonl") >= 5, 30)
        action()

    with ThreadPoolExecutor(1) as thread:
        acted = thread.submit(act)
        yield
        acted.result()


@pytest.fixture
def send_signal():
    """A signal that llmbench fails to catch is dropped, so that it fails one test and does not end them all."""
    before = {each: signal.signal(each, lambda *_: None) for each in (signal.SIGINT, signal.SIGTERM)}
    yield partial(signal.pthread_kill, threading.main_thread().ident)
    for each, handler in before.items():
        signal.signal(each, handler)


def statuses_in(store):
    from mlflow import MlflowClient

    return [run.info.status for run in MlflowClient(store).search_runs(["1"])]


def all_gone(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(lives, processes))


def test_ctrl_c_keeps_what_finished_and_marks_the_run_killed(serve, tmp_path, send_signal):
    store, folder = new_mlflow_store(tmp_path), tmp_path / "run"
    logging = ["mlflow.enabled=true", f"mlflow.tracking_uri={store}"]
    with after_five_records(folder, lambda: send_signal(signal.SIGINT)):
        result = llmbench(*attached(serve(steady(0.1))), *LONG, *logging, folder=folder)
    assert (result.status, result.summary["partial"]) == (128 + signal.SIGINT, True)
    assert result.summary["completed"] >= 5
    assert result.summary["missing"] == 2000 - len(result.records)
    assert "SIGINT" in result.checks["partial"]
    assert statuses_in(store) == ["KILLED"]


def test_after_sigkill_nothing_survives_and_report_rebuilds_the_summary(tmp_path):
    process = start(*LAUNCHED, *LONG, *UNCHECKED, "client.workers=2", folder=tmp_path)
    wait_for(lambda: line_count(tmp_path / "requests.jsonl") >= 5 or process.poll() is not None)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    finish(process)
    assert len(children) >= 3
    wait_for(lambda: all_gone(children), 30)
    whole = line_count(tmp_path / "requests.jsonl")
    with (tmp_path / "requests.jsonl").open("ab") as records:
        records.write(b'{"id": "torn", "text": "\xe4\xb8')
    assert llmbench("report", tmp_path).status == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["partial"], summary["completed"], summary["missing"]) == (True, whole, 2000 - whole)


def test_an_engine_that_dies_ends_the_run_with_its_records(tmp_path):
    def kill_engine():
        next(each for each in psutil.Process().children() if "tests.queueing" in each.cmdline()).kill()

    with after_five_records(tmp_path, kill_engine):
        result = llmbench(*LAUNCHED, *LONG, *UNCHECKED, folder=tmp_path)
    assert (result.status, result.json("provenance.json")["state"]) == (1, "aborted")
    assert 5 <= result.summary["completed"] < 200
    assert "its log" in result.checks["partial"]


def test_sigterm_keeps_what_finished_and_ends_a_sweep_and_its_parent_run(serve, tmp_path, send_signal):
    store, folder = new_mlflow_store(tmp_path), tmp_path / "sweep"
    logging = ["mlflow.enabled=true", f"mlflow.tracking_uri={store}"]
    with after_five_records(folder / "0", lambda: send_signal(signal.SIGTERM)):
        result = llmbench("-m", *attached(serve()), *LONG, "repeat=0,1", *logging, folder=folder)
    first = result.json("0/summary.json")
    assert (result.status, first["completed"] >= 5, first["partial"]) == (128 + signal.SIGTERM, True, True)
    assert "SIGTERM" in result.json("0/provenance.json")["stop_reason"]
    assert not (folder / "1").exists()
    assert statuses_in(store) == ["KILLED"] * 2


def test_serve_runs_the_engine_until_it_is_stopped():
    process = start("serve", *LAUNCHED)
    url = process.stdout.readline().split()[-1]
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        assert json.load(reply)["data"][0]["id"] == "queueing"
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 128 + signal.SIGINT
    wait_for(lambda: all_gone(children), 30)
