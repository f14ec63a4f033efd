"""Counts a reply's output tokens, and works out which of them the stream showed.

TPOT divides the time that the stream took by the tokens that were generated in that time. A usage also counts
tokens that were generated before the stream began, such as hidden reasoning. Where their number is known they
are left out, and where it is not, the record is marked so that it gives no TPOT.
"""

import re
from collections.abc import Callable
from itertools import pairwise
from statistics import median

from llmbench.core.records import Record
from llmbench.endpoints.reply import Reply

LEEWAY_TOKENS = 3  # an end token, and the markers around reasoning, have no text
MATERIAL_SHARE = 0.2
SMALLEST_TOKENS = re.compile(rb" ?[A-Za-z]{1,4}|.", re.DOTALL)


def note_output(record: Record, reply: Reply, count_tokens: Callable[[str], int | None]) -> None:
    """Fills in the record's output. Its times must be there already."""
    record.acceptance, record.tool_calls = reply.acceptance, len(reply.tool_calls)
    record.reasoned = bool(reply.reasoning or reply.reasoning_tokens or reply.has_reasoned)
    record.hidden_reasoning_tokens = _hidden_reasoning_tokens(reply)
    chunks = len(reply.chunk_ends)
    if reply.output_tokens:
        record.output_tokens, record.token_source = reply.output_tokens, "usage"
    # A chunk holds at least one token, and tokenizing the text again may merge some.
    elif (counted := count_tokens(reply.output) or 0) > chunks or (counted and not reply.streamed):
        record.output_tokens, record.token_source = counted, "tokenizer"
    elif reply.streamed:
        record.output_tokens, record.token_source = chunks, "chunks"
    if record.streamed and record.output_tokens:
        hidden_tokens = record.hidden_reasoning_tokens or 0
        record.first_chunk_tokens = _first_chunk_tokens(
            reply, record.output_tokens - hidden_tokens, hidden_tokens
        )
        # After a summary the pace is taken from the answer, whose start is known only in a timed reply.
        lacks_start = bool(reply.reasoning) and record.first_answer_ms is None
        record.has_unshown_tokens = lacks_start if hidden_tokens else _has_unshown_tokens(record, reply)


def _hidden_reasoning_tokens(reply: Reply) -> int | None:
    """A summary stands for far more reasoning than it holds, so it hides the reasoning's pace too."""
    if not (tokens := reply.reasoning_tokens) or not reply.reasoning:
        return tokens or None
    chunks = len(reply.chunk_ends) - _answer_chunks(reply)
    return tokens if _exceeds(tokens, chunks) and _exceeds(tokens, _most_tokens(reply.reasoning)) else None


def _has_unshown_tokens(record: Record, reply: Reply) -> bool:
    """Without a sign of reasoning, the text must be too short for the usage, and the stream too quick for it.

    The text alone would not do, since special tokens have none, but they take their time inside the stream.
    """
    tokens, chunks = reply.output_tokens or 0, len(reply.chunk_ends)
    if reply.has_reasoned and not reply.reasoning and reply.reasoning_tokens is None:
        return tokens > chunks + LEEWAY_TOKENS
    if len(record.chunk_ms) < 3 or record.e2el_ms is None or not _exceeds(tokens, chunks):
        return False
    shown = max(chunks, _most_tokens(reply.output))
    if not _exceeds(tokens, shown):
        return False
    first_ms = record.chunk_ms[0]
    least_tpot_ms = median(later - at for at, later in pairwise(record.chunk_ms)) * chunks / shown
    missing_ms = (tokens - 1) * least_tpot_ms - (record.e2el_ms - first_ms)
    return MATERIAL_SHARE * tokens * least_tpot_ms < missing_ms < 1.25 * first_ms


def _most_tokens(text: str) -> int:
    """More tokens than a usual tokenizer needs: one for four letters, and one for any other byte."""
    return len(SMALLEST_TOKENS.findall(text.encode(errors="replace")))


def _exceeds(counted: int, shown: int) -> bool:
    return counted - shown > max(LEEWAY_TOKENS, MATERIAL_SHARE * counted)


def _answer_chunks(reply: Reply) -> int:
    first_end = reply.first_answer_end
    return 0 if first_end is None else sum(end >= first_end for end in reply.chunk_ends)


def _first_chunk_tokens(reply: Reply, shown_tokens: int, hidden_tokens: int) -> int:
    """If the server gives no count, the first chunk's share of the text is used. Each later chunk keeps a token."""
    if hidden_tokens and reply.reasoning:  # the pace is taken from the answer, which follows the summary
        return max(round(shown_tokens / max(_answer_chunks(reply), 1)), 1)
    most = max(shown_tokens - len(reply.chunk_ends) + 1, 1)
    if most == 1 or len(reply.chunk_ends) == 1:
        return most
    if counted := reply.first_chunk_tokens:  # a running count includes the hidden reasoning before it
        return min(counted - hidden_tokens if counted > hidden_tokens else counted, most)
    share = len(reply.first_chunk_text) / max(len(reply.output), 1)
    return min(max(round(share * shown_tokens), 1), most)
