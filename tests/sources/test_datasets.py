import json

import pytest
from msgspec.structs import replace

from llmbench.config.workload import DatasetConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Recorded, Turn
from llmbench.workloads.build import build_plan
from llmbench.workloads.fitting import size_from_answers
from llmbench.workloads.prompts import PromptBuilder

CHAT = {"endpoint": "chat", "stream": True}


def plan_of(path, **values):
    return build_plan(DatasetConfig(path=path, **values), 0)


def said(role, content):
    return {"role": role, "content": content}


def last_prompt(plan):
    first = plan.conversations[0]
    return PromptBuilder(plan, None, False).build(first, len(first.turns) - 1, ["live"])


def test_a_rows_own_tools_and_schema_are_its_sampling(write):
    function, schema = {"name": "weather", "parameters": {"type": "object"}}, {"type": "object"}
    tools = [{"type": "function", "function": function}]
    rows = [
        {"tools": tools, "tool_choice": "required"},
        {"tools": json.dumps([function])},
        {"json_schema": schema},
    ]
    plan = plan_of(write([{"prompt": "Hi"} | row for row in rows]))
    assert [turn.sampling for turn in plan.turns()] == [rows[0], {"tools": tools}, rows[2]]


def test_a_log_that_mixes_endpoints_sends_each_row_to_its_own(write):
    question = [said("user", "Hi")]
    bodies = {
        "/v1/chat/completions": {"messages": question, "max_tokens": 5, "stream": False},
        "https://host/openai/deployments/x/embeddings?api-version=1": {"input": ["a", "b"]},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 6},
        "/v1/messages": {"messages": question, "max_tokens": 7, "stop_sequences": ["."]},
        "/v1/rerank": {"query": "q", "documents": ["a"]},
        "/v1/images/generations": {"prompt": "a cat"},
    }
    plan = plan_of(write([{"url": url, "body": body} for url, body in bodies.items()]))
    assert [replace(turn, verbatim=False) for turn in plan.turns()] == [
        Turn(question, 5, endpoint="chat", stream=False),
        Turn("", 0, endpoint="embeddings", stream=False, inputs=("a", "b")),
        Turn(question, 6, endpoint="responses", stream=True),
        Turn(question, 7, sampling={"stop": ["."]}, endpoint="messages", stream=True),
        Turn("q", 0, endpoint="rerank", stream=False, inputs=("a",)),
    ]
    assert "1 of 6 rows that go to /v1/images/generations" in plan.source.notes[0]
    assert "(line 6)" in plan.source.notes[0]


def test_a_flat_row_can_name_its_endpoint_and_a_web_address_is_no_endpoint(write):
    rows = [
        {"prompt": "A", "url": "https://example.com/messages"},
        {"input": ["a", "b"], "endpoint": "embeddings"},
        {"query": "q", "documents": ["a", "b"]},
    ]
    assert [(turn.endpoint, turn.prompt, turn.inputs) for turn in plan_of(write(rows)).turns()] == [
        ("chat", "A", None),
        ("embeddings", "", ("a", "b")),
        ("rerank", "q", ("a", "b")),
    ]


def test_one_logged_request_is_one_request_whatever_roles_it_holds(write):
    messages = [said("system", "S"), said("user", "Q1"), said("user", "Q2")]
    path = write([{"created": 1700000000 + at, "messages": messages} for at in (0, 2)])
    assert [(turn.prompt, turn.at_s) for turn in plan_of(path).turns()] == [(messages, 0), (messages, 2)]
    assert plan_of(path, keep_times=False).num_requests == 2
    assert plan_of(write([{"messages": messages}])).num_requests == 2


def test_a_logs_failed_rows_are_counted_and_named_and_its_latencies_kept(write):
    rows = [{"status": 200, "latency_ms": 80, "ttft_ms": 9}, {"status": 503}, {"completion_tokens": 0}]
    plan = plan_of(write([{"prompt": "Hi", "time_s": 1} | row for row in rows]))
    assert [turn.recorded for turn in plan.turns()] == [Recorded(ttft_ms=9, e2el_ms=80)]
    assert plan.source.notes[0] == "Left out 2 of 3 rows that failed (line 2, line 3)."


def test_recorded_answers_can_set_each_turns_output_length(write, tokenizer):
    talk = [("human", "Q1"), ("gpt", " the" * 10), ("human", "Q2"), ("gpt", " the" * 600), ("human", "Q3")]
    path = write([{"conversations": [{"from": who, "value": text} for who, text in talk]}])
    plan = size_from_answers(plan_of(path, output_len="answers").lanes[0], tokenizer)
    assert [(turn.max_tokens, turn.exact_output, turn.recorded) for turn in plan.turns()] == [
        (10, True, None),
        (600, True, None),
        (128, False, None),
    ]
    assert "1 of 3 turns have no recorded answer" in plan.source.notes[0]
    with pytest.raises(UserError, match=r"engine\.tokenizer"):
        size_from_answers(plan_of(path, output_len="answers"), None)
    with pytest.raises(UserError, match="no recorded answers"):
        plan_of(write([{"prompt": "Hi"}]), output_len="answers")


@pytest.mark.parametrize(
    ("row", "sent"),
    [
        ({"system": "S", "prompt": "Q"}, [said("system", "S"), said("user", "Q")]),
        ({"prompt": [said("system", "S"), said("user", "Q")]}, [said("system", "S"), said("user", "Q")]),
        ({"instruction": "Q", "context": "C", "response": "A"}, [said("user", "Q\n\nC")]),
        ({"messages": [said("Human", "Q"), said("model", "A")]}, [said("user", "Q")]),
    ],
)
def test_the_common_layouts_of_data_sets_lose_no_part_of_the_prompt(write, row, sent):
    assert last_prompt(plan_of(write([row]))) == sent


def test_a_row_carries_its_own_time_length_category_adapter_and_sampling(write):
    own = {"output_tokens": 7, "category": "x", "adapter": "sql", "temperature": 0.5, "stop": "END"}
    path = write([{"prompt": "A", "time_ms": 500} | own, {"prompt": "B", "time_ms": 0, "colour": "red"}])
    plan = plan_of(path, output_len=9)
    assert plan.conversations == (
        Conversation("1", (Turn("B", 9, at_s=0, **CHAT),)),
        Conversation(
            "0",
            (Turn("A", 7, True, 0.5, sampling={"temperature": 0.5, "stop": ["END"]}, **CHAT),),
            "x",
            "sql",
        ),
    )
    assert (plan.endpoints[0], plan.lanes[0].concurrency, plan.source.time_unit) == ("chat", None, "ms")
    assert "not used: colour" in plan.source.notes[0]


def test_a_spreadsheets_csv_equals_the_json_lines(write):
    rows = [{"prompt": 'Say "é";\nthen stop', "max_tokens": 1200, "temperature": 0.5}, {"prompt": "007"}]
    text = '\ufeffMy prompts\r\n Prompt ;Max Tokens;TEMPERATURE\r\n"Say ""é"";\nthen stop";1.200;0,5\r\n;;\r\n007;;\r\n'
    assert plan_of(write(text)).conversations == plan_of(write(rows)).conversations


def test_an_unnamed_index_column_means_nothing(write):
    assert plan_of(write(",prompt\n0,Hi\n")).conversations == (Conversation("0", (Turn("Hi", 128, **CHAT),)),)


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_csv_cell_can_hold_messages(write, spell):
    cell = spell([said("user", "Hi")]).replace('"', '""')
    assert last_prompt(plan_of(write(f'messages\n"{cell}"\n'))) == [said("user", "Hi")]


def test_messages_that_end_with_a_question_are_one_request_unless_split(write):
    history = [said("system", "S"), said("user", "Q1"), said("assistant", "A1"), said("user", "Q2")]
    path = write([{"messages": history}])
    assert (plan_of(path).num_requests, last_prompt(plan_of(path))) == (1, history)
    assert last_prompt(plan_of(path, split_turns=True)) == [
        *history[:2],
        said("assistant", "live"),
        history[3],
    ]


@pytest.mark.parametrize(("answers", "carried"), [("live", "live"), ("recorded", "A1")])
def test_sharegpt_runs_turn_by_turn_with_live_or_recorded_answers(write, answers, carried):
    talk = [("gpt", "cut off"), ("human", "Q1"), ("gpt", "A1"), ("human", "Q2"), ("gpt", "A2")]
    items = [{"conversations": [{"from": who, "value": text} for who, text in talk]}, {"conversations": []}]
    plan = plan_of(write(json.dumps(items), "share.json"), answers=answers, think_s=2)
    assert last_prompt(plan) == [said("user", "Q1"), said("assistant", carried), said("user", "Q2")]
    assert [turn.think_s for turn in plan.conversations[0].turns] == [0, 2]
    assert (plan.source.format, plan.lanes[0].concurrency) == ("sharegpt", 4)
    assert "Left out 1 of 2 rows" in plan.source.notes[0]


def test_prompts_of_one_session_are_a_conversation_whose_times_compress_together(write):
    path = write("session_id,time_s,prompt\na,10,Q1\nb,12,other\na,18,Q2\n")
    plan = plan_of(path, speedup=2)
    assert [[(turn.prompt, turn.at_s) for turn in each.turns] for each in plan.conversations] == [
        [("Q1", 0), ("Q2", 4)],
        [("other", 1)],
    ]
    assert not plan_of(path, keep_times=False).is_open_loop
    assert "shuffle has no effect" in " ".join(plan_of(path, shuffle=True).source.notes)


def test_an_openai_batch_file_keeps_its_endpoint_and_body(write):
    body = {
        "model": "m",
        "prompt": "Once",
        "max_tokens": 5,
        "top_p": 0.9,
        "logit_bias": {"7": -1},
        "echo": False,
    }
    plan = plan_of(write([{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}]))
    sampling = {"top_p": 0.9, "logit_bias": {"7": -1}, "extra_body": {"echo": False}}
    assert plan.conversations[0].turns == (
        Turn("Once", 5, sampling=sampling, endpoint="completions", stream=True, verbatim=True),
    )
    assert (plan.endpoints[0], plan.source.format, last_prompt(plan)) == (
        "completions",
        "openai_batch",
        "Once",
    )


def test_rows_are_selected_by_column_category_count_and_seeded_shuffle(write):
    path = write([{"ask": f"Q{number}", "team": number % 2} for number in range(20)])
    values = {"columns": {"prompt": "ask", "category": "team"}, "category": 1, "num_prompts": 4}
    assert [each.id for each in plan_of(path, **values).conversations] == ["1", "3", "5", "7"]
    shuffled = plan_of(path, shuffle=True, **values)
    assert shuffled == plan_of(path, shuffle=True, **values)
    assert shuffled.digest() != plan_of(path, **values).digest()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"category": "x"}, "line 2, field prompt: has no value"),
        ({"prompt": [1, 2]}, "line 2, field prompt: must be a text"),
        ({"prompt": "B", "max_tokens": 0}, "line 2, field max_tokens"),
        ({"prompt": "B", "max_tokens": 10**12}, "line 2, field max_tokens.*1,000,000"),
        ({"prompt": "B", "frequency_penalty": 3}, r"line 2, field frequency_penalty.*\[-2, 2\]"),
        ({"prompt": "B", "temperature": "warm"}, "line 2, field temperature"),
        ({"prompt": "B", "sampling": {"logit_bias_file": "x"}}, "line 2, field sampling"),
        ({"prompt": "B", "tools": "rows.jsonl"}, "line 2, field tools: tools must be JSON"),
        ({"prompt": "B", "n": 4}, "line 2, field n"),
        ({"prompt": "B", "time_s": 1}, "line 1, field time_s: has no value"),
        ({"messages": "Hello"}, "line 2, field messages: must be a list"),
        ({"messages": [said("robot", "Hi")]}, "unknown role 'robot'"),
        ({"messages": [said("user", "FULL BENCHMARK DATA SHOULD BE FETCHED FROM")]}, "placeholder"),
    ],
)
def test_a_bad_row_gives_its_line_and_field(write, row, message):
    with pytest.raises(UserError, match=message):
        plan_of(write([{"prompt": "A"}, row]))


def test_lines_are_counted_through_prompts_that_span_several(write):
    with pytest.raises(UserError, match="line 5, field max_tokens"):
        plan_of(write('prompt,max_tokens\n"a\nb\nc",1\nd,lots\n'))


def test_a_file_with_nothing_to_send_says_why(write):
    with pytest.raises(UserError, match="workload=trace"):
        plan_of(write("time_s,input_length,output_length\n0,1,1\n"))
    with pytest.raises(UserError, match="is empty"):
        plan_of(write("prompt\n"))
    with pytest.raises(UserError, match="selection is empty"):
        plan_of(write("prompt\nHi\n"), category="x")
