"""Cuts a transcript of a chat or of an agent's run into the calls that made it."""

from dataclasses import dataclass
from datetime import UTC, datetime

from llmbench.config.workload import MAX_SPAN_S, UNITS_PER_SECOND
from llmbench.core.plan import Message
from llmbench.sources.cells import unix_unit
from llmbench.sources.files import FieldError
from llmbench.sources.messages import DELAY_UNITS_PER_S, TIME_KEYS, TIMING_KEYS, message_text, uses_tools
from llmbench.sources.nested import as_text, parse_cell


@dataclass
class Call:
    """One call of the model: the messages that it adds to the history, and the recorded answer."""

    prompt: str | list[Message]
    answer: str | list[Message] | None = None
    delay_s: float | None = None
    """The recorded pause before the call, while tools ran or the user thought."""
    has_tools: bool = False
    """Whether its transcript has tool calls."""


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
    return [Call(messages[:end], messages[end:] or None, has_tools=uses_tools(messages))] if end else []


def chat_calls(messages: list[Message]) -> list[Call]:
    """A call for each user's message. An answer that comes before any question is dropped."""
    calls: list[Call] = []
    instructions: list[Message] = []
    for message in messages:
        if message["role"] in ("system", "developer"):
            instructions.append(message)
        elif message["role"] == "user":
            calls.append(Call([*instructions, message], delay_s=_delay_s({}, [message])))
            instructions = []
        elif calls:
            calls[-1].answer = answer_text(calls[-1].answer) + message_text(message)
    return calls


def agent_calls(messages: list[Message]) -> list[Call]:
    """A call before each of the assistant's answers. What follows the last answer was never sent."""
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
        answer = messages[asked:end] or None
        calls.append(Call(prompt, answer, _delay_s(last_answer, prompt), has_tools=True))
        last_answer, start = messages[end - 1], end
    return [call for call in calls if call.prompt and call.answer] or calls[:1]


def _delay_s(answer: Message, prompt: list[Message]) -> float | None:
    """Tools that one answer calls run side by side, so the next call waits for the slowest."""
    if all(map(TIMING_KEYS.isdisjoint, prompt)):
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
