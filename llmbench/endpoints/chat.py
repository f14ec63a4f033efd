"""OpenAI's Chat Completions API."""

from typing import Any

import msgspec
from msgspec import Struct

from llmbench.core.plan import Message
from llmbench.endpoints.base import Constraints, Endpoint, Fields, same_names
from llmbench.endpoints.decoder import ReplyDecoder, json_reader
from llmbench.endpoints.speculation import SpeculationFields, read_acceptance
from llmbench.endpoints.usage import Usage


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Detail(Struct, gc=False):
    text: str | None = None
    summary: Any = None


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[_Part] | None = None  # Mistral's reasoning models send parts
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[_Detail] | None = None  # OpenRouter and MiniMax
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: Usage | None = None  # Moonshot
    error: Any = None  # OpenRouter


class _Groq(Struct, gc=False):
    usage: Usage | None = None
    error: Any = None


class _Event(SpeculationFields, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    message: Any = None  # SGLang's errors are flat
    detail: Any = None  # and so are FastAPI's


class ChoiceDecoder(ReplyDecoder):
    """Reads the replies of chat and of completions, which differ only in where a choice has its text."""

    read_event = staticmethod(json_reader(_Event))

    def __init__(self) -> None:
        super().__init__()
        self._call_at_index: dict[int | None, object] = {}

    def take_whole(self, body: bytes, end: int) -> None:
        event = self.read_event(body)
        for choice in event.choices or ():
            choice.delta = choice.message or choice.delta
        self.take_event(event, end)

    def holds_only(self, data: bytes, text: str) -> bool:
        choices = (_Choice(text=text), _Choice(delta=_Delta(content=text)))
        return self.read_event(data) in [_Event(choices=[choice]) for choice in choices]

    def delta_in(self, event: Any) -> Any:
        return event["choices"][0]["delta"]

    def take_event(self, event: _Event, end: int) -> bool:
        is_silent = False
        if event.choices:
            choice, reply = event.choices[0], self.reply
            delta = choice.delta
            text = delta.content if delta else choice.text
            has_more = delta and (delta.tool_calls or delta.reasoning or delta.reasoning_content)
            if text and type(text) is str and reply.first_answer_end and not has_more:
                # This is `add_text` inlined, which saves two calls for each token.
                self.texts.append(text)
                reply.chunk_ends.append(end)
            elif choice.text:
                self.add_text(choice.text, end)
            elif not (delta and self._take_delta(delta, end)) and not choice.finish_reason:
                is_silent = delta is not None
                if not (delta and delta.role):
                    self.textless_ends.append(end)
            if choice.finish_reason and choice.finish_reason != "null":
                self.end_with(choice.finish_reason, end)
            if choice.usage or choice.error:
                event.usage, event.error = event.usage or choice.usage, event.error or choice.error
        else:
            event.error = event.error or event.message or event.detail
        if event.x_groq:
            event.usage, event.error = event.usage or event.x_groq.usage, event.error or event.x_groq.error
        if event.error:
            self.fail(event.error)
        if event.usage:
            self.add_usage(event.usage, end)
        elif (timings := event.timings) and timings.predicted_n:  # llama.cpp, when no usage was asked for
            prompt_tokens = timings.cache_n + timings.prompt_n
            self.add_usage(Usage(prompt_tokens, timings.predicted_n, cached_tokens=timings.cache_n), end)
        if event.metrics or event.sglext or event.timings:
            self.reply.acceptance = read_acceptance(event) or self.reply.acceptance
        return is_silent

    def _take_delta(self, delta: _Delta, end: int) -> bool:
        """Returns whether the delta held any output."""
        text, thought = delta.content or delta.refusal, delta.reasoning or delta.reasoning_content
        if isinstance(text, list):
            thought = "".join(_text_of(part.thinking) for part in text)
            text = _text_of(text)
        if delta.reasoning_details and not thought:
            thought = "".join(each.text or str(each.summary or "") for each in delta.reasoning_details)
            self.reply.has_reasoned = True  # encrypted reasoning has no text
        if thought:
            self.add_thought(thought, end)
        if text:
            self.add_text(text, end)
        calls = delta.tool_calls or (delta.function_call and [_Call(function=delta.function_call)])
        for call in calls or ():
            self._take_call(call, end)
        return bool(text or thought or calls)

    def _take_call(self, call: _Call, end: int) -> None:
        function = call.function or _Function()
        arguments = function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        # A name with a new id begins a new call. The index cannot tell: a whole reply has none, and Gemini
        # gives every call the same index.
        if function.name and (call.id or not self.reply.streamed):
            self._call_at_index[call.index] = call.id or object()
        self.add_call(self._call_at_index.get(call.index, call.index), call.id, function.name, arguments, end)


def _text_of(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())


def _read_prompt(body: Fields) -> list[Message]:
    return msgspec.convert(body.pop("messages"), list[Message])


def _write_schema(schema: Fields) -> Fields:
    named = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def _read_format(body: Fields) -> Any:
    return body["response_format"] | body["response_format"].get("json_schema", {})


ENDPOINT = Endpoint(
    path="/chat/completions",
    takes="messages",
    write_prompt=lambda messages: {"messages": messages},
    read_prompt=_read_prompt,
    decoder=ChoiceDecoder,
    cap_fields=("max_completion_tokens", "max_tokens"),
    sampling_fields=same_names(
        "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "stop", "logit_bias"
    ),
    stream_fields={"stream_options": {"include_usage": True}},
    constraints=Constraints(_write_schema, _read_format),
)
