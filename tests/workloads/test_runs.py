"""Mixes, agents and stages from the command line to the summary, against a scripted server."""

import json
from collections import Counter
from unittest import mock

import pytest

from llmbench.config.compose import CommandLine, compose
from llmbench.core.errors import UserError
from llmbench.runner.preparation import JobPlanner
from llmbench.workloads.spec_bench import SAMPLE_PATH
from tests.commands import attached, llmbench
from tests.scripted import Scripted, steady

pytestmark = pytest.mark.slow

MIX = """# @package _global_
defaults:
  - override /workload: mix
workload:
  tenants:
    chat:
      workload: {name: spec_bench, rate: 40, num_prompts: 6, output_len: 3, max_turns: 1}
      sampling: {temperature: 0.7, extra_body: {priority: 1}}
      slo: {ttft_ms: 60000}
      headers: {X-Tenant: chat-secret-value}
    batch:
      workload: {name: poisson, rate: null, concurrency: 2, num_prompts: 5, output_len: 3}
      slo: {e2el_ms: 0.001}
      model: large
    agents:
      workload: {name: agent, num_prompts: 2, branches: 2, steps: 3, tool_delay_s: 0.05, output_len: 3}
"""


@pytest.fixture(scope="module", autouse=True)
def one_salt():
    """Each run draws its synthetic prompts afresh, and these tests compare the prompts of two runs."""
    with mock.patch("llmbench.runner.freshness.salt_of", return_value=1):
        yield


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    (folder / "experiment").mkdir()
    (folder / "experiment" / "shop.yaml").write_text(MIX)
    questions = f"+workload.tenants.chat.workload.path={SAMPLE_PATH}"
    return ["--config-dir", folder, "experiment=shop", "sampling.top_p=0.9", questions]


@pytest.fixture(scope="module")
def on_one_worker(mix, tmp_path_factory):
    with Scripted(same_answer) as server:
        run = llmbench(*mix, *attached(server), "client.workers=1", folder=tmp_path_factory.mktemp("run"))
    assert run.status == 0, run.err
    return server, run


def sent(server):
    """Each request, without what differs from run to run: the cache's salt."""
    return Counter(json.dumps([call.path, call.body | {"cache_salt": None}]) for call in server.calls)


def same_answer(call):
    call.number = 0
    steady(gap_s=0.002)(call)


def test_each_tenant_has_its_own_sampling_model_headers_and_slo(on_one_worker):
    server, run = on_one_worker
    kinds = Counter(
        (
            *(call.path, call.body["model"], call.body["temperature"], call.body["top_p"]),
            *(call.body.get("priority"), call.headers.get("X-Tenant")),
        )
        for call in server.calls
    )
    assert kinds == {
        ("/v1/chat/completions", "scripted", 0.7, 0.9, 1, "chat-secret-value"): 6,
        ("/v1/completions", "large", 0, 0.9, None, None): 5,
        ("/v1/chat/completions", "scripted", 0, 0.9, None, None): 8,
    }
    tenants = run.summary["groups"]["tenant"]
    assert {name: (each["completed"], each.get("slo_attainment")) for name, each in tenants.items()} == {
        "chat": (6, 1),
        "batch": (5, 0),
        "agents": (8, None),
    }
    assert run.summary["slo_met"] is False
    saved = b"".join(path.read_bytes() for path in run.folder.iterdir() if path.is_file())
    assert b"chat-secret-value" not in saved + (run.out + run.err).encode()


def test_several_workers_send_what_one_worker_does(serve, mix, on_one_worker, tmp_path):
    server = serve(same_answer)
    run = llmbench(*mix, *attached(server), "client.workers=2", folder=tmp_path)
    assert {each["worker"] for each in run.records} == {0, 1}
    assert sent(server) == sent(on_one_worker[0])
    assert run.summary["plan_hash"] == on_one_worker[1].summary["plan_hash"]


def test_an_exported_mix_sends_the_same_prompts(serve, mix, on_one_worker, tmp_path):
    exported, server = tmp_path / "mix.jsonl", serve(same_answer)
    assert llmbench("plan", *mix, "--export", exported).status == 0
    run = llmbench(*attached(server), "workload=trace", f"workload.path={exported}", folder=tmp_path / "run")
    replayed, original = (
        sorted(str(call.body.get("messages") or call.body["prompt"]) for call in each.calls)
        for each in (server, on_one_worker[0])
    )
    assert replayed == original
    assert run.summary["plan_hash"] == on_one_worker[1].summary["plan_hash"]


def test_an_agents_branches_run_side_by_side_and_its_task_time_covers_the_pauses(serve, tmp_path):
    agent = ["workload=agent", "workload.num_prompts=1", "workload.steps=3", "workload.branches=2"]
    server = serve(steady(gap_s=0.002))
    run = llmbench(
        *attached(server),
        *agent,
        "workload.output_len=3",
        "workload.tool_delay_s=0.05",
        folder=tmp_path / "run",
    )
    first, left, right, join = sorted(run.records, key=lambda each: each["turn"])
    assert left["scheduled_s"] == right["scheduled_s"] == pytest.approx(first["ended_s"] + 0.05, abs=1e-4)
    assert join["scheduled_s"] == pytest.approx(max(left["ended_s"], right["ended_s"]) + 0.05, abs=1e-4)
    assert server.calls[-1].body["messages"][2] == {"role": "assistant", "content": " w0 w0 end"}
    assert run.summary["median_task_ms"] >= 100
    assert run.summary["ideal_prefix_reuse"] == pytest.approx(
        (592 + 592 + 704 - 13 * 4) / (576 + 675 * 2 + 774)
    )


def test_stages_are_reported_in_order_each_with_its_own_rate(serve, tmp_path):
    stages = "[{duration_s:0.1,rate:40,name:quiet},{duration_s:0.05,rate:200,name:busy}]"
    arguments = [
        "workload=poisson",
        f"workload.stages={stages}",
        "workload.burstiness=inf",
        "workload.output_len=2",
    ]
    run = llmbench(*attached(serve()), *arguments, folder=tmp_path / "run")
    groups = run.summary["groups"]["stage"]
    assert [(name, each["completed"]) for name, each in groups.items()] == [("quiet", 4), ("busy", 10)]
    assert [each["offered_request_rate"] for each in groups.values()] == pytest.approx([40, 200])
    assert run.json("provenance.json")["synthetic"] is True


def test_a_ttft_limit_on_replies_that_are_not_streamed_is_refused(serve, tmp_path):
    server = serve()
    run = llmbench(*attached(server), "workload.stream=false", "slo.ttft_ms=500", folder=tmp_path / "run")
    assert (run.status, server.calls) == (2, [])
    assert "slo.ttft_ms cannot be measured" in run.err


def test_a_tenants_model_is_checked_against_what_the_server_has(serve, tmp_path):
    cards = [{"id": "small", "owned_by": "sglang"}, {"id": "sql", "parent": "small"}]
    server = serve(pages={"/v1/models": {"data": cards}})
    mix = [
        "workload=mix",
        "+workload.tenants.a.workload={name:poisson,num_prompts:1,output_len:1}",
        *attached(server),
    ]
    assert "sql is an adapter" in llmbench(*mix, "+workload.tenants.a.model=sql", folder=tmp_path / "0").err
    run = llmbench(*mix, "+workload.tenants.a.model=large", folder=tmp_path / "1")
    assert "may ignore the name large" in run.checks["unlisted_model"]
    assert server.calls[-1].body["model"] == "large"


def test_real_text_is_not_marked_as_synthetic(serve, tmp_path):
    poisson = [
        "workload=poisson",
        "workload.num_prompts=1",
        "workload.output_len=1",
        "workload.text=spec_bench",
    ]
    assert (
        llmbench(*attached(serve()), *poisson, folder=tmp_path).json("provenance.json")["synthetic"] is False
    )


def test_a_required_tool_call_needs_tools_from_the_run_or_from_its_rows(write):
    def validate(row):
        line = [
            "engine=vllm",
            "workload=dataset",
            f"workload.path={write([row])}",
            "sampling.tool_choice=required",
        ]
        JobPlanner().validate(compose(CommandLine(line)).jobs[0].config)

    validate({"prompt": "a", "tools": [{"type": "function", "function": {"name": "f"}}]})
    with pytest.raises(UserError, match="tool_choice"):
        validate({"prompt": "a"})
