"""Layouts that public files and other programs have. The rows are model-written."""

import json

import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Recorded
from llmbench.workloads.build import build_plan
from llmbench.workloads.prompts import PromptBuilder, input_tokens
from tests.sources.test_gateways import HELLO, as_lengths, observation, spend_row, with_text
from tests.sources.test_transcripts import calls, result, said, sent

LOOK = {"name": "look", "description": "Looks", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": LOOK}]


def notes(plan):
    return " ".join(plan.source.notes)


def token_prompts(plan):
    builder = PromptBuilder(plan, None, True)
    return [
        builder.build(each, at, [None] * at) for each in plan.conversations for at in range(len(each.turns))
    ]


def test_rows_are_found_under_the_one_list_that_can_be_meant(write):
    page = {"links": [{"rel": "next"}], "result": {"tags": [{"name": "a"}], "items": [{"prompt": "A"}] * 2}}
    plan = with_text(write(json.dumps(page), "page.json"))
    assert (plan.num_requests, "under result.items" in notes(plan)) == (2, True)


def test_rows_are_found_though_the_first_page_has_none(write):
    assert with_text(write([{"data": []}, {"data": [{"prompt": "A"}]}])).num_requests == 1


def test_several_lists_are_named_and_workload_rows_chooses(write):
    path = write(json.dumps({"train": [{"prompt": "A"}], "test": [{"prompt": "B"}]}), "splits.json")
    with pytest.raises(UserError, match=r"train, test.*workload\.rows"):
        with_text(path)
    assert [turn.prompt for turn in with_text(path, rows="test").turns()] == ["B"]
    with pytest.raises(UserError, match=r"no rows under dev.*train, test"):
        with_text(path, rows="dev")


@pytest.mark.parametrize("field", ["traj", "history"])
def test_an_agents_run_has_a_request_before_each_answer_and_none_after_the_last(write, field):
    run = [
        said("system", "S"),
        said("user", "Q"),
        calls("a"),
        result("a"),
        said("assistant", "A"),
        said("user", "Bye"),
    ]
    row = {"task_id": 0, "info": {"task": {"instruction": "x", "actions": [{"name": "look"}]}}, field: run}
    assert sent(with_text(write(json.dumps([row]), "runs.json"))) == [run[:2], run[:4]]


def test_a_data_sets_annotations_are_not_sent_and_a_logged_requests_fields_are(write):
    noted = said("user", "Q", name="ann", country="Norway", hashed_ip="0a", toxic=False)
    plan = with_text(write([{"conversation": [noted, said("assistant", "A", toxic=False)]}]))
    assert sent(plan) == [[said("user", "Q", name="ann")]]
    assert "not sent: country, hashed_ip, toxic" in notes(plan)
    own = [said("user", "Q", providerOptions={"a": 1})]
    for row in (
        {"body": {"messages": own}},
        {"time_s": 0, "messages": own},
        spend_row(0, proxy_server_request={"messages": own}),
    ):
        assert sent(with_text(write([row]))) == [own]


def test_what_an_sdk_put_on_the_wire_is_sent_but_not_the_gateways_own_fields(write):
    extra = {"guided_regex": "a+", "metadata": {"team": "a"}, "api_key": "sk-0123456789"}
    (turn,) = with_text(write([spend_row(0, model_parameters={"extra_body": extra})])).turns()
    assert turn.sampling["extra_body"] == {"guided_regex": "a+"}


def test_pauses_can_have_any_column_and_sessions_may_interleave(write):
    first = [said("user", "Q")]
    rows = [("a", first, 0), ("b", first, 0), ("a", [*first, calls("x"), result("x")], 1.5)]
    path = write([{"session_id": name, "messages": messages, "wait": gap} for name, messages, gap in rows])
    plan = with_text(path, columns={"think_s": "wait"})
    assert [[turn.think_s for turn in each.turns] for each in plan.conversations] == [[0, 1.5], [0]]
    assert sent(plan) == [first, rows[2][1]]


def test_aiperfs_later_row_follows_its_delay_and_carries_the_whole_history(write):
    row = {"session_id": "a", "output_length": 10}
    first = row | {"timestamp": 0, "input_length": 600, "hash_ids": [1, 2]}
    later = row | {"delay": 1200.0, "input_length": 100, "hash_ids": [3]}
    for keys in ({}, {"keep_times": False}):
        (task,) = as_lengths(write([first, later]), **keys).conversations
        assert (task.turns[1].at_s, task.turns[1].think_s) == (None, 1.2)
        assert [input_tokens(task, turn, None) for turn in (0, 1)] == [600, 710]


def test_a_traces_rows_with_their_own_times_stay_independent(write):
    rows = [
        {"session_id": "a", "timestamp": at, "input_length": 9, "output_length": 1, "hash_ids": [1]}
        for at in (0, 5)
    ]
    assert len(as_lengths(write(rows)).conversations) == 2
    untimed = write("session_id,input_length,output_length\na,9,1\na,20,1\n")
    assert len(as_lengths(untimed, keep_times=False).conversations) == 2


def test_wekas_block_ids_are_each_traces_own_and_its_subagents_run_beside_it(write):
    def request(at_s, ids, **more):
        return {"t": at_s, "type": "n", "in": 64 * len(ids), "out": 5, "hash_ids": ids, "api_time": 2} | more

    helper = {"t": 3, "type": "subagent", "requests": [request(0.5, [7])]}
    trace = {"block_size": 64, "requests": [request(0, [1]), request(3, [1, 2], ttft=0.25), helper]}
    plan = as_lengths(write([trace, trace]))
    one, other = plan.conversations
    assert [(turn.at_s, one.waits_for(at)) for at, turn in enumerate(one.turns)] == [
        (0, ()),
        (3, (0,)),
        (3.5, (0,)),
    ]
    assert one.turns[1].recorded == Recorded(ttft_ms=250, e2el_ms=2000)
    first, second, _, again, *_ = token_prompts(plan)
    assert (second[:64] == first, again == first, len(other.turns)) == (True, False, 3)


def test_a_table_accounts_for_rows_without_output_as_a_data_set_does(write):
    path = write("time_s,prompt,prompt_tokens,completion_tokens\n0,A,5,0\n1,B,5,3\n")
    for kind in (TraceConfig, DatasetConfig):
        assert "1 of the file's 2 requests" in build_plan(kind(path=path), 0).source.warnings["rows_left_out"]


def test_a_tables_latencies_are_kept_while_its_lengths_are(write):
    path = write("time_s;isl;osl;ttft_ms;e2el_ms\n0;5;2;10,5;30\n1;6;3;n/a;\n")
    assert [turn.recorded for turn in as_lengths(path).turns()] == [
        Recorded(None, 10.5, 30, 5, 2),
        Recorded(None, None, None, 6, 3),
    ]
    assert [turn.recorded for turn in as_lengths(path, output_scale=2).turns()] == [None, None]


def test_a_log_of_one_session_spans_all_its_requests(write):
    assert "over 8.5 s" in notes(with_text(write([observation("a", 0, 1), observation("b", 8.5, 9)])))


def test_a_body_with_nan_or_half_an_emoji_keeps_its_row(write):
    (turn,) = with_text(
        write([{"body": {"messages": [said("user", "a\ud83d")], "top_p": float("nan")}}])
    ).turns()
    assert (turn.prompt, turn.sampling) == ([said("user", "a\ufffd")], None)


def generation(write, **fields):
    (turn,) = with_text(write([observation("a", 0, 1, **{"model_parameters": {}} | fields)])).turns()
    return turn


GEMINI = {
    "contents": [{"role": "user", "parts": [{"text": "Hello"}]}],
    "config": {"system_instruction": "S", "tools": [{"function_declarations": [LOOK]}]},
}
TRACED = {
    **{"llm.input_messages.0.message.role": "system", "llm.input_messages.0.message.content": "S"},
    **{"llm.input_messages.1.message.role": "user", "llm.input_messages.1.message.content": "Hello"},
    "llm.tools.0.tool.json_schema": TOOLS[0],
}


@pytest.mark.parametrize(
    "fields",
    [
        {"input": GEMINI},
        {"input": HELLO, "metadata": {"attributes": TRACED}},
        {"input": HELLO, "model_parameters": {"instructions": "S", "tools": json.dumps([LOOK])}},
        {"input": [said("system", "S"), *HELLO, said("tool", TOOLS[0])]},
        {
            "input": [
                said("system", "S", **{"event.name": "x"}),
                {"role": "user", "parts": [{"type": "text", "content": "Hello"}]},
            ],
            "metadata": json.dumps({"attributes": {"gen_ai.tool.definitions": TOOLS}}),
        },
    ],
)
def test_langfuses_frameworks_each_keep_the_system_prompt_and_tools_in_their_own_place(write, fields):
    turn = generation(write, **fields)
    assert (turn.prompt, turn.sampling) == ([said("system", "S"), *HELLO], {"tools": TOOLS})


@pytest.mark.parametrize(
    "call",
    [
        said("assistant", None, tool_calls=[{"id": "a", "name": "look", "args": {"x": 1}}]),
        said("tool", [{"id": "a", "type": "function", "function": {"name": "look", "arguments": {"x": 1}}}]),
        {"role": "model", "parts": [{"function_call": {"id": "a", "name": "look", "args": {"x": 1}}}]},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": {"x": 1}},
    ],
)
def test_a_tool_call_keeps_its_arguments_in_every_spelling(write, call):
    function = {"name": "look", "arguments": '{"x":1}'}
    answer = {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}
    assert generation(write, input=[*HELLO, call]).prompt == [*HELLO, answer]


def test_parameters_that_are_kept_as_json_text_are_parsed(write):
    logged = {"stop": '["END"]', "n": "null", "parallel_tool_calls": "true", "seed": "", "max_tokens": -1}
    sampling = {"stop": ["END"], "extra_body": {"parallel_tool_calls": True}}
    assert generation(write, model_parameters=logged).sampling == sampling
    assert generation(write, model_parameters={"stop": "null"}).sampling is None


def test_usage_that_the_total_includes_is_not_added_again(write):
    usage = {"input": 1000, "output": 100, "input_priority": 1000, "output_priority": 100, "total": 1100}
    recorded = generation(write, usage_details=usage).recorded
    assert (recorded.prompt_tokens, recorded.output_tokens) == (1000, 100)


def span(at_s, attributes, **more):
    return {"start_time": 1700000000 + at_s, "end_time": 1700000001 + at_s, "attributes": attributes} | more


def test_a_servers_own_spans_give_lengths_and_do_not_repeat_its_clients(write):
    own = {"gen_ai.usage.prompt_tokens": 40, "gen_ai.latency.time_to_first_token": 0.25}
    generated = own | {"gen_ai.usage.completion_tokens": 7, "gen_ai.request.n": 1, "gen_ai.request.id": "r"}
    client = {
        "gen_ai.operation.name": "acompletion",
        "gen_ai.usage.input_tokens": 9,
        "gen_ai.usage.output_tokens": 2,
    }
    rows = [
        span(0, generated, trace_id="a"),
        span(1, own),
        span(1, {"pid": 1}),
        span(2, generated, trace_id="b"),
    ]
    turns = list(as_lengths(write([*rows, span(2, client, trace_id="b")])).turns())
    assert [(each.endpoint, each.recorded.prompt_tokens, each.max_tokens) for each in turns] == [
        ("completions", 40, 7),
        ("embeddings", 40, 0),
        ("chat", 9, 2),
    ]
    assert turns[0].recorded.ttft_ms == 250


@pytest.mark.parametrize(
    "lost",
    [
        TRACED | {"gen_ai.request.previous_response.id": "resp_1"},
        {name: value for name, value in TRACED.items() if "messages.0" not in name},
    ],
)
def test_a_span_that_holds_only_the_end_of_its_prompt_is_not_sent_as_the_whole(write, lost):
    kind = {"openinference.span.kind": "LLM"}
    plan = with_text(write([span(0, TRACED | kind), span(1, lost | kind)]))
    assert (plan.num_requests, "no prompt text" in notes(plan)) == (1, True)


def test_a_table_of_spans_may_have_lost_the_dots_in_its_names(write):
    header = "Start Time,Span Kind,attributes_llm_token_count_prompt,Attributes.Llm.Token Count.Completion\n"
    (turn,) = as_lengths(write(header + "1700000000,LLM,9,2\n1700000000,AGENT,9,2\n")).turns()
    assert (turn.prompt.length, turn.max_tokens) == (9, 2)


def test_a_row_of_an_unknown_kind_counts_as_a_lost_request(write):
    plan = with_text(write([observation("a", 0, 1), observation("b", 2, 3, type="GENERATON")]))
    assert ("'generaton'" in notes(plan), "rows_left_out" in plan.source.warnings) == (True, True)


def test_messages_whose_json_is_damaged_are_never_sent_as_a_text(write):
    whole, cut = " " + json.dumps(HELLO), json.dumps(HELLO)[:-3]
    assert sent(with_text(write([{"prompt": whole}]))) == [HELLO]
    with pytest.raises(UserError, match="line 1, field prompt: must be a list of messages"):
        with_text(write([{"prompt": cut}]))
    rows = [spend_row(0, proxy_server_request={}, messages=each) for each in (whole, cut)]
    assert with_text(write(rows)).num_requests == 1


def test_a_bodys_limit_may_be_spelt_as_text_or_with_a_point(write):
    rows = [{"body": {"messages": HELLO, "max_tokens": cap}} for cap in ("58", 58.0, -1)]
    assert [turn.max_tokens for turn in with_text(write(rows)).turns()] == [58, 58, 128]
    with pytest.raises(UserError, match="field max_tokens"):
        with_text(write([{"body": {"messages": HELLO, "max_tokens": "many"}}]))


def test_swe_agents_file_is_one_run_and_not_its_list_of_steps(write):
    run = [said("user", "Q", agent="main"), calls("a", thought="x"), result("a"), calls("b"), result("b")]
    file = {"trajectory": [{"query": run[:1], "response": "x"}], "history": run, "info": {}}
    prompts = sent(with_text(write(json.dumps(file, indent=1), "run.traj")))
    assert prompts == [[said("user", "Q")], [said("user", "Q"), calls("a"), result("a")]]
