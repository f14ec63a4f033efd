"""Searches over real HTTP. Here a server's limit is a count of requests, which no pause of the machine can change."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from tests.commands import Result, attached, llmbench, new_mlflow_store
from tests.endpoints.replies import embeddings
from tests.queueing import Model, Queueing
from tests.scripted import steady

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_probes")]

LOAD = ["workload=poisson", "workload.output_len=1", "slo.ttft_ms=60000"]
USERS = ["search=concurrency", "search.start=2", "search.max=4", "search.max_probes=3"]


def test_a_sweep_of_searches_names_the_cheapest_and_reopens(serve, tmp_path):
    def script(call):
        with server.lock:
            in_flight = sum(each.ended is None for each in server.calls)
        return steady(0.02)(call) if in_flight <= call.body["top_k"] else call.refuse(503, b"full")

    server, folder = serve(script), tmp_path / "sweep"
    arguments = [*attached(server), *LOAD, *USERS, "engine.usd_per_hour=1", "sampling.top_k=1,3"]
    result = llmbench("-m", *arguments, folder=folder)
    found = [Result(0, "", "", folder / name).json("capacity.json") for name in "01"]
    assert [(each["capacity"], each["highest_met"], each["lowest_missed"]) for each in found] == [
        (1, 1, 2),
        (3, 3, 4),
    ]
    assert (result.status, len(result.json("choice.json")["candidates"])) == (0, 2)
    table = result.out[result.out.rindex("Capacity and cost") : result.out.rindex("Saved in")]
    assert "sampling.top_k=3" in table
    sent = len(server.calls)
    for again in (["report", folder], ["compare", folder]):
        assert table.strip() in llmbench(*again).out
    assert result.json("choice.json")["best"] == "sampling.top_k=3"
    assert re.findall(r'href="(\d)/report.html"', (folder / "report.html").read_text()) == ["1", "0"]
    assert llmbench("resume", folder).status == 0
    assert llmbench("log", folder, "--tracking-uri", new_mlflow_store(tmp_path)).status == 0
    assert len(server.calls) == sent


def test_a_search_in_which_every_request_fails_says_so_and_exits_with_1(serve, tmp_path):
    server = serve(lambda call: call.refuse(500, {"error": {"message": "out of memory"}}))
    result = llmbench(
        *attached(server), *LOAD, "search=rate", "search.min=0.25", f"hydra.sweep.dir={tmp_path}"
    )
    assert (result.status, json.loads((tmp_path / "capacity.json").read_text())["capacity"]) == (1, None)
    assert result.out.strip().startswith("No capacity was found")
    assert "HTTP 500: out of memory" in result.out


def test_no_probe_repeats_a_prompt_whatever_num_prompts_is_and_a_search_can_be_resumed(tmp_path):
    questions = [
        "workload=spec_bench",
        "workload.num_prompts=2",
        "workload.output_len=1",
        "workload.max_turns=1",
    ]
    with Queueing(Model(slots=64, step_s=0.002, prefill_s=0)) as server:
        arguments = [*attached(server), *questions, "slo.e2el_ms=60000", "search=rate", "search.start=150"]
        first = llmbench(*arguments, "search.max_probes=1", folder=tmp_path).json("capacity.json")
        assert llmbench("resume", tmp_path, "search.max_probes=2").status == 0
    second = json.loads((tmp_path / "capacity.json").read_text())
    assert second["probes"][:-1] == first["probes"]
    prompts = [json.dumps(body["messages"]) for body in server.bodies]
    assert len(set(prompts)) == len(prompts) > 20
    assert "unfinished" in {each["name"] for each in second["caveats"]}
    other = llmbench("resume", tmp_path, "slo.e2el_ms=5")
    assert (other.status, "other settings (slo.e2el_ms)" in other.err) == (2, True)


TENANTS = "{chat:{workload:{name:poisson,rate:7},slo:{e2el_ms:60000}},batch:{workload:{name:poisson,rate:1}}}"


@pytest.mark.parametrize(
    "load",
    [
        ["search=rate", "workload=poisson", "workload.endpoint=embeddings", "slo.e2el_ms=60000"],
        ["search=rate", "workload=mix", f"+workload.tenants={TENANTS}", "search.tenant=batch"],
        ["search=speedup", "workload=trace", "workload.path=traces/bursts.csv", "slo.e2el_ms=60000"],
    ],
    ids=["embeddings", "tenant", "trace"],
)
def test_any_workload_is_searched_and_a_probe_runs_again_by_its_own_command(serve, tmp_path, load):
    def script(call):
        return call.refuse(200, embeddings(1)) if "embeddings" in call.path else steady()(call)

    settings = ["search.start=50", "search.max_probes=2", "search.target_rate=9", "measure.skip_s=0.01"]
    result = llmbench(*attached(serve(script)), *load, *settings, folder=tmp_path)
    probes = result.json("capacity.json")["probes"]
    assert (result.status, probes[0]["load"], probes[0]["failed"]) == (0, 50, 0)
    saved = yaml.safe_load((tmp_path / "1/config.yaml").read_text())
    again = yaml.safe_load(llmbench(*result.json("1/provenance.json")["command"], "--cfg", "job").out)
    assert (again["workload"], again["seed"], again["search"]["name"]) == (
        saved["workload"],
        saved["seed"],
        "none",
    )
    if tenants := saved["workload"].get("tenants"):
        assert [each["workload"]["rate"] for each in tenants.values()] == [7, probes[1]["load"]]


def test_ctrl_c_gives_the_answer_so_far(serve, tmp_path):

    salts = set()

    def script(call):
        with server.lock:
            if len(salts) == 1 and call.body["cache_salt"] not in salts:  # the second probe has begun
                os.kill(os.getpid(), signal.SIGINT)
            salts.add(call.body["cache_salt"])
        steady(0.01)(call)

    server = serve(script)
    result = llmbench(*attached(server), *LOAD, "search=concurrency", folder=tmp_path)
    found = result.json("capacity.json")
    assert (result.status, [each["partial"] for each in found["probes"]]) == (130, [False, True])
    assert (found["capacity_high"], found["lowest_missed"]) == (None, None)
    assert "(unfinished)" in result.out + result.err
    assert f"To go on: llmbench resume {tmp_path}" in result.err


def test_a_search_that_an_earlier_version_saved_reopens(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "saved/search-format-1", tmp_path / "old")
    assert "The SLO was met at 2 concurrent users" in llmbench("report", folder / "0").out
    result = llmbench("report", folder)
    assert (result.status, "job 0: The SLO was met at 2 concurrent users" in result.out) == (0, True)


def test_a_probe_waits_until_the_server_has_worked_off_the_backlog_of_the_last_one(serve, tmp_path):
    """Twice over: until its queue is reported empty, and for a request that is not measured."""
    calls_at_busy_reports = []

    def metrics():
        has_first_probe_ended = (tmp_path / "0/summary.json").exists()
        is_busy = has_first_probe_ended and len(calls_at_busy_reports) < 4
        calls_at_busy_reports.extend([len(server.calls)] * is_busy)
        return f"vllm:num_requests_running {int(is_busy)}\nvllm:num_requests_waiting 0\n"

    server = serve(lambda call: call.refuse(503, b"full"), pages={"/metrics": metrics})
    result = llmbench(*attached(server), *LOAD, "search=rate", "search.max_probes=2", folder=tmp_path)
    first, second = (each["requests"] for each in result.json("capacity.json")["probes"])
    assert (calls_at_busy_reports, len(server.calls)) == ([first] * 4, first + 1 + second)
