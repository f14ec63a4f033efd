"""One row of a data set as the turns of a conversation."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from llmbench.config.sampling import merge_fields
from llmbench.config.workload import MAX_OUTPUT_TOKENS, MAX_SPAN_S, DatasetConfig
from llmbench.core.plan import Conversation, Message, Recorded, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.workloads.files import FieldError, Row, plain_name
from llmbench.workloads.left_out import UnusableRowError
from llmbench.workloads.nested import parse_cell
from llmbench.workloads.row_images import ImageReader
from llmbench.workloads.row_sampling import (
    DEFAULT_OUTPUT_TOKENS,
    ROW_KEYS,
    checked_sampling,
    endpoint_named,
    sampling_of_body,
    sampling_of_cell,
    text_turn,
)
from llmbench.workloads.tokenizer import message_text
from llmbench.workloads.transcripts import (
    Call,
    agent_calls,
    answer_text,
    chat_calls,
    is_tool_result,
    one_call,
    read_messages,
    sendable,
    uses_tools,
)

SAMPLING_FIELDS = {plain_name(key): key for key in ROW_KEYS}
BODY_FIELDS = {
    plain_name(name): name for name in ("response_format", "reasoning_effort", "parallel_tool_calls")
}
FAILED_STATUSES = ("error", "failed", "failure", "timeout")
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # in SPEED-Bench, until its script fills the row
ONE_ANSWER = "must be 1: each request is measured as one answer"


@dataclass
class DatasetRow:
    cells: Row
    names: dict[str, str]
    """The plain name of the row's field for each role that it has."""
    is_step: bool = False
    """The file has an `after` column, so each row is one request of a task."""

    def get(self, role: str) -> Any:
        return self.cells.get(self.names.get(role, ""))

    def label(self, role: str) -> str | None:
        return None if self.get(role) is None else str(self.get(role)).strip() or None

    def number(self, role: str, low: int, high: int, *, whole: bool = False) -> Any:
        number = self.get(role)
        if number is not None and (
            type(number) not in (int, float) or not low <= number <= high or (whole and number % 1)
        ):
            problem = f"{str(number)[:60]!r} is not a {'whole ' * whole}number in [{low}, {high:,}]"
            raise FieldError(self.names[role], problem)
        return number if number is None else int(number) if whole else float(number)


def read_row(row_id: str, row: DatasetRow, workload: DatasetConfig, images: ImageReader) -> Conversation:
    """Raises FieldError for a mistake, and UnusableRowError for a row that has nothing to send."""
    body = parse_cell(row.get("body"))
    body = body if isinstance(body, dict) and not {"prompt", "messages"} & {*row.names} else None
    endpoint = _endpoint(row, body, workload)
    generates = ENDPOINTS[endpoint or "chat"].generates
    if "time" in row.names and _has_failed(row, generates):
        raise UnusableRowError("failed")

    forced = row.number("output_len", 1, MAX_OUTPUT_TOKENS, whole=True) if generates else None
    cap = row.number("max_tokens", 1, MAX_OUTPUT_TOKENS, whole=True)
    model = None
    if body is not None:
        shape, model = _body_turn(row, body, endpoint or "chat")
        calls = [Call(shape.prompt if isinstance(shape.prompt, str | list) else "")]
    else:
        shape = Turn("", 0, endpoint=endpoint or "", inputs=_inputs(row, endpoint or workload.endpoint))
        query = (row.label("query") or row.label("prompt")) if "documents" in row.names else None
        calls = _calls(row, workload, images) if shape.inputs is None else [Call(query or "")]
    if not calls:
        raise UnusableRowError("have no user's message")

    default = workload.output_len if isinstance(workload.output_len, int) else DEFAULT_OUTPUT_TOKENS
    shape = replace(
        shape,
        max_tokens=(forced or cap or shape.max_tokens or default) if generates else 0,
        exact_output=bool(forced),
        sampling=merge_fields(shape.sampling or {}, _sampling(row)) or None,
        whole=row.is_step and (body is not None or "messages" in row.names),
    )
    turns = _turns(shape, calls, row, workload)
    return Conversation(row_id, turns, row.label("category"), row.label("adapter"), model=model)


def _turns(shape: Turn, calls: list[Call], row: DatasetRow, workload: DatasetConfig) -> tuple[Turn, ...]:
    think_s = row.number("think_s", 0, MAX_SPAN_S) or 0.0
    ttft_ms, e2el_ms = (row.number(role, 0, MAX_SPAN_S * 1000) for role in ("ttft_ms", "e2el_ms"))
    # A tool's result answers one recorded call, so a live answer can't stand in for the recorded one.
    is_agent = any(call.has_tools for call in calls)
    has_latency = len(calls) == 1 and (ttft_ms, e2el_ms) != (None, None)
    latencies = Recorded(ttft_ms=ttft_ms, e2el_ms=e2el_ms) if has_latency else None
    turns = []
    for call in calls:
        last = call.prompt[-1] if isinstance(call.prompt, list) else {"content": call.prompt}
        if message_text(last).startswith(PLACEHOLDER):
            name = row.names.get("messages", "prompt")
            raise FieldError(name, "is a placeholder for SPEED-Bench's data. Run its script to fill the rows")
        pause_s = think_s if call.delay_s is None else call.delay_s
        if workload.tool_delay_s is not None and is_tool_result(last):
            pause_s = workload.tool_delay_s
        text = answer_text(call.answer) if workload.output_len == "answers" and not shape.exact_output else ""
        turns.append(
            replace(
                shape,
                prompt=call.prompt,
                think_s=pause_s,
                answer=call.answer if is_agent or workload.answers == "recorded" else None,
                recorded=replace(latencies or Recorded(), text=text) if text else latencies,
            )
        )
    return tuple(turns)


def _endpoint(row: DatasetRow, body: dict[str, Any] | None, workload: DatasetConfig) -> str | None:
    """The row's endpoint.

    A `url` may also be the source of the row's text, so it counts only if it is an API's path.
    """
    named = row.label("endpoint")
    if named and body is None and row.names["endpoint"] != "endpoint" and "/v1/" not in named:
        named = None
    if named and (endpoint := endpoint_named(named)):
        return endpoint
    if named and (body is not None or named.startswith("/v1/")):
        raise UnusableRowError(f"go to {named.partition('?')[0][:60]}, which llmbench doesn't send to")
    if body is None:
        is_ranking = {"query", "documents"} <= row.names.keys() and not {"prompt", "messages"} & {*row.names}
        return "rerank" if is_ranking and workload.endpoint in (None, "rerank") else None
    for name, endpoint in (("messages", "chat"), ("prompt", "completions"), ("documents", "rerank")):
        if name in body:
            return endpoint
    if workload.endpoint not in ("responses", "embeddings"):
        problem = (
            "doesn't show its API. Give the row a `url`, or set workload.endpoint to responses or embeddings"
        )
        raise FieldError(row.names["body"], problem)
    return workload.endpoint


def _has_failed(row: DatasetRow, generates: bool) -> bool:
    status = (row.label("status") or "").lower()
    is_refused = len(status) == 3 and status.isdecimal() and status >= "400"
    return is_refused or status in FAILED_STATUSES or (generates and row.get("output_len") == 0)


def _body_turn(row: DatasetRow, body: dict[str, Any], endpoint: str) -> tuple[Turn, str | None]:
    """The turn and the model of a request body. Fields that llmbench doesn't know are sent unchanged."""
    try:
        asked = ENDPOINTS[endpoint].read_request(body)
        if isinstance(asked.prompt, list) and endpoint == "chat":
            asked.prompt = sendable(read_messages(row.names["body"], asked.prompt))
    except ValueError as error:
        raise FieldError(row.names["body"], str(error)) from None
    if str(body.get("n") or 1) != "1":
        raise FieldError("n", ONE_ANSWER)
    sampling, problems = sampling_of_body(asked.rest)
    for name, problem in problems.items():
        raise FieldError(name, problem)
    if (turn := text_turn(endpoint, asked, sampling)) is None:
        raise UnusableRowError("don't hold their whole prompt as text")
    is_batch_file = "customid" in row.cells
    stream = False if body.get("stream") is False and not is_batch_file else None
    return replace(turn, stream=stream), None if is_batch_file else asked.model


def _inputs(row: DatasetRow, endpoint: str | None) -> tuple[str, ...] | None:
    """The documents to rank, or several texts to embed."""
    role = {"rerank": "documents", "embeddings": "prompt"}.get(endpoint or "")
    texts = parse_cell(row.get(role or ""))
    if isinstance(texts, list) and texts and all(isinstance(each, str) for each in texts):
        return tuple(texts)
    if role == "documents" and {"documents", "endpoint"} & {*row.names}:
        raise FieldError(row.names.get(role, role), "must be a list of texts to rank")
    return None


def _calls(row: DatasetRow, workload: DatasetConfig, images: ImageReader) -> list[Call]:
    given = row.get("prompt")
    if "messages" not in row.names and isinstance(given, list) and given and isinstance(given[0], dict):
        row.names["messages"] = row.names["prompt"]
        is_one_request = True
    elif "messages" not in row.names:
        return _prompt_call(row, images)
    else:
        is_one_request = row.is_step
    name = row.names["messages"]
    messages = _with_context(row, read_messages(name, row.get("messages")), images)
    split = workload.split_turns
    if split is None:
        split = not is_one_request and _is_transcript(row, messages)
    if split:
        return agent_calls(messages) if uses_tools(messages) else chat_calls(messages)
    calls = one_call(messages)
    for call in calls:
        call.answer = call.answer or _answer(row)
    return calls


def _is_transcript(row: DatasetRow, messages: list[Message]) -> bool:
    """Whether the messages are a whole conversation, to be sent turn by turn, and not one request's history."""
    roles = [message["role"] for message in messages]
    if row.names["messages"] in ("conversations", "conversation", "turns"):
        return True
    if "time" in row.names:  # a logged request may hold any roles, but has its answer in another field
        return roles[-1:] == ["assistant"] and not {"answer", "ttft_ms", "e2el_ms"} & {*row.names}
    return "assistant" not in roles or roles[-1] == "assistant"


def _prompt_call(row: DatasetRow, images: ImageReader) -> list[Call]:
    name = row.names.get("prompt") or row.names.get("query", "prompt")
    prompt = row.cells.get(name)
    if not isinstance(prompt, str) or not prompt.strip():
        raise FieldError(name, "must be a text" if prompt else "has no value")
    if name == "instruction":  # Alpaca's and Dolly's two parts
        prompt = "\n\n".join(
            [prompt, *(str(row.cells[part]) for part in ("input", "context") if part in row.cells)]
        )
    plain = [{"role": "user", "content": prompt}]
    messages = _with_context(row, plain, images)
    return [Call(prompt if messages == plain else messages, _answer(row))]


def _with_context(row: DatasetRow, messages: list[Message], images: ImageReader) -> list[Message]:
    """Adds the row's system prompt and images."""
    system = row.get("system")
    if isinstance(system, str) and system.strip() and not any(each["role"] == "system" for each in messages):
        messages = [{"role": "system", "content": system}, *messages]
    return images.attach(
        messages, row.names.get("images") or row.names.get("messages", ""), row.get("images")
    )


def _answer(row: DatasetRow) -> str | None:
    answer = row.get("answer")
    return answer if isinstance(answer, str) else None


def _sampling(row: DatasetRow) -> dict[str, Any]:
    if str(row.cells.get("n", 1)) != "1":
        raise FieldError("n", ONE_ANSWER)
    nested = parse_cell(row.cells.get("sampling", {}))
    if not isinstance(nested, dict):
        raise FieldError("sampling", "must be an object")
    values: dict[str, Any] = {}
    given = [
        (name, SAMPLING_FIELDS[name], cell) for name, cell in row.cells.items() if name in SAMPLING_FIELDS
    ]
    given += [("sampling", key, value) for key, value in nested.items() if value is not None]
    for name, key, cell in given:
        try:
            values |= checked_sampling({key: sampling_of_cell(key, cell)})
        except ValueError as error:
            raise FieldError(name, str(error)) from None
    extras = {BODY_FIELDS[name]: parse_cell(cell) for name, cell in row.cells.items() if name in BODY_FIELDS}
    return merge_fields(values, {"extra_body": extras}) if extras else values
