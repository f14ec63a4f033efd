import json
import os
from base64 import b64encode
from pathlib import Path

import pytest
from msgspec.structs import replace
from PIL import Image

from llmbench.config.workload import WORKLOADS, TraceConfig
from llmbench.sources.saved import write_trace
from llmbench.workloads.build import build_plan
from tests.commands import attached, llmbench


def public_file(name):
    path = Path(os.environ.get("LLMBENCH_DATA_DIR", "")) / name
    if not path.is_file():
        pytest.skip(f"{name} is not in LLMBENCH_DATA_DIR")
    return path


@pytest.mark.slow
def test_the_server_sees_the_offsets_and_lengths_of_a_file(serve, tmp_path):
    trace, server = tmp_path / "trace.csv", serve()
    trace.write_text("timestamp_ms,input_length,output_length\n9000,30,3\n5000,10,1\n6000,20,2\n13000,40,4\n")
    result = llmbench(
        *attached(server),
        "workload=trace",
        f"workload.path={trace}",
        "workload.speedup=80",
        folder=tmp_path / "run",
    )
    calls = sorted(server.calls, key=lambda call: call.max_tokens)
    assert [(len(call.body["prompt"]), call.max_tokens, call.body["ignore_eos"]) for call in calls] == [
        (10 * count, count, True) for count in (1, 2, 3, 4)
    ]
    assert sorted(record["scheduled_s"] for record in result.records) == [0, 0.0125, 0.05, 0.1]
    assert all(record["sent_s"] >= record["scheduled_s"] - 0.001 for record in result.records)
    assert result.summary["asked_input_tokens"] == result.summary["total_input_tokens"] == 100


@pytest.mark.slow
def test_the_server_sees_the_shared_prefixes_of_real_mooncake_rows(serve, tmp_path):
    path, server = public_file("conversation_trace.jsonl"), serve()
    rows = [json.loads(line) for line in path.read_text().splitlines()[:20]]
    load = [
        "workload.num_prompts=20",
        "workload.keep_times=false",
        "workload.concurrency=1",
        "workload.output_len=1",
    ]
    result = llmbench(*attached(server), "workload=trace", f"workload.path={path}", *load, folder=tmp_path)
    blocks = {}
    for row, call in zip(rows, server.calls, strict=True):
        assert len(call.body["prompt"]) == row["input_length"]
        for place, block_id in enumerate(row["hash_ids"][:-1]):
            block = tuple(call.body["prompt"][512 * place : 512 * (place + 1)])
            assert blocks.setdefault(block_id, block) == block
    assert len(set(blocks.values())) == len(blocks) < sum(len(row["hash_ids"]) - 1 for row in rows) - 18
    assert result.summary["ideal_prefix_reuse"] > 0


def test_plan_gives_the_known_totals():
    path = public_file("AzureLLMInferenceTrace_conv.csv")
    described = json.loads(llmbench("plan", "workload=trace", f"workload.path={path}", "--json").out)
    totals = [described[key] for key in ("requests", "input_tokens", "output_tokens", "span_s")]
    assert totals == pytest.approx([19_366, 22_361_870, 4_088_665, 3501.72], abs=0.01)


@pytest.mark.slow
def test_the_start_of_azure_replays_on_the_embedded_engine(tmp_path):
    from tests.embedded.support import save_model

    trace = [f"workload.path={public_file('AzureLLMInferenceTrace_conv.csv')}", "workload.duration_s=60"]
    scaled = [
        "workload.num_prompts=30",
        "workload.length_scale=0.02",
        "workload.speedup=200",
        f"engine.model={save_model(tmp_path / 'model')}",
    ]
    summary = llmbench(
        "workload=trace", *trace, *scaled, "mlflow.enabled=false", folder=tmp_path / "run"
    ).summary
    assert (summary["completed"], summary["failed"]) == (30, 0)
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (
        summary["asked_input_tokens"],
        summary["asked_output_tokens"],
    )


@pytest.mark.slow
def test_rows_past_the_context_stop_the_run_unless_told_otherwise(serve, tmp_path):
    trace, server = (
        tmp_path / "trace.csv",
        serve(pages={"/v1/models": {"data": [{"id": "m", "max_model_len": 100}]}}),
    )
    trace.write_text("time_s,input_length,output_length\n0,10,1\n0,200,1\n")
    arguments = [*attached(server), "workload=trace", f"workload.path={trace}"]
    assert "1 of 2 rows exceed" in llmbench(*arguments, folder=tmp_path / "run").err
    assert server.calls == []
    assert llmbench(*arguments, "workload.overflow=skip", folder=tmp_path / "run").summary["completed"] == 1


@pytest.mark.slow
def test_a_rows_own_settings_reach_the_server_or_are_refused(serve, tmp_path):
    prompts, server = tmp_path / "prompts.jsonl", serve()
    prompts.write_text(
        '{"prompt": "a", "max_tokens": 3, "min_p": 0.25, "category": "x"}\n{"prompt": "b", "max_tokens": 2}\n'
    )
    load = ["workload=dataset", f"workload.path={prompts}", "workload.concurrency=1"]
    assert "sampling.min_p" in llmbench(*attached(server, "openai"), *load, folder=tmp_path / "run").err
    result = llmbench(*attached(server), *load, folder=tmp_path / "run")
    assert [(call.max_tokens, call.body["min_p"]) for call in server.calls] == [(3, 0.25), (2, 0)]
    assert list(result.summary["groups"]["category"]) == ["x"]


@pytest.mark.slow
def test_a_run_and_an_export_replay_as_the_same_plan(serve, tmp_path):
    server, exported = serve(), tmp_path / "exported.jsonl"
    load = ["workload.num_prompts=7", "workload.rate=50", "workload.output_len=2", "seed=3"]
    assert llmbench("plan", *load, "--export", exported).status == 0
    assert "exists already" in llmbench("plan", *load, "--export", exported).err
    first = llmbench(*attached(server), *load, folder=tmp_path / "first")
    replay = ["workload=trace", f"workload.path={first.folder}"]
    again = llmbench(*attached(server), *replay, folder=tmp_path / "again")
    plan = build_plan(TraceConfig(path=str(exported)), 0)
    for run in (first, again):
        starts_s = {each["conversation"]: each["scheduled_s"] for each in run.records if each["turn"] == 0}
        assert starts_s == pytest.approx(
            {each.id: each.turns[0].at_s for each in plan.conversations}, abs=1e-6
        )
        assert run.summary["plan_hash"] == plan.digest()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("agent", {"branches": 2, "rate": 5, "cancel_after_tokens": 3, "cancel_share": 0.5}),
        ("poisson", {"images": 1, "stream": False, "stages": [{"duration_s": 2, "rate": 1, "to_rate": 9}]}),
        ("poisson", {"endpoint": "rerank", "batch_size": 3, "concurrency": 2}),
        ("poisson", {"text": "spec_bench"}),
        ("mix", {"tenants": {name: {"workload": {"name": name}} for name in ("poisson", "agent")}}),
        ("dataset", {"path": f"{Path(__file__).parents[1]}/saved/logs/litellm.jsonl"}),
    ],
)
def test_an_export_of_any_workload_replays_as_the_same_plan(name, values, tmp_path):
    write_trace(saved := build_plan(WORKLOADS[name](**values), 0), tmp_path / "plan.jsonl")
    replayed = build_plan(TraceConfig(path=str(tmp_path)), 0)
    parts = [[replace(lane, source=None) for lane in each.lanes] for each in (saved, replayed)]
    assert (parts[0], saved.stages) == (parts[1], replayed.stages)


@pytest.mark.slow
def test_an_agents_calls_reach_the_server_with_their_history_after_the_tools_delay(serve, tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [
        {"role": "user", "content": "Look"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Found"},
    ]
    noted = [*history[:2], history[2] | {"duration_ms": 50}, {"role": "assistant", "content": "Done"}]
    (path := tmp_path / "task.jsonl").write_text(json.dumps({"messages": noted, "max_tokens": 2}))
    server = serve()
    run = llmbench(*attached(server), "workload=dataset", f"workload.path={path}", folder=tmp_path / "run")
    assert [each.body["messages"] for each in server.calls] == [history[:1], history]
    first, second = run.records
    assert second["sent_s"] - first["ended_s"] >= 0.049


@pytest.mark.slow
def test_a_data_sets_image_reaches_the_server_and_stays_out_of_the_records_and_report(serve, tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")
    (path := tmp_path / "rows.csv").write_text("prompt,image,max_tokens\nWhat is it?,red.png,2\n")
    server = serve()
    run = llmbench(*attached(server), "workload=dataset", f"workload.path={path}", folder=tmp_path / "run")
    data = b64encode((tmp_path / "red.png").read_bytes())
    assert server.calls[0].body["messages"][0]["content"][0]["image_url"]["url"].endswith(data.decode())
    assert [each.name for each in run.folder.iterdir() if each.is_file() and data in each.read_bytes()] == [
        "plan.jsonl"
    ]
