"""The formats of files, each known by its fields. A new format is one entry of `FORMATS`."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llmbench.config.workload import DatasetConfig, TraceConfig
from llmbench.sources import datasets, gateways, session_traces, spans
from llmbench.sources.columns import ROLES, find_columns, roles_for
from llmbench.sources.files import plain_name
from llmbench.sources.nested import Row, split_path
from llmbench.sources.opening import open_rows
from llmbench.sources.requests import Reading, Request

TRACE_ROLES = (
    "time input_len output_len max_tokens hash_ids endpoint category adapter session think_s delay_ms "
    "ttft_ms e2el_ms"
)
LABEL_ROLES = ("category", "adapter", "session")
CONTENT_NAMES = {
    name
    for role in ("prompt", "messages", "body", "query", "input_len", "output_len")
    for name in ROLES[role]
}
SWE_AGENT_NAMES = {"history", "trajectory"}  # one run, whose steps are no rows of their own
LOG_NAMES = {"calltype", "starttime", "starttimeunixnano", "attributes", "spankind", "blocksize"}

RowReader = Callable[[Row], Request]


@dataclass(frozen=True)
class Format:
    name: str
    matches: Callable[[set[str]], object]
    """Takes the plain names of a file's fields."""
    reader: Callable[[Reading], RowReader] | None = None
    """None for a table of lengths, which is read by column."""
    only_for: type | None = None
    """The workload that can replay it. None for a gateway's log, which both can."""
    time_unit: str | None = None
    block_size: int | None = None
    category: str | None = None
    """The column that labels its rows."""
    rows_of: Callable[[Row], Iterable[Row]] = lambda row: (row,)
    """Gives the requests that one row of the file holds."""
    has_pauses_in_times: bool = False
    fields: str = ""
    """If its rows are large, the only fields that the reader needs."""

    @property
    def is_log(self) -> bool:
        """Its rows are single requests, whose times also show what waited for what."""
        return self.only_for is None or self.has_pauses_in_times


def _has(*needs: str) -> Callable[[set[str]], bool]:
    """Each need is a name, or several with `|` between them."""
    return lambda names: all(names.intersection(each.split("|")) for each in needs)


def _is_span(names: set[str]) -> bool:
    has_columns = any(re.match("(attributes)?(genai|llm(input|token))", name) for name in names)
    has_attributes = has_columns or ("attributes" in names and not names & CONTENT_NAMES)
    return has_attributes and _has("starttime|starttimeunixnano")(names)


def _log(read: Callable[[Reading, Row], Request]) -> Callable[[Reading], RowReader]:
    return lambda reading: partial(read, reading)


_MOONCAKE = ("timestamp", "inputlength", "outputlength", "hashids")
_LANGFUSE = ("type", "starttime", "modelparameters|usagedetails|parentobservationid")
UNTIMED_ROWS = "(rows without a time)"
"""Stands among the names of a file's fields if some of its first rows have no time."""
_AIPERF = ("sessionid", "inputlength", "delay|delayms|timestamp", UNTIMED_ROWS)

# fmt: off
FORMATS = (  # the first that matches
    Format("litellm", _has("calltype", "starttime"), _log(gateways.read_litellm), fields=gateways.LITELLM_FIELDS),
    Format("langfuse", _has(*_LANGFUSE), _log(gateways.read_langfuse)),
    Format("opentelemetry", _is_span, _log(spans.read_span)),
    Format("weka", _has("requests", "blocksize"), session_traces.WekaReader, TraceConfig, "s",
           rows_of=session_traces.weka_requests, has_pauses_in_times=True),
    Format("aiperf", _has(*_AIPERF), session_traces.AiperfReader, TraceConfig, "ms"),
    Format("bailian", _has("chatid", *_MOONCAKE), None, TraceConfig, "s", 16, category="type"),
    Format("mooncake", _has(*_MOONCAKE), None, TraceConfig, "ms", 512),
    Format("burstgpt", _has("timestamp", "model", "requesttokens", "responsetokens"), None, TraceConfig, "s",
           category="model"),
    Format("azure", _has("timestamp", "contexttokens", "generatedtokens"), None, TraceConfig),
    Format("table", _has(), None, TraceConfig),
    Format("openai_batch", _has("body", "url"), datasets.DatasetReader, DatasetConfig),
    Format("sharegpt", _has("conversations"), datasets.DatasetReader, DatasetConfig),
    Format("aiperf", _has("sessionid", "delay", "timestamp"), datasets.DatasetReader, DatasetConfig, "ms"),
    Format("prompts", _has(), datasets.DatasetReader, DatasetConfig),
)
# fmt: on
SELF_EVIDENT = FORMATS[:4]
"""The formats whose fields show that an object is a row, though they have no usual column of prompts or lengths."""


def open_source(path: Path, workload: TraceConfig | DatasetConfig) -> tuple[Reading, Format]:
    """Finds the file's rows, its columns and its format."""
    roles = roles_for(workload, TRACE_ROLES if isinstance(workload, TraceConfig) else datasets.ROLES)
    # A path into nested JSON counts by its first step.
    named = {role: plain_name("".join(split_path(column)[:1])) for role, column in workload.columns.items()}
    own_content = {name for role, name in named.items() if role not in LABEL_ROLES}

    def likeness(fields: Collection[str]) -> int:
        names = {*map(plain_name, fields)}
        is_format = names >= SWE_AGENT_NAMES or any(each.matches(names) for each in SELF_EVIDENT)
        return 3 if names & own_content else 2 if is_format else int(bool(names & CONTENT_NAMES))

    known = {name for names in roles.values() for name in names} | {*named.values()}
    file = open_rows(path, known | LOG_NAMES | {"prompt", "messages"}, workload.rows, likeness)
    reading = Reading(file, workload, roles, find_columns(file, roles, workload))
    names, time = {*map(plain_name, file.fields)}, reading.columns.get("time")
    if {"sessionid", "inputlength"} <= names and any(time not in file.plain(row) for row in file.sample()):
        names.add(UNTIMED_ROWS)
    # A user who names the prompts' or the lengths' columns reads a log as a plain table.
    usable = (
        each
        for each in FORMATS
        if (isinstance(workload, each.only_for) if each.only_for else not own_content)
    )
    layout = next(each for each in usable if each.matches(names))
    if layout.fields:
        file.keep_only([*layout.fields.split(), *workload.columns.values()])
    return reading, layout
