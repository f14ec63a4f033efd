import json
import os
from pathlib import Path

import pytest

from tests.commands import attached, llmbench
from tests.embedded.support import save_model


def public_file(name):
    path = Path(os.environ.get("LLMBENCH_DATA_DIR", "")) / name
    if not path.is_file():
        pytest.skip(f"{name} is not in LLMBENCH_DATA_DIR")
    return path


def test_the_server_sees_the_offsets_and_lengths_of_a_file(serve, tmp_path):
    trace, server = tmp_path / "trace.csv", serve()
    trace.write_text("timestamp_ms,input_length,output_length\n9000,30,3\n5000,10,1\n6000,20,2\n13000,40,4\n")
    result = llmbench(
        *attached(server),
        "workload=trace",
        f"workload.path={trace}",
        "workload.speedup=2",
        folder=tmp_path / "run",
    )
    calls = sorted(server.calls, key=lambda call: call.max_tokens)
    assert [(len(call.body["prompt"]), call.max_tokens, call.body["ignore_eos"]) for call in calls] == [
        (10 * count, count, True) for count in (1, 2, 3, 4)
    ]
    assert sorted(record["scheduled_s"] for record in result.records) == [0, 0.5, 2, 4]
    assert [call.arrived - calls[0].arrived for call in calls] == pytest.approx([0, 0.5, 2, 4], abs=0.4)
    assert result.summary["asked_input_tokens"] == result.summary["total_input_tokens"] == 100


def test_the_server_sees_the_shared_prefixes_of_real_mooncake_rows(serve, tmp_path):
    path, server = public_file("conversation_trace.jsonl"), serve()
    rows = [json.loads(line) for line in path.read_text().splitlines()[:150]]
    load = [
        "workload.num_prompts=150",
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
    assert len(set(blocks.values())) == len(blocks) < sum(len(row["hash_ids"]) - 1 for row in rows) - 149
    assert result.summary["ideal_prefix_reuse"] > 0


@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("AzureLLMInferenceTrace_conv.csv", [19_366, 22_361_870, 4_088_665, 3501.72]),
        ("conversation_trace.jsonl", [12_031, 144_793_823, 4_122_048, 3537.0]),
    ],
)
def test_plan_gives_the_known_totals(name, totals):
    described = json.loads(
        llmbench("plan", "workload=trace", f"workload.path={public_file(name)}", "--json").out
    )
    assert [
        described[key] for key in ("requests", "input_tokens", "output_tokens", "span_s")
    ] == pytest.approx(totals, abs=0.01)


def test_the_first_minute_of_azure_replays_on_the_embedded_engine(tmp_path):
    trace = [f"workload.path={public_file('AzureLLMInferenceTrace_conv.csv')}", "workload.duration_s=60"]
    scaled = [
        "workload.length_scale=0.02",
        "workload.speedup=20",
        f"engine.model={save_model(tmp_path / 'model')}",
    ]
    summary = llmbench(
        "workload=trace", *trace, *scaled, "mlflow.enabled=false", folder=tmp_path / "run"
    ).summary
    assert (summary["completed"], summary["failed"]) == (191, 0)
    assert (summary["total_input_tokens"], summary["total_output_tokens"]) == (
        summary["asked_input_tokens"],
        summary["asked_output_tokens"],
    )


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


def test_a_run_and_an_export_replay_as_the_same_plan(serve, tmp_path):
    server, exported = serve(), tmp_path / "exported.jsonl"
    load = ["workload.num_prompts=7", "workload.rate=50", "workload.output_len=2", "seed=3"]
    assert llmbench("plan", *load, "--export", exported).status == 0
    assert "exists already" in llmbench("plan", *load, "--export", exported).err
    runs = [llmbench(*attached(server), *load, folder=tmp_path / "first")]
    for name, path in (("a", exported), ("b", runs[0].folder)):
        runs.append(
            llmbench(*attached(server), "workload=trace", f"workload.path={path}", folder=tmp_path / name)
        )
    schedules = [
        {each["id"]: each["scheduled_s"] for each in run.records if each["turn"] == 0} for run in runs
    ]
    assert schedules[0] == schedules[1] == schedules[2]
    assert len({run.summary["plan_hash"] for run in runs}) == 1
