import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmbench.core.records import Acceptance
from llmbench.endpoints import ENDPOINTS, error_message
from tests.scripted import DONE, delta, event, usage

CAPTURES = {
    f"{path.stem}/{row['name']}": row
    for path in sorted((Path(__file__).parent.parent / "captures").glob("*.jsonl"))
    for row in map(json.loads, path.read_bytes().splitlines())
}
ERRORS_INSIDE_200 = {
    f"vllm-0.32.0/{name}"
    for name in (
        *("bad-chat-logit-bias-oov", "bad-logit-bias-oov", "bad-token-prompt-oov", "bad-xargs-rejected"),
        *("ngram-chat-logit-bias", "ngram-logit-bias", "ngram-min-p"),
    )
}
FINISH = delta("stop")
ReplyDecoder, decode_reply = ENDPOINTS["chat"].decoder, ENDPOINTS["chat"].decode


def captured(name):
    return decode_reply(CAPTURES[name]["body"].encode())


@pytest.mark.parametrize("name", CAPTURES)
def test_every_captured_reply_decodes_to_its_outcome(name):
    body = CAPTURES[name]["body"]
    if CAPTURES[name]["status"] != 200:
        error = json.loads(body)
        assert error_message(body.encode()) == (error.get("detail") or error["error"]["message"])[:2000]
        return
    reply = captured(name)
    events = [json.loads(data) for data in re.findall(r"^data: (\{.*)$", body, re.M)]
    if name in ERRORS_INSIDE_200:
        assert (reply.status, reply.error) == ("error", events[0]["error"]["message"])
        assert reply.output_tokens is None
        return
    choices = [choice for each in events for choice in each["choices"]]
    usages = [each["usage"] for each in events if each.get("usage")]
    if not usages and (timings := events[-1].get("timings")):
        usages = [
            {
                "completion_tokens": timings["predicted_n"],
                "prompt_tokens": timings["prompt_n"] + timings["cache_n"],
            }
        ]
    assert reply.status == ("empty" if name.endswith("immediate-eos") else "ok")
    assert reply.text == "".join(
        each.get("text") or each.get("delta", {}).get("content") or "" for each in choices
    )
    assert reply.output_tokens == (usages[-1]["completion_tokens"] if usages else None)
    assert reply.prompt_tokens == (usages[-1]["prompt_tokens"] if usages else None)


def test_each_servers_acceptance_has_one_shape():
    details = {"spec_verify_ct": 4, "spec_num_proposed_drafts": 12, "spec_num_correct_drafts": 6}
    sglang = event(
        choices=[], sglext={"spec_tokens_details": details | {"spec_correct_drafts_histogram": [1, 1, 1, 1]}}
    )
    assert decode_reply(delta("stop", content="a") + sglang + DONE).acceptance == Acceptance(
        12, 6, 4, [3, 2, 1]
    )
    assert captured("vllm-0.32.0/ngram-chat-stream-usage").acceptance == Acceptance(8, 7, 2, [2, 2, 2, 1])
    assert captured("llamacpp-b9222/ngram-chat-stream-usage").acceptance == Acceptance(6, 6)
    assert captured("llamacpp-b9222/ngram-no-draft").acceptance is None


def test_cached_tokens_are_read():
    assert captured("llamacpp-b9222/chat-stream-immediate-eos").cached_tokens == 33


def test_more_cached_tokens_than_prompt_tokens_were_counted_apart():
    reply = decode_reply(delta("stop", content="a") + usage(50, 10, cached_tokens=100) + DONE)
    assert (reply.prompt_tokens, reply.cached_tokens) == (110, 100)


@pytest.mark.parametrize(("uncached", "cached"), [(10, 100), (100, 10)])
def test_cached_and_reasoning_tokens_that_are_both_counted_apart_are_both_added(uncached, cached):
    counts = usage(50, uncached, cached_tokens=cached, reasoning_tokens=20, total_tokens=180)
    reply = decode_reply(delta("stop", content="a") + counts + DONE)
    assert (reply.prompt_tokens, reply.output_tokens) == (110, 70)


def test_a_running_count_after_the_first_chunk_is_not_that_chunks_count():
    reply = decode_reply(delta(content="a") + usage(9) + delta("stop", content="b") + usage(10) + DONE)
    assert (reply.first_chunk_tokens, reply.output_tokens) == (None, 10)


@pytest.mark.parametrize("content", [None, ""])
def test_a_role_event_is_not_output(content):
    role = delta(role="assistant", content=content)
    reply = decode_reply(role + delta(content="a") + FINISH + DONE)
    assert len(reply.chunk_ends) == 1
    assert reply.chunk_ends[0] > len(role)


def test_done_alone_is_empty():
    reply = decode_reply(DONE)
    assert (reply.status, reply.chunk_ends, reply.output_tokens) == ("empty", [], None)


def test_a_forced_length_of_tokens_without_text_is_served():
    reply = decode_reply(delta(content="") * 2 + delta("length", content="") + usage(3) + DONE)
    assert (reply.status, reply.output_tokens, len(reply.chunk_ends)) == ("ok", 3, 2)


def test_the_finish_event_ends_the_reply_only_if_it_may_hold_a_token():
    text = delta(content="a") * 2
    assert decode_reply(text + FINISH + usage(2) + DONE).last_token_end <= len(text)
    assert decode_reply(text + FINISH + usage(3) + DONE).last_token_end > len(text)


def test_usage_on_a_last_empty_event_adds_no_chunk():
    last = event(choices=[{"text": "", "finish_reason": "length"}], usage={"completion_tokens": 1})
    reply = decode_reply(event(choices=[{"text": "a"}]) + last + DONE)
    assert (reply.output_tokens, len(reply.chunk_ends)) == (1, 1)


@pytest.mark.parametrize("tokens", [0, 2])
@pytest.mark.parametrize(
    "error", [{"error": {"message": "boom"}}, {"error": "boom"}, {"object": "error", "message": "boom"}]
)
def test_an_error_event_fails_the_request(tokens, error):
    reply = decode_reply(delta(content="a") * tokens + event(**error) + DONE)
    assert (reply.status, reply.error, reply.output_tokens) == ("error", "boom", None)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (delta(content="a"), "no finish reason"),
        (delta("abort", content="a") + DONE, "abort"),
        (delta(content="a") + b"data: {oops\n\n" + FINISH + DONE, "malformed"),
        (b"data: " + b"[" * 100_000 + b"\n\n" + DONE, "malformed"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n' + DONE, "malformed"),
        (b'{"error": {"message": "no streams here"}}', "no streams here"),
    ],
    ids=["cut", "abort", "bad json", "deep json", "bad utf-8", "plain json"],
)
def test_a_broken_stream_is_an_error(body, cause):
    reply = decode_reply(body)
    assert reply.status == "error"
    assert cause in reply.error


@pytest.mark.parametrize(
    "respell",
    [
        lambda body: b":\n\n" + body.replace(b"\n\n", b"\n\n: keep-alive\n\n"),
        lambda body: body.replace(b"\n", b"\r\n"),
        lambda body: body.replace(b"data: ", b"event: message\nid: 1\ndata: "),
        lambda body: body.replace(b"data: ", b"data:"),
        lambda body: body.replace(b'{"choices"', b'{\ndata: "choices"'),
        lambda body: body.rstrip(),
        lambda body: b"\xef\xbb\xbf" + body,
        lambda body: body.replace(b"\n\n", b"\n\nevent: ping\ndata: 2024-01-31 12:00:00\n\n"),
    ],
    ids=["comments", "crlf", "named events", "no space", "two data lines", "no last newline", "bom", "pings"],
)
def test_every_spelling_of_events_decodes_alike(respell):
    reply = decode_reply(
        respell(delta(content="a\u2028b") + delta(content="\u0085c") + FINISH + usage(2) + DONE)
    )
    assert (reply.status, reply.text, len(reply.chunk_ends), reply.done) == ("ok", "a\u2028b\u0085c", 2, True)


def test_a_line_of_a_megabyte_is_parsed():
    assert decode_reply(delta("stop", content="x" * 2**20) + DONE).text == "x" * 2**20


def test_a_character_split_at_any_byte_is_intact():
    body = delta(content="中") + delta("stop", content="文") + DONE
    for cut in range(len(body)):
        decoder = ReplyDecoder()
        decoder.feed(body[:cut])
        decoder.feed(body[cut:])
        assert decoder.finish().text == "中文"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from([name for name, row in CAPTURES.items() if row["status"] == 200]), st.integers(1, 400))
def test_slicing_never_changes_a_reply(name, size):
    body, decoder = CAPTURES[name]["body"].encode(), ReplyDecoder()
    for start in range(0, len(body), size):
        decoder.feed(body[start : start + size])
    assert decoder.finish() == captured(name)


@pytest.mark.parametrize(
    "reason", ["insufficient_system_resource", "network_error", "MALFORMED_FUNCTION_CALL", "server_error"]
)
def test_a_finish_reason_that_reports_a_failure_fails_the_request(reason):
    reply = decode_reply(delta(content="a") + delta(reason) + usage(1) + DONE)
    assert (reply.status, reply.finish_reason) == ("error", reason.lower())
    assert reason.lower() in reply.error


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("eos", "stop"),
        ("STOP", "stop"),
        ("model_length", "length"),
        ("model_context_window_exceeded", "length"),
        ("tired", "tired"),
    ],
)
def test_other_words_for_a_finish_reason_become_openais_and_unknown_ones_are_kept(given, kept):
    reply = decode_reply(delta("null", content="a") + delta(given) + DONE)
    assert (reply.status, reply.finish_reason) == ("ok", kept)


@pytest.mark.parametrize(
    "failure",
    [
        b'error: {"message": "boom"}\n\n',
        b'event: error\ndata: {"code": 500, "error": "boom"}\n\n',
        b"event: error\ndata: boom\n\n",
        event(detail="boom"),
        event(choices=[{"delta": {}, "error": {"message": "boom"}}]),
        event(choices=[{"delta": {}}], x_groq={"error": "boom"}),
    ],
)
def test_an_error_in_a_rarer_spelling_is_not_hidden_by_a_clean_ending(failure):
    reply = decode_reply(delta(content="a") + failure + FINISH + DONE)
    assert (reply.status, reply.error) == ("error", "boom")


def test_a_failure_after_a_finish_reason_still_counts():
    assert decode_reply(delta("stop", content="a") + delta("error") + DONE).status == "error"


def test_content_in_parts_is_an_ordinary_reply():
    thinking = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]
    reply = decode_reply(
        delta(content=thinking) + delta("stop", content=[{"type": "text", "text": "a"}]) + DONE
    )
    assert (reply.status, reply.reasoning, reply.text) == ("ok", "hm", "a")
    assert reply.first_answer_end == reply.chunk_ends[1]


def call_piece(index, arguments, name=None, call_id=None):
    return delta(
        tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]
    )


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "", "f", "1"), (1, "[", "g", "2"), (0, "{}"), (1, "]")],
        [(0, "{}", "f", "1"), (0, "[]", "g", "2")],
        [(0, "{", "f", "1"), (0, "}", "f", "1"), (1, "[]", "g", "2")],
    ],
    ids=["interleaved", "one index for all", "name repeated"],
)
def test_the_pieces_of_parallel_tool_calls_are_put_together(pieces):
    reply = decode_reply(b"".join(call_piece(*each) for each in pieces) + delta("tool_calls") + DONE)
    calls = [(each["id"], *each["function"].values()) for each in reply.message["tool_calls"]]
    assert calls == [("1", "f", "{}"), ("2", "g", "[]")]
