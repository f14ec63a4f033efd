"""A model takes 20 ms for each of 30 reasoning and 10 answer tokens. However they are streamed, no figure is wrong."""

import asyncio
import random

import pytest

from llmbench.config.slo import SloConfig
from llmbench.endpoints import ENDPOINTS
from tests.endpoints.replies import named
from tests.endpoints.test_known_times import record_of
from tests.measure.made_records import checks_of, summary_of
from tests.scripted import DONE, delta, event, usage

REASONING, ANSWER = range(30), range(30, 40)


def at_ms(token):
    return 50 + 20 * token


def summary(spelling, writes):
    record = asyncio.run(record_of(0, spelling, sorted(writes, key=lambda each: each[0]), random.Random(0)))
    return summary_of([record], SloConfig(tpot_ms=10))


def chat(thought, answer=ANSWER, text=" word", **details):
    thoughts = [(at_ms(each), delta(**thought(each))) for each in REASONING] if thought else []
    texts = [(at_ms(each), delta(content=text)) for each in answer]
    ending = (at_ms(39), delta("stop") + usage(40, **details) + DONE)
    return [(5, delta(role="assistant", name="bot")), *thoughts, *texts, ending]


def messages(block, thought=None):
    thoughts = [(at_ms(each), named("content_block_delta", delta=thought)) for each in REASONING if thought]
    texts = [(at_ms(each), named("content_block_delta", index=1, delta={"text": " word"})) for each in ANSWER]
    ending = named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 40})
    return [(40, named("content_block_start", content_block=block)), *thoughts, *texts, (at_ms(39), ending)]


def responses(kind, reasoning=REASONING, **details):
    thoughts = [(at_ms(each), named(kind, delta=" so")) for each in reasoning]
    texts = [(at_ms(each), named("response.output_text.delta", delta=" word")) for each in ANSWER]
    ending = named("response.completed", response={"usage": {"output_tokens": 40, **details}})
    opening = named("response.output_item.added", item={"type": "reasoning"})
    return [(40, opening), *thoughts, *texts, (at_ms(39), ending)]


SHOWN = {
    "reasoning_details": ("chat", chat(lambda _: {"reasoning_details": [{"type": "text", "text": " so"}]})),
    "a new field": ("chat", chat(lambda at: {"musing": f" w{at}"})),
    "a nested field that repeats itself": (
        "chat",
        chat(lambda _: {"inner": [{"type": "t", "voice": " so"}]}),
    ),
    "a new delta of Messages": (
        "messages",
        messages({"type": "plan"}, {"type": "plan_delta", "plan": " so"}),
    ),
    "a new event of Responses": ("responses", responses("response.plan.delta")),
}


@pytest.mark.parametrize("case", SHOWN)
def test_output_in_any_field_is_timed(case):
    found = summary(*SHOWN[case])
    assert [found[key] for key in ("median_ttft_ms", "median_tpot_ms")] == pytest.approx([50, 20])
    assert (found["median_first_answer_ms"], found["slo_met"]) == (pytest.approx(650), False)


COUNTED = {
    "hidden": ("chat", chat(None, completion_tokens_details={"reasoning_tokens": 30})),
    "summarised": (
        "responses",
        responses(
            "response.reasoning_summary_text.delta", [24, 27], output_tokens_details={"reasoning_tokens": 30}
        ),
    ),
}


@pytest.mark.parametrize("case", COUNTED)
def test_reasoning_that_the_usage_counts_is_left_out_of_tpot(case):
    found = summary(*COUNTED[case])
    assert [found[key] for key in ("median_tpot_ms", "median_decode_tpot_ms")] == pytest.approx([20, 20])
    assert (found["total_output_tokens"], found["slo_met"]) == (40, False)


UNCOUNTED = {
    "an empty thinking block": ("messages", messages({"type": "thinking", "thinking": ""})),
    "a redacted one": ("messages", messages({"type": "redacted_thinking", "data": "abc"})),
    "a reasoning item": ("responses", responses("", [])),
    "no sign at all": ("chat", chat(None)),
}


@pytest.mark.parametrize("case", UNCOUNTED)
def test_an_unknown_number_of_hidden_tokens_gives_no_tpot_and_meets_no_limit(case):
    found = summary(*UNCOUNTED[case])
    for key in ("median_tpot_ms", "median_decode_tpot_ms", "slo_met", "slo_attainment"):
        assert found[key] is None
        assert "before the stream began" in found["unknown"][key]
    assert found["median_itl_ms"] == pytest.approx(20)


HEALTHY = {
    "four tokens in an event": chat(None, range(3, 40, 4), " a b c d"),
    "tokens without text in the middle": chat(None, [*range(5), *range(35, 40)]),
    "tokens without text at the end": chat(None, range(10)),
    "a heartbeat": [*((at, delta(status="queued")) for at in range(10, 40, 5)), *chat(None, range(40))],
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_stream_with_fewer_events_than_tokens_keeps_its_figures(case):
    found = summary("chat", HEALTHY[case])
    assert found["median_ttft_ms"] >= 50
    assert found["median_tpot_ms"] == pytest.approx(20, rel=0.1)
    assert "hidden_reasoning" not in checks_of(found)


def test_a_total_that_confirms_the_prompt_overrules_a_larger_cached_count():
    counts = usage(40, 200, total_tokens=240, prompt_tokens_details={"cached_tokens": 384})
    found = summary("chat", [*chat(None, range(40))[:-1], (at_ms(39), delta("stop") + counts + DONE)])
    assert (found["total_input_tokens"], "implausible_usage" in checks_of(found)) == (200, True)


def test_a_messages_reply_without_a_stop_reason_has_failed():
    events = [data for _, data in messages({"type": "text"})[:-1]]
    ending = named("message_delta", delta={"stop_reason": None}) + named("message_stop")
    reply = ENDPOINTS["messages"].decode(b"".join([*events, ending]))
    assert (reply.status, "no stop reason" in reply.error) == ("error", True)


@pytest.mark.parametrize("tool", ["apply_patch", "shell", "local_shell", "computer"])
def test_a_call_of_a_built_in_tool_is_output(tool):
    item = {"type": f"{tool}_call", "id": "a", "call_id": "b", "action": {"commands": ["ls"]}}
    whole = {"status": "completed", "output": [item]}
    stream = [named(f"response.output_item.{step}", item=item) for step in ("added", "done")]
    for body in (event(**whole)[6:], b"".join([*stream, named("response.completed", response=whole)])):
        reply = ENDPOINTS["responses"].decode(body)
        assert (reply.status, reply.finish_reason) == ("ok", "tool_calls")
        assert [each["function"] for each in reply.tool_calls] == [
            {"name": tool, "arguments": '{"commands":["ls"]}'}
        ]


def test_a_system_message_keeps_its_role_in_the_middle_of_a_conversation():
    history = [
        {"role": role, "content": "a"} for role in ("user", "system", "assistant", "user", "developer")
    ]
    written = ENDPOINTS["messages"].write_prompt(history)["messages"]
    assert [each["role"] for each in written] == ["user", "system", "assistant", "user", "system"]
