"""Paired sweeps over real HTTP. The effects are far larger than a busy machine's noise."""

import json
import os
import signal
import sys
import time
from collections import Counter

import pytest
from mlflow import MlflowClient

from llmbench.comparison import schedule as paired
from llmbench.core.checks import Check
from llmbench.engines.engine import Engine
from tests import queueing
from tests.commands import attached, line_count, llmbench, new_mlflow_store
from tests.queueing import Model, Queueing
from tests.scripted import steady

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_collector_pauses", "short_blocks")]

FAST = {"step_s": 0.01, "per_sequence_s": 0, "prefill_s": 0}
# These tests count requests and salts, so nothing is asked between the blocks.
CLOSED = ["workload=poisson", "workload.concurrency=2", "workload.output_len=4", "answers.time_share=0"]
PENALTY = ["-m", "verdict=paired", "sampling.frequency_penalty=0,0.5"]
NEVER_DECIDED = "verdict.margin_pct=0.00001"


def change_of(result, metric):
    (change,) = [each for each in result.json("comparison.json")["comparisons"] if each["metric"] == metric]
    return change


def blocks(folder, job):
    return json.loads((folder / f"{job}/provenance.json").read_text())["blocks"]


def test_a_paired_sweep_decides_and_leaves_ordinary_runs_that_report_and_compare_reopen(tmp_path):
    store = new_mlflow_store(tmp_path)
    with Queueing(Model(**FAST, penalty_cost=4)) as server:
        logged = ["mlflow.enabled=true", f"mlflow.tracking_uri={store}"]
        command = [*PENALTY, *attached(server), *CLOSED, "verdict.budget_s=120", *logged]
        result = llmbench(*command, folder=tmp_path / "sweep")
        sent = len(server.bodies)
        assert "decided already" in llmbench("resume", result.folder).err
        assert len(server.bodies) == sent
    change = change_of(result, "output_throughput")
    assert (result.status, change["decision"], change["verdict"]) == (0, "regression", "worse")
    assert change["low_pct"] < change["change_pct"] < change["high_pct"] < -3
    assert change_of(result, "median_tpot_ms")["low_pct"] is not None
    assert result.out.strip().startswith("frequency_penalty=0.5 is a regression from frequency_penalty=0")
    assert "output_throughput" in result.err  # progress
    salts = {(body["cache_salt"], body["frequency_penalty"]) for body in server.bodies}
    assert len(salts) == len({salt for salt, _ in salts}) == 2 * (len(blocks(result.folder, 0)) + 1)
    summary = result.json("1/summary.json")
    assert (summary["partial"], summary["failed"]) == (False, 0)
    assert summary["completed"] == line_count(result.folder / "1/requests.jsonl")
    assert summary["output_throughput"] == pytest.approx(change["value"])
    assert len(MlflowClient(store).search_runs(["1"])) == 3
    saved = result.json("comparison.json")
    for name in ("comparison.json", "0/summary.json", "1/summary.json"):
        (result.folder / name).unlink()
    assert llmbench("report", result.folder).status == 0
    assert result.json("comparison.json") == saved
    assert llmbench("compare", result.folder, "--gate", "output_throughput:3").status == 1
    assert llmbench("compare", result.folder, "--gate", "output_throughput:100").status == 0


def test_an_open_loop_on_two_servers_that_cannot_clear_their_caches_never_repeats_a_prompt(tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"Question {each}"}) + "\n" for each in range(5)))
    with Queueing(Model(**FAST)) as old, Queueing(Model(**FAST | {"step_s": 0.04})) as new:
        result = llmbench(
            *PENALTY[:2],
            *attached(old, "openai"),
            f"engine.url={old.url},{new.url}",
            *["workload=dataset", f"workload.path={prompts}", "workload.rate=20", "workload.output_len=3"],
            *["verdict.budget_s=2", "answers.time_share=0"],
            folder=tmp_path / "sweep",
        )
    saved = result.json("comparison.json")
    assert (result.status, saved["deciding"]) == (0, ["median_e2el_ms"])
    for server in (old, new):
        sent = Counter(json.dumps(body.get("messages") or body["prompt"]) for body in server.bodies)
        assert (max(sent.values()), len(sent) > 10) == (1, True)
    assert result.json("0/summary.json")["completed"] < len(old.bodies)  # the padding is not measured


def test_ctrl_c_gives_the_answer_so_far_and_resume_goes_on(serve, tmp_path):
    salts = set()

    def script(call):
        with server.lock:
            if len(salts) == 8 and call.body["cache_salt"] not in salts:  # after the pilot and three rounds
                os.kill(os.getpid(), signal.SIGINT)
            salts.add(call.body["cache_salt"])
        steady(0.02, 0.005)(call)

    server = serve(script)
    command = [*PENALTY, *attached(server), *CLOSED, NEVER_DECIDED]
    first = llmbench(*command, folder=tmp_path)
    assert (first.status, "Can't tell whether" in first.out) == (130, True)
    assert f"To go on: llmbench resume {tmp_path}" in first.err
    assert change_of(first, "output_throughput")["low_pct"] is not None
    earlier, spent_s = blocks(tmp_path, 1), first.json("comparison.json")["rounds"]["load_s"]
    sent = len(server.calls)
    spent = llmbench("resume", tmp_path, f"verdict.budget_s={spent_s}")
    assert (spent.status, len(server.calls)) == (0, sent)
    with (tmp_path / "1/requests.jsonl").open("a") as file:
        file.write('{"id": "torn by a kill')
    second = llmbench("resume", tmp_path, f"verdict.budget_s={spent_s + 1}")
    later = blocks(tmp_path, 1)
    assert (second.status, later[: len(earlier)], len(later) > len(earlier)) == (0, earlier, True)
    assert len({each["round"] for each in later}) == len(later)
    assert first.json("1/summary.json")["partial"] is False


def test_a_variant_that_fails_is_a_regression_and_a_baseline_that_fails_stops_the_sweep(serve, tmp_path):
    server = serve(
        lambda call: call.refuse(500, b"no") if call.body["top_k"] == 2 else steady(0.02, 0.01)(call)
    )
    command = [*PENALTY[:2], *attached(server), *CLOSED]
    result = llmbench(*command, "sampling.top_k=1,2", folder=tmp_path / "variant")
    assert (result.status, change_of(result, "output_throughput")["decision"]) == (1, "regression")
    result = llmbench(*command, "sampling.top_k=2,1", folder=tmp_path / "baseline")
    assert (result.status, "every request of the baseline failed («HTTP 500" in result.err) == (1, True)


def test_repeat_values_make_whole_runs_of_a_paired_study(tmp_path):
    with Queueing(Model(**FAST)) as server:
        small = ["workload.output_len=2", "workload.num_prompts=3"]
        result = llmbench("experiment=penalty_cost", "repeat=0,1", *attached(server), *small, folder=tmp_path)
    assert (result.status, len(server.bodies), len(list(tmp_path.glob("*/summary.json")))) == (0, 12, 4)
    assert change_of(result, "output_throughput")["design"] == "interleaved"


@pytest.mark.parametrize("can_share", [True, False])
def test_launched_engines_stay_alive_side_by_side_or_are_launched_in_each_round(
    tmp_path, monkeypatch, can_share
):
    monkeypatch.setattr(paired, "MIN_ROUNDS", 2)
    if not can_share:
        monkeypatch.setattr(
            "llmbench.runner.studies.paired.launch_conflict", lambda _, alive: "No room." if alive else None
        )
    result = llmbench(
        *PENALTY[:2],
        *[
            "engine=vllm",
            "engine.model=queueing",
            f"engine.command=[{sys.executable},{queueing.__file__},--step-s,0.02]",
        ],
        "engine.max_batch=1,2",
        *[*CLOSED, NEVER_DECIDED, "verdict.budget_s=1.2", "preflight=false", "mlflow.enabled=false"],
        folder=tmp_path,
    )
    launches = [result.json(f"{job}/provenance.json")["launches"] for job in (0, 1)]
    assert result.status == 0, result.err
    if can_share:
        assert (launches, result.err.count("Starting engine")) == ([1, 1], 2)
        assert "one launch of each engine" in result.out
    else:
        assert launches == [len({each["launch"] for each in blocks(tmp_path, job)}) for job in (0, 1)]
        assert ("launched anew in each round" in result.err, result.err.count("Starting engine") > 3) == (
            True,
            True,
        )


def test_embeddings_are_decided_by_their_inputs_a_second(serve, tmp_path):
    def embed(call):
        time.sleep(0.03)
        vectors = [{"index": index, "embedding": [0.5]} for index in range(len(call.body["input"]))]
        call.refuse(200, json.dumps({"data": vectors, "usage": {"prompt_tokens": 9}}).encode())

    load = ["workload=poisson", "workload.concurrency=2", "workload.endpoint=embeddings"]
    result = llmbench(
        *PENALTY[:2], *attached(serve(embed)), *load, "workload.batch_size=1,16", folder=tmp_path
    )
    assert result.json("comparison.json")["deciding"] == ["inputs_per_s"]
    assert change_of(result, "inputs_per_s")["decision"] == "improvement"


def test_a_budget_that_the_pilot_uses_up_is_named_as_the_cause(serve, tmp_path):
    server = serve(steady(0.02))
    result = llmbench(*PENALTY, *attached(server), *CLOSED, "verdict.budget_s=0.01", folder=tmp_path)
    assert (result.status, "more than verdict.budget_s=0.01" in result.err) == (1, True)
    assert "requests failed" not in result.err


def test_a_drafter_that_remembers_answers_is_refused(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "fresh_cache", lambda *_, **__: [Check("drafter_memory", "It remembers.")])
    result = llmbench(*PENALTY, *attached(server := serve()), *CLOSED, folder=tmp_path)
    assert (result.status, server.calls, "repeat=0,1" in result.err) == (2, [], True)
