"""OpenTelemetry's spans: those of the GenAI convention, of OpenInference (Phoenix), and of vLLM and SGLang."""

from itertools import chain
from typing import Any

from msgspec.structs import replace

from llmbench.core.plan import Recorded
from llmbench.sources.cells import is_true, word
from llmbench.sources.columns import label
from llmbench.sources.files import plain_name
from llmbench.sources.ledger import FAILED, NOT_A_REQUEST, UnusableRowError
from llmbench.sources.logged import logged_request
from llmbench.sources.messages import read_tools
from llmbench.sources.nested import MAX_NESTING, Row, as_mapping, dig, parse_cell
from llmbench.sources.requests import ROW_KEYS, Reading, Request, sampling_of_cell

# The names that the two conventions and LiteLLM give to each API.
OPERATIONS = {
    **dict.fromkeys(("chat", "generate_content", "completion", "llm"), "chat"),
    **dict.fromkeys(("embeddings", "embedding"), "embeddings"),
    **{"text_completion": "completions", "responses": "responses", "anthropic_messages": "messages"},
    "rerank": "rerank",
}
PARAMETERS = {"stop_sequences": "stop", "choice.count": "n", "previous_response.id": "previous_response_id"}
TEXT_FIELDS = ("instructions", "system", "model")
UNSET = (None, "", "null", "None", "[]", '{"arrayValue":{}}')
PROMPT_ATTRIBUTES = ("llm.input_messages", "gen_ai.prompt", "embedding.embeddings", "llm.prompts")
OTHER_KINDS = (
    *("span", "event", "agent", "tool", "chain", "retriever", "reranker", "evaluator", "guardrail", "prompt"),
    *("unknown", "invoke_agent", "create_agent", "invoke_workflow", "execute_tool", "retrieval"),
)
"""The kinds of spans and observations that are not themselves calls of a model."""
COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens")
_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt",
    "completion_tokens": "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion",
    "total_tokens": "gen_ai.usage.total_tokens llm.token_count.total",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cached_tokens "
    "llm.token_count.prompt_details.cache_read",
    "operation": "gen_ai.operation.name openinference.span.kind",
    "model": "gen_ai.request.model llm.model_name embedding.model_name gen_ai.response.model",
    "session": "gen_ai.conversation.id session.id",
    "ttft_s": "gen_ai.response.time_to_first_chunk gen_ai.latency.time_to_first_token",
    "e2el_s": "gen_ai.latency.e2e",
    "stream": "llm.is_streaming",
    "error": "error.type",
}
ATTRIBUTES = {meaning: names.split() for meaning, names in _ATTRIBUTES.items()}
SPELLINGS = {
    plain_name(name): name
    for name in (
        *chain(*ATTRIBUTES.values(), PROMPT_ATTRIBUTES),
        *(f"gen_ai.request.{key}" for key in (*ROW_KEYS, *PARAMETERS, "max_tokens", "n", "stream")),
        *(
            "gen_ai.input.messages",
            "gen_ai.system_instructions",
            "gen_ai.tool.definitions",
            "gen_ai.output.type",
        ),
        *("llm.invocation_parameters", "llm.tools", "input.value"),
    )
}
"""A database or a spreadsheet may change the dots and the case in a column's name."""
WRAPPERS = ("message", "message_content", "tool_call", "tool", "image", "embedding", "json_schema", "prompt")


def endpoint_of(operation: str) -> str | None:
    """LiteLLM puts an `a` before the name of an asynchronous call."""
    return OPERATIONS.get(operation) or OPERATIONS.get(operation.removeprefix("a"))


def why_not_sent(kind: str) -> str:
    """A row of an unknown kind may be a call of a model, so it counts as a lost request."""
    return NOT_A_REQUEST if kind in OTHER_KINDS else f"are of the kind {kind[:40]!r}"


def read_span(reading: Reading, raw: Row) -> Request:
    row, attributes = reading.file.plain(raw), _attributes(raw)

    def first(meaning: str) -> Any:
        return next((attributes[name] for name in ATTRIBUTES[meaning] if name in attributes), None)

    usage = {count: first(count) for count in COUNTS}
    is_servers = any(name.startswith("gen_ai.latency.") for name in attributes)
    operation = word(first("operation"))
    if not operation and word(row.get("spankind")) in (*OPERATIONS, *OTHER_KINDS):  # Phoenix's column
        operation = word(row.get("spankind"))
    elif not operation and is_servers and usage["prompt_tokens"] is not None:
        operation = "embeddings" if usage["completion_tokens"] is None else "text_completion"
    elif not operation and ("gen_ai.request.model" in attributes or usage["prompt_tokens"] is not None):
        operation = "chat"
    if (endpoint := endpoint_of(operation)) is None:
        has_tokens = usage["prompt_tokens"] is not None
        raise UnusableRowError(why_not_sent(operation) if has_tokens else NOT_A_REQUEST)
    status = as_mapping(row.get("status"))
    code = word(status.get("code") or status.get("status_code") or row.get("statuscode"))
    if first("error") or code == "2" or code.endswith("error"):
        raise UnusableRowError(FAILED)

    prompt, parameters = span_prompt(attributes), traced_parameters(span_parameters(attributes))
    if endpoint == "responses" and "gen_ai.input.messages" in attributes:
        endpoint = "chat"  # the span holds messages, and not that API's items
    stream = parameters.get("stream", first("stream"))
    request = logged_request(reading, endpoint, prompt, parameters, usage, stream=stream and is_true(stream))
    # Without streaming, SGLang gives the whole latency as the time to the first token.
    if type(ttft_s := parse_cell(first("ttft_s"))) in (int, float) and first("ttft_s") != first("e2el_s"):
        recorded = replace(request.turns[0].recorded or Recorded(), ttft_ms=ttft_s * 1e3)
        request.turns = (replace(request.turns[0], recorded=recorded),)
    request.start = row.get("starttimeunixnano") or row.get("starttime")
    request.end = row.get("endtimeunixnano") or row.get("endtime")
    request.trace, request.identity = (
        label(row.get(f"{name}id") or row.get(f"context{name}id") or dig(row.get("context"), f"{name}_id"))
        for name in ("trace", "span")
    )
    request.parent = label(row.get("parentspanid") or row.get("parentid"))
    request.model, request.session = label(first("model")), label(first("session")) or request.trace
    request.is_servers_view = is_servers
    return request


def span_prompt(attributes: Row) -> Any:
    """The messages, the text or the texts of a span, or None."""
    if isinstance(messages := parse_cell(attributes.get("gen_ai.input.messages")), list):
        instructions = parse_cell(attributes.get("gen_ai.system_instructions"))
        return [{"role": "system", "parts": instructions}, *messages] if instructions else messages
    given = next(filter(None, (_tree(attributes, name) for name in PROMPT_ATTRIBUTES)), None)
    if not isinstance(given, list):
        return given or dig(attributes.get("input.value"), "messages")
    return [_span_message(each) if isinstance(each, dict) else each for each in given]


def _span_message(logged: Row) -> Row:
    message = {"parts" if key == "contents" else key: value for key, value in logged.items()}
    text = message.pop("text", None if "tool_calls" in message else "")
    return {"role": "user", "content": text} | message


def span_parameters(attributes: Row) -> Row:
    prefix = "gen_ai.request."
    parameters = {
        name.removeprefix(prefix): each for name, each in attributes.items() if name.startswith(prefix)
    }
    parameters.pop("id", None)
    for kind in ("llm", "embedding"):
        parameters |= as_mapping(attributes.get(f"{kind}.invocation_parameters"))
    tools = attributes.get("gen_ai.tool.definitions")
    if tools := tools or _tree(attributes, "llm.tools") or _tree(attributes, "llm.request.functions"):
        parameters["tools"] = tools
    if attributes.get("gen_ai.output.type") == "json":
        parameters.setdefault("response_format", {"type": "json_object"})
    return parameters


def traced_parameters(logged: Row) -> Row:
    """Tracers keep lists, objects, booleans and null as JSON text, and have names of their own for some fields."""
    named = {PARAMETERS.get(name, name): each for name, each in logged.items() if each not in UNSET}
    parameters = {
        name: each if name in TEXT_FIELDS else sampling_of_cell(name, each) for name, each in named.items()
    }
    return parameters | ({"tools": read_tools(parameters["tools"])} if "tools" in parameters else {})


def _attributes(raw: Row) -> Row:
    """A span's attributes by their dotted names: from OTLP's list, from an object, or from a table's own columns."""
    found: Row = {}

    def add(name: str, value: Any) -> None:
        if isinstance(value, dict) and not name.endswith("invocation_parameters"):
            for key, each in value.items():
                add(f"{name}.{key}" if name else key, each)
        elif value is not None and value != "":
            found[name] = value

    for column, value in raw.items():
        if (name := word(column)) == "attributes":
            given = parse_cell(value)
            add("", _any_value({"kvlistValue": {"values": given}}) if isinstance(given, list) else given)
        elif known := SPELLINGS.get(plain_name(column).removeprefix("attributes")):
            add(known, value)
        elif "." in name:
            add(name.removeprefix("attributes."), value)
    return found


def _any_value(value: Any) -> Any:
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            return {str(each.get("key")): _any_value(each.get("value")) for each in map(as_mapping, pairs)}
        case {"arrayValue": {"values": list(items)}}:
            return [_any_value(item) for item in items]
        case {"intValue": number}:  # OTLP's JSON writes 64-bit integers as text
            return parse_cell(number)
    return next(iter(as_mapping(value).values()), None)


def _tree(attributes: Row, name: str) -> Any:
    """An attribute as nested values, whether it is one value or is spread over names such as `NAME.0.role`."""
    if name in attributes:
        return _nested(
            parsed if isinstance(parsed := parse_cell(attributes[name]), list) else attributes[name]
        )
    return _nested(
        {key.removeprefix(f"{name}."): each for key, each in attributes.items() if key.startswith(f"{name}.")}
    )


def _nested(value: Any) -> Any:
    """Dotted keys become objects, and numbered keys lists. OpenInference's objects of one key are unwrapped."""
    if isinstance(value, list):
        return [_nested(each) for each in value]
    if not isinstance(value, dict):
        return value
    groups: dict[str, Row] = {}
    for key, each in value.items():
        head, _, rest = key.partition(".") if key.count(".") < MAX_NESTING else (key, "", "")
        if each is not None:
            groups.setdefault(head, {})[rest] = each
    keeps = ("json_schema", "arguments", "content")  # these hold the user's own keys
    tree = {
        head: group[""] if head in keeps and "" in group else _nested(group.get("", group))
        for head, group in groups.items()
    }
    if all(key.isdecimal() and len(key) < 10 for key in tree):
        # An SDK drops a span's first attributes when it has too many, and then the list is not whole.
        return (
            [tree[key] for key in sorted(tree, key=int)]
            if max(map(int, tree), default=0) == len(tree) - 1
            else None
        )
    return next(iter(tree.values())) if len(tree) == 1 and next(iter(tree)) in WRAPPERS else tree
