"""How a logged request's prompt, parameters and usage become a turn, whichever gateway or tracer logged it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from llmbench.config.sampling import RESERVED_FIELDS
from llmbench.config.workload import MAX_OUTPUT_TOKENS, TraceConfig
from llmbench.core.plan import Recorded, Turn
from llmbench.core.redaction import body_without_secrets
from llmbench.endpoints import ENDPOINTS, Asked, Batch
from llmbench.endpoints.usage import Usage, read_counts
from llmbench.sources.files import FieldError
from llmbench.sources.ledger import UnusableRowError
from llmbench.sources.messages import brings_tool_result, holds_messages, message_text, read_messages
from llmbench.sources.nested import Row, as_mapping
from llmbench.sources.requests import (
    KEY_OF_FIELD,
    ROW_KEYS,
    Reading,
    Request,
    as_count,
    lengths_turn,
    require_one_answer,
    sampling_of_body,
    text_turn,
    with_outcome,
    without_text,
)

# A gateway also logs fields of its own, such as `user` and `metadata`, which a model's server must not get.
SENT_FIELDS = {
    *("response_format", "reasoning_effort", "parallel_tool_calls", "logprobs", "top_logprobs", "verbosity"),
    *("functions", "function_call", "reasoning", "text", "thinking", "output_config", "chat_template_kwargs"),
    *("dimensions", "encoding_format", "top_n", "priority", "structured_outputs", "grammar"),
}
GATEWAY_FIELDS = {"user", "metadata"}
PROMPT_FIELDS = ("messages", "input", "prompt", "query")
CAP_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
KNOWN_FIELDS = {*ROW_KEYS, *KEY_OF_FIELD, *SENT_FIELDS}
READ_FIELDS = {*KNOWN_FIELDS, *PROMPT_FIELDS, *CAP_FIELDS, *RESERVED_FIELDS}
NO_TEXT = "have no prompt text that can be read whole (workload=trace replays their lengths)"


@dataclass(frozen=True)
class _Settings:
    sampling: Row | None
    for_lengths: Row | None
    unsent: set[str]


def logged_request(
    reading: Reading, endpoint: str, prompt: Any, parameters: Row, usage: Row, *, stream: bool | None = None
) -> Request:
    """A log's request: with its text for a data set, and as lengths for a trace.

    `prompt` is messages, a text or texts, or None if the log has lost it. `usage` is spelt as in an API's reply.
    """
    require_one_answer(parameters)
    as_lengths, recorded = isinstance(reading.workload, TraceConfig), read_usage(usage)
    if as_lengths and isinstance(prompt, list) and ENDPOINTS[endpoint].takes == "messages":
        prompt = prompt[-1:]  # it shows whether the request waited for a tool
    asked = _asked(endpoint, prompt, parameters)
    fields = parameters if asked is None else asked.rest
    known = {name: value for name, value in fields.items() if name in KNOWN_FIELDS}
    settings = _settings(msgspec.json.encode(known, enc_hook=str))
    unknown = (name for name in fields.keys() - READ_FIELDS if fields[name] not in (None, [], {}))
    reading.ledger.unsent_parameters.update(settings.unsent, unknown)
    turn: Turn | None
    if as_lengths:
        texts = len(asked.prompt.inputs) if asked and isinstance(asked.prompt, Batch) else 1
        turn = lengths_turn(reading.ledger.rows - 1, endpoint, recorded, texts, settings.for_lengths)
    elif asked is None or (turn := text_turn(endpoint, asked, settings.sampling or {})) is None:
        raise UnusableRowError(NO_TEXT)
    cap = next(filter(None, map(as_count, map(parameters.get, CAP_FIELDS))), 0)
    turn = replace(turn, max_tokens=min(cap, MAX_OUTPUT_TOKENS), stream=False if stream is False else None)
    after_tool = asked is not None and brings_tool_result(asked.prompt)
    return Request((with_outcome(turn, recorded, reading.default_tokens),), after_tool=after_tool)


@lru_cache(maxsize=1024)
def _settings(encoded: bytes) -> _Settings:
    """A log repeats a few sets of parameters, so each is checked once, and its turns share the result."""
    fields = msgspec.json.decode(encoded)
    # An SDK puts the fields of `extra_body` into the request as they are.
    on_the_wire = body_without_secrets(as_mapping(fields.pop("extra_body", None)))
    sampling, problems = sampling_of_body(on_the_wire | fields)
    extras = sampling.pop("extra_body", {})
    allowed = SENT_FIELDS | (on_the_wire.keys() - GATEWAY_FIELDS)
    if sent := {name: value for name, value in extras.items() if name in allowed}:
        sampling["extra_body"] = sent
    unsent = problems.keys() | (extras.keys() - allowed)
    return _Settings(sampling or None, without_text(sampling), unsent)


def read_usage(usage: Row) -> Recorded:
    """Reads a log's counts as those of a live reply are read. A cell that is no count, such as NULL, is left out."""
    try:
        typed = msgspec.convert(usage, Usage)
    except msgspec.ValidationError:
        try:
            typed = msgspec.convert(_counts_in(usage), Usage)
        except msgspec.ValidationError:
            raise UnusableRowError("have a usage that can't be read") from None
    counts = read_counts(typed)
    prompt, output, cached = map(as_count, (counts.prompt, counts.output, counts.cached))
    return Recorded("ok", None, None, prompt, output, cached)


def _counts_in(usage: Row) -> Row:
    return {name: _counts_in(each) if type(each) is dict else as_count(each) for name, each in usage.items()}


def _asked(endpoint: str, prompt: Any, parameters: Row) -> Asked | None:
    """Puts the logged prompt back into its API's body. None if the log has no prompt that can be read."""
    is_damaged = isinstance(prompt, str) and endpoint != "completions" and holds_messages(prompt)
    if is_damaged or not prompt or not isinstance(prompt, str | list):
        return None
    items = prompt if isinstance(prompt, list) else [prompt]
    try:
        if endpoint == "chat":  # nearly all are, and their fields need no translation
            return Asked(read_messages("", items), None, None, False, parameters)
        body = {name: value for name, value in parameters.items() if name not in PROMPT_FIELDS}
        if ENDPOINTS[endpoint].takes != "messages":  # gateways log plain texts as the messages of a user
            texts = [message_text(each) if isinstance(each, dict) else each for each in items]
            field = {"completions": "prompt", "rerank": "query"}.get(endpoint, "input")
            given = {field: texts[0] if endpoint == "rerank" else texts}
        else:
            given = {"input": prompt} if endpoint == "responses" else {"messages": read_messages("", items)}
        asked = ENDPOINTS[endpoint].read_request(body | given)
        if endpoint == "responses" and isinstance(asked.prompt, list):  # a call's arguments may be an object
            asked.prompt = read_messages("", asked.prompt)
    except (ValueError, FieldError):
        return None
    return asked
