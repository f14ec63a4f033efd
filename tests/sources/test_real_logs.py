"""Logs that the real programs wrote, all of one conversation. logs/README.md says how."""

import json
from pathlib import Path

import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.workloads.build import build_plan

LOGS = Path(__file__).parent / "logs"
CONVERSATION = json.loads((LOGS / "conversation.json").read_text())
NAMES = sorted(each.name for each in LOGS.glob("[lop]*"))


def comparable(message):
    """Programs differ in how they write no content, and in the spaces within arguments."""
    calls = [
        (each["id"], each["function"]["name"], json.loads(each["function"]["arguments"]))
        for each in message.get("tool_calls", ())
    ]
    return message | {"content": message.get("content") or None, "tool_calls": calls}


@pytest.mark.parametrize("name", NAMES)
def test_each_call_is_replayed_once_with_its_messages_tools_and_sampling(name):
    plan = build_plan(DatasetConfig(path=str(LOGS / name)), 0)
    messages, parameters = [*map(comparable, CONVERSATION["messages"])], CONVERSATION["parameters"]
    assert [[*map(comparable, turn.prompt)] for turn in plan.turns()] == [messages[:at] for at in (2, 4, 6)]
    for turn in plan.turns():
        assert all(turn.sampling[key] == parameters[key] for key in ("temperature", "top_p", "tools"))
        assert turn.sampling.get("stop", ["END"]) == ["END"]  # not every program logs it
    assert (plan.endpoints, plan.source.warnings) == (["chat"], {})


@pytest.mark.parametrize("name", NAMES)
def test_the_lengths_are_those_that_the_server_counted(name):
    turns = list(build_plan(TraceConfig(path=str(LOGS / name)), 0).turns())
    assert [(turn.prompt.length, turn.max_tokens) for turn in turns] == [
        (1000, 100),
        (2000, 200),
        (3000, 300),
    ]
    assert all(turn.recorded.e2el_ms > 0 for turn in turns)


@pytest.mark.parametrize("name", [each for each in NAMES if "litellm_spans" not in each])
def test_the_call_with_a_tools_result_follows_its_recorded_pause(name):
    (task,) = build_plan(DatasetConfig(path=str(LOGS / name)), 0).conversations
    assert task.is_sequential
    assert (task.turns[1].at_s, task.turns[1].think_s >= 0.5) == (None, True)


@pytest.mark.parametrize("name", ["vllm_spans.jsonl", "sglang_spans.jsonl"])
def test_a_servers_own_spans_give_each_requests_lengths_and_latencies(name):
    plan = build_plan(TraceConfig(path=str(LOGS / name)), 0)
    assert [(turn.prompt.length, turn.max_tokens) for turn in plan.turns()] == [(10, 2), (20, 3), (30, 4)]
    for turn in plan.turns():  # these requests were not streamed, so SGLang has no time for their first token
        assert turn.recorded.e2el_ms > (turn.recorded.ttft_ms or 0)
        assert (turn.recorded.ttft_ms is None) == name.startswith("sglang")
    assert {turn.sampling["temperature"] for turn in plan.turns()} == {0.5}
    assert (plan.endpoints, plan.source.warnings) == (["completions"], {})
