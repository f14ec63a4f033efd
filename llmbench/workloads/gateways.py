"""Reads one row of a gateway's log: LiteLLM's logs, Langfuse's exports and OpenTelemetry's GenAI spans."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from llmbench.core.plan import Message
from llmbench.workloads.files import Row, RowFile, plain_name
from llmbench.workloads.left_out import NOT_A_REQUEST, UnusableRowError
from llmbench.workloads.nested import dig, parse_cell
from llmbench.workloads.row_sampling import ROW_KEYS, sampling_of_cell
from llmbench.workloads.transcripts import as_text

HEADER_NAMES = {"calltype", "starttime", "modelparameters", "starttimeunixnano", "attributes"}
FAILED = "failed"


@dataclass
class LogEntry:
    """One request. Times and counts are still as the file spells them."""

    endpoint: str
    parameters: dict[str, Any]
    """The fields of the request's body, except the prompt."""
    prompt: Any
    """Messages, a text or the texts to embed. None if the log has no text."""
    start: Any
    end: Any = None
    first_token: Any = None
    ttft_s: Any = None
    model: Any = None
    session: Any = None
    stream: bool | None = None
    counts: dict[str, Any] = field(default_factory=dict)
    """`prompt_tokens`, `output_tokens` and `cached_tokens`."""
    id: Any = None


@dataclass(frozen=True)
class Gateway:
    name: str
    read: Callable[[Row], LogEntry]
    """Takes a row with its fields' own spelling. Raises UnusableRowError."""


def find_gateway(file: RowFile) -> Gateway | None:
    names = {*map(plain_name, file.fields)}
    if {"calltype", "starttime"} <= names:
        return Gateway("litellm", _litellm)
    if {"type", "starttime"} <= names and names & {"modelparameters", "usagedetails", "parentobservationid"}:
        return Gateway("langfuse", _langfuse)
    is_span = names & {"starttime", "starttimeunixnano"}
    if is_span and ("attributes" in names or any("gen_ai." in _word(name) for name in file.fields)):
        return Gateway("opentelemetry", _span) if _has_genai_span(file) else None
    return None


def _plain(row: Row) -> Row:
    return {plain_name(key): value for key, value in row.items() if value not in (None, "")}


def _mapping(value: Any) -> dict[str, Any]:
    parsed = parse_cell(value)
    return parsed if isinstance(parsed, dict) else {}


def _parameters(value: Any) -> dict[str, Any]:
    if isinstance(parsed := parse_cell(value), str) and parsed.lstrip().startswith("{"):
        raise UnusableRowError("have model parameters that are not valid JSON")
    return _mapping(parsed)


def _word(value: Any) -> str:
    return str(value or "").strip().lower()


def _is_true(value: Any) -> bool:
    return _word(value) in ("true", "t", "1")


LITELLM_CALLS = {
    "completion": "chat",
    "text_completion": "completions",
    "responses": "responses",
    "anthropic_messages": "messages",
    "embedding": "embeddings",
    "rerank": "rerank",
}
LITELLM_LOST_TEXT = re.compile(r"redacted-by-litellm|litellm_truncated|\[base64_data truncated: ")


def _litellm(raw: Row) -> LogEntry:
    """A callback's StandardLoggingPayload, or a row of the proxy's table LiteLLM_SpendLogs."""
    row = _plain(raw)
    call = _word(row.get("calltype"))
    if _word(row.get("status")) == "failure":
        raise UnusableRowError(FAILED)
    if _is_true(row.get("cachehit")):
        raise UnusableRowError("were answered by the gateway's own cache")
    if (endpoint := LITELLM_CALLS.get(call) or LITELLM_CALLS.get(call.removeprefix("a"))) is None:
        raise UnusableRowError(f"have the call type {call[:40]!r}")
    body = _mapping(row.get("proxyserverrequest"))
    parameters = _parameters(row.get("modelparameters")) | body
    parameters = _mapping(parameters.pop("extra_body", None)) | parameters  # as the SDK put them on the wire
    prompts = [parameters.pop(name, None) for name in ("messages", "input", "prompt", "query")]
    prompt = next(filter(None, [*prompts, parse_cell(row.get("messages"))]), None)
    if LITELLM_LOST_TEXT.search(as_text([prompt, parameters.get("system"), parameters.get("documents")])):
        prompt = None
    usage = _mapping(dig(row, ["metadata", "usage_object"]) or dig(row, ["response", "usage"]))
    # Without streaming, LiteLLM gives the end's time as the first token's.
    streamed = _is_true(row.get("stream")) or _is_true(parameters.get("stream"))
    is_known = streamed or bool(body) or "modelparameters" in row
    first_token = row.get("completionstarttime")
    return LogEntry(
        endpoint,
        parameters,
        prompt,
        row.get("starttime"),
        row.get("endtime"),
        first_token if first_token != row.get("endtime") and (streamed or not is_known) else None,
        model=row.get("modelgroup") or row.get("model"),
        session=row.get("sessionid") or row.get("traceid"),
        stream=streamed if is_known else None,
        counts={
            "prompt_tokens": row.get("prompttokens"),
            "output_tokens": row.get("completiontokens"),
            "cached_tokens": dig(usage, ["prompt_tokens_details", "cached_tokens"]),
        },
        # The id is the server's, and some servers give the same one to many replies.
        id=(reply_id := row.get("requestid") or row.get("id")) and (reply_id, row.get("starttime")),
    )


def _langfuse(raw: Row) -> LogEntry:
    """An observation, from the UI's export, the blob storage export or the API."""
    row = _plain(raw)
    kind = _word(row.get("type"))
    if kind not in ("generation", "embedding"):
        raise UnusableRowError(NOT_A_REQUEST)
    if _word(row.get("level")) == "error":
        raise UnusableRowError(FAILED)
    parameters, prompt = _parameters(row.get("modelparameters")), parse_cell(row.get("input"))
    if isinstance(prompt, dict) and prompt.keys() & {"messages", "input", "prompt"}:
        parameters |= prompt  # the tools are logged beside the prompt
        prompt = prompt.get("messages") or prompt.get("input") or prompt.get("prompt")
    is_cut_json = isinstance(prompt, str) and re.match(r'\[?\s*\{\s*"', prompt)
    if is_cut_json or "@@@langfuseMedia:" in as_text(prompt) or not isinstance(prompt, str | list):
        prompt = None
    items = prompt if isinstance(prompt, list) else []
    is_responses = any(isinstance(item, dict) and "role" not in item and "type" in item for item in items)
    usage = _mapping(row.get("usagedetails")) or _mapping(row.get("usage"))
    return LogEntry(
        "embeddings" if kind == "embedding" else "responses" if is_responses else "chat",
        parameters,
        prompt,
        row.get("starttime"),
        row.get("endtime"),
        row.get("completionstarttime"),  # `latency` is not used: some exports give it in ms, and others in s
        model=row.get("providedmodelname") or row.get("model"),
        session=row.get("sessionid") or row.get("traceid"),
        counts={
            "prompt_tokens": _usage_sum(usage, "input(?!cost)|cache(read|creation)input")
            or row.get("inputusage"),
            "output_tokens": _usage_sum(usage, "output(?!cost)") or row.get("outputusage"),
            "cached_tokens": _usage_sum(usage, "inputcache(d|read)|cachereadinput"),
        },
        id=row.get("id"),
    )


def _usage_sum(usage: dict[str, Any], start: str) -> Any:
    """Langfuse splits usage into parts that don't overlap, such as `input` and `input_cached_tokens`."""
    parts = [parse_cell(count) for name, count in usage.items() if re.match(start, plain_name(name))]
    return sum(count for count in parts if isinstance(count, int | float)) if parts else None


SPAN_OPERATIONS = {
    "chat": "chat",
    "generate_content": "chat",
    "text_completion": "completions",
    "embeddings": "embeddings",
}
SPAN_PARAMETERS = {"stop_sequences": "stop", "choice.count": "n"}


def _has_genai_span(file: RowFile) -> bool:
    return any(name.startswith("gen_ai.") for _, row in file.numbered_rows() for name in _attributes(row))


def _attributes(raw: Row) -> dict[str, Any]:
    """A span's attributes, from OTLP's list of keys and values, the SDK's plain object, or a table's own columns."""
    given = parse_cell(_plain(raw).get("attributes"))
    found = _any_value({"kvlistValue": {"values": given}}) if isinstance(given, list) else _mapping(given)
    cells = ((_word(name).removeprefix("attributes."), value) for name, value in raw.items())
    columns = {name: value for name, value in cells if "gen_ai." in name}
    return {name: value for name, value in (found | columns).items() if value not in (None, "")}


def _any_value(value: Any) -> Any:
    match value:
        case {"kvlistValue": {"values": list(pairs)}}:
            return {str(each.get("key")): _any_value(each.get("value")) for each in map(_mapping, pairs)}
        case {"arrayValue": {"values": list(items)}}:
            return [_any_value(item) for item in items]
        case {"intValue": number}:  # OTLP's JSON writes 64-bit integers as text
            return parse_cell(number)
    return next(iter(_mapping(value).values()), None)


def _span(raw: Row) -> LogEntry:
    row, attributes = _plain(raw), _attributes(raw)
    genai = {name.removeprefix("gen_ai."): each for name, each in attributes.items() if "gen_ai." in name}
    operation = genai.get("operation.name") or ("chat" if "request.model" in genai else None)
    if (endpoint := SPAN_OPERATIONS.get(_word(operation))) is None:
        raise UnusableRowError(NOT_A_REQUEST)
    status = _plain(_mapping(row.get("status")))
    code = str(status.get("code") or status.get("statuscode") or row.get("statuscode"))
    if "error.type" in attributes or code == "2" or code.upper().endswith("ERROR"):
        raise UnusableRowError(FAILED)
    asked = {
        name.removeprefix("request."): each for name, each in genai.items() if name.startswith("request.")
    }
    named = ((SPAN_PARAMETERS.get(name, name), each) for name, each in asked.items())
    parameters = {name: sampling_of_cell(name, each) if name in ROW_KEYS else each for name, each in named}
    if isinstance(tools := parse_cell(genai.get("tool.definitions")), list):
        parameters["tools"] = [_span_tool(tool) for tool in map(_mapping, tools)]
    if genai.get("output.type") == "json":
        parameters["response_format"] = {"type": "json_object"}
    return LogEntry(
        endpoint,
        parameters,
        _span_messages(genai) or None,
        row.get("starttimeunixnano") or row.get("starttime"),
        row.get("endtimeunixnano") or row.get("endtime"),
        ttft_s=genai.get("response.time_to_first_chunk"),
        model=asked.get("model"),
        session=genai.get("conversation.id") or row.get("traceid") or dig(row, ["context", "trace_id"]),
        stream=_is_true(asked["stream"]) if "stream" in asked else None,
        counts={
            "prompt_tokens": genai.get("usage.input_tokens", genai.get("usage.prompt_tokens")),
            "output_tokens": genai.get("usage.output_tokens", genai.get("usage.completion_tokens")),
            "cached_tokens": genai.get("usage.cache_read.input_tokens"),
        },
        id=row.get("spanid") or dig(row, ["context", "span_id"]),
    )


def _span_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key)}
    return {"type": "function", "function": function} if "name" in function else tool


def _span_messages(genai: dict[str, Any]) -> Any:
    given = parse_cell(genai.get("input.messages"))
    if not isinstance(given, list):  # earlier versions of the convention
        indexed: dict[int, Message] = {}
        for name, value in genai.items():
            if found := re.fullmatch(r"prompt\.(\d{1,6})\.(role|content|tool_call_id)", name):
                indexed.setdefault(int(found[1]), {"role": "user", "content": ""})[found[2]] = value
        return [indexed[index] for index in sorted(indexed)] or parse_cell(genai.get("prompt"))
    if instructions := parse_cell(genai.get("system_instructions")):
        given = [{"role": "system", "parts": instructions}, *given]
    return [message for each in map(_mapping, given) for message in _from_parts(each)]


def _from_parts(message: Message) -> list[Message]:
    """A message of typed parts as chat messages. Each tool result becomes a message of its own."""
    if "parts" not in message:
        return [message]
    parts = (
        message["parts"]
        if isinstance(message["parts"], list)
        else [{"type": "text", "content": message["parts"]}]
    )
    content: list[Any] = []
    calls, results = [], []
    for part in map(_mapping, parts):
        match part:
            case {"type": "text"}:
                content.append({"type": "text", "text": as_text(part.get("content", ""))})
            case {"type": "tool_call"}:
                calls.append(part)
            case {"type": "tool_call_response"}:
                result = part.get("response", part.get("result"))
                results.append({"role": "tool", "tool_call_id": part.get("id"), "content": as_text(result)})
            case {"type": "uri", "modality": "image", "uri": url}:
                content.append({"type": "image_url", "image_url": {"url": url}})
            case {"type": "blob", "modality": "image", "content": data}:
                url = f"data:{part.get('mime_type') or 'image/png'};base64,{data}"
                content.append({"type": "image_url", "image_url": {"url": url}})
            case _ if part.get("type") != "reasoning":
                raise UnusableRowError(f"have a message part of the type {str(part.get('type'))[:40]!r}")
    is_one_text = len(content) == 1 and "text" in content[0]
    own = {"role": message.get("role"), "content": content[0]["text"] if is_one_text else content or None}
    return [*results, own | {"tool_calls": calls}] if content or calls else results
