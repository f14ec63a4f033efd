"""A row's own sampling, and the turn that a logged request's body describes."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.sampling import RESERVED_FIELDS, SamplingConfig
from llmbench.config.workload import MAX_OUTPUT_TOKENS
from llmbench.core.errors import UserError
from llmbench.core.plan import Recorded, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS, Asked, Batch, endpoint_at
from llmbench.workloads.left_out import UnusableRowError
from llmbench.workloads.nested import dig, parse_cell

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


def endpoint_named(label: str) -> str | None:
    """The endpoint that a label means. The label is llmbench's name for an API, a URL or a path."""
    return label.lower() if label.lower() in ENDPOINTS else endpoint_at(label)


def checked_sampling(values: dict[str, Any]) -> dict[str, Any]:
    """Converts the values to their keys' types. Raises ValueError for a value that the `sampling` group refuses."""
    return {name: _checked(name, json.dumps(value, default=str)) for name, value in values.items()}


@lru_cache(maxsize=256)
def _checked(name: str, encoded: str) -> Any:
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
    if not (inputs or messages or (prompt and isinstance(prompt, str))) or asked.rest.get(
        "previous_response_id"
    ):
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
    has_format = any(dig(extras, path.split(".")) not in (None, {"type": "text"}) for path in FORMAT_PATHS)
    must_call = sampling.get("tool_choice") not in (None, "auto", "none", {"type": "auto"})
    return has_format or must_call or bool(sampling.get("stop") or sampling.get("json_schema"))
