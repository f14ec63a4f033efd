"""What every format yields, and how a request's body and outcome become a turn."""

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
from llmbench.core.plan import Recorded, Source, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS, Asked, Batch, endpoint_at
from llmbench.sources.files import RowFile, file_digest, plain_name
from llmbench.sources.ledger import Ledger, UnusableRowError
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
NOTHING_RECORDED = Recorded()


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
    parent: Hashable = None
    """The identity of the span that holds this one."""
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


class FileRequests(msgspec.Struct):
    requests: list[Request]
    source: Source
    is_log: bool
    """Each request has its own time, which also shows what waited for what."""
    seed: int | None = None
    """A recording's own seed for its synthetic prompts."""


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

    def source(self, format_name: str, time_unit: str | None) -> Source:
        path, wrapper = self.file.path, self.file.wrapper
        under = [f"The rows are those under {'.'.join(wrapper)}."] if wrapper else []
        notes = (*self.file.notes(), *self.ledger.notes(), *under)
        return Source(
            path.name, format_name, file_digest(path), str(path), time_unit, notes, self.ledger.warnings()
        )


def as_count(cell: Any) -> int | None:
    """None for a cell that is no count of tokens, such as NULL or -1."""
    number = parse_cell(cell) if isinstance(cell, str) else cell
    return int(number) if type(number) in (int, float) and 0 <= number <= MAX_INPUT_TOKENS else None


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
    kept, tokens = None if recorded == NOTHING_RECORDED else recorded, recorded.output_tokens or 0
    if not ENDPOINTS[turn.endpoint or "chat"].generates:
        return replace(turn, recorded=kept, max_tokens=0, stream=None)
    if not tokens or (turn.sampling and _ends_by_itself(turn.sampling)):
        return replace(turn, recorded=kept, max_tokens=turn.max_tokens or max(2 * tokens, default_tokens))
    return replace(turn, recorded=kept, max_tokens=min(tokens, MAX_OUTPUT_TOKENS), exact_output=True)


def _ends_by_itself(sampling: dict[str, Any]) -> bool:
    """A grammar or a stop string ends an answer whatever length is forced."""
    extras = sampling.get("extra_body", {})
    has_format = bool(extras) and any(
        dig(extras, *path.split(".")) not in (None, {"type": "text"}) for path in FORMAT_PATHS
    )
    must_call = sampling.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    return has_format or must_call or bool(sampling.get("stop") or sampling.get("json_schema"))
