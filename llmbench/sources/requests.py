"""What every format yields, and how a logged request's prompt, parameters and usage become a turn."""

import json
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.sampling import RESERVED_FIELDS, SamplingConfig
from llmbench.config.workload import MAX_INPUT_TOKENS, MAX_OUTPUT_TOKENS, DatasetConfig, TraceConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Recorded, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS, Asked, Batch, endpoint_at
from llmbench.endpoints import usage as live_usage
from llmbench.sources.files import FieldError, RowFile, plain_name
from llmbench.sources.ledger import Ledger, UnusableRowError
from llmbench.sources.messages import brings_tool_result, message_text, read_messages
from llmbench.sources.nested import Row, dig, parse_cell

DEFAULT_OUTPUT_TOKENS = 128
QUERY_STREAMS = 1 << 40  # keeps a query's tokens apart from those of its documents
RUN_ONLY_KEYS = ("logit_bias_file", "random_bias_count", "random_bias_value")
ROW_KEYS = tuple(name for name in SamplingConfig.__dataclass_fields__ if name not in RUN_ONLY_KEYS)
KEY_OF_FIELD = {
    "repeat_penalty": "repetition_penalty",
    "vllm_xargs": "extra_args",
    "custom_params": "extra_args",
}
KEYS_WITHOUT_TEXT = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
)
# `text` and `output_config` also hold options, such as `verbosity`, that leave the answer free.
FORMAT_PATHS = ("response_format", "text.format", "output_config.format", "grammar", "structured_outputs")
# A gateway also logs fields of its own, such as `user` and `metadata`, which a model's server must not get.
SENT_FIELDS = {
    *("response_format", "reasoning_effort", "parallel_tool_calls", "logprobs", "top_logprobs"),
    *("functions", "function_call", "reasoning", "text", "thinking", "output_config", "chat_template_kwargs"),
    *("dimensions", "encoding_format", "top_n", "priority"),
}
PROMPT_FIELDS = ("messages", "input", "prompt", "query")
CAP_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
NO_TEXT = "have no prompt text that can be read whole (workload=trace replays their lengths)"


@dataclass(slots=True)
class Request:
    """One request of a file. A row that holds a whole conversation is one `Request` with several turns."""

    turns: tuple[Turn, ...]
    start: Any = None
    """A format gives three times as the file spells them, and the pipeline moves them into the turn."""
    end: Any = None
    first_token: Any = None
    model: str | None = None
    category: str | None = None
    adapter: str | None = None
    session: Hashable = None
    """Requests of one session form a conversation."""
    identity: Hashable = None
    """A later request with the same identity is this one, exported again."""
    trace: Hashable = None
    is_servers_view: bool = False
    """A server's own span repeats its client's, if the file has that too under the same `trace`."""
    step: str | None = None
    after: list[str] | None = None
    """The steps that it waits for, if the file names them."""
    after_tool: bool = False
    """It brings a tool's result, so it is sent after a pause and not by the clock."""
    added_tokens: int | None = None
    """It is this many tokens more than the prompt and answer of the request that it waits for."""
    id: str = ""
    row: int = 0

    @property
    def start_s(self) -> float:
        return self.turns[0].at_s or 0.0

    @property
    def end_s(self) -> float:
        """Infinity if it is not known."""
        turn = self.turns[-1]
        e2el_ms = turn.recorded.e2el_ms if turn.recorded else None
        return math.inf if e2el_ms is None or turn.at_s is None else turn.at_s + e2el_ms / 1e3


@dataclass
class Reading:
    """The file that a format is reading, and the account of what it leaves out."""

    file: RowFile
    workload: TraceConfig | DatasetConfig
    roles: dict[str, list[str]]
    columns: dict[str, str]
    """The plain name of the column for each role that the file has."""
    ledger: Ledger = field(default_factory=Ledger)

    @property
    def default_tokens(self) -> int:
        return limit if isinstance(limit := self.workload.output_len, int) else DEFAULT_OUTPUT_TOKENS

    def unused_columns(self, *unused_roles: str) -> set[str]:
        used = {"", *(name for role, name in self.columns.items() if role not in unused_roles)}
        return {each for each in self.file.fields if plain_name(each) not in used}


def logged_request(
    reading: Reading, endpoint: str, prompt: Any, parameters: Row, usage: Row, *, stream: bool | None = None
) -> Request:
    """A log's request: with its text for a data set, and as lengths for a trace.

    `prompt` is messages, a text or texts, or None if the log has lost it. `usage` is spelt as in an API's reply.
    """
    require_one_answer(parameters)
    recorded, asked = read_usage(usage), _asked(endpoint, prompt, parameters)
    sampling, problems = sampling_of_body(parameters if asked is None else asked.rest)
    extras = sampling.pop("extra_body", {})
    reading.ledger.unsent_parameters.update(
        problems, extras.keys() - SENT_FIELDS - {*CAP_FIELDS, *PROMPT_FIELDS}
    )
    if sent := {name: value for name, value in extras.items() if name in SENT_FIELDS}:
        sampling["extra_body"] = sent
    turn = text_turn(endpoint, asked, sampling) if asked else None
    after_tool = turn is not None and brings_tool_result(turn.prompt)
    if isinstance(reading.workload, TraceConfig):
        texts = len(turn.inputs) if turn and isinstance(turn.inputs, tuple) else 1
        turn = lengths_turn(reading.ledger.rows - 1, endpoint, recorded, texts, without_text(sampling))
    elif turn is None:
        raise UnusableRowError(NO_TEXT)
    cap = next((count for name in CAP_FIELDS if (count := _count(parameters.get(name)))), 0)
    turn = replace(turn, max_tokens=min(cap, MAX_OUTPUT_TOKENS), stream=False if stream is False else None)
    return Request((with_outcome(turn, recorded, reading.default_tokens),), after_tool=after_tool)


def read_usage(usage: Row) -> Recorded:
    """Reads a log's counts as those of a live reply are read. A cell that is no count, such as NULL, is left out."""

    def counts_in(values: Row) -> Row:
        return {
            name: counts_in(each) if type(each) is dict else _count(each)
            for name, each in values.items()
            if each is not None
        }

    try:
        counts = live_usage.read_counts(msgspec.convert(counts_in(usage), live_usage.Usage))
    except msgspec.ValidationError:
        raise UnusableRowError("have a usage that can't be read") from None
    return Recorded("ok", None, None, counts.prompt, counts.output, counts.cached)


def _count(cell: Any) -> int | None:
    number = parse_cell(cell)
    return int(number) if type(number) in (int, float) and 0 <= number <= MAX_INPUT_TOKENS else None


def _asked(endpoint: str, prompt: Any, parameters: Row) -> Asked | None:
    """Puts the logged prompt back into its API's body. None if the log has no prompt that can be read."""
    if not prompt or not isinstance(prompt, str | list):
        return None
    body = {name: value for name, value in parameters.items() if name not in PROMPT_FIELDS}
    items = prompt if isinstance(prompt, list) else [prompt]
    try:
        if ENDPOINTS[endpoint].takes != "messages":  # gateways log plain texts as the messages of a user
            texts = [message_text(each) if isinstance(each, dict) else each for each in items]
            field = {"completions": "prompt", "rerank": "query"}.get(endpoint, "input")
            body[field] = texts[0] if endpoint == "rerank" else texts
        else:
            body |= {"input": prompt} if endpoint == "responses" else {"messages": read_messages("", items)}
        return ENDPOINTS[endpoint].read_request(body)
    except (ValueError, FieldError):
        return None


def lengths_turn(
    stream: int, endpoint: str, recorded: Recorded, texts: int = 1, sampling: Row | None = None
) -> Turn:
    """Random tokens, as many as were recorded."""
    generates = ENDPOINTS[endpoint].generates
    if not recorded.prompt_tokens or (generates and not recorded.output_tokens):
        raise UnusableRowError("have no input or no output tokens")
    if not generates:
        return batch_turn(stream, endpoint, recorded.prompt_tokens, texts)
    return Turn(Synthetic(recorded.prompt_tokens, stream), 0, sampling=sampling, endpoint=endpoint)


def endpoint_named(name: str) -> str | None:
    """The endpoint that is meant by llmbench's name for an API, a URL or a path."""
    return name.lower() if name.lower() in ENDPOINTS else endpoint_at(name)


def checked_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Converts the values to their keys' types. Raises ValueError for a value that the `sampling` group refuses."""
    return {name: _checked(name, msgspec.json.encode(value, enc_hook=str)) for name, value in values.items()}


@lru_cache(maxsize=256)
def _checked(name: str, encoded: bytes) -> Any:
    """The result is cached, because rows repeat their tools and schemas, which are slow to check."""
    value = json.loads(encoded)
    if name not in ROW_KEYS:
        raise ValueError(f"{name} is not a sampling key that a row can set. Put other fields in extra_body")
    if name in ("tools", "json_schema") and isinstance(value, str):  # a row must not name a file to be sent
        raise ValueError(f"{name} must be JSON, not {value[:60]!r}")
    try:
        config = msgspec.convert({name: value}, SamplingConfig, strict=False)
    except UserError as error:
        raise ValueError(str(error)) from None
    # JSON's keys are text, so a bias keeps its own and a saved plan reads back equal.
    return value if name == "logit_bias" else getattr(config, name)


def sampling_of_cell(key: str, cell: Any) -> Any:
    """The value of a sampling key that a table holds as text."""
    if key == "stop" and not str(cell).startswith(('["', "['")):
        return cell
    if isinstance(cell, str) and re.fullmatch(r"(?i)\s*(true|false|-?\d*,\d+)\s*", cell):
        cell = cell.lower().replace(",", ".")  # a spreadsheet's TRUE, or its 0,5
    return parse_cell(cell)


def sampling_of_body(rest: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a body's other fields as a row's sampling, and the problem with each field that had to be dropped."""
    values: dict[str, Any] = {}
    extras, problems = {}, {}
    for name, value in rest.items():
        key = KEY_OF_FIELD.get(name, name)
        if value in (None, [], {}) or key in RESERVED_FIELDS:
            continue
        try:
            if key in ROW_KEYS:
                values |= checked_sampling({key: value})
            else:
                extras[name] = value
        except ValueError as error:
            problems[name] = str(error)
    if extras:
        values["extra_body"] = values.get("extra_body", {}) | extras
    return values, problems


def without_text(sampling: dict[str, Any] | None) -> dict[str, Any] | None:
    """The sampling that suits random tokens. Their length already counts the tools, and their output is forced."""
    return {key: value for key, value in (sampling or {}).items() if key in KEYS_WITHOUT_TEXT} or None


def require_one_answer(rest: dict[str, Any]) -> None:
    if str(rest.get("n") or 1) not in ("1", "1.0"):
        raise UnusableRowError("ask for several answers at once")


def text_turn(endpoint: str, asked: Asked, sampling: dict[str, Any]) -> Turn | None:
    """The turn for a request, or None if the body lacks part of the prompt. `max_tokens` is 0 if it has no limit."""
    prompt, inputs = asked.prompt, None
    if isinstance(prompt, Batch):
        inputs = tuple(each for each in prompt.inputs if isinstance(each, str))
        prompt = prompt.query or ""
    messages = [each for each in prompt if isinstance(each, dict)]
    has_stored_history = asked.rest.get("previous_response_id") or asked.rest.get("conversation")
    if has_stored_history or not (inputs or messages or (prompt and isinstance(prompt, str))):
        return None
    return Turn(
        prompt if isinstance(prompt, str) else messages,
        min(asked.max_tokens or 0, MAX_OUTPUT_TOKENS),
        sampling=sampling or None,
        whole=True,
        endpoint=endpoint,
        inputs=inputs,
    )


def batch_turn(stream: int, endpoint: str, tokens: int, count: int = 1, query_share: float = 0.1) -> Turn:
    """Random texts to embed or rank, of `tokens` in all. A server counts the query once for each document."""
    each = max(round(tokens / count), 1)
    query_tokens = max(round(each * query_share), 1) if endpoint == "rerank" else 0
    query = Synthetic(query_tokens, QUERY_STREAMS + stream) if query_tokens else ""
    return Turn(
        query, 0, endpoint=endpoint, inputs=Synthetic(max(each - query_tokens, 1), stream, count=count)
    )


def with_outcome(turn: Turn, recorded: Recorded, default_tokens: int = DEFAULT_OUTPUT_TOKENS) -> Turn:
    """Forces the output length that was recorded, so that a replay makes the server do the same work."""
    turn = replace(turn, recorded=None if recorded == Recorded() else recorded)
    if not ENDPOINTS[turn.endpoint or "chat"].generates:
        return replace(turn, max_tokens=0, stream=None)
    if not recorded.output_tokens:
        return replace(turn, max_tokens=turn.max_tokens or default_tokens)
    if _ends_by_itself(turn.sampling or {}):
        return replace(turn, max_tokens=turn.max_tokens or max(2 * recorded.output_tokens, default_tokens))
    return replace(turn, max_tokens=min(recorded.output_tokens, MAX_OUTPUT_TOKENS), exact_output=True)


def _ends_by_itself(sampling: dict[str, Any]) -> bool:
    """A grammar or a stop string ends an answer whatever length is forced."""
    extras = sampling.get("extra_body", {})
    has_format = bool(extras) and any(
        dig(extras, *path.split(".")) not in (None, {"type": "text"}) for path in FORMAT_PATHS
    )
    must_call = sampling.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    return has_format or must_call or bool(sampling.get("stop") or sampling.get("json_schema"))
