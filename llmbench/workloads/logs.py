"""A gateway's log as a plan: with its text for `workload=dataset`, and as lengths for `workload=trace`."""

import re
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from llmbench.config.workload import (
    MAX_INPUT_TOKENS,
    MAX_REQUESTS,
    DatasetConfig,
    RecordingConfig,
    TraceConfig,
)
from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Recorded, Source, Synthetic, Turn
from llmbench.endpoints import ENDPOINTS, Asked
from llmbench.workloads.cells import Column, parse_numbers, seconds
from llmbench.workloads.conversations import assemble, schedule_conversations
from llmbench.workloads.files import FieldError, Row, RowFile, file_digest
from llmbench.workloads.gateways import Gateway, LogEntry
from llmbench.workloads.left_out import REPEATED, LeftOut, UnusableRowError
from llmbench.workloads.row_sampling import (
    DEFAULT_OUTPUT_TOKENS,
    batch_turn,
    require_one_answer,
    sampling_of_body,
    text_turn,
    with_outcome,
    without_text,
)
from llmbench.workloads.sessions import (
    LoggedRequest,
    in_window,
    join_requests,
    require_tool_results,
    resized,
    shuffled,
)
from llmbench.workloads.tokenizer import message_text
from llmbench.workloads.transcripts import brings_tool_result, read_messages, sendable

LABEL_ROLES = ("category", "adapter", "session")
# A gateway also logs fields of its own, such as `user` and `metadata`, which a model's server must not get.
SENT_FIELDS = (
    *("response_format", "reasoning_effort", "parallel_tool_calls", "logprobs", "top_logprobs"),
    *("functions", "function_call", "reasoning", "text", "thinking", "output_config", "chat_template_kwargs"),
    *("dimensions", "encoding_format", "top_n", "priority"),
)
PROMPT_FIELDS = ("messages", "input", "prompt", "query")
COUNT_FIELDS = ("prompt_tokens", "output_tokens", "cached_tokens")
CAP_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
NO_TEXT = "have no prompt text that can be read whole (workload=trace replays their lengths)"


def is_read_as_log(workload: RecordingConfig) -> bool:
    """A user who names the prompts' or the lengths' columns reads the file as a plain table."""
    return workload.columns.keys() <= {*LABEL_ROLES}


def load_log(
    file: RowFile, gateway: Gateway, columns: dict[str, str], workload: TraceConfig | DatasetConfig, seed: int
) -> Lane:
    reader, left_out = _Reader(workload), LeftOut()
    for batch in file.batches(MAX_REQUESTS):
        entries: dict[int, LogEntry] = {}
        for index, number, row in batch:
            with left_out.catching(file.place(number)):
                entries[index] = gateway.read(row)
        figures = _figures(file, entries)
        for index, number, row in (each for each in batch if each[0] in entries):
            plain = file.plain(row)
            labels = {
                role: _label(plain.get(columns[role])) for role in LABEL_ROLES if role in workload.columns
            }
            with left_out.catching(file.place(number)):
                reader.add(index, entries[index], figures[index], labels)
    total = len(reader.requests) + left_out.count
    notes = [*file.notes(), *left_out.notes(total)]
    if not reader.requests:
        raise UserError(f"The {gateway.name} log {file.path} has no request to replay. {' '.join(notes)}")
    if reader.unsent:
        notes.append(f"Logged parameters that are not sent: {', '.join(sorted(reader.unsent)[:20])[:500]}.")
    unit = reader.set_times(file)
    requests = in_window(reader.requests, workload)
    if len(requests) < len(reader.requests):
        notes.append(f"The window holds {len(requests):,} of {len(reader.requests):,} requests.")
    tool_delay_s = workload.tool_delay_s if isinstance(workload, DatasetConfig) else None
    joined = join_requests(requests, tool_delay_s)
    rows = (
        resized(joined, workload) if isinstance(workload, TraceConfig) else _arranged(joined, workload, seed)
    )
    source = Source(
        file.path.name,
        gateway.name,
        file_digest(file.path),
        str(file.path),
        unit,
        tuple(notes),
        left_out.warnings(total),
    )
    return assemble(rows, schedule_conversations(rows, workload, seed), workload, source, "chat", seed)


def _figures(file: RowFile, entries: dict[int, LogEntry]) -> dict[int, Row]:
    """Each entry's token counts, output limit and TTFT as numbers. Text with no digit, such as NULL, is no value."""
    rows = {}
    for index, entry in entries.items():
        caps = {name: entry.parameters.get(name) for name in CAP_FIELDS}
        cells = entry.counts | caps | {"ttft_s": entry.ttft_s}
        rows[index] = {name: cell for name, cell in cells.items() if re.search(r"\d", str(cell))}
    for name in (*COUNT_FIELDS, *CAP_FIELDS, "ttft_s"):
        parse_numbers(file, name, rows, whole=name != "ttft_s")
    return rows


def _arranged(rows: list[Conversation], workload: DatasetConfig, seed: int) -> list[Conversation]:
    if workload.split_turns:
        raise UserError("workload.split_turns is for transcripts. Each row of a gateway's log is one request")
    require_tool_results(rows, workload)
    return shuffled(rows, seed) if workload.shuffle and not workload.keep_times else rows


@dataclass
class _Reader:
    workload: TraceConfig | DatasetConfig
    requests: list[LoggedRequest] = field(default_factory=list)
    unsent: set[str] = field(default_factory=set)
    _times: list[tuple[Any, Any, Any]] = field(default_factory=list)
    _ids: set[str] = field(default_factory=set)

    def add(self, index: int, entry: LogEntry, figures: Row, labels: dict[str, str | None]) -> None:
        if entry.start is None:
            raise UnusableRowError("have no start time")
        if entry.id is not None and str(entry.id) in self._ids:  # exports of neighbouring periods overlap
            raise UnusableRowError(REPEATED)
        require_one_answer(entry.parameters)
        counts: dict[str, Any] = {name: _count(figures.get(name)) for name in COUNT_FIELDS}
        ttft_s = figures.get("ttft_s")
        recorded = Recorded("ok", ttft_s * 1e3 if isinstance(ttft_s, int | float) else None, None, **counts)
        asked = _asked(entry)
        sampling = self._sampling(entry.parameters if asked is None else asked.rest)
        turn = text_turn(entry.endpoint, asked, sampling) if asked else None
        after_tool = turn is not None and brings_tool_result(turn.prompt)
        if isinstance(self.workload, TraceConfig):
            turn = _lengths_turn(index, entry.endpoint, turn, recorded, sampling)
        elif turn is None:
            raise UnusableRowError(NO_TEXT)
        cap = next(filter(None, (_count(figures.get(name)) for name in CAP_FIELDS)), 0)
        turn = replace(turn, max_tokens=cap, stream=False if entry.stream is False else None)
        default = (
            self.workload.output_len if isinstance(self.workload.output_len, int) else DEFAULT_OUTPUT_TOKENS
        )
        model = _label(entry.model)
        labels = {"category": model, "adapter": None, "session": _label(entry.session)} | labels
        category, adapter, session = (labels[role] for role in LABEL_ROLES)
        turn = with_outcome(turn, recorded, default)
        self.requests.append(
            LoggedRequest(str(index), turn, model, category, adapter, session, after_tool=after_tool)
        )
        self._times.append((entry.start, entry.end, entry.first_token))
        self._ids.add(str(entry.id))

    def _sampling(self, parameters: dict[str, Any]) -> dict[str, Any]:
        sampling, problems = sampling_of_body(parameters)
        extras = sampling.pop("extra_body", {})
        self.unsent |= problems.keys() | (extras.keys() - {*SENT_FIELDS, *CAP_FIELDS})
        sent = {name: value for name, value in extras.items() if name in SENT_FIELDS}
        return sampling | {"extra_body": sent} if sent else sampling

    def set_times(self, file: RowFile) -> str:
        """All of a log's times are read as one column, so that they have one unit and one origin."""
        places = [(at, kind) for at, own in enumerate(self._times) for kind in range(3) if own[kind]]
        rows = [int(self.requests[at].id) for at, _ in places]
        cells = [self._times[at][kind] for at, kind in places]
        times_s, unit = seconds(Column(file, "time", cells, rows), self.workload)
        known = dict(zip(places, times_s.tolist(), strict=True))
        for at, request in enumerate(self.requests):
            start_s, recorded = known.get((at, 0), 0.0), request.turn.recorded or Recorded()
            e2el_ms, ttft_ms = (round((known.get((at, kind), -1) - start_s) * 1e3, 3) for kind in (1, 2))
            recorded = replace(
                recorded,
                e2el_ms=e2el_ms if e2el_ms >= 0 else None,
                ttft_ms=ttft_ms if ttft_ms >= 0 else recorded.ttft_ms,
            )
            request.turn = replace(request.turn, at_s=start_s, recorded=recorded)
        return unit


def _asked(entry: LogEntry) -> Asked | None:
    """Puts the logged prompt back into its API's body. None if the log has no prompt that can be read."""
    prompt, endpoint = entry.prompt, ENDPOINTS[entry.endpoint]
    if not isinstance(prompt, str | list):
        return None
    try:
        if endpoint.takes != "messages":  # gateways log plain texts as the messages of a user
            items = prompt if isinstance(prompt, list) else [prompt]
            texts = [message_text(each) if isinstance(each, dict) else each for each in items]
            own: dict[str, dict[str, Any]] = {"completions": {"prompt": texts}, "rerank": {"query": texts[0]}}
            fields = own.get(entry.endpoint, {"input": texts})
        elif entry.endpoint == "responses":
            fields = {"input": prompt}
        else:
            listed = prompt if isinstance(prompt, list) else [prompt]
            fields = {"messages": sendable(read_messages("messages", listed))}
        others = {name: value for name, value in entry.parameters.items() if name not in PROMPT_FIELDS}
        return endpoint.read_request(others | fields)
    except (ValueError, FieldError, IndexError):
        return None


def _lengths_turn(
    index: int, endpoint: str, text: Turn | None, recorded: Recorded, sampling: dict[str, Any]
) -> Turn:
    generates = ENDPOINTS[endpoint].generates
    if not recorded.prompt_tokens or (generates and not recorded.output_tokens):
        raise UnusableRowError("have no input or no output tokens (workload=dataset replays their text)")
    if generates:
        return Turn(
            Synthetic(recorded.prompt_tokens, index), 0, sampling=without_text(sampling), endpoint=endpoint
        )
    inputs = text and text.inputs
    return batch_turn(
        index, endpoint, recorded.prompt_tokens, len(inputs) if isinstance(inputs, tuple) else 1
    )


def _count(number: Any) -> int | None:
    return int(number) if type(number) in (int, float) and 0 <= number <= MAX_INPUT_TOKENS else None


def _label(cell: Any) -> str | None:
    return None if cell is None else str(cell).strip() or None
