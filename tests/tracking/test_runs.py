import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from llmbench.config.run import MlflowConfig
from llmbench.core.checks import Check
from llmbench.core.errors import UserError
from llmbench.core.records import Acceptance, Sample
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.results import open_result
from llmbench.tracking import fetch_runs, log_result, log_run, open_parent, serve_ui
from llmbench.tracking.client import LibraryClient
from llmbench.tracking.names import job_name, study_name
from llmbench.tracking.store import Store
from tests.commands import new_mlflow_store
from tests.released.folders import copy_of
from tests.report.saved_runs import HOSTILE, at_pace, failure, record, save_run

pytestmark = pytest.mark.slow

# Importing MLflow takes seconds, so one process imports it, by logging to a ready store, and then forks.
LOG_IN_TWO_PROCESSES = """
import multiprocessing, sys
from pathlib import Path
from llmbench import tracking
from llmbench.measure.summary import analyse
from llmbench.config.run import MlflowConfig
from llmbench.core.run_folder import RunFolder

def log(folder, uri=None):
    logged = tracking.log_run(analyse(RunFolder(Path(folder))), MlflowConfig(tracking_uri=uri))
    return f"{logged.experiment_id} {logged.run_id}"

assert "mlflow" not in sys.modules
log("a", sys.argv[1])
from mlflow.telemetry import get_telemetry_client
assert get_telemetry_client() is None
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(log, "ab", 1), sep="\\n")
"""


def test_a_run_reads_back_through_mlflows_client(tmp_path, config, client):
    analysis = save_run(
        tmp_path / "run",
        [
            record(0, category="qa", acceptance=Acceptance(8, 3, 4, [2, 1])),
            *(record(1, 300, category=name) for name in ("c++", "c##", "..", "a//b", HOSTILE)),
        ],
        {"sampling.frequency_penalty": 0.5, "sampling.logit_bias": dict.fromkeys(range(500), -100)},
        [Sample(0.0, {"queued": 3}), Sample(0.5, {"queued": 1})],
        logit_bias={"size": 500, "digest": "beef"},
        checks=[Check("warm_cache", "The cache was warm.")],
        started_unix_s=1_700_000_000.0,
    )
    logged = log_run(analysis, config, "mine")
    run = client.get_run(logged.run_id)
    params, metrics, tags = run.data.params, run.data.metrics, run.data.tags
    assert (run.info.run_name, run.info.status) == ("mine", "FINISHED")
    assert (run.info.start_time, run.info.end_time) == (1_700_000_000_000, 1_700_000_000_900)
    assert params["sampling.frequency_penalty"] == "0.5"
    assert {key: params[key] for key in params if "logit_bias." in key} == {
        "sampling.logit_bias.size": "500",
        "sampling.logit_bias.digest": "beef",
    }
    assert metrics["output_throughput"] == pytest.approx(66 / 0.9)
    assert metrics["category/qa/median_ttft_ms"] == 100
    assert len([key for key in metrics if key.endswith("/completed")]) == 6
    assert metrics["spec_decode_per_position_acceptance_rates.1"] == 0.25
    history = client.get_metric_history(logged.run_id, "series/queued")
    assert [(each.step, each.value) for each in history] == [(0, 3), (500, 1)]
    assert (tags["check.warm_cache"], tags["plan_hash"]) == ("The cache was warm.", "cd" * 32)
    assert tags["command"].startswith("llmbench sampling.frequency_penalty=0.5")
    assert tags["mlflow.note.content"].startswith("The server delivered 73.3 output tokens/s")
    (data,) = run.inputs.dataset_inputs
    assert (data.dataset.name, data.dataset.digest) == ("questions", "ab" * 16)
    assert {"requests.jsonl", "summary.json"} <= {each.path for each in client.list_artifacts(logged.run_id)}
    assert run.info.artifact_uri.startswith((tmp_path / "outputs").as_uri())
    assert logged.ui_command == "python -m llmbench ui"
    assert logged.link.endswith(f"/#/experiments/{logged.experiment_id}/runs/{logged.run_id}")


@pytest.mark.parametrize(
    ("state", "failures", "status"),
    [
        ("finished", 1, "FINISHED"),
        ("finished", 2, "FAILED"),
        ("aborted", 0, "FAILED"),
        ("running", 0, "KILLED"),
    ],
)
def test_the_status_says_how_the_run_ended(tmp_path, config, client, state, failures, status):
    records = at_pace(1, 19) + [failure(19)] * failures
    logged = log_run(save_run(tmp_path / "run", records, state=state), config)
    assert client.get_run(logged.run_id).info.status == status


def test_a_probe_that_the_search_cut_short_has_not_failed(tmp_path):
    stopped = [replace(failure(index, "the run was stopped"), status="cancelled") for index in range(4, 9)]
    assert save_run(tmp_path, at_pace(1) + stopped).summary.status == "ok"
    assert save_run(tmp_path, [*at_pace(1), *stopped, failure(9)]).summary.status == "failed"


def test_logging_twice_makes_one_run_unless_the_folder_holds_a_new_one(tmp_path, config, client):
    analysis = save_run(tmp_path / "run", [failure(0)])
    first = log_run(analysis, config)
    assert log_run(analysis, config) == first
    assert log_run(save_run(tmp_path / "run", []), config) != first
    assert len(client.search_runs([first.experiment_id])) == 2


def test_a_half_logged_run_is_replaced(tmp_path, config, client):
    analysis = save_run(tmp_path / "run", at_pace(1))
    first = log_run(analysis, config)
    client.update_run(first.run_id, "RUNNING")
    second = log_run(analysis, config)
    assert [run.info.run_id for run in client.search_runs([first.experiment_id])] == [second.run_id]
    assert second != first


def test_a_sweep_is_one_parent_whose_children_come_back_in_order(tmp_path, config, client):
    sweep = tmp_path / "sweep"
    jobs = {job: save_run(sweep / str(job), at_pace(1), {"repeat": job}) for job in (10, 0, 2)}
    parent = open_parent(sweep, config, "study")
    children = [log_run(analysis, config, parent_id=parent.run_id) for analysis in jobs.values()]
    (sweep / "comparison.json").write_text("{}")
    SweepFolder(sweep).write_listing(Listing(["repeat"], kind="grid", state="killed"))
    log_result(open_result(sweep), config, with_children=False)
    assert client.get_run(parent.run_id).info.status == "KILLED"
    assert [each.path for each in client.list_artifacts(parent.run_id)] == ["comparison.json", "sweep.json"]
    assert open_parent(sweep, config, "study") == parent
    log_run(save_run(sweep / "2", at_pace(1), {"repeat": "again"}), config, parent_id=parent.run_id)
    fetched = fetch_runs(parent.run_id, config, tmp_path / "fetched")
    assert [folder.read_config()["repeat"] for folder in fetched] == [0, "again", 10]
    (child,) = fetch_runs(children[0].run_id, config, tmp_path / "fetched")
    assert child.requests_path.read_bytes() == jobs[10].folder.requests_path.read_bytes()


def test_a_run_that_has_gained_records_replaces_its_earlier_self(tmp_path, config, client):
    first = log_run(save_run(tmp_path / "run", at_pace(1, 3), started_unix_s=1e9), config)
    log_run(save_run(tmp_path / "run", at_pace(1, 5), started_unix_s=1e9), config)
    assert [run.data.metrics["completed"] for run in client.search_runs([first.experiment_id])] == [5]


def logged_parent(name, tmp_path, config, client):
    result = open_result(copy_of(name, tmp_path / name))
    return client.get_run(log_result(result, config, "study", with_children=False).run_id)


def test_a_sweeps_parent_carries_its_answer_and_is_named_after_the_swept_values(tmp_path, config, client):
    parent = logged_parent("paired", tmp_path, config, client)
    name = "frequency_penalty 0.5/output_throughput"
    assert parent.info.run_name == "frequency_penalty=0,0.5: study"
    assert parent.data.metrics[f"change_pct/{name}"] == pytest.approx(-45.2, abs=0.1)
    assert parent.data.tags[f"decision/{name}"] == "regression"
    assert "0.5 is a regression from" in parent.data.tags["mlflow.note.content"]


def test_a_curves_parent_has_its_knee_and_no_decisions(tmp_path, config, client):
    parent = logged_parent("curve", tmp_path, config, client).data
    assert parent.metrics == {"knee": 2, "highest_met": 2, "lowest_missed": 4}
    assert parent.tags["mlflow.note.content"].startswith("The SLO is met up to 2 concurrent users")
    assert not [name for name in parent.tags if name.startswith("decision/")]


@pytest.mark.parametrize(
    ("listing", "given", "name"),
    [
        (
            Listing(["repeat", "workload.rate"], ["repeat=0 workload.rate=2", "repeat=1 workload.rate=4"]),
            "engine=vllm repeat=0,1 workload.rate=2,4 seed=1",
            "rate=2,4 repeat=0,1: engine=vllm seed=1",
        ),
        (Listing(["workload.rate"], kind="search"), "engine=vllm search=rate", "search=rate: engine=vllm"),
        (Listing(["workload.concurrency"], kind="trials"), "tune", "concurrency: tune"),
    ],
)
def test_a_studys_name_starts_with_what_was_swept(listing, given, name):
    assert study_name(listing, given) == name


@pytest.mark.parametrize(
    ("key", "values", "name"),
    [
        ("workload.rate", ["2", "4"], "rate=4"),
        ("sampling.frequency_penalty", ["0", "0.5"], "0.5: frequency_penalty=0.5"),
        ("engine.url", [r"http\://gpu\:8000", r"http\://gpu\:8001"], "8001: url=http://gpu:8001"),
        ("engine.model", ["org/model-8b", "org/model-70b"], "model-70b: model=org/model-70b"),
    ],
)
def test_a_jobs_value_is_at_the_start_of_its_name_where_the_list_shows_it(tmp_path, key, values, name):
    SweepFolder(tmp_path).write_listing(Listing([key], [f"{key}={each}" for each in values]))
    assert job_name(tmp_path / "1", None) == name


def test_a_sweep_of_searches_is_logged_and_fetched_as_a_tree(tmp_path, config, client):
    sweep = SweepFolder(copy_of("searches", tmp_path / "sweep"))
    candidates = open_result(sweep.path).choice.candidates
    found = {each.label.rpartition("=")[2]: each.result.capacity for each in candidates}
    logged = log_result(open_result(sweep.path), config, "study")
    parent = client.get_run(logged.run_id).data
    assert (parent.metrics["best/capacity"], parent.tags["best_is_clear"]) == (max(found.values()), "true")
    assert log_result(open_result(sweep.path), config, "study") == logged
    searches = client.search_runs([logged.experiment_id], f"tags.`mlflow.parentRunId` = '{logged.run_id}'")
    assert {run.info.run_name: run.data.metrics["capacity"] for run in searches} == {
        f"{value}: frequency_penalty={value}": capacity for value, capacity in found.items()
    }
    fetched = fetch_runs(logged.run_id, config, tmp_path)
    saved = sorted(each.parent.relative_to(sweep.path) for each in sweep.path.glob("*/*/config.yaml"))
    assert [run.path for run in fetched] == [tmp_path / logged.run_id / each for each in saved]


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "azureml://place/workspace"])
def test_a_managed_store_gets_no_link_to_this_machine(tmp_path, config, monkeypatch, uri):
    local = Store.of(config)
    monkeypatch.setattr(Store, "_client", lambda _: LibraryClient(local.uri))  # nothing leaves this machine
    monkeypatch.setattr(LibraryClient, "upload", lambda *_: None)
    logged = log_run(save_run(tmp_path / "run", at_pace(1)), MlflowConfig(tracking_uri=uri))
    assert (logged.link, logged.ui_command) == (
        f"run {logged.run_id} of the experiment llmbench in {uri}",
        None,
    )
    with pytest.raises(UserError, match="UI of its own"):
        serve_ui(MlflowConfig(tracking_uri=uri))


def test_fetching_says_what_is_missing(tmp_path, config, client):
    with pytest.raises(UserError, match="not found"):
        fetch_runs("0" * 32, config, tmp_path)
    foreign = client.create_run(client.create_experiment("other", (tmp_path / "other").as_uri()))
    with pytest.raises(UserError, match="no llmbench records"):
        fetch_runs(foreign.info.run_id, config, tmp_path)
    with pytest.raises(UserError, match="no MLflow store"):
        fetch_runs("0" * 32, MlflowConfig(tracking_uri="sqlite:///absent.db"), tmp_path)


def test_a_moved_store_is_pointed_out(tmp_path, config, capsys):
    log_run(save_run(tmp_path / "first", at_pace(1)), config)
    shutil.copytree(tmp_path / "outputs", tmp_path / "moved")
    logged = log_run(
        save_run(tmp_path / "second", at_pace(1)), MlflowConfig(True, "sqlite:///moved/mlflow.db")
    )
    assert "store has moved" in capsys.readouterr().err
    assert logged.ui_command.endswith(f"--tracking-uri sqlite:///{tmp_path}/moved/mlflow.db")


@pytest.mark.timeout(60)
@pytest.mark.parametrize("listens", [False, True], ids=["closed", "silent"])
def test_a_dead_server_costs_one_wait_and_shows_no_secret(tmp_path, config, capfd, listens):
    analysis = save_run(tmp_path / "run", at_pace(1))
    os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "1"
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        os.environ["MLFLOW_TRACKING_URI"] = f"http://me:hunter2pass@{address}/?token=hunter2token"
        assert log_run(analysis, config) is None
        assert log_run(analysis, config) is None
    first, second = "".join(capfd.readouterr()).splitlines()
    assert address in first
    assert first.endswith(f"python -m llmbench log {tmp_path / 'run'}")
    assert "failed earlier" in second
    assert "hunter2" not in first + second
    del os.environ["MLFLOW_TRACKING_URI"]
    assert log_run(analysis, config)


@pytest.mark.timeout(60)
def test_a_database_that_cannot_be_opened_is_a_warning(tmp_path, capsys):
    (tmp_path / "folder.db").mkdir()
    config = MlflowConfig(tracking_uri=f"sqlite:///{tmp_path}/folder.db")
    assert log_run(save_run(tmp_path / "run", at_pace(1)), config) is None
    assert "unable to open" in capsys.readouterr().err


def test_two_runs_share_a_new_store_with_telemetry_off(tmp_path):
    # MLflow turns its telemetry off by itself under CI and pytest, so these processes see neither.
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parents[2])}
    for name in "ab":
        save_run(tmp_path / name, at_pace(1))
    command = [sys.executable, "-c", LOG_IN_TWO_PROCESSES, new_mlflow_store(tmp_path / "ready")]
    first, second = map(
        bytes.split, subprocess.check_output(command, cwd=tmp_path, env=environment).splitlines()
    )
    assert first[0] == second[0]
    assert first[1] != second[1]
    assert not (tmp_path / "mlruns").exists()
