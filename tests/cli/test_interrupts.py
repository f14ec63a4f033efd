import json
import signal
import urllib.request

import psutil
import pytest
from mlflow import MlflowClient

from tests.commands import attached, finish, line_count, llmbench, new_mlflow_store, start, wait_for
from tests.embedded.support import save_model
from tests.scripted import steady

pytestmark = pytest.mark.slow

LONG = ["workload=poisson", "workload.rate=10", "workload.num_prompts=5000", "workload.output_len=4"]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def halfway(*arguments, folder, records_in=None):
    process = start(*arguments, folder=folder)
    wait_for(lambda: line_count((records_in or folder) / "requests.jsonl") >= 5 or process.poll() is not None)
    return process, psutil.Process(process.pid).children(recursive=True)


def all_gone(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(lives, processes))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_finished_and_marks_the_run_killed(serve, tmp_path, number):
    store, folder = new_mlflow_store(tmp_path), tmp_path / "run"
    process, _ = halfway(
        *attached(serve(steady(0.5))),
        *LONG,
        "mlflow.enabled=true",
        f"mlflow.tracking_uri={store}",
        folder=folder,
    )
    process.send_signal(number)
    result = finish(process, folder)
    assert (result.status, result.summary["partial"]) == (128 + number, True)
    assert result.summary["completed"] >= 5
    assert result.summary["missing"] == 5000 - len(result.records)
    assert number.name in result.checks["partial"]
    assert [run.info.status for run in MlflowClient(store).search_runs(["1"])] == ["KILLED"]


def test_after_sigkill_nothing_survives_and_report_rebuilds_the_summary(tiny_model, tmp_path):
    process, children = halfway(
        f"engine.model={tiny_model}", *LONG, "client.workers=2", "mlflow.enabled=false", folder=tmp_path
    )
    process.kill()
    finish(process)
    assert len(children) >= 3
    wait_for(lambda: all_gone(children), 30)
    whole = line_count(tmp_path / "requests.jsonl")
    with (tmp_path / "requests.jsonl").open("ab") as records:
        records.write(b'{"id": "torn", "text": "\xe4\xb8')
    assert llmbench("report", tmp_path).status == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["partial"], summary["completed"], summary["missing"]) == (True, whole, 5000 - whole)


def test_an_engine_that_dies_ends_the_run_with_its_records(tiny_model, tmp_path):
    process, children = halfway(f"engine.model={tiny_model}", *LONG, "mlflow.enabled=false", folder=tmp_path)
    next(each for each in children if each.cmdline()[1:3] == ["-m", "llmbench.embedded"]).kill()
    result = finish(process, tmp_path)
    assert (result.status, result.json("provenance.json")["state"]) == (1, "aborted")
    assert 5 <= result.summary["completed"] < 200
    assert "its log" in result.checks["partial"]


def test_a_signal_ends_a_sweep_and_its_parent_run(serve, tmp_path):
    store, folder = new_mlflow_store(tmp_path), tmp_path / "sweep"
    logging = ["mlflow.enabled=true", f"mlflow.tracking_uri={store}"]
    process, _ = halfway(
        "-m", *attached(serve()), *LONG, "repeat=0,1", *logging, folder=folder, records_in=folder / "0"
    )
    process.terminate()
    assert finish(process).status == 128 + signal.SIGTERM
    assert not (folder / "1").exists()
    assert [run.info.status for run in MlflowClient(store).search_runs(["1"])] == ["KILLED"] * 2


def test_serve_runs_the_engine_until_it_is_stopped(tiny_model):
    process = start("serve", f"engine.model={tiny_model}")
    url = process.stdout.readline().split()[-1]
    with urllib.request.urlopen(f"{url}/v1/models") as reply:
        assert json.load(reply)["data"][0]["id"] == str(tiny_model)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert finish(process).status == 128 + signal.SIGINT
    wait_for(lambda: all_gone(children), 30)
