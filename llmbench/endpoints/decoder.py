"""Reads a reply's bytes, as server-sent events or as one JSON document. Each API says what an event means."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import compress
from operator import not_
from typing import Any

import msgspec

from llmbench.endpoints.reply import MAX_MESSAGE_CHARS, Reply, error_message, message_in, tool_call
from llmbench.endpoints.text_runs import find_text_run
from llmbench.endpoints.usage import Counts, Usage, read_counts

FINISH_REASONS = {
    **dict.fromkeys(("end_turn", "stop_sequence", "eos", "eos_token", "completed"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("refusal", "sensitive", "safety"), "content_filter"),
}
"""Other providers' words for OpenAI's four reasons."""
FAILURE_WORDS = re.compile("abort|cancel|error|fail|timeout|malformed|insufficient_system_resource")
"""A finish reason that contains one of these reports a failure, as `network_error` does."""
CLOSING_BRACE = ord("}")
MALFORMED = (ValueError, RecursionError)
LABEL_FIELDS = frozenset({"role", "type", "id", "format", "name", "signature", "obfuscation"})
"""Text in a delta under these names is about the output, and is no part of it."""


def json_reader(shape: Any) -> Callable[[bytes], Any]:
    """The reader is lenient about numbers, because some gateways write a count as 12.0 or "12"."""
    return msgspec.json.Decoder(shape, strict=False).decode


class ReplyDecoder:
    """Reads a body in slices that may be cut at any byte, so that a long body need not hold up the event loop.

    An API's subclass implements `take_whole` and, if it streams, `read_event` and `take_event`. They report
    what they find through the `add_` methods, `end_with` and `fail`.
    """

    def __init__(self) -> None:
        self.reply = Reply()
        self.texts: list[str] = []
        self.textless_ends: list[int] = []
        """The offsets of events that have no text but may hold a token, such as a special token."""
        self._whole: list[bytes] | None = None
        self._has_begun = False
        self._offset = 0
        self._unfinished_line: list[bytes] = []
        self._unparsed: list[bytes] = []  # the data lines of one event, when it has several
        self._in_error_event = self._in_ping_event = False
        self._stray = b""  # lines that are not part of any event, such as a page of HTML
        self._thoughts: list[str] = []
        self._calls: dict[object, tuple[str | None, list[str], list[str]]] = {}
        # The first usage is kept beside the latest, which may lack the prompt's count.
        self._usages: list[Usage] = []
        self._finish_end = 0
        self._unknown_texts: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by the field's path

    def take_whole(self, body: bytes, end: int) -> None:
        raise NotImplementedError

    def read_event(self, data: bytes, /) -> Any:
        raise ValueError("this API does not stream")

    def take_event(self, event: Any, end: int) -> bool | None:
        """Returns True for a delta that had no output in the fields that the API's module knows."""
        raise NotImplementedError

    def holds_only(self, data: bytes, text: str) -> bool:
        """Whether taking this event would only add this text. An API that says so is decoded faster."""
        return False

    def delta_in(self, event: Any) -> Any:
        """The part of an event, as plain JSON, in which output would be."""
        return event["delta"]

    def add_text(self, text: str, end: int) -> None:
        self.texts.append(text)
        self._add_chunk(text, end)
        self.reply.first_answer_end = self.reply.first_answer_end or end

    def add_thought(self, thought: str, end: int) -> None:
        self._thoughts.append(thought)
        self._add_chunk(thought, end)

    def add_call(self, key: object, call_id: str | None, name: str | None, arguments: str, end: int) -> None:
        """Adds a piece of a tool call. The pieces of one call have the same `key`."""
        _, names, pieces = self._calls.setdefault(key, (call_id, [], []))
        if name and name not in names:  # some servers repeat the name with every piece
            names.append(name)
        pieces.append(arguments)
        self._add_chunk((name or "") + arguments, end)
        self.reply.first_answer_end = self.reply.first_answer_end or end

    def add_usage(self, usage: Usage, end: int) -> None:
        if not usage.has_counts:
            return
        self._usages[1:] = [usage]
        if len(self.reply.chunk_ends) == 1 and self.reply.chunk_ends[0] == end:
            self.reply.first_chunk_tokens = usage.output

    def add_results(self, count: int, usage: Usage | None, end: int) -> None:
        """Reports embeddings or scores. Nothing was generated, so every token in the usage is an input token."""
        self.reply.results, self.reply.chunk_ends = count, [end] if count else []
        if usage is not None:
            self.reply.prompt_tokens = usage.prompt_tokens or usage.input_tokens or usage.total_tokens or None

    def end_with(self, finish_reason: str, end: int) -> None:
        reason = FINISH_REASONS.get(finish_reason.lower(), finish_reason.lower())
        if self.reply.finish_reason is None or FAILURE_WORDS.search(reason):
            self.reply.finish_reason, self._finish_end = reason, end

    def fail(self, error: Any) -> None:
        """The server reported an error, although its HTTP status was 200."""
        if self.reply.error is None:
            self.reply.error, self.reply.error_event = message_in(error), True

    def feed(self, data: bytes) -> None:
        if not self._has_begun and (start := data.lstrip()[:1]):
            self._has_begun, self._whole = True, [] if start in b"{[" else None
        if self._whole is not None:
            self._whole.append(data)
            return
        # Only LF ends a line: U+2028 and U+0085 appear unescaped inside the JSON.
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self._take_lines(self._take_text_run(b"".join([*self._unfinished_line, lines])))
            self._unfinished_line.clear()
        self._unfinished_line.append(rest)

    def _take_text_run(self, lines: bytes) -> bytes:
        """Takes the lines up to the end of a run of events that hold only text, and returns the others."""
        if (run := find_text_run(lines, self.holds_only)) is None:
            return lines
        start, before_lines = run.bounds[0], self._offset - 1
        self._take_lines(lines[: start - 1])
        if not (self.reply.first_answer_end and self._is_between_events()):
            return lines[start:]
        ends = [before_lines + bound for bound in run.bounds[1:]]
        self.texts += filter(None, run.texts)
        self.reply.chunk_ends += compress(ends, run.texts)
        for end in compress(ends, map(not_, run.texts)):
            self._take_data(run.empty_event, end)
        self._offset += run.bounds[-1] - start
        return lines[run.bounds[-1] :]

    def _take_lines(self, lines: bytes) -> None:
        """This loop sets the client's cost per token, so it has a fast path for the usual event.

        The usual event is one `data:` line and a blank line. `_take_line` reads every other form.
        """
        end, read, take = self._offset - 1, self.read_event, self.take_event
        self._offset += len(lines) + 1
        is_between_events = self._is_between_events()
        for piece in lines.split(b"\n\n"):
            end += len(piece) + 2
            if is_between_events and piece[:5] == b"data:" and piece[-1] == CLOSING_BRACE:
                try:
                    if take(read(piece[5:]), end):
                        self._note_unknown_fields(piece[5:], end)
                    continue
                except MALFORMED:
                    pass
            line_end = end - len(piece) - 1
            for line in (piece + b"\n" if end < self._offset else piece).split(b"\n"):
                line_end += len(line) + 1
                self._take_line(line.rstrip(b"\r").removeprefix(BOM_UTF8), line_end)
            is_between_events = self._is_between_events()

    def _is_between_events(self) -> bool:
        return not (self._unparsed or self._in_error_event or self._in_ping_event)

    def finish(self) -> Reply:
        reply = self.reply
        if self._whole is None:
            if self._unparsed or any(self._unfinished_line):
                self.feed(b"\n\n")
        else:
            self._finish_whole(b"".join(self._whole))
        self._count_tokens()
        if self._unknown_texts:
            self._add_unknown_output()
        reply.text, reply.reasoning = "".join(self.texts), "".join(self._thoughts)
        reply.tool_calls = [
            tool_call(call_id or f"call_{index}", "".join(names), "".join(pieces) or "{}")
            for index, (call_id, names, pieces) in enumerate(self._calls.values())
        ]
        reply.error = reply.error or self._fault_in_ending()
        if not reply.chunk_ends and reply.finish_reason == "length" and reply.output_tokens:
            # A reply of a forced length can be all special tokens, with no text. The server still did the work.
            reply.chunk_ends = self.textless_ends or [self._finish_end]
        if reply.error is not None:
            reply.status = "error"
        elif not reply.chunk_ends:
            reply.status, reply.error = "empty", "the reply held no output"
        else:
            # If some tokens had no text, as the end token has none, the last token came with the finish event.
            unseen = (reply.output_tokens or 0) > len(reply.chunk_ends)
            reply.last_token_end = max(reply.chunk_ends[-1], self._finish_end if unseen else 0)
        return reply

    def _count_tokens(self) -> None:
        reply = self.reply
        least_output = len(reply.chunk_ends) if self._thoughts else 0
        counts = reduce(Counts.updated, (read_counts(each, least_output) for each in self._usages), Counts())
        reply.prompt_tokens = reply.prompt_tokens or counts.prompt
        reply.output_tokens, reply.reasoning_tokens = counts.output, counts.reasoning
        reply.cached_tokens, reply.cache_write_tokens = counts.cached, counts.cache_write

    def _take_data(self, data: bytes, end: int) -> None:
        if self.take_event(self.read_event(data), end):
            self._note_unknown_fields(data, end)

    def _note_unknown_fields(self, data: bytes, end: int) -> None:
        for path, text in _texts_in(self.delta_in(msgspec.json.decode(data))):
            self._unknown_texts[path].append((end, text))

    def _add_unknown_output(self) -> None:
        """Text that is streamed in a field that we don't know counts as reasoning, and never as silence.

        A field that comes only once is a label. One that always has the same text may be a gateway's heartbeat,
        so it counts only if the usage has tokens to spare for it.
        """
        reply, pieces = self.reply, max(self._unknown_texts.values(), key=len)
        if len(pieces) < 2:
            return
        if reply.output_tokens and len({text for _, text in pieces}) == 1:
            shown = max(len(reply.chunk_ends), len("".join([*self._thoughts, *self.texts]).split()))
            if reply.output_tokens - shown < 0.8 * len(pieces):
                return
        if not reply.chunk_ends or pieces[0][0] < reply.chunk_ends[0]:
            reply.first_chunk_text, reply.first_chunk_tokens = pieces[0][1], None
        reply.chunk_ends = sorted({*reply.chunk_ends, *(end for end, _ in pieces)})
        self._thoughts += [text for _, text in pieces]

    def _add_chunk(self, text: str, end: int) -> None:
        ends = self.reply.chunk_ends
        if not ends:
            self.reply.first_chunk_text = text
        if not ends or ends[-1] != end:
            ends.append(end)

    def _finish_whole(self, body: bytes) -> None:
        self.reply.streamed = False
        try:
            self.take_whole(body, self._offset + sum(map(len, self._unfinished_line)) + len(body))
            self.reply.done = True
        except MALFORMED as fault:
            self.reply.error = f"malformed reply ({fault}): {error_message(body[:200])}"

    def _fault_in_ending(self) -> str | None:
        if FAILURE_WORDS.search(self.reply.finish_reason or ""):
            return f"the server gave the finish reason {self.reply.finish_reason!r}"
        if self.reply.done or self.reply.finish_reason:
            return None
        if self._stray and not self.reply.chunk_ends:
            return f"the reply was not an event stream or JSON: {error_message(self._stray)}"
        return "the stream ended with no finish reason or final event"

    def _take_line(self, line: bytes, end: int) -> None:
        may_be_whole_event = line[:5] == b"data:" and line[-1] == CLOSING_BRACE
        if may_be_whole_event and self._is_between_events():
            with suppress(*MALFORMED):  # it may be the first of an event's several data lines
                self._take_data(line[5:], end)
                return
        if line.startswith(b"event:"):
            name = line[6:].strip()
            self._in_error_event, self._in_ping_event = name == b"error", name == b"ping"
        elif line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                self.reply.done = True
            elif line[5:].strip() and not self._in_ping_event:  # a ping's data need not be JSON
                self._unparsed.append(line[5:])
        elif not line:
            self._in_ping_event = False
            if self._unparsed:
                self._take_unparsed(end)
        elif line.startswith(b"error:"):  # older builds of llama.cpp
            self.fail(error_message(line[6:]))
        elif not line.startswith((b":", b"id:", b"retry:")) and len(self._stray) < MAX_MESSAGE_CHARS:
            self._stray += line[:MAX_MESSAGE_CHARS]

    def _take_unparsed(self, end: int) -> None:
        data = b"\n".join(self._unparsed)
        self._unparsed.clear()
        if self._in_error_event:
            self.fail(error_message(data))
            return
        try:
            self._take_data(data, end)
        except MALFORMED as fault:
            self.reply.error = self.reply.error or f"malformed event ({fault}): {error_message(data[:200])}"


def _texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name in value.keys() - LABEL_FIELDS:
            yield from _texts_in(value[name], f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from _texts_in(each, path)
    elif value and isinstance(value, str):
        yield path, value
