import csv
import io
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Recorded, Synthetic, Turn
from llmbench.sources.requests import Request
from llmbench.sources.sessions import join_sessions
from llmbench.workloads.build import build_plan

LOGS = Path(__file__).parents[1] / "saved" / "logs"
HELLO = [{"role": "user", "content": "Hello"}]


def with_text(path, **values):
    return build_plan(DatasetConfig(path=str(path), **values), 0)


def as_lengths(path, **values):
    return build_plan(TraceConfig(path=str(path), **values), 0)


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(
        {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in rows
    )
    return text.getvalue()


def test_litellms_log_replays_each_request_to_its_endpoint_with_its_sampling():
    plan = with_text(LOGS / "litellm.jsonl")
    chat, agent, embed, complete, respond, message, rank = turns = list(plan.turns())
    endpoints = ["chat", "chat", "embeddings", "completions", "responses", "messages", "rerank"]
    assert [turn.endpoint for turn in turns] == endpoints
    assert [each["role"] for each in chat.prompt] == ["system", "user", "user"]
    assert (chat.sampling, chat.max_tokens, chat.exact_output) == (
        {"temperature": 0.7, "top_p": 0.9},
        6,
        True,
    )
    assert (chat.stream, chat.recorded) == (False, Recorded("ok", None, 485.456, 21, 6, 16))
    assert (agent.at_s, agent.stream, agent.recorded.ttft_ms) == (0.510969, True, 424.53)
    assert (agent.prompt[2]["tool_call_id"], agent.sampling["tools"][0]["function"]["name"]) == (
        "c1",
        "weather",
    )
    assert (embed.inputs, complete.prompt, rank.prompt, rank.inputs) == (
        ("one", "two"),
        "Once",
        "cats",
        ("a cat", "a dog"),
    )
    assert respond.prompt == message.prompt == [{"role": "system", "content": "Be kind."}, *HELLO]
    assert plan.source.notes[:2] == (
        "Left out 1 of 8 rows that failed (line 8).",
        "Logged parameters that are not sent: user.",
    )


def test_the_same_log_replays_as_lengths_and_can_be_cut_and_scaled():
    turns = list(as_lengths(LOGS / "litellm.jsonl").turns())
    assert (turns[0].prompt.length, turns[0].max_tokens, turns[0].sampling["top_p"]) == (21, 6, 0.9)
    assert (turns[1].sampling, turns[2].inputs) == (None, Synthetic(4, 2, count=2))
    (scaled,) = as_lengths(LOGS / "litellm.jsonl", category="base", length_scale=2).turns()
    assert (scaled.prompt.length, scaled.max_tokens, scaled.recorded) == (42, 12, None)


def test_a_data_sets_keys_apply_to_a_log_or_are_refused():
    path = LOGS / "litellm.jsonl"
    order = [each.id for each in with_text(path, keep_times=False, shuffle=True).conversations]
    assert order != sorted(order) == list("0123456")
    for key in ("split_turns", "tool_delay_s"):
        with pytest.raises(UserError, match=key):
            with_text(path, **{key: 1})


def spend_row(second, **more):
    times = {"startTime": f"2025-03-01 10:00:0{second}.25", "endTime": f"2025-03-01 10:00:0{second}.75"}
    counts = {"prompt_tokens": 9, "completion_tokens": 4}
    request = {"model": "m", "messages": HELLO, "seed": 3, "metadata": {"team": "a"}}
    known = {
        "call_type": "acompletion",
        "messages": {},
        "proxy_server_request": request,
        "cache_hit": "False",
    }
    return known | times | counts | {"team_id": f"team{second}"} | more


@pytest.mark.parametrize("spell", [list, as_csv])
def test_litellms_spend_logs_name_each_row_that_cannot_be_replayed(write, spell):
    cut = {"messages": [{"role": "user", "content": "a ... (litellm_truncated skipped 9 chars. ) ... z"}]}
    odd = [
        {"cache_hit": "True"},
        {"call_type": "aspeech"},
        {"proxy_server_request": {}},
        {"proxy_server_request": cut},
    ]
    path = write(spell([spend_row(0), spend_row(2), *(spend_row(3, **each) for each in odd)]))
    plan = with_text(path, columns={"category": "team_id"})
    assert [(turn.at_s, turn.prompt, turn.sampling) for turn in plan.turns()] == [
        (at, HELLO, {"seed": 3}) for at in (0, 2)
    ]
    assert [each.category for each in plan.conversations] == ["team0", "team2"]
    notes = " ".join(plan.source.notes)
    assert all(part in notes for part in ("2 of 6 rows that have no prompt text", "own cache", "'aspeech'"))
    assert "4 of the file's 6 requests are not replayed" in plan.source.warnings["rows_left_out"]
    assert as_lengths(path).num_requests == 4
    with pytest.raises(UserError, match=r"no request to replay.*workload=trace"):
        with_text(write(spell([spend_row(0, **odd[2])])))


def observation(name, start_s, end_s, **more):
    """As Langfuse's blob storage export has it."""
    times = {
        key: f"2025-03-01 10:00:{at_s:09.6f}" for key, at_s in (("start_time", start_s), ("end_time", end_s))
    }
    parameters = {"temperature": "0.2", "max_tokens": "Infinity", "top_p": 1}
    return times | {
        "id": name,
        "trace_id": "task",
        "type": "GENERATION",
        "level": "DEFAULT",
        "provided_model_name": "m",
        "model_parameters": json.dumps(parameters),
        "input": json.dumps(HELLO),
        "usage_details": {
            "input": 5,
            "input_cached_tokens": 16,
            "output": 4,
            "output_reasoning_tokens": 3,
            "total": 28,
        },
        **more,
    }


def camel_case(rows):
    def renamed(name):
        first, *rest = name.replace("provided_model_name", "model").split("_")
        return first + "".join(map(str.title, rest))

    return json.dumps({"data": [{renamed(name): value for name, value in row.items()} for row in rows]})


@pytest.mark.parametrize("spell", [list, as_csv, camel_case])
def test_langfuses_generations_replay_with_their_parallel_steps_and_joins(write, spell):
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows = [
        observation("join", 5, 6, input=json.dumps({"messages": HELLO, "tools": tools})),
        observation("plan", 0, 1, completion_start_time="2025-03-01 10:00:00.250000"),
        observation("x", 1.5, 4),
        observation("y", 2, 3),
        observation("y", 2, 3),
        observation("tool", 1, 1.5, type="TOOL"),
        observation("broken", 7, 8, level="ERROR"),
    ]
    plan = with_text(write(spell(rows)))
    (task,) = plan.conversations
    assert [task.waits_for(turn) for turn in range(4)] == [(), (0,), (0,), (1, 2)]
    assert [(turn.at_s, turn.think_s) for turn in task.turns] == [(0, 0), (1.5, 0.5), (2, 1), (5, 1)]
    assert (task.turns[0].recorded, task.model) == (Recorded("ok", 250, 1000, 21, 7, 16), "m")
    assert task.turns[3].sampling == {"temperature": 0.2, "top_p": 1, "tools": tools}
    assert (plan.source.format, sum("Left out 1 of 7" in note for note in plan.source.notes)) == (
        "langfuse",
        3,
    )


def test_a_session_that_uses_two_models_sends_each_request_to_its_own(write):
    plan = with_text(write([observation("a", 0, 1), observation("b", 2, 3, provided_model_name="sql")]))
    assert [(each.model, len(each.turns)) for each in plan.conversations] == [("m", 1), ("sql", 1)]


def test_an_input_that_langfuse_cut_short_is_not_sent_as_a_prompt(write):
    spans = [observation(str(at), 0, 1, type="SPAN") for at in range(9)]
    assert with_text(write([observation("a", 0, 1), *spans])).source.warnings == {}
    plan = with_text(write([observation("a", 0, 1), observation("b", 2, 3, input=json.dumps(HELLO)[:-9])]))
    assert (plan.num_requests, "no prompt text" in plan.source.notes[0]) == (1, True)


@pytest.mark.parametrize("name", ["otel_console.json", "otel_otlp.jsonl"])
def test_genai_spans_replay_as_an_agents_task(name):
    plan = with_text(LOGS / name)
    first, second = plan.conversations[0].turns
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    assert second.prompt == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "-3"},
    ]
    assert first.prompt == second.prompt[:2]
    tools = first.sampling["tools"]
    assert tools[0]["function"]["description"] == "Today's weather"
    assert (first.sampling, first.max_tokens) == (
        {"temperature": 0, "top_p": 0.9, "seed": 7, "tools": tools},
        6,
    )
    assert (second.at_s, second.think_s) == (None, pytest.approx(0.2, abs=0.05))
    assert with_text(LOGS / name, tool_delay_s=3).conversations[0].turns[1].think_s == 3
    assert [turn.prompt.length for turn in as_lengths(LOGS / name).turns()] == [21, 40]
    assert "2 of 5 rows that are not calls of a model" in plan.source.notes[0]
    assert "1 of 5 rows that failed" in plan.source.notes[1]


def test_spans_of_the_earlier_convention_in_a_table(write):
    row = {"start_time": 1700000000, "gen_ai.request.model": "m", "gen_ai.usage.completion_tokens": 4}
    (turn,) = with_text(
        write(as_csv([row | {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "Hello"}]))
    ).turns()
    assert (turn.prompt, turn.max_tokens) == (HELLO, 4)


def test_a_request_waits_for_exactly_those_that_ended_before_it_began():
    for seed in range(100):
        draw = random.Random(seed)
        spans = sorted((start := draw.randint(0, 30), start + draw.randint(1, 9)) for _ in range(12))
        turns = [
            Turn("Q", 1, at_s=start, whole=True, recorded=Recorded(e2el_ms=1e3 * (end - start)))
            for start, end in spans
        ]
        (task,) = join_sessions([Request((turn,), id=str(at), session="s") for at, turn in enumerate(turns)])
        before = []
        for index, (start, _) in enumerate(spans):
            before.append({each for direct in task.waits_for(index) for each in (direct, *before[direct])})
            assert before[index] == {at for at, (_, end) in enumerate(spans) if end <= start}, seed


@pytest.mark.slow
def test_json_logs_load_without_pyarrow():
    script = (
        "import sys; sys.modules['pyarrow'] = None\n"
        "from llmbench.config.workload import DatasetConfig, TraceConfig\n"
        "from llmbench.workloads.build import build_plan\n"
        "kinds = DatasetConfig, TraceConfig\n"
        "print([build_plan(kind(path=path), 0).num_requests for kind in kinds for path in sys.argv[1:]])"
    )
    paths = [LOGS / name for name in ("litellm.jsonl", "otel_console.json", "otel_otlp.jsonl")]
    assert (
        subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "[7, 2, 2, 7, 2, 2]\n"
    )


def test_litellm_exports_that_overlap_send_each_request_once(write):
    rows = [spend_row(second, request_id="chatcmpl-1") for second in (0, 1, 1, 2)]
    plan = as_lengths(write(rows))
    assert [turn.at_s for turn in plan.turns()] == [0, 1, 2]
    assert "1 of 4 rows that repeat" in plan.source.notes[0]


def test_sampling_that_litellm_logged_under_extra_body_is_sent(write):
    (turn,) = with_text(write([spend_row(0, model_parameters={"extra_body": {"top_k": 20}})])).turns()
    assert turn.sampling == {"seed": 3, "top_k": 20}


@pytest.mark.parametrize("thousands", [".", ",", " "])
def test_a_log_that_a_spreadsheet_saved_keeps_its_counts_and_sampling(write, thousands):
    names = "operation.name;request.temperature;usage.input_tokens;usage.output_tokens"
    text = ";".join(["start_time", *(f" GEN_AI.{name}" for name in names.split(";"))])
    text += "\n1700000000;Chat ;0,5;1_200;2_000\n1700000001;chat;;12_000;40\n".replace("_", thousands)
    turns = as_lengths(write(text)).turns()
    assert [(turn.prompt.length, turn.max_tokens, turn.sampling) for turn in turns] == [
        (1200, 2000, {"temperature": 0.5}),
        (12000, 40, None),
    ]


def test_a_list_of_stop_strings_in_a_cell_is_a_list(write):
    row = {"start_time": 1700000000, "gen_ai.request.model": "m", "gen_ai.prompt": "Hello"}
    (turn,) = with_text(write(as_csv([row | {"gen_ai.request.stop_sequences": ["a", "b"]}]))).turns()
    assert turn.sampling == {"stop": ["a", "b"]}


def test_a_row_whose_parameters_were_cut_short_is_named_and_not_sent_without_them(write):
    plan = with_text(write([observation("a", 0, 1), observation("b", 2, 3, model_parameters='{"top_p": 0.')]))
    assert "1 of 2 rows that have model parameters that are not valid JSON (line 2)" in plan.source.notes[0]
