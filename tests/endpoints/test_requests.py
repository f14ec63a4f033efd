import json

import pytest

from llmbench.config.engine import EngineConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.core.errors import UserError
from llmbench.endpoints import ENDPOINTS, Batch, Reply
from llmbench.endpoints.advice import explain_refusal
from llmbench.endpoints.reply import tool_call
from llmbench.engines.dialects import dialect_of
from llmbench.engines.dialects.base import ServerInfo
from llmbench.engines.request_format import RequestFormat
from llmbench.engines.support import check_support, check_tool_choice

URL = "http://127.0.0.1:8000"
CHATTING = ["chat", "responses", "messages"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "required": ["city"],
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": False}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
HI = [{"role": "user", "content": "Hi"}]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [IMAGE, {"type": "text", "text": "Weather here and in Rome?"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [tool_call(city, "weather", {"city": city}) for city in ("Oslo", "Rome")],
    },
    {"role": "tool", "tool_call_id": "Oslo", "content": "snow"},
    {"role": "tool", "tool_call_id": "Rome", "content": "sun"},
    {"role": "assistant", "content": "Snow and sun."},
    {"role": "user", "content": "Thanks"},
]


def request_format(endpoint, engine="openai", extensions=(), **sampling):
    dialect = dialect_of(EngineConfig(engine, url=URL, extensions=list(extensions)))
    return RequestFormat(dialect, ServerInfo("m"), SamplingConfig(**sampling), endpoint, None)


def body_for(endpoint, prompt=HI, row=None, **options):
    return json.loads(request_format(endpoint, **options).encode(prompt, 5, overrides=row, exact_output=True))


@pytest.mark.parametrize(
    ("endpoint", "prompt"),
    [
        *((name, HISTORY) for name in CHATTING),
        *(("completions", prompt) for prompt in ("Hi", [1, 2])),
        *(("embeddings", Batch(inputs)) for inputs in (["a", "b"], [[1], [2]])),
        ("rerank", Batch(["a", "b"], "query")),
    ],
)
def test_a_request_reads_back_as_what_was_sent(endpoint, prompt):
    body = body_for(endpoint, prompt, extra_body={"user": "u"})
    asked = ENDPOINTS[endpoint].read_request(body)
    generates = ENDPOINTS[endpoint].generates
    assert asked.prompt == prompt
    assert (asked.model, asked.stream, asked.max_tokens) == ("m", generates, 5 if generates else None)
    assert asked.rest["user"] == "u"


@pytest.mark.parametrize("body", [{}, {"messages": 3, "input": 3, "prompt": 3, "documents": 3}])
@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_a_body_of_another_shape_is_a_value_error(endpoint, body):
    with pytest.raises(ValueError, match=r"."):
        ENDPOINTS[endpoint].read_request(body)


def test_what_only_one_api_has_survives_a_recording_and_its_replay():
    cached = {"cache_control": {"type": "ephemeral"}}
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}
    bodies = {
        "messages": {
            "system": [{"type": "text", "text": "Be brief.", **cached}],
            "messages": [
                *HI,
                {"role": "assistant", "content": [thinking, call]},
                {"role": "user", "content": [result, {"type": "text", "text": "Go on", **cached}]},
            ],
        },
        "responses": {"input": [{"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x"}]},
    }
    for endpoint, body in bodies.items():
        assert ENDPOINTS[endpoint].write_prompt(ENDPOINTS[endpoint].read_request(body).prompt) == body


def test_the_results_of_parallel_calls_share_one_anthropic_message():
    sent = body_for("messages", HISTORY, stop="END")
    assert [each["role"] for each in sent["messages"]] == ["user", "assistant", "user", "assistant", "user"]
    assert (sent["system"], sent["stop_sequences"]) == ("Be brief.", ["END"])


def test_a_batch_carries_no_sampling():
    sent = body_for("embeddings", Batch(["a"]), engine="llamacpp")
    assert sent == {"model": "m", "input": ["a"], "encoding_format": "base64"}


def test_an_unstreamed_request_has_no_stream_options():
    sent = json.loads(request_format("chat").encode(HI, 5, stream=False))
    assert (sent["stream"], "stream_options" in sent) == (False, False)


def test_a_rows_extra_fields_join_the_runs():
    run = {"x": 1, "y": 1, "chat_template_kwargs": {"a": 1}}
    row = {"extra_body": {"tools": TOOLS, "y": 2, "chat_template_kwargs": {"b": 2}}}
    sent = body_for("chat", row=row, extra_body=run)
    assert sent.items() >= {"x": 1, "y": 2, "tools": TOOLS, "chat_template_kwargs": {"a": 1, "b": 2}}.items()


def test_a_rows_schema_replaces_the_runs_whole():
    row = {"extra_body": {"response_format": {"type": "json_object"}}}
    assert body_for("chat", row=row, json_schema=SCHEMA)["response_format"] == {"type": "json_object"}


@pytest.mark.parametrize("endpoint", ["responses", "messages"])
def test_a_chat_rows_schema_is_translated_for_another_api(endpoint):
    row = {"extra_body": {"response_format": body_for("chat", json_schema=SCHEMA)["response_format"]}}
    assert body_for(endpoint, row=row) == body_for(endpoint, json_schema=SCHEMA)


def test_a_runs_tool_choice_needs_tools_from_the_run_or_a_row():
    sampling = SamplingConfig(tool_choice="required")
    check_tool_choice(sampling, [{"temperature": 1}, {"tools": TOOLS}])
    assert body_for("chat", row={"tools": TOOLS}, tool_choice="required")["tool_choice"] == "required"
    with pytest.raises(UserError, match="does nothing without"):
        check_tool_choice(sampling, [{"temperature": 1}])


def test_omitted_fields_stay_out_even_when_a_row_sets_them():
    omit = ["temperature", "frequency_penalty", "stream_options", "repetition_penalty", "user"]
    row = {"temperature": 1, "extra_body": {"user": "u"}}
    sent = body_for("chat", row=row, engine="llamacpp", omit=omit)
    assert not sent.keys() & {*omit, "repeat_penalty"}
    assert SamplingConfig(omit=omit).overridden(row).temperature == 0


def test_an_omitted_limit_is_sent_under_its_other_name():
    assert body_for("chat", omit="max_tokens")["max_completion_tokens"] == 5
    assert not [
        name for name in body_for("chat", omit=["max_tokens", "max_completion_tokens"]) if "max" in name
    ]


def test_an_unknown_server_is_told_that_top_k_is_off_only_where_it_matters():
    assert "top_k" not in body_for("chat", extensions=["top_k"])
    assert body_for("chat", extensions=["top_k"], temperature=1)["top_k"] == 0
    assert not body_for("messages").keys() & {"top_k", "top_p"}


def test_no_length_is_forced_on_an_answer_that_has_to_end():
    assert body_for("chat", engine="vllm", tools=TOOLS)["ignore_eos"]
    assert not body_for("chat", engine="vllm", tools=TOOLS, tool_choice="required")["ignore_eos"]
    assert not body_for("chat", engine="vllm", json_schema=SCHEMA)["ignore_eos"]


@pytest.mark.parametrize(
    ("endpoints", "sampling", "message"),
    [
        (["messages"], {"frequency_penalty": 1}, "messages API has no sampling.frequency_penalty"),
        (["messages"], {"ignore_eos": True}, "messages API has no sampling.ignore_eos"),
        (
            ["responses"],
            {"truncate_prompt_tokens": 2},
            "responses API has no sampling.truncate_prompt_tokens",
        ),
        (["responses"], {"extra_body": {"conversation": "conv_1"}}, "conversation is never sent"),
        (["embeddings"], {"temperature": 1}, "embeddings API has no sampling.temperature"),
        (["completions"], {"json_schema": SCHEMA}, "workload.endpoint to one of: chat, responses, messages"),
        (["responses"], {"extra_body": {"max_output_tokens": 9}}, "set workload.output_len"),
        (["chat"], {"json_schema": SCHEMA, "ignore_eos": True}, "ends where its JSON does"),
        (["chat"], {"omit": "temprature"}, "Did you mean temperature"),
        (["chat"], {"omit": "messages"}, "every request needs"),
        (["chat"], {"omit": "top_p", "top_p": 0.5}, "would do nothing"),
        (["messages"], {"omit": "stop_sequences", "stop": "END"}, "sampling.stop would do nothing"),
        (["chat"], {"omit": "response_format", "json_schema": SCHEMA}, "json_schema would do nothing"),
        (["chat"], {"omit": "cache_salt"}, "prefix cache of earlier runs"),
        (["chat"], {"json_schema": {"json_schema": 3}}, "must be a JSON schema"),
        (["chat"], {"json_schema": {"type": "strng"}}, "not a valid JSON schema"),
        (["chat"], {"json_schema": {"$ref": "other.json"}}, "not in the schema itself"),
        (["chat"], {"json_schema": "missing.json"}, "cannot read the file missing.json"),
        (["chat"], {"tools": [{"parameters": {}}]}, "needs a name"),
        (["chat"], {"tools": TOOLS, "tool_choice": "wether"}, "Valid: auto, none, required, weather"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(endpoints, sampling, message):
    with pytest.raises(UserError, match=message):
        check_support(EngineConfig("vllm"), SamplingConfig(**sampling), *endpoints)


def test_sampling_is_accepted_for_a_log_that_also_has_embeddings():
    check_support(EngineConfig("vllm"), SamplingConfig(temperature=1), "embeddings", "chat")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_and_tools_are_read_from_files_in_any_apis_shape(tmp_path, encoding):
    wrapped = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    (tmp_path / "schema").write_text(json.dumps(wrapped), encoding)
    (tmp_path / "tools").write_text(
        json.dumps([{"name": "weather", "input_schema": SCHEMA, "strict": False}]), encoding
    )
    sampling = SamplingConfig(json_schema=str(tmp_path / "schema"), tools=str(tmp_path / "tools"))
    assert (sampling.json_schema, sampling.tools) == (SCHEMA, TOOLS)


def calling(name, arguments):
    return Reply(tool_calls=[tool_call("1", name, arguments)])


@pytest.mark.parametrize("endpoint", CHATTING)
@pytest.mark.parametrize(
    ("sampling", "reply", "fault"),
    [
        ({"json_schema": SCHEMA}, Reply(text=' {"city": "Oslo"}\n'), None),
        ({"json_schema": SCHEMA}, Reply(text='{"city": 3}'), "breaks the schema's 'type' at $.city"),
        ({"json_schema": SCHEMA}, Reply(text="Oslo", finish_reason="length"), "is not JSON"),
        ({"json_schema": SCHEMA}, Reply(text='{"ci', finish_reason="length"), "limit of output tokens"),
        ({"tools": TOOLS}, calling("weather", {"city": "Oslo"}), None),
        ({"tools": TOOLS}, calling("weather", {}), "breaks the schema's 'required'"),
        ({"tools": TOOLS}, calling("clock", {}), "did not allow"),
        ({"tools": TOOLS, "tool_choice": "required"}, Reply(text="Sunny"), "called no tool"),
        (
            {"tools": [*TOOLS, {"name": "clock"}], "tool_choice": "weather"},
            calling("clock", {}),
            "did not allow",
        ),
        ({"extra_body": {"tools": TOOLS}}, calling("weather", "{oops"), "is not JSON"),
    ],
)
def test_an_answer_is_checked_against_what_its_request_named(endpoint, sampling, reply, fault):
    constraint = request_format(endpoint, **sampling).constraint()
    assert constraint.covers(reply)
    assert fault in constraint.fault(reply) if fault else constraint.fault(reply) is None


def test_json_mode_asks_for_any_object():
    constraint = request_format("chat", extra_body={"response_format": {"type": "json_object"}}).constraint()
    assert constraint.fault(Reply(text='{"any": 1}')) is None
    assert "breaks the schema's 'type'" in constraint.fault(Reply(text="[1]"))


def test_prose_from_a_model_that_may_choose_is_neither_valid_nor_invalid():
    assert not request_format("chat", tools=TOOLS).constraint().covers(Reply(text="Sunny"))
    assert request_format("chat").constraint() is None


@pytest.mark.parametrize(
    ("endpoint", "status", "message", "advice"),
    [
        ("chat", 400, "Unsupported value: 'temperature' does not support 0", "sampling.omit=[temperature]"),
        (
            "chat",
            400,
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'",
            "omit=[max_tokens]",
        ),
        ("chat", 400, "Penalty is not enabled for this model", "omit=[frequency_penalty,presence_penalty]"),
        ("chat", 422, "property 'stream_options' is unsupported", "sampling.omit=[stream_options]"),
        ("completions", 404, "Not Found", "workload.endpoint=chat"),
        ("completions", 400, "This is a chat model", "workload.endpoint=chat"),
        ("chat", 400, "'max_tokens' is too large for a context of 512 tokens", None),
        ("completions", 404, "The model `x` does not exist", None),
        ("chat", 500, "temperature sensor failed", None),
        ("completions", 500, "Failed to parse input at pos 0: \ufffd", "workload.text=spec_bench"),
    ],
)
def test_a_refusal_suggests_the_override_that_would_help(endpoint, status, message, advice):
    names = request_format(endpoint).settings().names
    said = explain_refusal(endpoint, status, json.dumps([{"error": {"message": message}}]).encode(), names)
    assert said.startswith(f"HTTP {status}: {message}")
    assert advice in said if advice else said.endswith(message)


def test_a_refusal_that_repeats_the_request_suggests_only_the_field_at_fault():
    detail = [{"loc": ["body", "top_p"], "msg": "Extra inputs are not permitted", "input": body_for("chat")}]
    names = request_format("chat").settings().names
    assert "omit=[top_p]" in explain_refusal("chat", 422, json.dumps({"detail": detail}).encode(), names)
