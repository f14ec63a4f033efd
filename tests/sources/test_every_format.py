"""One set of conversations, written in every format, gives the same requests from each."""

import csv
import io
import json
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet
import pytest

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.sources.formats import FORMATS
from llmbench.sources.saved import write_trace
from llmbench.workloads.build import build_plan
from llmbench.workloads.prompts import PromptBuilder, input_tokens

EPOCH_S = 1_700_000_000
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
TEXTS = ("Hi", 'a "quoted", text;\nof two lines', "42", "null", "[1, 2]", '{"a": 1}', "é 漢 🙂", " spaced ")


@dataclass
class Call:
    session: str
    number: int
    messages: list
    answer: dict
    at_s: float
    took_s: float
    pause_s: float
    inputs: int
    added: int
    outputs: int
    temperature: float

    @property
    def id(self):
        return f"{self.session}-{self.number}"

    def time(self, later_s=0):
        return datetime.fromtimestamp(EPOCH_S + self.at_s + later_s, UTC).isoformat()


def draw_calls(seed):
    """Agents' sessions. Every time is a multiple of 1/8 s, which each format holds exactly."""
    draw, calls = random.Random(seed), []
    for session in range(4):
        messages = [
            {"role": "system", "content": f"Agent {session}"},
            {"role": "user", "content": draw.choice(TEXTS)},
        ]
        at_s, pause_s, history = session * 1.125, 0, 0
        for number in range(count := draw.randint(2, 5)):
            answer, reply = {"role": "assistant", "content": draw.choice(TEXTS)}, {"role": "user"}
            if number == 0 or (number < count - 1 and draw.random() < 0.5):
                function = {"name": "look", "arguments": json.dumps({"for": draw.choice(TEXTS)})}
                answer = {
                    "role": "assistant",
                    "tool_calls": [{"id": f"c{number}", "type": "function", "function": function}],
                }
                reply = {"role": "tool", "tool_call_id": f"c{number}"}
            added, outputs, took_s = draw.randint(1, 900), draw.randint(1, 90), draw.randint(1, 20) / 8
            timing, lengths = (at_s, took_s, pause_s), (history + added, added, outputs)
            calls.append(
                Call(f"s{session}", number, messages, answer, *timing, *lengths, draw.choice((0.25, 1.0)))
            )
            messages = [*messages, answer, reply | {"content": draw.choice(TEXTS)}]
            history, pause_s = history + added + outputs, draw.randint(1, 20) / 8
            at_s += took_s + pause_s
    return calls


def sessions(calls):
    return [list(own) for _, own in groupby(calls, lambda call: call.session)]


def litellm(call):
    return {
        **{"id": call.id, "trace_id": call.session, "call_type": "acompletion", "messages": call.messages},
        **{"startTime": call.time(), "endTime": call.time(call.took_s)},
        **{"prompt_tokens": call.inputs, "completion_tokens": call.outputs},
        "model_parameters": {"temperature": call.temperature, "tools": TOOLS},
    }


def langfuse(call):
    return {
        **{"id": call.id, "traceId": call.session, "type": "GENERATION"},
        **{"startTime": call.time(), "endTime": call.time(call.took_s)},
        "input": json.dumps({"messages": call.messages, "tools": TOOLS}),
        "modelParameters": {"temperature": str(call.temperature)},
        "usageDetails": {"input": call.inputs - 1, "input_cached_tokens": 1, "output": call.outputs},
    }


def span(call, attributes):
    times = {"start_time": call.time(), "end_time": call.time(call.took_s)}
    return times | {"trace_id": call.session, "span_id": call.id, "attributes": attributes}


def genai(call):
    def parts(message):
        if "tool_call_id" in message:
            return [
                {"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}
            ]
        calls = [
            {"type": "tool_call", "id": each["id"]} | each["function"]
            for each in message.get("tool_calls", ())
        ]
        return calls or [{"type": "text", "content": message["content"]}]

    attributes = {
        "input.messages": json.dumps(
            [{"role": each["role"], "parts": parts(each)} for each in call.messages]
        ),
        **{
            "operation.name": "chat",
            "request.temperature": call.temperature,
            "tool.definitions": json.dumps(TOOLS),
        },
        **{"usage.input_tokens": call.inputs, "usage.output_tokens": call.outputs},
    }
    return span(call, {f"gen_ai.{name}": value for name, value in attributes.items()})


def openinference(call):
    attributes = {
        **{"token_count.prompt": call.inputs, "token_count.completion": call.outputs},
        "invocation_parameters": json.dumps({"temperature": call.temperature}),
        "tools.0.tool.json_schema": json.dumps(TOOLS[0]),
    }
    for at, message in enumerate(call.messages):
        fields = {key: value for key, value in message.items() if key != "tool_calls"}
        for each in message.get("tool_calls", ()):
            named = {"id": each["id"]} | {f"function.{key}": value for key, value in each["function"].items()}
            fields |= {f"tool_calls.0.tool_call.{key}": value for key, value in named.items()}
        attributes |= {f"input_messages.{at}.message.{key}": value for key, value in fields.items()}
    return span(
        call, {"openinference.span.kind": "LLM"} | {f"llm.{name}": each for name, each in attributes.items()}
    )


def vllm(call):
    counts = {"gen_ai.usage.prompt_tokens": call.inputs, "gen_ai.usage.completion_tokens": call.outputs}
    return span(call, counts | {"gen_ai.latency.e2e": call.took_s})


def history_row(call):
    lengths = {"output_length": call.outputs, "temperature": call.temperature, "tools": TOOLS}
    return lengths | {"session_id": call.session, "input": call.messages, "pre_gap": call.pause_s}


def batch_row(call):
    body = {
        "messages": call.messages,
        "temperature": call.temperature,
        "tools": TOOLS,
        "max_tokens": call.outputs,
    }
    return {"custom_id": call.id, "url": "/v1/chat/completions", "body": body}


def transcript(session):
    messages = [*session[-1].messages, session[-1].answer]
    for call in session[1:]:
        at = len(call.messages) - 1
        messages[at] = messages[at] | {"delay_s": call.pause_s}
    return {"messages": messages}


def sharegpt(session):
    def said(message):
        if calls := message.get("tool_calls"):
            return {"from": "function_call", "value": json.dumps(calls)}
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(message["role"], "system")
        return {"from": speaker, "value": message["content"]}

    return {"conversations": [*map(said, [*session[-1].messages, session[-1].answer])]}


def aiperf(call):
    when = {"delay": call.pause_s * 1e3} if call.number else {"timestamp": call.at_s * 1e3}
    return {"session_id": call.session, "input_length": call.added, "output_length": call.outputs} | when


def aiperf_messages(call):
    row = {"session_id": call.session, "messages": call.messages, "output_length": call.outputs}
    return row | ({"delay": call.pause_s * 1e3} if call.number else {"timestamp": call.at_s * 1e3})


def weka(session):
    rows = [
        {"t": each.at_s, "in": each.inputs, "out": each.outputs, "api_time": each.took_s} for each in session
    ]
    return {"id": session[0].session, "block_size": 64, "requests": rows}


def table(time, inputs, outputs, unit=1, **more):
    def row(call):
        at = call.time() if unit is None else call.at_s * unit
        return {time: at, inputs: call.inputs, outputs: call.outputs, **more}

    return row


LOG = "messages sampling inputs outputs times pauses"
MOONCAKE = ("timestamp", "input_length", "output_length")
BURSTGPT = ("Timestamp", "Request tokens", "Response tokens")
LAYOUTS = {  # the format, how a call or a session is written, and what it can hold
    "litellm": ("litellm", litellm, LOG),
    "langfuse": ("langfuse", langfuse, LOG),
    "genai": ("opentelemetry", genai, LOG),
    "openinference": ("opentelemetry", openinference, LOG),
    "vllm": ("opentelemetry", vllm, "inputs outputs times pauses"),
    "histories": ("prompts", history_row, "messages sampling outputs pauses"),
    "batch": ("openai_batch", batch_row, "messages sampling outputs"),
    "transcript": ("prompts", transcript, "messages pauses"),
    "sharegpt": ("sharegpt", sharegpt, "messages"),
    "aiperf": ("aiperf", aiperf, "inputs outputs pauses"),
    "aiperf_messages": ("aiperf", aiperf_messages, "messages outputs pauses"),
    "weka": ("weka", weka, "inputs outputs times pauses"),
    "mooncake": ("mooncake", table(*MOONCAKE, 1e3, hash_ids=[0]), "inputs outputs times"),
    "bailian": ("bailian", table(*MOONCAKE, hash_ids=[0], chat_id=1), "inputs outputs times"),
    "burstgpt": ("burstgpt", table(*BURSTGPT, Model="m"), "inputs outputs times"),
    "azure": ("azure", table("TIMESTAMP", "ContextTokens", "GeneratedTokens", None), "inputs outputs times"),
    "table": ("table", table("time_s", "isl", "osl"), "inputs outputs times"),
}


def as_cells(rows):
    names = list({name: None for row in rows for name in row})
    cells = ([row.get(name) for name in names] for row in rows)
    return names, [
        [json.dumps(each) if isinstance(each, dict | list) else each for each in row] for row in cells
    ]


def as_csv(rows):
    names, cells = as_cells(rows)
    csv.writer(text := io.StringIO()).writerows([names, *cells])
    return text.getvalue()


def as_parquet(rows):
    names, cells = as_cells(rows)
    table = pa.Table.from_pylist([dict(zip(names, row, strict=True)) for row in cells])
    pyarrow.parquet.write_table(table, stream := io.BytesIO())
    return stream.getvalue()


CONTAINERS = (
    list,
    json.dumps,
    lambda rows: json.dumps({"result": {"items": rows}}, indent=1),
    as_csv,
    as_parquet,
)


def requests_of(plan, calls):
    """What is sent, and when, if each request takes as long as it did."""
    builder, found = PromptBuilder(plan, None, True), []
    for conversation in plan.conversations:
        for index, turn in enumerate(conversation.turns):
            is_text = isinstance(turn.prompt, list)
            found.append(
                {
                    "messages": is_text and builder.build(conversation, index, [None] * index),
                    "sampling": turn.sampling,
                    "inputs": turn.recorded.prompt_tokens
                    if is_text and turn.recorded
                    else input_tokens(conversation, index, None),
                    "outputs": turn.max_tokens,
                    "pauses": turn.think_s,
                    "times": turn.at_s,
                }
            )
            if index and turn.at_s is None and (before := found[-2])["times"] is not None:
                found[-1]["times"] = before["times"] + calls[len(found) - 2].took_s + turn.think_s
    return found


def expected(call):
    sampling = {"temperature": call.temperature, "tools": TOOLS}
    lengths = {"inputs": call.inputs, "outputs": call.outputs}
    return {
        "messages": call.messages,
        "sampling": sampling,
        "pauses": call.pause_s,
        "times": call.at_s,
    } | lengths


def only(keys, requests):
    """A table has no sessions, so its requests are in order of time."""
    rows = [{key: each[key] for key in keys} for each in requests]
    is_table = "times" in keys and "pauses" not in keys
    return sorted(rows, key=lambda row: (row["times"], row["inputs"])) if is_table else rows


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_format_gives_back_all_that_it_can_hold(name, write, tmp_path):
    format_name, write_row, holds = LAYOUTS[name]
    holds = set(holds.split())
    readings = [(DatasetConfig, holds)] * ("messages" in holds)
    readings += [(TraceConfig, holds - {"messages", "sampling"})] * ("inputs" in holds)
    for seed in range(2 * len(CONTAINERS)):
        calls = draw_calls(seed)
        rows = [*map(write_row, sessions(calls) if write_row in (transcript, sharegpt, weka) else calls)]
        if "times" in holds:
            random.Random(seed).shuffle(rows)
        path = write(CONTAINERS[seed % len(CONTAINERS)](rows), "rows")
        for kind, keys in readings:
            plan = build_plan(kind(path=path), 0)
            assert plan.source.format == format_name, seed
            write_trace(plan, saved := tmp_path / "plan.jsonl")
            for each in (plan, build_plan(TraceConfig(path=str(saved)), 0)):
                assert only(keys, requests_of(each, calls)) == only(keys, map(expected, calls)), seed


def test_every_format_is_among_the_layouts():
    assert {each.name for each in FORMATS} == {name for name, _, _ in LAYOUTS.values()}
