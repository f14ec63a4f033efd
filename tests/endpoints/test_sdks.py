"""Checks the bodies that are sent, and the replies that the readers are tested on, with the makers' SDKs."""

import json
import re
from collections.abc import Iterator

import pytest

from llmbench.endpoints import ENDPOINTS, Batch, endpoint_at
from tests.endpoints.replies import Answer
from tests.endpoints.test_readers import AGENT
from tests.endpoints.test_requests import HISTORY, SCHEMA, TOOLS, body_for

pytestmark = pytest.mark.slow


@pytest.fixture
def url(serve):
    def script(call):
        endpoint = endpoint_at(call.path)
        if call.body.get("stream"):
            call.send(b"".join(AGENT.events(endpoint)), last=True)
        else:
            call.refuse(200, Answer().whole(endpoint), {"Content-Type": "application/json"})

    return serve(script).url


def ours(endpoint):
    reply = ENDPOINTS[endpoint].decode(b"".join(AGENT.events(endpoint)))
    (call,) = reply.tool_calls
    arguments = json.loads(call["function"]["arguments"])
    return (
        reply.text,
        call["id"],
        call["function"]["name"],
        arguments,
        reply.prompt_tokens,
        reply.output_tokens,
    )


def test_a_chat_stream_reads_as_openais_sdk_reads_it(url):
    import openai

    with (
        openai.OpenAI(base_url=url, api_key="k") as client,
        client.chat.completions.stream(model="m", messages=[]) as stream,
    ):
        final = stream.get_final_completion()
    message, usage = final.choices[0].message, final.usage
    (call,) = message.tool_calls
    theirs = (message.content, call.id, call.function.name, json.loads(call.function.arguments))
    assert ours("chat") == (*theirs, usage.prompt_tokens, usage.completion_tokens)


def test_a_responses_stream_reads_as_openais_sdk_reads_it(url):
    import openai

    with (
        openai.OpenAI(base_url=url, api_key="k") as client,
        client.responses.stream(model="m", input="") as stream,
    ):
        final = stream.get_final_response()
    call = final.output[-1]
    theirs = (final.output_text, call.call_id, call.name, json.loads(call.arguments))
    assert ours("responses") == (*theirs, final.usage.input_tokens, final.usage.output_tokens)


def test_a_messages_stream_reads_as_anthropics_sdk_reads_it(url):
    import anthropic

    with (
        anthropic.Anthropic(base_url=url, api_key="k") as client,
        client.messages.stream(model="m", max_tokens=9, messages=[]) as stream,
    ):
        final = stream.get_final_message()
    (_, text, call), usage = final.content, final.usage
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert ours("messages") == (text.text, call.id, call.name, call.input, prompt_tokens, usage.output_tokens)


def test_embeddings_read_as_openais_sdk_reads_them(url):
    import openai

    with openai.OpenAI(base_url=url, api_key="k") as client:
        theirs = client.embeddings.create(model="m", input=["a", "b", "c"])
    reply = ENDPOINTS["embeddings"].decode(Answer().whole("embeddings"))
    assert (reply.results, reply.prompt_tokens) == (len(theirs.data), theirs.usage.prompt_tokens)


def validated(shape, value):
    """pydantic checks a field that is typed as Iterable only when it is read."""
    from pydantic import TypeAdapter

    def read_all(inner):
        if isinstance(inner, dict):
            return {name: read_all(each) for name, each in inner.items()}
        return [read_all(each) for each in inner] if isinstance(inner, list | Iterator) else inner

    adapter = TypeAdapter(shape)
    return read_all(adapter.validate_python(value))


def test_the_scripted_replies_have_the_sdks_types():
    from anthropic.types import Message, RawMessageStreamEvent
    from openai.types import Completion, CreateEmbeddingResponse
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
    from openai.types.responses import Response, ResponseStreamEvent

    wholes = {"chat": ChatCompletion, "responses": Response, "messages": Message}
    for endpoint, shape in (
        wholes | {"completions": Completion, "embeddings": CreateEmbeddingResponse}
    ).items():
        assert shape.model_validate_json((AGENT if endpoint in wholes else Answer()).whole(endpoint)).usage
    streams = {
        "chat": ChatCompletionChunk,
        "responses": ResponseStreamEvent,
        "messages": RawMessageStreamEvent,
    }
    for endpoint, shape in streams.items():
        events = map(json.loads, re.findall(rb"data: (\{.*)", b"".join(AGENT.events(endpoint))))
        assert len(validated(list[shape], [each for each in events if each.get("type") != "ping"])) > 7


@pytest.mark.parametrize("endpoint", ["chat", "completions", "responses", "messages", "embeddings"])
def test_a_body_has_the_type_that_the_sdk_sends(endpoint):
    from anthropic.types import message_create_params
    from openai.types import completion_create_params, embedding_create_params
    from openai.types.chat import completion_create_params as chat_params
    from openai.types.responses import response_create_params

    shape, prompt = {
        "chat": (chat_params.CompletionCreateParamsStreaming, HISTORY),
        "completions": (completion_create_params.CompletionCreateParamsStreaming, [1, 2]),
        "responses": (response_create_params.ResponseCreateParamsStreaming, HISTORY),
        "messages": (message_create_params.MessageCreateParamsStreaming, HISTORY),
        "embeddings": (embedding_create_params.EmbeddingCreateParams, Batch(["a"])),
    }[endpoint]
    sampling = {"json_schema": SCHEMA, "tools": TOOLS, "tool_choice": "weather"} if prompt is HISTORY else {}
    # Anthropic's current models take no temperature. Its older ones, vLLM and llama.cpp do.
    body = body_for(endpoint, prompt, omit=["temperature"] * (endpoint == "messages"), **sampling)
    assert validated(shape, body) == body  # validation drops a field that the type lacks
