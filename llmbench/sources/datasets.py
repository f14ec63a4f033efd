"""Data sets: rows of prompts, chats, agents' transcripts or request bodies."""

from collections import Counter
from functools import cached_property

from msgspec.structs import replace

from llmbench.config.sampling import merge_fields
from llmbench.config.workload import MAX_OUTPUT_TOKENS, MAX_SPAN_S, DatasetConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Message, Recorded, Turn
from llmbench.endpoints import ENDPOINTS
from llmbench.sources.columns import PROMPT_ROLES, NamedRow, Roles, label
from llmbench.sources.dataset_fields import (
    BODY_FIELDS,
    SAMPLING_FIELDS,
    add_choices,
    batch_inputs,
    body_turn,
    earlier_steps,
    final_answer,
    has_failed,
    prompt_text,
    recorded_answer,
    row_endpoint,
    row_sampling,
)
from llmbench.sources.files import FieldError, plain_name
from llmbench.sources.images import ImageReader
from llmbench.sources.ledger import FAILED, UnusableRowError
from llmbench.sources.messages import (
    API_KEYS,
    TIMING_KEYS,
    brings_tool_result,
    holds_messages,
    message_text,
    read_messages,
    uses_tools,
)
from llmbench.sources.nested import Row, as_text, parse_cell, split_path
from llmbench.sources.requests import (
    Reading,
    Request,
    as_count,
)
from llmbench.sources.transcripts import Call, agent_calls, answer_text, chat_calls, one_call

ROLES = (
    "prompt messages body endpoint system answer reference choices images query documents session step after "
    "time think_s delay_ms input_len output_len max_tokens status ttft_ms e2el_ms category adapter"
)
NUMBER_ROLES = dict.fromkeys(("input_len", "output_len", "max_tokens"), True)
NUMBER_ROLES |= dict.fromkeys(("think_s", "delay_ms", "ttft_ms", "e2el_ms"), False)
"""The roles that hold numbers, and whether each must be a whole number."""
CHAT_FIELDS = ("conversations", "conversation", "turns")
RUN_FIELDS = ("traj", "trajectory", "history")
PLACEHOLDER = "FULL BENCHMARK DATA SHOULD BE FETCHED"  # in SPEED-Bench, until its script fills the row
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
            # Other data sets use these names for other things, so they count only where there is no other prompt.
            roles["messages"] = [name for name in ("history", "trajectory") if name in present]
            if not roles["messages"]:
                raise UserError(
                    f"No prompts: {reading.file.describe()}. Name their column with +workload.columns.prompt=NAME, "
                    "or use workload=trace for a file of lengths"
                )
        self._known = self._used_fields(roles, present)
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

    def _used_fields(self, roles: Roles, present: set[str]) -> set[str]:
        used = {"", "sampling", "id", "customid", "method", *SAMPLING_FIELDS, *BODY_FIELDS}
        used.update(
            *roles.values(), (plain_name(split_path(each)[0]) for each in self.workload.columns.values())
        )
        if "instruction" in present:
            used.add("context")
        if {"question", "answer"} <= present and present & {"choices", "d"}:
            used |= {"a", "b", "c", "d", "subject"}
        is_ranking = "query" in self.columns or self.workload.endpoint == "rerank"
        return used if is_ranking else used - {*roles["documents"]}

    def __call__(self, raw: Row) -> Request:
        """Raises FieldError for a mistake, and UnusableRowError for a row that has nothing to send."""
        row = self._named(self.reading.file.plain(raw))
        body = parse_cell(row.get("body"))
        body = body if isinstance(body, dict) and not {"prompt", "messages"} & {*row.names} else None
        endpoint = row_endpoint(row, body, self.workload)
        generates = ENDPOINTS[endpoint or "chat"].generates
        if "time" in row.names and has_failed(row, generates):
            raise UnusableRowError(FAILED)

        model, reference = None, None if row.get("reference") is None else as_text(row.get("reference"))
        if body is not None:
            shape, model = body_turn(row, body, endpoint or "chat")
            calls = [Call(shape.prompt if isinstance(shape.prompt, str | list) else "")]
            self.reading.ledger.remarks[BODIES_NOTE] = None
        elif inputs := batch_inputs(row, endpoint or self.workload.endpoint):
            query = (row.label("query") or row.label("prompt")) if "documents" in row.names else None
            shape, calls = Turn("", 0, endpoint=endpoint or "", inputs=inputs), [Call(query or "")]
        else:
            reference = add_choices(row) or reference or final_answer(row)
            shape, calls = Turn("", 0, endpoint=endpoint or ""), self._calls(row)
        if not calls:
            raise UnusableRowError("have no user's message")

        forced = row.number("output_len", 1, MAX_OUTPUT_TOKENS, whole=True) if generates else None
        cap = row.number("max_tokens", 1, MAX_OUTPUT_TOKENS, whole=True)
        shape = replace(
            shape,
            max_tokens=(forced or cap or shape.max_tokens or self.reading.default_tokens) if generates else 0,
            exact_output=bool(forced),
            sampling=merge_fields(shape.sampling or {}, row_sampling(row)) or None,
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
            request.step, request.after = (
                row.label("step") or str(self.reading.ledger.rows - 1),
                earlier_steps(row),
            )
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
        is_prompt = "messages" not in row.names and holds_messages(row.get("prompt"))
        if is_prompt:
            row.names["messages"] = row.names["prompt"]
        elif "messages" not in row.names:
            prompt = prompt_text(row)
            messages = self._with_context(row, plain := [{"role": "user", "content": prompt}])
            return [Call(prompt if messages == plain else messages, recorded_answer(row))]
        messages = self._with_context(row, read_messages(row.names["messages"], row.get("messages")))
        is_transcript = not (is_prompt or self._has_steps) and self._is_transcript(row, messages)
        if not (is_transcript if self.workload.split_turns is None else self.workload.split_turns):
            calls = one_call(messages)
            for call in calls:
                call.answer = call.answer or recorded_answer(row)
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
