"""Data sets: rows of prompts, chats, agents' transcripts or request bodies."""

from collections import Counter
from functools import cached_property
from string import ascii_uppercase
from typing import Any

from msgspec.structs import replace

from llmbench.config.sampling import merge_fields
from llmbench.config.workload import MAX_OUTPUT_TOKENS, MAX_SPAN_S, DatasetConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Message, Recorded, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.columns import PROMPT_ROLES, NamedRow, label
from llmbench.sources.files import MMLU_FIELDS, FieldError, plain_name
from llmbench.sources.images import ImageReader
from llmbench.sources.ledger import FAILED, UnusableRowError
from llmbench.sources.messages import (
    API_KEYS,
    TIMING_KEYS,
    brings_tool_result,
    message_text,
    read_messages,
    uses_tools,
)
from llmbench.sources.nested import Row, as_text, parse_cell, split_path
from llmbench.sources.requests import (
    ROW_KEYS,
    Reading,
    Request,
    as_count,
    checked_sampling,
    endpoint_named,
    sampling_of_body,
    sampling_of_cell,
    text_turn,
)
from llmbench.sources.transcripts import Call, agent_calls, answer_text, chat_calls, one_call

ROLES = (
    "prompt messages body endpoint system answer reference choices images query documents session step after "
    "time think_s delay_ms input_len output_len max_tokens status ttft_ms e2el_ms category adapter"
)
NUMBER_ROLES = dict.fromkeys(("input_len", "output_len", "max_tokens"), True)
NUMBER_ROLES |= dict.fromkeys(("think_s", "delay_ms", "ttft_ms", "e2el_ms"), False)
"""The roles that hold numbers, and whether each must be a whole number."""
SAMPLING_FIELDS = {plain_name(key): key for key in ROW_KEYS}
BODY_FIELDS = {
    plain_name(name): name
    for name in ("response_format", "reasoning_effort", "parallel_tool_calls", "chat_template_kwargs")
}
CHAT_FIELDS = ("conversations", "conversation", "turns")
RUN_FIELDS = ("traj", "trajectory", "history")
FAILED_STATUSES = ("error", "failed", "failure", "timeout")
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # in SPEED-Bench, until its script fills the row
ONE_ANSWER = "must be 1: each request is measured as one answer"
CHOICE_INSTRUCTION = "Answer with the letter of the correct choice."
RUNS_NOTE = (
    "Rows that hold an agent's run are replayed as the calls that it made, one before each of the assistant's "
    "messages. To send each row as one request, set workload.split_turns=false."
)
BODIES_NOTE = (
    "Request bodies keep their own sampling, and the run adds only the keys that you set. To make a body with no "
    "temperature greedy, set sampling.temperature=0."
)


class DatasetReader:
    def __init__(self, reading: Reading) -> None:
        assert isinstance(reading.workload, DatasetConfig)
        self.reading, self.workload, self.columns = reading, reading.workload, reading.columns
        roles, present = dict(reading.roles), {*map(plain_name, reading.file.fields)}
        if not {*PROMPT_ROLES, "query"} & {*self.columns}:
            if "history" not in present or "messages" not in roles:  # SWE-agent's name for its messages
                raise UserError(
                    f"No prompts: {reading.file.describe()}. Name their column with +workload.columns.prompt=NAME, "
                    "or use workload=trace for a file of lengths"
                )
            roles["messages"] = ["history"]
        self._known = {name for names in roles.values() for name in names} | {
            "",
            "sampling",
            "id",
            "customid",
            "method",
        }
        self._known |= {
            plain_name(step) for each in self.workload.columns.values() for step in split_path(each)[:1]
        }
        self._known |= {*SAMPLING_FIELDS, *BODY_FIELDS, *(["context"] if "instruction" in present else [])}
        self._known |= (
            {"a", "b", "c", "d", "subject"}
            if {"question", "answer"} <= present and present & {"choices", "d"}
            else set()
        )
        self._known -= (
            set() if "query" in self.columns or self.workload.endpoint == "rerank" else {*roles["documents"]}
        )
        # The preferred name comes last, and a role that the user named takes its column from any other.
        ordered = sorted(roles, key=lambda role: role in self.workload.columns)
        self._names = [(name, role) for role in ordered for name in reversed(roles[role])]
        self._own = {self.columns[role]: role for role in self.workload.columns}
        self._has_steps = "after" in self.columns and "session" in self.columns
        self._images = ImageReader(reading.file.path.parent)
        self._last_messages: dict[str, list[Message]] = {}
        self._present: dict[tuple[str, ...], dict[str, str]] = {}
        if "system" in self.columns:
            reading.ledger.remarks[f"The field {self.columns['system']} is sent as the system prompt."] = None

    def __call__(self, raw: Row) -> Request:
        """Raises FieldError for a mistake, and UnusableRowError for a row that has nothing to send."""
        row = self._named(self.reading.file.plain(raw))
        body = parse_cell(row.get("body"))
        body = body if isinstance(body, dict) and not {"prompt", "messages"} & {*row.names} else None
        endpoint = _endpoint(row, body, self.workload)
        generates = ENDPOINTS[endpoint or "chat"].generates
        if "time" in row.names and _has_failed(row, generates):
            raise UnusableRowError(FAILED)

        model, reference = None, None if row.get("reference") is None else as_text(row.get("reference"))
        if body is not None:
            shape, model = _body_turn(row, body, endpoint or "chat")
            calls = [Call(shape.prompt if isinstance(shape.prompt, str | list) else "")]
            self.reading.ledger.remarks[BODIES_NOTE] = None
        elif inputs := _inputs(row, endpoint or self.workload.endpoint):
            query = (row.label("query") or row.label("prompt")) if "documents" in row.names else None
            shape, calls = Turn("", 0, endpoint=endpoint or "", inputs=inputs), [Call(query or "")]
        else:
            reference = _add_choices(row) or reference or _final_answer(row)
            shape, calls = Turn("", 0, endpoint=endpoint or ""), self._calls(row)
        if not calls:
            raise UnusableRowError("have no user's message")

        forced = row.number("output_len", 1, MAX_OUTPUT_TOKENS, whole=True) if generates else None
        cap = row.number("max_tokens", 1, MAX_OUTPUT_TOKENS, whole=True)
        shape = replace(
            shape,
            max_tokens=(forced or cap or shape.max_tokens or self.reading.default_tokens) if generates else 0,
            exact_output=bool(forced),
            sampling=merge_fields(shape.sampling or {}, _sampling(row)) or None,
        )
        turns = self._turns(shape, calls, row)
        # A prompt is the next turn of its session. Any other row brings its own history.
        has_history = body is not None or "messages" in row.names or not generates
        turns[0] = replace(turns[0], whole=has_history and (self._has_steps or self._is_in_session(row)))
        turns[-1] = replace(turns[-1], reference=reference)
        time = (
            f"{row.cells.get('date')} {row.get('time')}"
            if "date" in self.columns
            else row.cells.get(self.columns.get("time", ""))
        )
        request = Request(
            tuple(turns), time, model=model, category=row.label("category"), adapter=row.label("adapter")
        )
        request.session = row.label("session") if generates or self._has_steps else None
        request.after_tool = (
            turns[0].whole
            and not self._has_steps
            and "e2el_ms" in row.names
            and brings_tool_result(turns[0].prompt)
        )
        if self._has_steps:
            request.step, request.after = row.label("step") or str(self.reading.ledger.rows - 1), _after(row)
        return request

    def _named(self, cells: Row) -> NamedRow:
        """Rows may differ in their fields, but few do, so each set of fields is looked up once."""
        if (fields := tuple(cells)) not in self._present:
            self.reading.ledger.unused_fields |= cells.keys() - self._known
            found = ((name, role) for name, role in self._names if name in cells)
            self._present[fields] = {
                role: name for name, role in found if role in self.workload.columns or name not in self._own
            }
        return NamedRow(cells, dict(self._present[fields]))

    @cached_property
    def _session_sizes(self) -> Counter[str | None]:
        return Counter(label(row.get(self.columns.get("session", ""))) for row in self.reading.file.rows())

    def _is_in_session(self, row: NamedRow) -> bool:
        return "session" in row.names and self._session_sizes[row.label("session")] > 1

    def _calls(self, row: NamedRow) -> list[Call]:
        given = row.get("prompt")
        if "messages" not in row.names and isinstance(given, str) and given.startswith(('[{"', "[{'")):
            given = parsed if isinstance(parsed := parse_cell(given), list) and "role" in parsed[0] else given
        is_prompt = (
            "messages" not in row.names
            and isinstance(given, list)
            and bool(given)
            and isinstance(given[0], dict)
        )
        if is_prompt:
            row.names["messages"] = row.names["prompt"]
        elif "messages" not in row.names:
            prompt = _prompt(row)
            messages = self._with_context(row, plain := [{"role": "user", "content": prompt}])
            return [Call(prompt if messages == plain else messages, _answer(row))]
        messages = self._with_context(row, read_messages(row.names["messages"], row.get("messages")))
        is_transcript = not (is_prompt or self._has_steps) and self._is_transcript(row, messages)
        if not (is_transcript if self.workload.split_turns is None else self.workload.split_turns):
            calls = one_call(messages)
            for call in calls:
                call.answer = call.answer or _answer(row)
        elif uses_tools(messages) or row.names["messages"] in RUN_FIELDS:
            calls = agent_calls(messages)
            self.reading.ledger.remarks[RUNS_NOTE] = None
        else:
            calls = chat_calls(messages)
        is_logged = "time" in row.names and not is_transcript
        for call in calls:
            call.prompt = self._sendable(call.prompt, is_logged)
            call.answer = call.answer and self._sendable(call.answer, is_logged)
        return calls

    def _is_transcript(self, row: NamedRow, messages: list[Message]) -> bool:
        """Whether the messages are a whole conversation, to be sent call by call, and not one request's history."""
        roles = [message["role"] for message in messages]
        is_answered = roles[-1:] == ["assistant"]
        if self._is_in_session(row) and row.names["messages"] != "turns":
            session = str(row.label("session"))
            earlier, self._last_messages[session] = self._last_messages.get(session), messages
            if earlier and messages[: len(earlier)] == earlier:  # the row above has made the earlier calls
                return False
            if not is_answered and row.names["messages"] not in (*CHAT_FIELDS, *RUN_FIELDS):
                return False
        if row.names["messages"] in (*CHAT_FIELDS, *RUN_FIELDS):
            return True
        if "time" in row.names:  # a logged request may hold any roles, but has its answer in another field
            return is_answered and not {"answer", "ttft_ms", "e2el_ms"} & {*row.names}
        # An agent's run may end with a tool's result. A request would say something of the answer that it wants.
        wants_answer = {"answer", "reference", "output_len", "max_tokens"} & {*row.names}
        is_run = roles.count("assistant") > 1 and brings_tool_result(messages) and not wants_answer
        return is_answered or is_run or "assistant" not in roles

    def _sendable(self, messages: str | list[Message], is_logged: bool) -> str | list[Message]:
        """A logged request's messages lose only their notes on time. A data set's lose every annotation."""
        if isinstance(messages, str) or all(map(API_KEYS.issuperset, messages)):
            return messages
        others = {key for each in messages for key in each} - API_KEYS
        dropped = others & TIMING_KEYS if is_logged else others
        self.reading.ledger.annotations |= dropped - TIMING_KEYS
        return [{key: value for key, value in each.items() if key not in dropped} for each in messages]

    def _with_context(self, row: NamedRow, messages: list[Message]) -> list[Message]:
        """Adds the row's system prompt and images."""
        system = row.get("system")
        if (
            isinstance(system, str)
            and system.strip()
            and not any(each["role"] == "system" for each in messages)
        ):
            messages = [{"role": "system", "content": system}, *messages]
        field = row.names.get("images") or row.names.get("messages", "")
        return self._images.attach(messages, field, row.get("images"))

    def _turns(self, shape: Turn, calls: list[Call], row: NamedRow) -> list[Turn]:
        ttft_ms, e2el_ms = (row.number(role, 0, MAX_SPAN_S * 1000) for role in ("ttft_ms", "e2el_ms"))
        logged = Recorded(None, ttft_ms, e2el_ms) if len(calls) == 1 else Recorded()
        if logged != Recorded() or ("time" in row.names and len(calls) == 1):  # the row is a logged request
            logged = replace(logged, prompt_tokens=as_count(row.get("input_len")))
        # A tool's result answers one recorded call, so a live answer can't stand in for the recorded one.
        keeps_answers = self.workload.answers == "recorded" or any(call.has_tools for call in calls)
        counts_answers = self.workload.output_len == "answers" and not shape.exact_output
        turns = []
        for call in calls:
            text = message_text(call.prompt[-1]) if isinstance(call.prompt, list) else call.prompt
            if text.startswith(PLACEHOLDER):
                name = row.names.get("messages", "prompt")
                raise FieldError(
                    name, "is a placeholder for SPEED-Bench's data. Run its script to fill the rows"
                )
            recorded = replace(logged, text=answer_text(call.answer) or None) if counts_answers else logged
            turn = replace(
                shape, prompt=call.prompt, think_s=row.pause_s() if call.delay_s is None else call.delay_s
            )
            turns.append(
                replace(
                    turn,
                    answer=call.answer if keeps_answers else None,
                    recorded=None if recorded == Recorded() else recorded,
                )
            )
        return turns


def _endpoint(row: NamedRow, body: Row | None, workload: DatasetConfig) -> str | None:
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


def _has_failed(row: NamedRow, generates: bool) -> bool:
    status = (row.label("status") or "").lower()
    is_refused = len(status) == 3 and status.isdecimal() and status >= "400"
    return is_refused or status in FAILED_STATUSES or (generates and row.get("output_len") == 0)


def _body_turn(row: NamedRow, body: Row, endpoint: str) -> tuple[Turn, str | None]:
    """The turn and the model of a request body. Fields that llmbench doesn't know are sent unchanged."""
    try:
        asked = ENDPOINTS[endpoint].read_request(body)
        if isinstance(asked.prompt, list) and endpoint == "chat":
            asked.prompt = read_messages(row.names["body"], asked.prompt)
    except ValueError as error:
        raise FieldError(row.names["body"], str(error)) from None
    sampling, problems = sampling_of_body(asked.rest)
    for name, problem in (problems if str(body.get("n") or 1) == "1" else {"n": ONE_ANSWER}).items():
        raise FieldError(name, problem)
    if (turn := text_turn(endpoint, asked, sampling)) is None:
        raise UnusableRowError("don't hold their whole prompt as text")
    is_batch_file = "customid" in row.cells
    stream = False if body.get("stream") is False and not is_batch_file else None
    return replace(turn, stream=stream, verbatim=True), None if is_batch_file else asked.model


def _inputs(row: NamedRow, endpoint: str | None) -> tuple[str, ...] | None:
    """The documents to rank, or several texts to embed."""
    role = {"rerank": "documents", "embeddings": "prompt"}.get(endpoint or "")
    texts = parse_cell(row.get(role or ""))
    if isinstance(texts, list) and texts and all(isinstance(each, str) for each in texts):
        return tuple(texts)
    if role == "documents" and {"documents", "endpoint"} & {*row.names}:
        raise FieldError(row.names.get(role, role), "must be a list of texts to rank")
    return None


def _prompt(row: NamedRow) -> str:
    name = row.names.get("prompt") or row.names.get("query", "prompt")
    prompt = row.cells.get(name)
    if not isinstance(prompt, str) or not prompt.strip():
        raise FieldError(name, "must be a text" if prompt else "has no value")
    parts = [str(row.cells[part]) for part in ("input", "context") if part in row.cells]
    return (
        "\n\n".join([prompt, *parts]) if name == "instruction" else prompt
    )  # Alpaca's and Dolly's two parts


def _add_choices(row: NamedRow) -> str | None:
    """Puts the choices of a multiple-choice question, as MMLU has them, into its prompt. Returns the right letter."""
    lettered = [row.cells.get(letter.lower()) for letter in MMLU_FIELDS[1:-1]]
    choices = lettered if any(lettered) and lettered.count(None) < 2 else parse_cell(row.get("choices"))
    if row.names.get("prompt") != "question" or not isinstance(choices, list) or not 1 < len(choices) <= 26:
        return None
    if any(isinstance(each, dict | list) for each in choices):  # a logged reply's choices
        return None
    lines = (
        f"{letter}. {'' if each is None else each}"
        for letter, each in zip(ascii_uppercase, choices, strict=False)
    )
    row.cells["question"] = "\n".join([_prompt(row), *lines, CHOICE_INSTRUCTION])
    row.names.setdefault("category", "subject")
    right = row.label("reference") or row.label("answer")
    row.names.pop("answer", None)
    return ascii_uppercase[int(right)] if right and right in map(str, range(len(choices))) else right


def _final_answer(row: NamedRow) -> str | None:
    """GSM8K's worked answers end in a line such as `#### 72`."""
    last_line = (_answer(row) or "").rstrip().rpartition("\n")[2]
    return last_line if last_line.startswith("#### ") and last_line[-1].isdigit() else None


def _answer(row: NamedRow) -> str | None:
    return answer if isinstance(answer := row.get("answer"), str) else None


def _after(row: NamedRow) -> list[str] | None:
    if (given := row.get("after")) is None:
        return None
    names = (
        parsed if isinstance(parsed := parse_cell(given), list) else str(given).replace(";", ",").split(",")
    )
    return [str(each).strip() for each in names]


def _sampling(row: NamedRow) -> dict[str, Any]:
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
