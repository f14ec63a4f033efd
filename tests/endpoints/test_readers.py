"""Every API's reader gives the same result for the same answer, and passes the same faults."""

import json

import pytest

from llmbench.endpoints import ENDPOINTS, endpoint_at
from tests.endpoints.replies import GENERATING, Answer, embeddings, named, ranking
from tests.scripted import event

AGENT = Answer(thoughts=("I ", "think"), arguments=('{"city"', ':"Oslo"}'))
CHATTING = ("chat", "responses", "messages")
FORMS = [*((name, True) for name in GENERATING), *((name, False) for name in ENDPOINTS)]
FAILED_RESPONSE = {"status": "failed", "error": {"code": "server_error", "message": "boom"}}
ERROR_EVENTS = [
    *((name, event(error={"message": "boom"})) for name in GENERATING),
    ("responses", named("error", code=None, message="boom")),
    ("responses", event(type="error", message="boom")),
    ("responses", named("response.failed", response=FAILED_RESPONSE)),
    ("messages", named("error", error={"type": "overloaded_error", "message": "boom"})),
]


def body_of(answer, endpoint, stream):
    return b"".join(answer.events(endpoint)) if stream else answer.whole(endpoint)


def read(endpoint, document):
    return ENDPOINTS[endpoint].decode(json.dumps(document).encode())


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("endpoint", GENERATING)
@pytest.mark.parametrize(("is_cut_short", "reason"), [(False, "stop"), (True, "length")])
def test_text_and_counts_are_read(endpoint, stream, is_cut_short, reason):
    reply = ENDPOINTS[endpoint].decode(body_of(Answer(is_cut_short=is_cut_short), endpoint, stream))
    assert (reply.status, reply.text, reply.finish_reason) == ("ok", "Héllo 世界", reason)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.output_tokens) == (30, 16, 3)
    assert (reply.streamed, len(reply.chunk_ends)) == (stream, 3 if stream else 1)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("endpoint", CHATTING)
def test_reasoning_and_a_tool_call_become_the_next_turns_history(endpoint, stream):
    reply = ENDPOINTS[endpoint].decode(body_of(AGENT, endpoint, stream))
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
    }
    assert reply.message == {"role": "assistant", "content": "Héllo 世界", "tool_calls": [call]}
    assert (reply.reasoning, reply.finish_reason, reply.output_tokens) == ("I think", "tool_calls", 7)
    assert reply.first_answer_end == reply.chunk_ends[2 if stream else 0]


@pytest.mark.parametrize("endpoint", CHATTING)
def test_a_tool_call_with_no_text_is_an_answer(endpoint):
    reply = ENDPOINTS[endpoint].decode(body_of(Answer(texts=(), arguments=("{", "}")), endpoint, True))
    assert (reply.status, reply.message["content"], len(reply.tool_calls)) == ("ok", None, 1)


@pytest.mark.parametrize(("endpoint", "stream"), FORMS)
def test_a_body_split_at_any_byte_reads_the_same(endpoint, stream):
    body = b"\n" + body_of(AGENT if endpoint in CHATTING else Answer(), endpoint, stream)
    expected = ENDPOINTS[endpoint].decode(body)
    assert expected.status == "ok"
    for cut in range(len(body)):
        decoder = ENDPOINTS[endpoint].decoder()
        decoder.feed(body[:cut])
        decoder.feed(body[cut:])
        assert decoder.finish() == expected


@pytest.mark.parametrize(("endpoint", "stream"), FORMS)
def test_a_reply_cut_before_its_finish_reason_is_an_error(endpoint, stream):
    body = body_of(Answer(), endpoint, stream)
    markers = {"responses": b"response.completed", "messages": b"end_turn"}
    finish_at = body.rindex(markers.get(endpoint, b'"stop"')) if stream else len(body)
    assert {ENDPOINTS[endpoint].decode(body[:cut]).status for cut in range(finish_at)} == {"error"}


@pytest.mark.parametrize("events_before", [0, 4])
@pytest.mark.parametrize(("endpoint", "failure"), ERROR_EVENTS)
def test_an_error_event_inside_a_200_fails_the_request(endpoint, failure, events_before):
    events = Answer().events(endpoint)
    events.insert(events_before, failure)
    reply = ENDPOINTS[endpoint].decode(b"".join(events))
    assert (reply.status, reply.error) == ("error", "boom")


@pytest.mark.parametrize("error", [{"error": {"message": "boom"}}, {"object": "error", "message": "boom"}])
@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_an_error_document_inside_a_200_fails_the_request(endpoint, error):
    reply = read(endpoint, error)
    assert (reply.status, reply.error) == ("error", "boom")


@pytest.mark.parametrize(
    "body", [b"", b"{}", b"[]", b"<html>Sign in</html>", b"[" * 100_000, b"data: [DONE]\n\n"]
)
@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_a_200_with_no_answer_is_no_success(endpoint, body):
    assert ENDPOINTS[endpoint].decode(body).status != "ok"


def test_the_placeholder_count_that_opens_a_message_is_never_reported():
    events = Answer().events("messages")[:-1]
    reply = ENDPOINTS["messages"].decode(b"".join(events) + named("message_stop"))
    assert (reply.status, reply.prompt_tokens, reply.output_tokens) == ("ok", 30, None)


@pytest.mark.parametrize(
    ("last", "prompt_tokens"),
    [
        ({"input_tokens": 0}, 30),
        ({"input_tokens": 0, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 31}, 31),
    ],
    ids=["a gateway's zero", "all from the cache"],
)
def test_a_messages_last_usage_replaces_the_first_only_if_it_counts_input(last, prompt_tokens):
    ending = named("message_delta", delta={"stop_reason": "end_turn"}, usage=last | {"output_tokens": 3})
    reply = ENDPOINTS["messages"].decode(b"".join(Answer().events("messages")[:-1]) + ending)
    assert (reply.prompt_tokens, reply.output_tokens) == (prompt_tokens, 3)


def call_item(stage, name, arguments=""):
    item = {
        "type": "function_call",
        "id": f"fc_{name}",
        "call_id": name,
        "name": name,
        "arguments": arguments,
    }
    return named(f"response.output_item.{stage}", item=item)


def arguments_delta(name, text):
    return named("response.function_call_arguments.delta", item_id=f"fc_{name}", delta=text)


@pytest.mark.parametrize(
    "before_done",
    [
        [call_item("added", "f"), call_item("added", "g"), *map(arguments_delta, "gfg", ["[", "[1]", "2]"])],
        [call_item("added", "f"), call_item("added", "g")],
        [],
    ],
    ids=["interleaved", "no deltas", "only done"],
)
def test_each_parallel_call_of_a_response_keeps_its_own_arguments(before_done):
    done = [call_item("done", "f", "[1]"), call_item("done", "g", "[2]"), named("response.completed")]
    reply = ENDPOINTS["responses"].decode(b"".join(before_done + done))
    assert [tuple(call["function"].values()) for call in reply.tool_calls] == [("f", "[1]"), ("g", "[2]")]


def test_a_call_that_is_done_under_another_id_is_still_one_call():
    done = call_item("done", "f", "[1]").replace(b'_id": "f', b'_id": "g').replace(b"fc_f", b"fc_g")
    reply = ENDPOINTS["responses"].decode(call_item("added", "f") + done + named("response.completed"))
    assert [call["function"] for call in reply.tool_calls] == [{"name": "f", "arguments": "[1]"}]


def test_an_incomplete_response_with_no_details_reached_its_limit():
    document = json.loads(Answer(is_cut_short=True).whole("responses")) | {"incomplete_details": None}
    assert read("responses", document).finish_reason == "length"


def test_a_response_that_is_still_running_is_no_success():
    assert "in_progress" in read("responses", {"status": "in_progress", "output": []}).error


@pytest.mark.parametrize(
    ("endpoint", "document"),
    [
        ("embeddings", embeddings(2)),
        ("embeddings", {"data": [{"embedding": "AAAAnull"}] * 2, "usage": {"total_tokens": 7}}),
        ("rerank", ranking(2)),
        ("rerank", {"results": ranking(2)["results"], "meta": {"tokens": {"input_tokens": 7.0}}}),
        ("rerank", {"data": ranking(2)["results"], "usage": {"total_tokens": 7}}),
        ("rerank", [{"score": 0.0, "meta_info": {"prompt_tokens": count}} for count in (3, 4)]),
    ],
    ids=["floats", "base64", "jina", "cohere", "voyage", "sglang"],
)
def test_a_batch_has_results_and_input_tokens_only(endpoint, document):
    reply = read(endpoint, document)
    assert (reply.status, reply.results, reply.prompt_tokens, reply.output_tokens) == ("ok", 2, 7, None)


@pytest.mark.parametrize(
    ("endpoint", "document"),
    [
        ("embeddings", {"data": [{"embedding": [0.5, None]}]}),
        ("embeddings", {"data": [{"embedding": []}]}),
        ("embeddings", {"data": [{"embedding": None}]}),
        ("rerank", {"results": [{"index": 0, "relevance_score": None}]}),
    ],
)
def test_a_result_that_is_not_a_number_is_a_failure(endpoint, document):
    assert read(endpoint, document).status == "error"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/openai/deployments/prod/chat/completions?api-version=1", "chat"),
        ("/v1/completions/", "completions"),
        ("/v2/rerank", "rerank"),
        ("/v1/messages/count_tokens", None),
    ],
)
def test_an_api_is_known_by_the_end_of_its_path(path, name):
    assert endpoint_at(path) == name


def test_a_tool_that_the_server_runs_itself_is_no_call_for_the_client():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    events = Answer().events("messages")
    events[1:1] = [
        named("content_block_start", index=9, content_block=search),
        named("content_block_delta", index=9, delta={"type": "input_json_delta", "partial_json": "{}"}),
    ]
    reply = ENDPOINTS["messages"].decode(b"".join(events))
    assert (reply.status, reply.tool_calls) == ("ok", [])
