"""The logs of LiteLLM and Langfuse."""

import re
from typing import Any

from llmbench.sources.cells import is_true, word
from llmbench.sources.columns import label
from llmbench.sources.files import plain_name
from llmbench.sources.ledger import FAILED, UnusableRowError
from llmbench.sources.logged import PROMPT_FIELDS, logged_request
from llmbench.sources.messages import is_definition, part_types
from llmbench.sources.nested import Row, as_mapping, as_text, dig, parse_cell
from llmbench.sources.requests import Reading, Request
from llmbench.sources.spans import endpoint_of, span_parameters, span_prompt, traced_parameters, why_not_sent

LITELLM_LOST_TEXT = ("redacted-by-litellm", "litellm_truncated", "[base64_data truncated: ")
LITELLM_FIELDS = (
    "id request_id session_id trace_id status cache_hit call_type model model_group stream messages "
    "startTime endTime completionStartTime model_parameters proxy_server_request "
    "prompt_tokens completion_tokens metadata.usage_object response.usage"
)
LANGFUSE_PROMPTS = ("messages", "input", "prompt", "contents")


def read_litellm(reading: Reading, raw: Row) -> Request:
    """A callback's StandardLoggingPayload, or a row of the proxy's table LiteLLM_SpendLogs."""
    row = reading.file.plain(raw)
    if word(row.get("status")) == "failure":
        raise UnusableRowError(FAILED)
    if is_true(row.get("cachehit")):
        raise UnusableRowError("were answered by the gateway's own cache")
    if (endpoint := endpoint_of(call := word(row.get("calltype")))) is None:
        raise UnusableRowError(f"have the call type {call[:40]!r}")
    body = as_mapping(row.get("proxyserverrequest"))
    parameters = _parameters(row.get("modelparameters")) | body
    prompt = next(filter(None, map(parameters.get, PROMPT_FIELDS)), None) or parse_cell(row.get("messages"))
    text = as_text([prompt, parameters.get("system"), parameters.get("documents")])
    if any(map(text.__contains__, LITELLM_LOST_TEXT)):
        prompt = None
    metadata, response = as_mapping(row.get("metadata")), as_mapping(row.get("response"))
    usage = as_mapping(metadata.get("usage_object") or response.get("usage"))
    counts = {"prompt_tokens": row.get("prompttokens"), "completion_tokens": row.get("completiontokens")}
    streamed = is_true(row.get("stream")) or is_true(parameters.get("stream"))
    stream = streamed if streamed or body or "modelparameters" in row else None

    request = logged_request(reading, endpoint, prompt, parameters, usage | counts, stream=stream)
    request.start, request.end = row.get("starttime"), row.get("endtime")
    # Without streaming, LiteLLM gives the end's time as the first token's.
    if stream is not False and row.get("completionstarttime") != request.end:
        request.first_token = row.get("completionstarttime")
    request.model = label(row.get("modelgroup") or row.get("model"))
    request.session = label(row.get("sessionid") or row.get("traceid"))
    if reply_id := row.get("requestid") or row.get("id"):  # some servers give one id to many replies
        request.identity = f"{reply_id} {request.start}"
    return request


def read_langfuse(reading: Reading, raw: Row) -> Request:
    """An observation, from a downloaded trace, the UI's export, the blob storage export or the API."""
    row = reading.file.plain(raw)
    if (kind := word(row.get("type"))) not in ("generation", "embedding"):
        raise UnusableRowError(why_not_sent(kind))
    if word(row.get("level")) == "error":
        raise UnusableRowError(FAILED)
    prompt, beside = _langfuse_input(parse_cell(row.get("input")))
    # An observation that came from a span keeps its attributes, which often hold more of the request.
    attributes = as_mapping(dig(row.get("metadata"), "attributes"))
    if _size(traced := span_prompt(attributes)) > _size(prompt):
        prompt = traced
    logged = span_parameters(attributes) | _parameters(row.get("modelparameters"))
    parameters = traced_parameters(logged | beside)
    endpoint = "embeddings" if kind == "embedding" else _endpoint_of_prompt(prompt, parameters)

    request = logged_request(reading, endpoint, prompt, parameters, _langfuse_usage(row))
    # `latency` is not used: some exports give it in ms, and others in s.
    request.start, request.end, request.first_token = map(
        row.get, ("starttime", "endtime", "completionstarttime")
    )
    request.model = label(row.get("providedmodelname") or row.get("model"))
    request.session = label(row.get("sessionid") or row.get("traceid"))
    request.identity, request.parent = label(row.get("id")), label(row.get("parentobservationid"))
    return request


def _size(prompt: Any) -> int:
    return len(prompt) if isinstance(prompt, list) else bool(prompt)


def _endpoint_of_prompt(prompt: Any, parameters: Row) -> str:
    """Langfuse doesn't log which API was called."""
    items = [each for each in prompt if isinstance(each, dict)] if isinstance(prompt, list) else []
    parts = {kind for item in items for kind in part_types(item)}
    has_items = any("type" in item and not item.keys() & {"role", "content", "kwargs"} for item in items)
    has_system = any(item.get("role") == "system" for item in items)
    if (
        has_items
        or (parameters.get("instructions") and not has_system)
        or parts & {"input_text", "output_text"}
    ):
        return "responses"
    has_own_system = parameters.get("system") and isinstance(prompt, list)
    return "messages" if has_own_system or parts & {"tool_use", "tool_result"} else "chat"


def _parameters(value: Any) -> Row:
    if isinstance(parsed := parse_cell(value), str) and parsed.lstrip().startswith("{"):
        raise UnusableRowError("have model parameters that are not valid JSON")
    return as_mapping(parsed)


def _langfuse_input(given: Any) -> tuple[Any, Row]:
    """The prompt, or None if it is not whole, and the fields that were logged beside it."""
    beside: Row = {}
    if isinstance(given, dict):  # a decorated function logs its arguments
        beside = {} if "role" in given else as_mapping(given.get("kwargs")) or dict(given)
        prompts = [beside.pop(name, None) for name in LANGFUSE_PROMPTS]
        given = [given] if "role" in given else next(filter(None, prompts), None)
    is_cut_json = isinstance(given, str) and re.match(r'"?\[?\s*\{\s*\\?"', given)
    if is_cut_json or not isinstance(given, str | list) or "@@@langfuseMedia:" in as_text(given):
        return None, beside
    beside |= as_mapping(beside.pop("config", None))  # Gemini's
    if instruction := beside.pop("system_instruction", None):
        parts = as_mapping(instruction).get("parts", instruction)
        given = [{"role": "system", "parts": parts}, *(given if isinstance(given, list) else [given])]
    if isinstance(given, list) and any(map(is_definition, given)):
        beside["tools"] = [each["content"] for each in given if is_definition(each)]
        given = [each for each in given if not is_definition(each)]
    return [*map(_without_attributes, given)] if isinstance(given, list) else given, beside


def _without_attributes(message: Any) -> Any:
    """A message that was traced as an event has the event's attributes, such as `event.name`."""
    if not isinstance(message, dict):
        return message
    return {key: each for key, each in message.items() if "." not in key}


def _langfuse_usage(row: Row) -> Row:
    """Langfuse splits usage into parts such as `input` and `input_cached_tokens`.

    The parts add up, unless the total shows that `input` and `output` hold the others already.
    """
    usage = as_mapping(row.get("usagedetails")) or as_mapping(row.get("usage"))
    if "prompt_tokens" in usage:  # as the API's reply had it
        return usage
    parsed = {plain_name(name): parse_cell(count) for name, count in usage.items()}
    parts = {
        name: count for name, count in parsed.items() if type(count) in (int, float) and "cost" not in name
    }

    def added(pattern: str) -> Any:
        found = [count for name, count in parts.items() if re.match(pattern, name)]
        return sum(found) if found else None

    are_whole = parts.get("input", 0) + parts.get("output", 0) == parts.get("total")
    return {
        "prompt_tokens": added("input$" if are_whole else "input|cache(read|creation)input")
        or row.get("inputusage"),
        "completion_tokens": added("output$" if are_whole else "output") or row.get("outputusage"),
        "cached_tokens": added("(input|prompt).*cache(d|read)|cachereadinput"),
    }
