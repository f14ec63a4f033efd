"""Decodes a reply's server-sent events into an outcome. It knows byte offsets, and no times."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from llmbench.records import Acceptance, Status

MAX_MESSAGE_CHARS = 2000
FAILED_FINISH_REASONS = ("abort", "error")


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _TokenDetails(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None


class _VllmSpeculation(Struct):
    num_spec_steps: int | None = None
    num_draft_tokens: int | None = None
    num_accepted_draft_tokens: int | None = None
    acceptance_histogram: list[int] | None = None


class _VllmMetrics(Struct):
    speculative_decoding: _VllmSpeculation | None = None


class _SglangSpeculation(Struct):
    spec_verify_ct: int | None = None
    spec_num_proposed_drafts: int | None = None
    spec_num_correct_drafts: int | None = None
    spec_correct_drafts_histogram: list[int] | None = None


class _SglangExtension(Struct):
    spec_tokens_details: _SglangSpeculation | None = None


class _LlamacppTimings(Struct):
    draft_n: int | None = None
    draft_n_accepted: int | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    message: Any = None  # SGLang's errors are flat
    metrics: _VllmMetrics | None = None
    sglext: _SglangExtension | None = None
    timings: _LlamacppTimings | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass
class Reply:
    """Each `_end` is the offset in the body at which that event was complete."""

    status: Status = "ok"
    error: str | None = None
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    done: bool = False
    error_event: bool = False
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    acceptance: Acceptance | None = None
    chunk_ends: list[int] = field(default_factory=list)
    """The events with output: text, reasoning or a tool call."""
    first_answer_end: int | None = None
    last_token_end: int | None = None


class ReplyDecoder:
    """Takes a body in slices, cut anywhere, so that a long one need not hold up the event loop."""

    def __init__(self) -> None:
        self._reply = Reply()
        self._offset = 0
        self._unfinished_line: list[bytes] = []
        self._unparsed: list[bytes] = []  # the data lines of one event, when it has several
        self._stray = b""
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._textless_ends: list[int] = []
        self._finish_end = 0

    def feed(self, data: bytes) -> None:
        # Only LF ends a line: U+2028 and U+0085 appear unescaped inside the JSON.
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._unfinished_line, lines[0]])
            self._unfinished_line.clear()
        self._unfinished_line.append(rest)
        end = self._offset
        for line in lines:
            end += len(line) + 1
            if line[:5] == b"data:" and not self._unparsed:
                try:
                    self._take(_decode_event(line[5:]), end)
                    continue
                except (ValueError, RecursionError):
                    pass
            if line or self._unparsed:
                self._take_other(line.rstrip(b"\r"), end)
        self._offset = end

    def finish(self) -> Reply:
        self.feed(b"\n\n")
        reply = self._reply
        reply.text, reply.reasoning = "".join(self._texts), "".join(self._thoughts)
        if reply.error is None:
            reply.error = self._unfinished_business()
        if not reply.chunk_ends and reply.finish_reason == "length" and reply.output_tokens:
            # A forced length can be all special tokens. The work was done, and these events time it.
            reply.chunk_ends = self._textless_ends or [self._finish_end]
        if reply.error is not None:
            reply.status = "error"
        elif not reply.chunk_ends:
            reply.status, reply.error = "empty", "the reply held no output"
        else:
            # Tokens without text, such as the end token, last until the finish event.
            unseen = (reply.output_tokens or 0) > len(reply.chunk_ends)
            reply.last_token_end = max(reply.chunk_ends[-1], self._finish_end if unseen else 0)
        return reply

    def _unfinished_business(self) -> str | None:
        if self._reply.finish_reason in FAILED_FINISH_REASONS:
            return f"the server gave the finish reason {self._reply.finish_reason!r}"
        if self._reply.done or self._reply.finish_reason:
            return None
        if self._stray and not self._reply.chunk_ends:
            return f"the reply was not an event stream: {error_message(self._stray)}"
        return "the stream ended with no finish reason or [DONE]"

    def _take(self, event: _Event, end: int) -> None:
        reply = self._reply
        if event.choices:
            choice = event.choices[0]
            text, thought, call, role = choice.text, None, None, None
            if (delta := choice.delta) is not None:
                text, thought = delta.content or delta.refusal, delta.reasoning or delta.reasoning_content
                call, role = delta.tool_calls, delta.role
            if text:
                self._texts.append(text)
            if thought:
                self._thoughts.append(thought)
            if text or thought or call:
                reply.chunk_ends.append(end)
                if reply.first_answer_end is None and (text or call):
                    reply.first_answer_end = end
            elif not role and not choice.finish_reason:
                self._textless_ends.append(end)
            if choice.finish_reason and not reply.finish_reason:
                reply.finish_reason, self._finish_end = choice.finish_reason, end
        elif event.message and not event.error:
            event.error = event.message
        if event.error and reply.error is None:
            reply.error, reply.error_event = _message_in(event.error), True
        if event.usage is not None:
            _read_usage(event.usage, reply)
        if event.metrics or event.sglext or event.timings:
            reply.acceptance = _read_acceptance(event) or reply.acceptance

    def _take_other(self, line: bytes, end: int) -> None:
        if line.startswith(b"data:"):
            if line[5:].strip() == b"[DONE]":
                self._reply.done = True
            elif line[5:].strip():
                self._unparsed.append(line[5:])
        elif not line and self._unparsed:
            data = b"\n".join(self._unparsed)
            self._unparsed.clear()
            try:
                self._take(_decode_event(data), end)
            except (ValueError, RecursionError) as fault:
                self._reply.error = self._reply.error or f"malformed event ({fault}): {_clip(data[:200])}"
        elif (
            not line.startswith((b":", b"event:", b"id:", b"retry:")) and len(self._stray) < MAX_MESSAGE_CHARS
        ):
            self._stray += line[:MAX_MESSAGE_CHARS]


def decode_reply(body: bytes) -> Reply:
    decoder = ReplyDecoder()
    decoder.feed(body)
    return decoder.finish()


def error_message(body: bytes) -> str:
    """The server's own words, from an error body in any of the usual shapes."""
    try:
        return _message_in(msgspec.json.decode(body))
    except (ValueError, RecursionError):
        return _clip(body)


def _message_in(error: Any) -> str:
    while isinstance(error, dict) and (
        inner := error.get("message") or error.get("error") or error.get("detail")
    ):
        error = inner
    return str(error)[:MAX_MESSAGE_CHARS]


def _clip(data: bytes) -> str:
    return data[:MAX_MESSAGE_CHARS].decode(errors="replace").strip()


def _read_usage(usage: _Usage, reply: Reply) -> None:
    if usage.prompt_tokens is not None:
        reply.prompt_tokens = usage.prompt_tokens
    if usage.completion_tokens is not None:
        reply.output_tokens = usage.completion_tokens
    if usage.prompt_tokens_details is not None:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    if usage.completion_tokens_details is not None:
        reply.reasoning_tokens = usage.completion_tokens_details.reasoning_tokens


def _read_acceptance(event: _Event) -> Acceptance | None:
    if event.metrics and (vllm := event.metrics.speculative_decoding):
        return Acceptance(
            draft_tokens=vllm.num_draft_tokens,
            accepted_tokens=vllm.num_accepted_draft_tokens,
            drafts=vllm.num_spec_steps,
            accepted_per_position=_per_position(vllm.acceptance_histogram),
        )
    if event.sglext and (sglang := event.sglext.spec_tokens_details):
        return Acceptance(
            draft_tokens=sglang.spec_num_proposed_drafts,
            accepted_tokens=sglang.spec_num_correct_drafts,
            drafts=sglang.spec_verify_ct,
            accepted_per_position=_per_position(sglang.spec_correct_drafts_histogram),
        )
    if event.timings and event.timings.draft_n is not None:
        return Acceptance(draft_tokens=event.timings.draft_n, accepted_tokens=event.timings.draft_n_accepted)
    return None


def _per_position(histogram: list[int] | None) -> list[int] | None:
    """`histogram[j]` steps accepted exactly j tokens, so position i was accepted in every step with j > i."""
    if histogram is None:
        return None
    remaining, counts = sum(histogram), []
    for steps in histogram[:-1]:
        remaining -= steps
        counts.append(remaining)
    return counts
