"""Reads a list of messages, and cuts a transcript into the calls of the model that made it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from llmbench.config.workload import MAX_SPAN_S, UNITS_PER_SECOND
from llmbench.core.plan import Message
from llmbench.workloads.cells import unix_unit
from llmbench.workloads.files import FieldError
from llmbench.workloads.nested import parse_cell
from llmbench.workloads.tokenizer import message_text

SPEAKERS = {"human": "user", "observation": "tool", "function_response": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "ai", "bot", "model", "function_call"), "assistant"
)
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
DELAY_UNITS_PER_S = {"delay_s": 1, "duration_s": 1} | dict.fromkeys(
    ("delay_ms", "duration_ms", "latency_ms", "delay"),
    1e3,  # a bare `delay` is AIPerf's
)
TIME_KEYS = ("timestamp", "created", "created_at")
ANNOTATIONS = frozenset([*DELAY_UNITS_PER_S, *TIME_KEYS])
"""The fields in which a transcript notes a message's time. They are never sent."""


@dataclass
class Call:
    """One call of the model: the messages that it adds to the history, and the recorded answer."""

    prompt: str | list[Message]
    answer: str | list[Message] | None = None
    delay_s: float | None = None
    """The recorded pause before the call, while tools ran or the user thought."""
    has_tools: bool = False
    """Whether its transcript has tool calls."""


def read_messages(field: str, value: Any) -> list[Message]:
    """Returns OpenAI chat messages, from such messages, from ShareGPT's, or from a list of the user's texts."""
    items = parse_cell(value)
    if not isinstance(items, list):
        raise FieldError(field, "must be a list of messages")
    messages: list[Message] = []
    for position, item in enumerate(items):
        try:
            messages.append(_message(item, position))
        except ValueError as error:
            raise FieldError(field, f"message {position + 1} {error}") from None
    if any("tool_calls" in message for message in messages):
        _name_tool_results(messages)
    return messages


def _message(item: Any, position: int) -> Message:
    if isinstance(item, str):
        return {"role": "user", "content": item}
    if not isinstance(item, dict):
        raise ValueError("must be an object with role and content")
    if len(item) == 2 and isinstance(text := item.get("value", item.get("content")), str):
        # Nearly all messages are plain text, so they take this short path.
        speaker = str(item.get("from") or item.get("role"))
        if speaker != "function_call" and (role := SPEAKERS.get(speaker, speaker)) in ROLES:
            return {"role": role, "content": text}
    message = {key.strip().lower(): each for key, each in item.items() if each is not None}
    if "text" in message and "content" not in message:  # AIPerf lists the user's turns so
        message = {"role": message.get("from", "user"), "value": message["text"]} | message
    if "role" not in message or "value" in message:  # ShareGPT's own fields are not for a server
        speaker = message.get("from", message.get("role", ("user", "assistant")[position % 2]))
        kept = {key: message[key] for key in ("tool_calls", "tool_call_id", *ANNOTATIONS) if key in message}
        message = {"role": speaker, "content": message.get("value", message.get("content"))} | kept
    speaker = str(message["role"]).strip().lower()
    message["role"] = SPEAKERS.get(speaker, speaker)
    if message["role"] not in ROLES:
        raise ValueError(f"has the unknown role {speaker[:40]!r}")
    if speaker == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if calls := parse_cell(message.pop("tool_calls", None)):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, f"call_{position}_{at}") for at, call in enumerate(listed)]
    if message["role"] in ("tool", "function") and not _is_content(message.get("content")):
        message["content"] = as_text(message.get("content", ""))
    if not isinstance(message.get("content"), str | list) and not {"tool_calls", "function_call"} & {
        *message
    }:
        raise ValueError("has no content")
    return message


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
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call with no name")
    named = {"name": function["name"], "arguments": as_text(function.get("arguments") or {})}
    return {"id": call.get("id") or default_id, "type": "function", "function": named}


def _name_tool_results(messages: list[Message]) -> None:
    """Gives each tool result that has no call id the id of the first unanswered call."""
    open_ids: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            open_ids = [call.get("id") for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and open_ids:
            answered = message.setdefault("tool_call_id", open_ids[0])
            open_ids = [each for each in open_ids if each != answered]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def is_tool_result(message: Message) -> bool:
    parts = message.get("content")
    has_result_part = isinstance(parts, list) and any(
        isinstance(part, dict) and part.get("type") == "tool_result" for part in parts
    )
    return has_result_part or message.get("role") in ("tool", "function")


def brings_tool_result(prompt: object) -> bool:
    return isinstance(prompt, list) and is_tool_result(prompt[-1])


def uses_tools(messages: list[Message]) -> bool:
    return any("tool_calls" in message or is_tool_result(message) for message in messages)


def answer_text(answer: str | list[Message] | None) -> str:
    """What the model generated: its reasoning, its text and its tool calls."""
    if not isinstance(answer, list):
        return answer or ""
    texts = [text for each in answer for text in (each.get("reasoning_content"), message_text(each))]
    calls = [call.get("function", call) for each in answer for call in each.get("tool_calls", ())]
    return "\n".join(as_text(part) for part in (*texts, *calls) if part)


def one_call(messages: list[Message]) -> list[Call]:
    """The messages as a single request. The assistant's messages at their end are its recorded answer."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    prompt, answer = sendable(messages[:end]), sendable(messages[end:])
    return [Call(prompt, answer or None, has_tools=uses_tools(messages))] if end else []


def chat_calls(messages: list[Message]) -> list[Call]:
    """A call for each user's message. An answer that comes before any question is dropped."""
    calls: list[Call] = []
    instructions: list[Message] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            instructions.append(message)
        elif message["role"] == "user":
            calls.append(Call(sendable([*instructions, message]), delay_s=_delay_s({}, [message])))
            instructions = []
        elif calls:
            calls[-1].answer = answer_text(calls[-1].answer) + message_text(message)
    return calls


def agent_calls(messages: list[Message]) -> list[Call]:
    """A call before each of the assistant's answers, and a last call if the transcript ends unanswered."""
    calls: list[Call] = []
    last_answer: Message = {}
    start = 0
    while start < len(messages):
        asked = start
        while asked < len(messages) - 1 and messages[asked]["role"] != "user" and not calls:
            asked += 1  # a greeting before the first question is history, and no call's answer
        while asked < len(messages) and messages[asked]["role"] != "assistant":
            asked += 1
        end = asked
        while end < len(messages) and messages[end]["role"] == "assistant":
            end += 1
        prompt = messages[start:asked]
        answer = sendable(messages[asked:end]) or None
        calls.append(Call(sendable(prompt), answer, _delay_s(last_answer, prompt), has_tools=True))
        last_answer, start = messages[end - 1], end
    return [call for call in calls if call.prompt]


def sendable(messages: list[Message]) -> list[Message]:
    """The messages without the transcript's notes on their times."""
    return [
        each if ANNOTATIONS.isdisjoint(each) else {key: each[key] for key in each if key not in ANNOTATIONS}
        for each in messages
    ]


def _delay_s(answer: Message, prompt: list[Message]) -> float | None:
    """Tools that one answer calls run side by side, so the next call waits for the slowest."""
    if all(map(ANNOTATIONS.isdisjoint, prompt)):
        return None
    try:
        delays_s = [
            float(each[key]) / unit
            for each in prompt
            for key, unit in DELAY_UNITS_PER_S.items()
            if key in each
        ]
        if not delays_s and (answered_s := _time_s(answer)) is not None:
            delays_s = [max(at_s - answered_s, 0) for at_s in map(_time_s, prompt) if at_s is not None]
    except (ValueError, TypeError, OverflowError) as error:
        raise FieldError("messages", f"has a delay or a time that can't be read ({error})") from None
    if not all(0 <= each <= MAX_SPAN_S for each in delays_s):
        raise FieldError("messages", "has a delay that is negative, or past the limit of a year")
    return round(max(delays_s), 6) if delays_s else None


def _time_s(message: Message) -> float | None:
    """From ISO 8601, from Unix time in any unit, or from a smaller number of seconds."""
    value = next((parse_cell(message[key]) for key in TIME_KEYS if key in message), None)
    if value is None or isinstance(value, int | float):
        return value and value / UNITS_PER_SECOND[unix_unit(value) or "s"]
    moment = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
