"""OpenAI's Responses API. Each request carries its whole history, and never a `previous_response_id`."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from llmbench.core.plan import Message
from llmbench.endpoints.base import Constraints, Endpoint, Fields, parts_of, same_names, without
from llmbench.endpoints.decoder import ReplyDecoder, json_reader
from llmbench.endpoints.reply import tool_call
from llmbench.endpoints.usage import Usage

TEXT_EVENTS = ("response.output_text.delta", "response.refusal.delta")
THOUGHT_EVENTS = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
ARGUMENT_EVENTS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")
BUILT_IN_CALLS = ("apply_patch_call", "shell_call", "local_shell_call", "computer_call")
"""The calls of OpenAI's own tools that the client has to run. They have no name but their type."""
CALL_ITEMS = ("function_call", "custom_tool_call", *BUILT_IN_CALLS)


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct):
    type: str = ""
    id: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    actions: Any = None
    operation: Any = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    incomplete_details: _Incomplete | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    item_id: str | None = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None
    message: Any = None


_read_response = json_reader(_Response)


class _Decoder(ReplyDecoder):
    read_event = staticmethod(json_reader(_Event))

    def __init__(self) -> None:
        super().__init__()
        self._calls_begun = 0
        self._call_numbers: dict[str | None, int] = {}  # by the item's `id` and by its `call_id`
        self._calls_with_arguments: set[int] = set()
        self._open_call = 0  # the latest call, until its item is done

    def take_whole(self, body: bytes, end: int) -> None:
        response = _read_response(body)
        if response.status in ("queued", "in_progress"):
            self.fail(f"the response was still {response.status}, as a background request is")
        self._take_final(response, end)

    def take_event(self, event: _Event, end: int) -> None:
        kind = event.type
        if event.delta and isinstance(event.delta, str):
            if kind in TEXT_EVENTS:
                self.add_text(event.delta, end)
            elif kind in THOUGHT_EVENTS or not (kind in ARGUMENT_EVENTS or self._open_call):
                self.add_thought(event.delta, end)  # a delta of a kind that we don't know is output too
            else:
                # Parallel calls may interleave. A delta that names no known item belongs to the latest call.
                number = self._call_numbers.get(event.item_id, self._calls_begun)
                self._add_arguments(number, event.delta, end)
        elif event.item and event.item.type in CALL_ITEMS:
            self._take_call(event.item, end, is_new=kind == "response.output_item.added")
        elif event.item and event.item.type == "reasoning":
            self.reply.has_reasoned = True
        elif kind in FINAL_EVENTS:
            response = event.response or _Response()
            response.status = response.status or kind.removeprefix("response.")
            self._take_final(response, end)
        elif event.error or kind == "error":
            self.fail(event.error or event.message or "the server sent an error event")

    def _take_call(self, item: _Item, end: int, *, is_new: bool) -> None:
        ids = list(filter(None, (item.call_id, item.id)))
        # A server may give a finished item other ids than it began with.
        number = next(filter(None, map(self._call_numbers.get, ids)), self._open_call)
        if is_new or not number:
            number = self._calls_begun = self._calls_begun + 1
            self._call_numbers.update(dict.fromkeys(ids, number))
            self.add_call(number, item.call_id, item.name or item.type.removesuffix("_call"), "", end)
        self._open_call = number if is_new else 0
        arguments = item.arguments or item.input
        if item.type in BUILT_IN_CALLS and (not is_new or not self.reply.streamed):
            arguments = msgspec.json.encode(item.action or item.actions or item.operation).decode()
        # A finished item repeats the arguments that its deltas have already given.
        if isinstance(arguments, str) and number not in self._calls_with_arguments:
            self._add_arguments(number, arguments, end)

    def _add_arguments(self, call_number: int, text: str, end: int) -> None:
        self._calls_with_arguments.add(call_number)
        self.add_call(call_number, None, None, text, end)

    def _take_final(self, response: _Response, end: int) -> None:
        if not self.reply.chunk_ends:  # else the output repeats the deltas
            for item in response.output or ():
                self._take_item(item, end)
        if error := response.error or (not response.output and response.message):
            self.fail(error)
        if response.usage:
            self.add_usage(response.usage, end)
        reason = (response.incomplete_details or _Incomplete()).reason or response.status or "completed"
        if reason == "incomplete":  # vLLM gives no details when it reaches the limit
            reason = "length"
        self.end_with("tool_calls" if reason == "completed" and self._calls_begun else reason, end)
        self.reply.done = True

    def _take_item(self, item: _Item, end: int) -> None:
        text = "".join(part.text or part.refusal or "" for part in item.content or item.summary or ())
        if item.type in CALL_ITEMS:
            self._take_call(item, end, is_new=True)
        elif text:
            (self.add_thought if item.type == "reasoning" else self.add_text)(text, end)


def _write_prompt(messages: list[Message]) -> Fields:
    return {"input": [item for message in messages for item in _write_items(message)]}


def _write_items(message: Message) -> Iterator[Fields]:
    role, content = message.get("role"), message.get("content")
    if "native_item" in message:
        yield message["native_item"]
    elif role == "tool":
        output = _write_content(content, "input_text")
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": output}
    elif content or not message.get("tool_calls"):
        text_type = "output_text" if role == "assistant" else "input_text"
        yield {"type": "message", "role": role, "content": _write_content(content, text_type)}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call.get("id"), **call["function"]}


def _write_content(content: str | list[Fields] | None, text_type: str) -> str | list[Fields]:
    if not isinstance(content, list):
        return content or ""
    return [_write_part(part, text_type) for part in content]


def _write_part(part: Fields, text_type: str) -> Fields:
    if part.get("type") == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    return {"type": text_type, "text": part["text"]} if part.get("type") == "text" else part


def _read_prompt(body: Fields) -> list[Message]:
    items, instructions = body.pop("input"), body.pop("instructions", None)
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(items, str):
        return [*messages, {"role": "user", "content": items}]
    for item in msgspec.convert(items, list[Fields]):
        kind = item.get("type", "message")
        if kind == "message":
            messages.append({"role": item["role"], "content": _read_content(item["content"])})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant" or "native_item" in messages[-1]:
                messages.append({"role": "assistant", "content": None})
            call = tool_call(item.get("call_id"), item["name"], item["arguments"])
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            content = _read_content(item["output"])
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        else:  # such as encrypted reasoning, which chat messages have no place for
            role = "tool" if kind.endswith("_output") else "assistant"
            messages.append({"role": role, "content": "", "native_item": item})
    return messages


def _read_content(content: str | list[Fields]) -> str | list[Fields]:
    return content if isinstance(content, str) else [_read_part(part) for part in parts_of(content)]


def _read_part(part: Fields) -> Fields:
    if part["type"] == "input_image" and part.get("image_url"):
        detail = {} if part.get("detail") in (None, "auto") else {"detail": part["detail"]}
        return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}
    return {"type": "text", "text": part["text"]} if part["type"] in ("input_text", "output_text") else part


def _flatten_function(value: Any) -> Any:
    """This API has a tool's or a choice's fields at the top, where chat nests them under `function`."""
    is_nested = isinstance(value, dict) and "function" in value
    return without(value, "function") | value["function"] if is_nested else value


def _write_schema(schema: Fields) -> Fields:
    return {"text": {"format": {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}}}


ENDPOINT = Endpoint(
    path="/responses",
    takes="messages",
    write_prompt=_write_prompt,
    read_prompt=_read_prompt,
    decoder=_Decoder,
    cap_fields=("max_output_tokens",),
    least_cap=16,
    sampling_fields=same_names("temperature", "top_p"),
    constraints=Constraints(
        _write_schema, lambda body: body["text"]["format"], _flatten_function, _flatten_function
    ),
)
