"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Struct

from llmbench.core.plan import Message
from llmbench.endpoints.base import Constraints, Endpoint, Fields, parts_of, same_names, without
from llmbench.endpoints.decoder import ReplyDecoder, json_reader
from llmbench.endpoints.reply import Reply, tool_call
from llmbench.endpoints.usage import Usage

API_VERSION = "2023-06-01"
THINKING_BLOCKS = ("thinking", "redacted_thinking")
TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class _Block(Struct, gc=False):
    """A content block, or a change to one or to the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: Usage | None = None
    error: Any = None
    message: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: _Block | None = None
    content_block: _Block | None = None
    message: _Message | str | None = None
    usage: Usage | None = None
    error: Any = None


_read_message = json_reader(_Message)


class _Decoder(ReplyDecoder):
    read_event = staticmethod(json_reader(_Event))

    def __init__(self) -> None:
        super().__init__()
        self._tool_blocks: set[int] = set()  # a tool that the server runs itself is no call for the client
        self._usage = Usage()
        self._has_ended = False

    def finish(self) -> Reply:
        if (
            self._has_ended and self.reply.finish_reason is None
        ):  # this is how vLLM ends a reply that it aborted
            self.reply.error = (
                self.reply.error or "the reply ended with no stop reason, as an aborted one does"
            )
        return super().finish()

    def take_whole(self, body: bytes, end: int) -> None:
        message = _read_message(body)
        for index, block in enumerate(message.content or ()):
            self._take_block(block, index, end)
        if error := message.error or (not message.content and message.message):
            self.fail(error)
        self._has_ended = bool(message.content)
        self._take_ending(message.stop_reason, message.usage, end)

    def take_event(self, event: _Event, end: int) -> bool:
        if event.type == "message_delta":
            self._has_ended = True
            self._take_ending((event.delta or _Block()).stop_reason, event.usage, end)
        elif block := event.delta or event.content_block:
            return self._take_block(block, event.index, end) and event.delta is not None
        elif isinstance(event.message, _Message) and event.message.usage:
            # The opening event's count of output tokens is a placeholder.
            self._take_ending(None, msgspec.structs.replace(event.message.usage, output_tokens=None), end)
        elif event.type == "message_stop":
            self.reply.done = True
        elif event.error or isinstance(event.message, str):
            self.fail(event.error or event.message)
        return False

    def _take_block(self, block: _Block, index: int, end: int) -> bool:
        """Returns whether the block is of a kind that is not known here."""
        if block.text:
            self.add_text(block.text, end)
        elif block.thinking:
            self.add_thought(block.thinking, end)
        elif block.type == "tool_use":
            self._tool_blocks.add(index)
            arguments = msgspec.json.encode(block.input).decode() if block.input else ""
            self.add_call(index, block.id, block.name, arguments, end)
        elif block.partial_json and index in self._tool_blocks:
            self.add_call(index, None, None, block.partial_json, end)
        elif block.type in THINKING_BLOCKS:
            self.reply.has_reasoned = True
        else:
            return block.type not in ("citations_delta", "input_json_delta")
        return False

    def _take_ending(self, stop_reason: str | None, usage: Usage | None, end: int) -> None:
        if stop_reason:
            self.end_with(stop_reason, end)
        if usage:  # a later event gives only the counts that changed
            # Some gateways write 0 for every input count that the opening event has already given.
            unchanged = (None,) if usage.has_input_counts else (None, 0)
            counts = msgspec.structs.asdict(usage)
            changed = {name: count for name, count in counts.items() if count not in unchanged}
            self._usage = msgspec.structs.replace(self._usage, **changed)
            self.add_usage(self._usage, end)


def _write_prompt(messages: list[Message]) -> Fields:
    """The leading system messages become `system`, and tool results become blocks of a user's message."""
    system: list[Fields] = []
    written: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message.get("role"), message.get("content")
        role = "system" if role == "developer" else role
        if role == "system" and not written:
            system += parts_of(content)
            continue
        if role == "tool":
            result = without(message, "role", "name", "tool_call_id") | {"content": _write_content(content)}
            content = [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), **result}]
        elif calls := message.get("tool_calls"):
            content = [*parts_of(content), *map(_write_call, calls)]
        role_sent = role if role in ("assistant", "system") else "user"
        if follows_result and role_sent == "user":
            written[-1]["content"] += _write_content(parts_of(content))
        else:
            written.append({"role": role_sent, "content": _write_content(content)})
        follows_result = role == "tool"
    if len(system) == 1 and system[0].keys() == {"type", "text"}:
        return {"system": system[0]["text"], "messages": written}
    return {"system": system, "messages": written} if system else {"messages": written}


def _write_content(content: str | list[Fields] | None) -> str | list[Fields]:
    return [_write_part(part) for part in content] if isinstance(content, list) else content or ""


def _write_part(part: Fields) -> Fields:
    if part.get("type") != "image_url":
        return part
    url = part["image_url"]["url"]
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        head, _, data = url.partition(",")
        source = {"type": "base64", "media_type": head[5:].partition(";")[0], "data": data}
    return without(part, "image_url") | {"type": "image", "source": source}


def _write_call(call: Fields) -> Fields:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=Fields)
        except (ValueError, RecursionError):  # the call was cut short, and this API takes only an object
            arguments = {"arguments": arguments}
    return {"type": "tool_use", "id": call.get("id"), "name": call["function"]["name"], "input": arguments}


def _read_prompt(body: Fields) -> list[Message]:
    system = body.pop("system", None)
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for message in msgspec.convert(body.pop("messages"), list[Message]):
        if isinstance(message["content"], str):
            messages.append(message)
            continue
        parts, calls = [], []
        for block in message["content"]:
            if block["type"] == "tool_use":
                calls.append(tool_call(block.get("id"), block["name"], block["input"]))
            elif block["type"] == "tool_result":
                content = block.get("content", "")
                content = content if isinstance(content, str) else list(map(_read_part, content))
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}
                messages.append(without(block, "type", "tool_use_id") | result)
            else:
                parts.append(_read_part(block))
        if calls:
            messages.append({"role": message["role"], "content": parts or None, "tool_calls": calls})
        elif parts:
            messages.append({"role": message["role"], "content": parts})
    return messages


def _read_part(block: Fields) -> Fields:
    source = block["source"] if block["type"] == "image" else {}
    if source.get("type") not in ("url", "base64"):
        return block
    url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
    return without(block, "source") | {"type": "image_url", "image_url": {"url": url}}


def _write_tool(tool: Fields) -> Fields:
    if "function" not in tool:
        return tool
    function = tool["function"]
    return without(function, "parameters") | {
        "input_schema": function.get("parameters") or {"type": "object"}
    }


def _write_tool_choice(choice: Any) -> Any:
    if isinstance(choice, str):
        return {"type": TOOL_CHOICES.get(choice, choice)}
    return {"type": "tool", "name": choice["function"]["name"]} if "function" in choice else choice


def _write_schema(schema: Fields) -> Fields:
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


def _headers(api_key: str | None) -> dict[str, str]:
    """The key is sent twice: vLLM reads only the bearer token, and some gateways read only `x-api-key`."""
    return {"anthropic-version": API_VERSION} | ({"x-api-key": api_key} if api_key else {})


ENDPOINT = Endpoint(
    path="/messages",
    takes="messages",
    write_prompt=_write_prompt,
    read_prompt=_read_prompt,
    decoder=_Decoder,
    cap_fields=("max_tokens",),
    sampling_fields=same_names("temperature", "top_p", "top_k") | {"stop": "stop_sequences"},
    skips_greedy_top_p=True,
    constraints=Constraints(
        _write_schema, lambda body: body["output_config"]["format"], _write_tool, _write_tool_choice
    ),
    headers=_headers,
)
