"""Makes a record of a finished exchange."""

import asyncio
from collections.abc import Callable

import numpy as np

from llmbench.load.http import Exchange
from llmbench.load.shard import Shard
from llmbench.load.stream import Reply, ReplyDecoder, error_message
from llmbench.plan import Conversation, Synthetic, Turn
from llmbench.records import Record

DECODE_SLICE_BYTES = 16 << 10


def blank_record(shard: Shard, conversation: Conversation, index: int) -> Record:
    """Of a request that has not been answered."""
    turn = conversation.turns[index]
    asked_prompt_tokens, asked_output_tokens = shard.bodies.asked_tokens(turn)
    return Record(
        id=conversation.request_id(index),
        status="cancelled",
        conversation=conversation.id,
        turn=index,
        category=conversation.category,
        adapter=conversation.adapter,
        worker=shard.worker,
        asked_prompt_tokens=asked_prompt_tokens,
        asked_output_tokens=asked_output_tokens,
        prompt=_own_text(turn),
    )


def note_times(record: Record, exchange: Exchange, origin_s: float) -> None:
    record.http_status = exchange.http_status
    record.started_s = round(exchange.started_s - origin_s, 6)
    record.sent_s = None if exchange.sent_s is None else round(exchange.sent_s - origin_s, 6)
    record.ended_s = round(exchange.ended_s - origin_s, 6)


async def note_reply(record: Record, exchange: Exchange, shard: Shard) -> str:
    """Returns the answer as the server gave it, for the next turn."""
    body, reply = exchange.tape.body(), Reply()
    if exchange.http_status not in (200, None):
        reply.status, reply.error = "error", f"HTTP {exchange.http_status}: {error_message(body)}"
    else:
        decoder = ReplyDecoder()
        for start in range(0, len(body), DECODE_SLICE_BYTES):
            if start:
                await asyncio.sleep(0)  # other streams and deadlines come first
            decoder.feed(body[start : start + DECODE_SLICE_BYTES])
        reply = decoder.finish()
        if exchange.fault is not None and not reply.done and not reply.error_event:
            reply.status, reply.error = exchange.fault
    record.status, record.finish_reason = reply.status, reply.finish_reason
    record.error = reply.error and shard.secrets.mask(reply.error)
    record.text = shard.secrets.mask(reply.text) if reply.chunk_ends else None
    record.prompt_tokens, record.cached_tokens = reply.prompt_tokens, reply.cached_tokens
    if reply.status == "ok":
        record.acceptance = reply.acceptance
        record.hidden_reasoning_tokens = None if reply.reasoning else reply.reasoning_tokens or None
        _note_chunks(record, reply, exchange)
        _note_output_tokens(record, reply, shard.bodies.count_tokens)
    return reply.text


def _note_chunks(record: Record, reply: Reply, exchange: Exchange) -> None:
    tape, last_end = exchange.tape, reply.last_token_end or reply.chunk_ends[-1]
    reads = tape.reads_of([*reply.chunk_ends, last_end, reply.first_answer_end or last_end])
    times_ms = ((np.frombuffer(tape.stamps_s)[reads] - (exchange.sent_s or 0)) * 1000).round(3).tolist()
    record.chunk_ms, record.ttft_ms, record.e2el_ms = times_ms[:-2], times_ms[0], times_ms[-2]
    record.first_answer_ms = None if reply.first_answer_end is None else times_ms[-1]
    record.merged_chunks = int(np.count_nonzero(reads[:-3] == reads[1:-2]))


def _note_output_tokens(record: Record, reply: Reply, count_tokens: Callable[[str], int | None]) -> None:
    if reply.output_tokens:
        record.output_tokens, record.token_source = reply.output_tokens, "usage"
        return
    # A chunk holds at least one token, and tokenizing the text again may merge some.
    chunks, counted = len(reply.chunk_ends), count_tokens(reply.reasoning + reply.text) or 0
    record.output_tokens, record.token_source = (
        (counted, "tokenizer") if counted > chunks else (chunks, "chunks")
    )


def _own_text(turn: Turn) -> str | None:
    if isinstance(turn.prompt, list):
        return str(turn.prompt[-1].get("content")) if turn.prompt else None
    return None if isinstance(turn.prompt, Synthetic) else turn.prompt
