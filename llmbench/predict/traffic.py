"""Sends a plan to simulated replicas, by the rules of `load.pacing`, and gives the records of a real run."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from llmbench.core.plan import Conversation, Lane, Plan
from llmbench.core.records import Record, Sample
from llmbench.load.slots import Slots
from llmbench.predict.asks import Ask
from llmbench.predict.model import Floats, Model
from llmbench.predict.profile import Profile
from llmbench.predict.server import Clock, PrefixCache, Request, Server

LEAST_SAMPLE_GAP_S = 0.25
SAMPLE_GAP_SHARE = 1 / 500  # of the time so far, so that a week takes few more samples than an hour
TIMED_TOKENS = 400_000  # as under a real load, a sample of the replies gives ITL once there are more tokens
FIRST_CHUNKS = 2


@dataclass(frozen=True)
class Fleet:
    """Replicas of a profiled server. `model` is the profile's own, or a slower or a faster one."""

    profile: Profile
    model: Model
    replicas: int = 1
    routing: str = "round_robin"
    is_cache_endless: bool = False
    """The best case for a cache of unknown size. Otherwise it holds only what the server was seen to hold."""


@dataclass(slots=True)
class _Talk:
    """How far one conversation has got. The mappings are by turn."""

    conversation: Conversation
    asks: Sequence[Ask]
    position: int
    lane: "_Pacer"
    started_s: float
    ended_s: dict[int, float] = field(default_factory=dict)
    given_up: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Sent:
    talk: _Talk
    turn: int
    replica: int
    due_s: float
    sent_s: float


class Traffic:
    """One simulated run. `asks` has a row for each conversation of the plan, with a value for each turn.

    Without `times_chunks`, a record has only its first and last chunk, which is quicker and gives no ITL.
    """

    def __init__(
        self, plan: Plan, asks: Sequence[Sequence[Ask]], fleet: Fleet, *, times_chunks: bool = False
    ) -> None:
        self.clock, self._plan, self._fleet = Clock(), plan, fleet
        self._ended: list[Record] = []
        self._sample_weight = 1 + sum(ask.output for row in asks for ask in row) // TIMED_TOKENS
        self._sampler = random.Random(0)
        self._random = random.Random(plan.seed)
        self._has_cache = bool(fleet.profile.prefix_cache) and any(row[0].prefix for row in asks)
        room = fleet.model.rules.kv or (
            math.inf if fleet.is_cache_endless else fleet.profile.range.held_tokens
        )
        self.servers = [
            Server(
                fleet.model,
                self.clock,
                self._end,
                PrefixCache(room) if self._has_cache else None,
                times_tokens=times_chunks,
            )
            for _ in range(fleet.replicas)
        ]
        rows = iter(asks)
        for lane in plan.lanes:
            _Pacer(lane, [next(rows) for _ in lane.conversations], self)

    def records(self, on_sample: Callable[[Sample], None] | None = None) -> Iterator[Record]:
        """Runs the simulation as its records are read."""
        until_s, goes_on = 0.0, True
        while goes_on:
            goes_on = self.clock.run(until_s)
            if on_sample:
                on_sample(self._sample(round(until_s if goes_on else self.clock.now_s, 3)))
            yield from self._ended
            self._ended.clear()
            until_s += max(LEAST_SAMPLE_GAP_S, SAMPLE_GAP_SHARE * until_s)

    @property
    def logs(self) -> list[Floats]:
        return [server.log for server in self.servers]

    def _sample(self, at_s: float) -> Sample:
        values: dict[str, float] = {
            "running": sum(each.running for each in self.servers),
            "queued": sum(len(each.waiting) for each in self.servers),
        }
        if kv := self._fleet.model.rules.kv:
            held = sum(each.held_tokens for each in self.servers)
            values["kv_cache_usage"] = round(min(max(held, 0) / kv / len(self.servers), 1), 4)
            values["preemptions"] = sum(each.preemptions for each in self.servers)
        return Sample(at_s, values)

    def send(self, talk: _Talk, turn: int, due_s: float) -> None:
        ask, planned, replica = (
            talk.asks[turn],
            talk.conversation.turns[turn],
            self._route(talk.position, turn),
        )
        sent = _Sent(talk, turn, replica, due_s, self.clock.now_s)
        output = min(ask.output, planned.cancel_after_tokens or ask.output)
        request = Request(ask.prompt, output, sent, self._random.choice(self._fleet.profile.tokens_per_step))
        request.prefix = ask.prefix
        self.servers[replica].send(request)
        if planned.cancel_after_s is not None:
            self.clock.at(sent.sent_s + planned.cancel_after_s, self.servers[replica].abort, request)

    def _route(self, position: int, turn: int) -> int:
        count, routing = len(self.servers), self._fleet.routing
        if routing == "least_loaded":
            in_turn = ((position + each) % count for each in range(count))
            return min(in_turn, key=lambda each: self.servers[each].in_flight)
        return (position + (0 if routing == "sticky" else turn)) % count

    def _end(self, request: Request) -> None:
        sent: _Sent = request.owner
        talk, sent_s = sent.talk, sent.sent_s
        record = self._blank(talk, sent.turn)
        record.replica = sent.replica if len(self.servers) > 1 else None
        record.stage = self._plan.stage_at(sent.due_s)
        record.scheduled_s, record.ended_s = round(sent.due_s, 6), round(request.last_s, 6)
        record.ready_s = record.started_s = record.sent_s = round(sent_s, 6)
        is_whole = request.made >= talk.asks[sent.turn].output - 1e-6
        if is_whole:
            record.status, record.finish_reason, record.token_source = "ok", "length", "usage"
            record.prompt_tokens, record.output_tokens = request.prompt, request.output
            record.cached_tokens = request.cached if self._has_cache else None
            record.e2el_ms = round(1000 * (request.last_s - sent_s), 3)
        else:
            talk.given_up.add(sent.turn)
        if record.streamed and request.made:
            record.ttft_ms, record.first_chunk_tokens = round(1000 * (request.first_s - sent_s), 3), 1
            record.first_answer_ms = record.ttft_ms
            if request.token_s:
                self._time_chunks(record, np.concatenate(request.token_s) - sent_s)
            else:
                record.chunks_timed, record.chunk_ms = (
                    False,
                    [record.ttft_ms, record.e2el_ms or record.ttft_ms],
                )
        self._ended.append(record)
        talk.lane.end_turn(talk, sent.turn, was_sent=True)

    def _time_chunks(self, record: Record, times_s: Floats) -> None:
        if self._sampler.random() * self._sample_weight < 1:
            record.sample_weight = self._sample_weight
        else:
            record.chunks_timed, record.first_answer_ms = False, None
            if len(times_s) > FIRST_CHUNKS:
                record.untimed_chunks = len(times_s) - FIRST_CHUNKS
                record.last_untimed_chunk_ms = round(1000 * float(times_s[-1]), 3)
                times_s = times_s[:FIRST_CHUNKS]
        record.chunk_ms = (1000 * times_s).round(3).tolist()

    def skip(self, talk: _Talk, turn: int) -> None:
        """The turn needs an answer that its user did not wait for."""
        talk.given_up.add(turn)
        self._ended.append(self._blank(talk, turn))
        talk.lane.end_turn(talk, turn, was_sent=False)

    def _blank(self, talk: _Talk, turn: int) -> Record:
        conversation, planned = talk.conversation, talk.conversation.turns[turn]
        record = Record(conversation.request_id(turn), "gave_up", conversation=conversation.id, turn=turn)
        record.category, record.tenant = conversation.category, conversation.tenant
        record.endpoint, record.streamed = planned.endpoint, bool(planned.stream)
        record.timed, record.max_tokens = planned.at_s is not None, planned.max_tokens
        if planned.recorded and planned.recorded.status in ("ok", None):
            record.recorded_ttft_ms, record.recorded_e2el_ms = (
                planned.recorded.ttft_ms,
                planned.recorded.e2el_ms,
            )
        return record


class _Pacer:
    """In an open loop a slot is held by a request. In a closed loop it is held by a whole conversation."""

    def __init__(self, lane: Lane, asks: Sequence[Sequence[Ask]], traffic: Traffic) -> None:
        self._lane, self._asks, self._traffic, self._clock = lane, asks, traffic, traffic.clock
        self._is_open, self._slots = lane.is_open_loop, None
        if not self._is_open or lane.concurrency:
            steps = [(0.0, lane.concurrency or 0)] if self._is_open else lane.user_steps()
            self._slots = slots = Slots([(at_s, min(users, lane.num_requests)) for at_s, users in steps])
            for at_s, _ in steps:
                self._clock.at(at_s, lambda now_s: slots.advance(now_s, 0), at_s)
        self._await(0)

    def _await(self, position: int) -> None:
        """Only the next conversation waits for its time or its user, so a long plan makes no long queue of events."""
        if position < len(self._asks):
            at_s = self._lane.conversations[position].turns[0].at_s or 0.0
            self._clock.at(
                max(at_s, self._clock.now_s), self._start if self._is_open else self._seat, position
            )

    def _seat(self, position: int) -> None:
        assert self._slots
        self._slots.ask((0, position), lambda _: self._start(position))

    def _start(self, position: int) -> bool:
        now_s, conversation = self._clock.now_s, self._lane.conversations[position]
        if not self._is_open and now_s >= (self._lane.duration_s or math.inf):
            return False
        talk = _Talk(conversation, self._asks[position], position, self, now_s)
        self._depart((talk, 0, now_s))
        self._await(position + 1)
        for turn in range(1, len(conversation.turns)):
            if not conversation.waits_for(turn):
                self._take_turn(talk, turn, now_s)
        return True

    def _take_turn(self, talk: _Talk, turn: int, free_s: float) -> None:
        planned = talk.conversation.turns[turn]
        if talk.given_up and talk.given_up.intersection(talk.conversation.live_answers(turn)):
            self._clock.at(free_s, partial(self._traffic.skip, talk), turn)
        else:
            due_s = free_s + planned.think_s if planned.at_s is None else planned.at_s
            self._clock.at(max(due_s, free_s), self._depart, (talk, turn, due_s))

    def _depart(self, departure: tuple[_Talk, int, float]) -> None:
        def send(_: float) -> bool:
            self._traffic.send(*departure)
            return True

        if self._is_open and self._slots:
            self._slots.ask((departure[2], departure[0].position), send)
        else:
            self._traffic.send(*departure)

    def end_turn(self, talk: _Talk, turn: int, *, was_sent: bool) -> None:
        now_s, conversation = self._clock.now_s, talk.conversation
        talk.ended_s[turn] = now_s
        if self._slots and (was_sent if self._is_open else len(talk.ended_s) == len(conversation.turns)):
            self._slots.release(now_s)
        for later in range(turn + 1, len(conversation.turns)):
            if turn in (earlier := conversation.waits_for(later)) and all(
                each in talk.ended_s for each in earlier
            ):
                self._take_turn(talk, later, now_s)
