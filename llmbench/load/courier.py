"""Sends the requests that the pacers hand over, and turns each into a record."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence

from llmbench.core.plan import Conversation, Message, Turn
from llmbench.core.records import Record, Status
from llmbench.core.redaction import quoted
from llmbench.endpoints import ENDPOINTS
from llmbench.endpoints.target import Request
from llmbench.load.exchange import Exchange, Patience
from llmbench.load.http import Sender, new_exchange
from llmbench.load.pacing import Arrival, Departure
from llmbench.load.recording import note_answer, note_times
from llmbench.load.shard import Shard
from llmbench.load.stream_sample import Ticket

UNANSWERED_IN_A_ROW = {"timeout": 2, "error": 3}
ENDLESS_PATIENCE = Patience()


class HttpCourier:
    def __init__(
        self, shard: Shard, sender: Sender, origin_s: float, on_record: Callable[[Record], None]
    ) -> None:
        self.server_silence: str | None = None
        """The reason to stop the run, once the server has stopped answering."""
        self._shard, self._sender, self._origin_s, self._on_record = shard, sender, origin_s, on_record
        self._live: set[Exchange] = set()
        self._heard_s = self._last_strike_s = 0.0
        self._strikes = 0

    @property
    def lead_s(self) -> float:
        return self._sender.lead_s

    def encode(self, conversation: Conversation, turn: int, answers: Sequence[Message | None]) -> Request:
        return self._shard.bodies.request(conversation, turn, answers)

    async def send(self, departure: Departure, on_end: Callable[[float], None] | None) -> Arrival:
        request, replica = departure.request, self._shard.replica(departure.position, departure.turn)
        record = self._blank_record(departure.conversation, departure.turn)
        record.scheduled_s, record.ready_s = round(departure.due_s, 6), round(departure.ready_s, 6)
        record.stage = self._shard.outline.stage_at(departure.due_s)
        if len(self._shard.targets) > 1 and not self._shard.targets[0].replica_headers:
            record.replica = replica
        request.headers = self._shard.client.session_headers(departure.conversation.id)
        patience = _patience(departure.conversation.turns[departure.turn], record)
        exchange = new_exchange(request, self._origin_s + departure.ready_s)
        if record.streamed:
            cut_after_s = min(self._shard.client.total_timeout_s, patience.seconds or math.inf)
            exchange.ticket = _ticket(request, record, exchange.started_s + cut_after_s)
        self._live.add(exchange)
        try:
            await self._sender.send(exchange, request, replica, patience)
            self._live.remove(exchange)
            ended_s = exchange.ended_s - self._origin_s
            if on_end is not None:
                on_end(ended_s)
            self._judge_server(exchange)
            answer = await note_answer(record, exchange, request, self._shard)
        except asyncio.CancelledError:
            record.error, exchange.ended_s = "the run was stopped", time.monotonic()
            if exchange.ended_s >= exchange.started_s:  # a request that was not yet due gets no record
                self._finish(record, exchange)
            raise
        self._teach_foresight(record, exchange)
        self._finish(record, exchange)
        return Arrival(record.status, ended_s, answer)

    def skip(self, conversation: Conversation, turn: int, cause: Status) -> None:
        record = self._blank_record(conversation, turn)
        record.error = "not sent, since an earlier turn failed"
        if cause == "gave_up":
            record.status, record.error = cause, "not sent, since the user gave up on an earlier turn"
        self._on_record(record)

    def _blank_record(self, conversation: Conversation, turn: int) -> Record:
        record = self._shard.bodies.blank_record(conversation, turn)
        record.worker = self._shard.worker
        return record

    def _finish(self, record: Record, exchange: Exchange) -> None:
        note_times(record, exchange, self._origin_s)
        record.resends, record.replica = exchange.resends, exchange.served_by or record.replica
        self._on_record(record)

    def _teach_foresight(self, record: Record, exchange: Exchange) -> None:
        reader, ticket = self._sender.batch_reader, exchange.ticket
        if reader is not None and ticket is not None and exchange.sent_s is not None:
            ended_ms = 1000 * (exchange.ended_s - exchange.sent_s)
            reader.foresight.note_reply(ticket, exchange.tape.count_events(), record, ended_ms)

    def _judge_server(self, exchange: Exchange) -> None:
        """Gives up when requests go unanswered one after another, with no byte on any stream meanwhile."""
        if not exchange.unanswered or exchange.fault is None:
            if exchange.http_status is not None:
                self._heard_s = max(self._heard_s, exchange.tape.heard_s)
            return
        if exchange.started_s < self._last_strike_s:
            return  # requests that were in flight together count as one failure
        for each in self._live:
            each.tape.collect()
        heard_s = max([self._heard_s, *(each.tape.heard_s for each in self._live if each.tape.data)])
        self._strikes = 1 if heard_s > self._last_strike_s else self._strikes + 1
        self._last_strike_s = time.monotonic()
        if self._strikes >= UNANSWERED_IN_A_ROW[exchange.fault[0]]:
            reason = f"the server stopped answering ({quoted(exchange.fault[1])})"
            self.server_silence = self._shard.secrets.mask(reason)


def _ticket(request: Request, record: Record, cut_at_s: float) -> Ticket:
    may_end_early = request.constraint is not None and request.constraint.ends_the_answer
    is_length_forced = record.asked_output_tokens is not None and not may_end_early
    return Ticket(
        ENDPOINTS[record.endpoint or "chat"].decoder, request.max_tokens, is_length_forced, cut_at_s
    )


def _patience(turn: Turn, record: Record) -> Patience:
    if turn.cancel_after_tokens is None:
        return ENDLESS_PATIENCE if turn.cancel_after_s is None else Patience(turn.cancel_after_s)
    decoder = ENDPOINTS[record.endpoint or "chat"].decoder()

    def count_tokens(part: bytes) -> int:
        """A live stream has no usage yet, so each output event counts as one token."""
        decoder.feed(part)
        return len(decoder.reply.chunk_ends)

    return Patience(turn.cancel_after_s, turn.cancel_after_tokens, count_tokens)
