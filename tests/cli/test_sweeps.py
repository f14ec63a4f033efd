import json
import sys

import pytest

from tests.commands import attached, llmbench, new_mlflow_store
from tests.scripted import steady

pytestmark = pytest.mark.slow

FEW = ["workload=poisson", "workload.concurrency=2", "workload.num_prompts=4", "workload.output_len=2"]


def test_a_sweep_ends_with_verdicts_under_one_parent_and_compare_agrees(serve, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.chdir(tmp_path)
    store = new_mlflow_store(tmp_path / "outputs")
    server = serve(lambda call: steady(0.25 if call.body["frequency_penalty"] else 0.08)(call))
    axes = ["repeat=0,1,2", "sampling.frequency_penalty=0,0.5"]
    result = llmbench(
        "-m",
        *attached(server),
        *FEW,
        "workload.concurrency=4",
        "workload.num_prompts=12",  # three waves, so that a stall in one leaves the median alone
        *axes,
        "mlflow.enabled=true",
        folder=tmp_path / "sweep",
    )
    saved = result.json("comparison.json")
    changes = {each["metric"]: each for each in saved["comparisons"]}
    assert (result.status, list(saved["differing"])) == (0, ["sampling.frequency_penalty"])
    assert changes["median_ttft_ms"]["verdict"] == "worse"
    assert changes["median_ttft_ms"]["change_pct"] > 100 > 0 > changes["output_throughput"]["change_pct"]
    runs = MlflowClient(store).search_runs(["1"])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    names = {
        run.info.run_name for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert (parent.info.status, len(names), any(each.startswith("0.5, 2: ") for each in names)) == (
        "FINISHED",
        6,
        True,
    )
    for name in (result.folder, parent.info.run_id):
        assert json.loads(llmbench("compare", name, "--json").out)["comparisons"] == saved["comparisons"]
    exports = ["--markdown", "out.md", "--csv", "out.csv", "--html", "out.html"]
    assert llmbench("compare", result.folder, *exports, "--gate", "median_ttft_ms:5").status == 1
    assert all("regression" in (tmp_path / name).read_text() for name in exports[1::2])
    assert llmbench("compare", result.folder, "--gate", "median_ttft_ms:5000").status == 0
    pair = json.loads(llmbench("compare", result.folder / "0", result.folder / "1", "--json").out)
    assert {each["verdict"] for each in pair["comparisons"]} == {"needs_repeats"}


def test_a_failed_job_stops_no_other_and_only_it_runs_again(serve, tmp_path):
    from mlflow import MlflowClient

    server = serve(lambda call: call.refuse(400, b"no") if call.body["top_k"] == 2 else steady()(call))
    arguments = ["-m", *attached(server), *FEW, "sampling.top_k=1,2,3"]
    first = llmbench(*arguments, folder=tmp_path)
    assert (first.status, len(server.calls)) == (1, 12)
    assert "Job 2 (sampling.top_k=2) failed. 100.0%" in first.err + first.out
    server.script = steady()
    assert llmbench("resume", tmp_path).status == 0
    assert [call.body["top_k"] for call in server.calls[12:]] == [2] * 4
    assert len(list(tmp_path.glob(".1-unfinished-*/requests.jsonl"))) == 1
    assert "other jobs" in llmbench("resume", tmp_path, "sampling.top_k=4,5").err
    store = new_mlflow_store(tmp_path / "later")
    assert llmbench("log", tmp_path, "--tracking-uri", store).status == 0
    assert len(MlflowClient(store).search_runs(["1"])) == 4


def test_every_job_is_validated_before_the_first_starts(serve, tmp_path):
    server = serve()
    result = llmbench("-m", *attached(server), *FEW, "sampling.temperature=1,3", folder=tmp_path)
    assert (result.status, server.calls) == (2, [])
    assert "in the job sampling.temperature=3" in result.err


def test_consecutive_jobs_share_an_engine_and_one_that_cannot_start_is_reported(tmp_path):
    commands = f"engine.command=[{sys.executable},-m,tests.queueing],[{sys.executable},-c,pass]"
    launch = ["engine=vllm", "engine.model=queueing", commands, "warmup=0", "preflight=false"]
    result = llmbench("-m", *launch, "sampling.top_k=1,2", *FEW, "mlflow.enabled=false", folder=tmp_path)
    engines = [result.json(f"{number}/provenance.json")["engine"]["url"] for number in (0, 1)]
    assert engines[0] == engines[1]
    assert (result.status, result.err.count("Starting engine"), "Job 4" in result.err) == (1, 3, True)
    assert len(result.json("comparison.json")["variants"]) == 2
