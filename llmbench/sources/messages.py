"""Reads messages of any dialect as OpenAI's chat messages, with their parts, tool calls and tools' definitions."""

import re
from typing import Any

from llmbench.core.plan import Message
from llmbench.sources.files import FieldError
from llmbench.sources.nested import as_mapping, as_text, parse_cell

MESSAGES_START = re.compile(r"""\s*"?\[\s*\{\s*\\?["']""")
ROLE_KEY = re.compile(r"""role\\?["']\s*:""")
SPEAKERS = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "ai", "bot", "model", "function_call"), "assistant"
)
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
DELAY_UNITS_PER_S = {"delay_s": 1, "duration_s": 1} | dict.fromkeys(
    ("delay_ms", "duration_ms", "latency_ms", "delay"),
    1e3,  # a bare `delay` is AIPerf's
)
TIME_KEYS = ("timestamp", "created", "created_at")
TIMING_KEYS = frozenset([*DELAY_UNITS_PER_S, *TIME_KEYS])
"""The fields in which a transcript notes a message's time."""
API_KEYS = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "cache_control", "refusal"}
    | {"audio", "reasoning", "reasoning_content", "reasoning_details", "thinking_blocks", "prefix", "partial"}
)
"""The fields of a message that servers read. In a data set, any other is an annotation."""
SPELT_KEYS = API_KEYS | TIMING_KEYS | {"from", "value", "text", "type", "parts"}
"""The fields that are recognised in any letter case."""


def holds_messages(cell: Any) -> bool:
    """Whether a prompt is messages, or their JSON text. Text that is damaged counts too, so that it is never sent."""
    if isinstance(cell, str):
        return bool(MESSAGES_START.match(cell)) and bool(ROLE_KEY.search(cell))
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)


def read_messages(field: str, value: Any) -> list[Message]:
    """Takes chat messages, ShareGPT's, LangChain's, messages of typed parts, or a list of the user's texts."""
    items = parse_cell(value)
    if not isinstance(items, list):
        raise FieldError(field, "must be a list of messages")
    messages: list[Message] = []
    for position, item in enumerate(items):
        try:
            messages += _messages(item, position)
        except ValueError as error:
            raise FieldError(field, f"message {position + 1} {error}") from None
    if any("tool_calls" in message for message in messages):
        _name_tool_results(messages)
    return messages


def _messages(item: Any, position: int) -> list[Message]:
    if isinstance(item, str):
        return [{"role": "user", "content": item}]
    if not isinstance(item, dict):
        raise ValueError("must be an object with role and content")
    if len(item) == 2 and isinstance(text := item.get("value", item.get("content")), str):
        # Nearly all messages are plain text, so they take this short path.
        speaker = str(item.get("from") or item.get("role"))
        if speaker != "function_call" and (role := SPEAKERS.get(speaker, speaker)) in ROLES:
            return [{"role": role, "content": text}]
    item = item["kwargs"] if "lc" in item and isinstance(item.get("kwargs"), dict) else item
    message = {_spelt(key): each for key, each in item.items() if each is not None}
    message = as_mapping(message.pop("additional_kwargs", None)) | message  # LangChain's
    if "text" in message and "content" not in message:  # AIPerf lists the user's turns so
        message = {"role": message.get("from", "user"), "value": message["text"]} | message
    if "role" not in message or "value" in message:
        kind = str(message.get("type"))
        usual = kind if SPEAKERS.get(kind, kind) in ROLES else ("user", "assistant")[position % 2]
        kept = {
            key: message[key]
            for key in ("parts", "tool_calls", "tool_call_id", *TIMING_KEYS)
            if key in message
        }
        speaker = message.get("from", message.get("role", usual))
        message = {"role": speaker, "content": message.get("value", message.get("content"))} | kept
    speaker = str(message["role"]).strip().lower()
    message["role"] = SPEAKERS.get(speaker, speaker)
    if message["role"] not in ROLES:
        raise ValueError(f"has the unknown role {speaker[:40]!r}")
    if speaker == "function_call" or (speaker == "tool" and _holds_calls(message.get("content"))):
        message |= {"role": "assistant", "tool_calls": message.pop("content", None)}
    calls = parse_cell(message.pop("tool_calls", None)) or []
    calls = calls if isinstance(calls, list) else [calls]
    results: list[Message] = []
    if "parts" in message or {"tool-call", "tool-result"} & part_types(message):
        parts = [message.pop("parts", None), message.pop("content", None)]
        content, own_calls, results = _read_parts(parts[0] or parts[1] or [])
        calls = calls or own_calls
        if not content and not calls and results:
            return results
        message |= {"content": content} if content or not calls else {}
    if calls:
        message["tool_calls"] = [_tool_call(call, f"call_{position}_{at}") for at, call in enumerate(calls)]
    if message["role"] in ("tool", "function") and not _is_content(message.get("content")):
        message["content"] = as_text(message.get("content", ""))
    if not (isinstance(message.get("content"), str | list) or calls or "function_call" in message):
        raise ValueError("has no content")
    return [*results, {key: each for key, each in message.items() if each is not None}]


def _spelt(key: str) -> str:
    return plain if (plain := key.strip().lower()) in SPELT_KEYS else key


def _holds_calls(content: Any) -> bool:
    match content:
        case [{"type": "function", "id": _, "function": {"arguments": _}}, *_]:
            return True
    return False


def _read_parts(parts: Any) -> tuple[str | list[Any], list[Any], list[Message]]:
    """The content, tool calls and tool results among the parts of OpenTelemetry, Gemini or Vercel's AI SDK."""
    content: list[Any] = []
    calls, results = [], []
    for part in parts if isinstance(parts, list) else [parts]:
        match part:
            case {"type": "reasoning" | "thinking"} | {"thought": True}:
                pass
            case {"type": "text", "content": text} | {"text": str(text)} | str(text):
                content.append({"type": "text", "text": as_text(text)})
            case {"function_call": dict(call)} | {"functionCall": dict(call)}:
                calls.append(call)
            case {"type": "tool_call" | "tool-call"}:
                calls.append(part)
            case {"function_response": dict(result)} | {"functionResponse": dict(result)}:
                results.append(_tool_result(result))
            case {"type": "tool_call_response" | "tool-result"}:
                results.append(_tool_result(part))
            case {"modality": "image", "uri": url} | {"image_url": {"url": url}} | {"image": {"url": url}}:
                content.append({"type": "image_url", "image_url": {"url": url}})
            case {"type": "blob", "modality": "image", "content": data}:
                url = f"data:{part.get('mime_type') or 'image/png'};base64,{data}"
                content.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                raise ValueError(f"has a part that can't be sent: {str(part)[:40]}")
    is_one_text = len(content) == 1 and "text" in content[0]
    return content[0]["text"] if is_one_text else content or "", calls, results


def _first(mapping: Message, *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) is not None), None)


def _tool_result(part: Message) -> Message:
    call_id, result = _first(part, "id", "toolCallId"), _first(part, "response", "result", "output")
    answers = {"tool_call_id": as_text(call_id)} if call_id else {}
    return {"role": "tool", **answers, "content": as_text(result)}


def part_types(message: Any) -> set[str]:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return set()
    return {str(each.get("type")) for each in parts if isinstance(each, dict)}


def message_text(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return str(content)


def _is_content(content: Any) -> bool:
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    return isinstance(content, str) or (is_parts and bool(content))


def _tool_call(call: Any, default_id: str) -> Message:
    """Data sets often leave out the id, or hold the arguments as an object. Servers accept neither."""
    if isinstance(call, dict) and call.get("type") == "custom":
        return call
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(name := _first(function, "name", "toolName"), str):
        raise ValueError("has a tool call with no name")
    named = {"name": name, "arguments": as_text(_first(function, "arguments", "args", "input") or {})}
    return {
        "id": as_text(_first(call, "id", "toolCallId") or default_id),
        "type": "function",
        "function": named,
    }


def _name_tool_results(messages: list[Message]) -> None:
    """Gives each tool result that has no call id the id of the first unanswered call."""
    open_ids: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            open_ids = [call.get("id") for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and open_ids:
            answered = message.setdefault("tool_call_id", open_ids[0])
            open_ids = [each for each in open_ids if each != answered]


def is_definition(message: Any) -> bool:
    """LangChain's handler logs each tool's definition as a last message, which answers no call."""
    match message:
        case {"role": "tool", "content": {"function": {"name": _}} | {"name": _, "description": _}}:
            return "tool_call_id" not in message
    return False


def read_tools(value: Any) -> list[Message]:
    """Tools' definitions as tracers log them: as JSON text, in Gemini's groups, or with empty fields."""
    listed = parse_cell(value)
    tools = []
    for tool in map(as_mapping, listed if isinstance(listed, list) else []):
        group = _first(tool, "function_declarations", "functionDeclarations")
        function = as_mapping(tool.get("function", tool))
        if group:
            tools += read_tools(group)
        elif "name" not in function or tool.get("type") not in (None, "function"):
            tools.append(tool)  # a provider's own tool, such as a web search
        else:
            named = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
            schema = as_mapping(_first(function, "parameters", "input_schema", "inputSchema"))
            tools.append({"type": "function", "function": named | ({"parameters": schema} if schema else {})})
    return tools


def is_tool_result(message: Message) -> bool:
    return message.get("role") in ("tool", "function") or "tool_result" in part_types(message)


def brings_tool_result(prompt: object) -> bool:
    return (
        isinstance(prompt, list)
        and bool(prompt)
        and isinstance(prompt[-1], dict)
        and is_tool_result(prompt[-1])
    )


def uses_tools(messages: list[Message]) -> bool:
    return any("tool_calls" in message or is_tool_result(message) for message in messages)
