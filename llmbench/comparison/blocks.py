"""Cuts a plan into short blocks, each of which must measure what a long run would.

A block starts on an idle server and ends on a draining one, and a long run spends almost no time in either state.
So a block is padded: a lead-in before the measured requests and a lead-out after them are sent, but not measured.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from typing import Literal

from msgspec.structs import replace

from llmbench.core.errors import UserError
from llmbench.core.plan import Conversation, Lane, Plan
from llmbench.core.records import Block, Record

GOLDEN_STEP = (math.sqrt(5) - 1) / 2  # steps of this share spread any number of blocks evenly over the plan
LEAD_OUT_WAVES = 8
RECORD_TIMES = ("scheduled_s", "ready_s", "started_s", "sent_s", "ended_s")

Vary = Callable[[Conversation, int], Conversation]
"""Gives a conversation as it is to be sent on a given lap of the plan, counting from 0 in each block."""


@dataclass(frozen=True)
class CountedShape:
    """The block of a closed loop: a number of conversations. If it is padded, each user first sends one more."""

    conversations: int
    is_padded: bool


@dataclass(frozen=True)
class TimedShape:
    """The block of an open loop or a mix: a window of the plan's own time."""

    lead_in_s: float
    window_s: float
    background_rate: float = 0.0
    """The most conversations a second that a closed-loop tenant may need."""

    @property
    def end_s(self) -> float:
        return self.lead_in_s + self.window_s

    @property
    def lead_out_s(self) -> float:
        return 4 * self.lead_in_s


Shape = CountedShape | TimedShape


def is_timed(plan: Plan) -> bool:
    """Whether blocks are windows of time. A closed loop is cut by count, as is a plan that sends all at once."""
    return plan.mix is not None or _lap_s(plan.lanes[0]) > 0


def users(plan: Plan | Lane) -> int:
    """How many conversations a counted plan, or a closed-loop lane, starts at once."""
    lane = plan.lanes[0] if isinstance(plan, Plan) else plan
    everything = len(lane.conversations)
    return everything if lane.is_open_loop else min(lane.concurrency or everything, everything)


def arrival_rate(plan: Plan) -> float | None:
    """Conversations a second. In a mix, it is the rate of the slowest open-loop tenant."""
    parts = [part for part in plan.lanes if _lap_s(part)]
    return min((len(part.conversations) / _lap_s(part) for part in parts), default=None)


def refuse_uncuttable(plan: Plan) -> None:
    for part in plan.lanes:
        if part.stages:
            raise UserError(
                "verdict=paired cuts the workload into short blocks, which would lose the order of "
                "workload.stages. Compare whole runs instead, with repeat=0,1,2,3,4 as the first key"
            )
        if part.tenant and part.is_open_loop and not _lap_s(part):
            raise UserError(
                f"The tenant {part.tenant} sends everything at once, which verdict=paired can't cut into blocks. "
                "Give it a finite rate, or a concurrency and no rate"
            )


@dataclass
class OpenBlock:
    """A block that is being sent. It sees each record, and ends the load once the measured requests have ended."""

    plan: Plan
    shape: Shape
    measured: set[str]
    """The ids of the measured conversations. A closed-loop tenant's conversation is added when it ends, if it
    began within the window."""
    records: list[Record] = field(default_factory=list)
    pause_s: float = 0.0
    """The time by the clock that it took to start and to end, in which it sent no load."""

    def __post_init__(self) -> None:
        self._turns_left = Counter({each.id: len(each.turns) for each in self.plan.conversations})
        self._times_s: dict[str, tuple[float, float]] = {}
        self._unended = set(self.measured)
        closed = [part for part in self.plan.lanes if part.tenant and not part.is_open_loop]
        self._background = {each.id for part in closed for each in part.conversations}
        self._background_users_left = sum(map(users, closed))
        self._is_ended = False

    def note(self, record: Record) -> None:
        if self._is_ended or (name := record.conversation) is None:
            return
        self.records.append(record)
        if record.scheduled_s is not None and record.ended_s is not None:
            first_s, last_s = self._times_s.get(name, (math.inf, -math.inf))
            self._times_s[name] = min(first_s, record.scheduled_s), max(last_s, record.ended_s)
        self._turns_left[name] -= 1
        if self._turns_left[name]:
            return
        self._unended.discard(name)
        if name in self._background and name in self._times_s and isinstance(self.shape, TimedShape):
            first_s, last_s = self._times_s[name]
            if self.shape.lead_in_s <= first_s < self.shape.end_s:
                self.measured.add(name)
            self._background_users_left -= first_s < self.shape.end_s <= last_s

    def ending(self, elapsed_s: float) -> Literal["cancel"] | None:
        has_lead_out = len(self.measured) < len(self._turns_left)
        self._is_ended = has_lead_out and not self._unended and self._background_users_left <= 0
        return "cancel" if self._is_ended else None

    @property
    def measured_records(self) -> list[Record]:
        return [record for record in self.records if record.conversation in self.measured]

    @property
    def load_s(self) -> float:
        return max((last_s for _, last_s in self._times_s.values()), default=0.0)

    @property
    def is_padded(self) -> bool:
        return isinstance(self.shape, TimedShape) or self.shape.is_padded

    @property
    def lead_in_s(self) -> float:
        if isinstance(self.shape, TimedShape):
            return self.shape.lead_in_s
        return min(
            (first_s for name, (first_s, _) in self._times_s.items() if name in self.measured), default=0.0
        )

    @property
    def busy_s(self) -> float:
        """The time that each user spent on measured conversations, on average."""
        spent_s = sum(last - first for name, (first, last) in self._times_s.items() if name in self.measured)
        return spent_s / users(self.plan)

    @property
    def span_s(self) -> float:
        """The time that the measured requests would take up in a long run. Throughputs are divided by it."""
        if isinstance(self.shape, TimedShape):
            return self._departure_span_s(self.shape)
        # By Little's law, a closed loop's throughput is its users over the time that a conversation takes.
        return self.busy_s if self.shape.is_padded else self.load_s

    def placed(self, number: int, started_s: float) -> tuple[Block, list[Record]]:
        """The block and its measured records as a run saves them: in round `number`, starting at `started_s`."""
        window_s = self.shape.window_s if isinstance(self.shape, TimedShape) else None
        records = []
        for record in self.measured_records:
            times_s = {name: at_s for name in RECORD_TIMES if (at_s := getattr(record, name)) is not None}
            shifted_s = {name: round(started_s + at_s, 6) for name, at_s in times_s.items()}
            records.append(replace(record, round=number, **shifted_s))
        return Block(number, started_s, self.load_s, self.span_s, window_s, self.lead_in_s), records

    def _departure_span_s(self, shape: TimedShape) -> float:
        """The time that the server took to complete as many conversations as arrived in the window.

        It is longer than the window if the server falls behind.
        """
        ends_s = sorted(last_s for name, (_, last_s) in self._times_s.items() if not self._turns_left[name])
        before = sum(first_s < shape.lead_in_s for first_s, _ in self._times_s.values())
        last = min(before + len(self.measured), len(ends_s)) - 1
        first = last - len(self.measured)
        return ends_s[last] - ends_s[first] if self.measured and first >= 0 else shape.window_s


def cut_block(plan: Plan, shape: Shape, number: int, vary: Vary) -> OpenBlock:
    """The block of round `number`. Every variant gets the same part of its plan in that round."""
    position = number * GOLDEN_STEP % 1

    def take(part: Lane, places: Sequence[int]) -> list[Conversation]:
        """Past its end the plan starts again, with other prompts, since the server may have cached the first."""
        size, taken = len(part.conversations), []
        for place in places:
            lap = (place - places[0]) // size
            conversation = vary(part.conversations[place % size], lap)
            taken.append(replace(conversation, id=f"{conversation.id}@{number}.{lap}"))
        return taken

    if isinstance(shape, CountedShape):
        lead_in = users(plan) if shape.is_padded else 0
        lead_out = LEAD_OUT_WAVES * lead_in if lead_in > 1 else 0
        start = 0 if plan.is_open_loop else int(position * len(plan.conversations))
        taken = take(plan.lanes[0], range(start - lead_in, start + shape.conversations + lead_out))
        block = replace(plan.lanes[0], conversations=tuple(taken), duration_s=None)
        if not plan.is_open_loop:
            block = replace(block, concurrency=users(plan))
        return OpenBlock(
            Plan.of(block), shape, {each.id for each in islice(taken, lead_in, lead_in + shape.conversations)}
        )
    parts, measured = {}, set[str]()
    for part in plan.lanes:
        until_s = shape.end_s + shape.lead_out_s
        if part.is_open_loop:
            arrivals = list(takewhile(lambda each: each[1] < until_s, _arrivals(part, position, shape)))  # noqa: B023
            taken = take(part, [place for place, _ in arrivals])
            taken = [_starting_at(each, at_s) for each, (_, at_s) in zip(taken, arrivals, strict=True)]
            measured |= {each.id for each in taken if shape.lead_in_s <= _start_s(each) < shape.end_s}
            parts[part.tenant] = replace(part, conversations=tuple(taken), duration_s=None)
        else:
            start = int(position * len(part.conversations))
            needed = LEAD_OUT_WAVES * users(part) + math.ceil(until_s * shape.background_rate)
            taken = take(part, range(start, start + needed))
            parts[part.tenant] = replace(
                part, conversations=tuple(taken), concurrency=users(part), duration_s=until_s
            )
    sending = tuple(part for name, part in parts.items() if part.conversations or name is None)
    return OpenBlock(replace(plan, lanes=sending), shape, measured)


def _arrivals(part: Lane, position: float, shape: TimedShape) -> Iterator[tuple[int, float]]:
    """Each conversation's place in the endlessly repeated plan, and its time in the block."""
    size, lap_s = len(part.conversations), _lap_s(part)
    origin_s = _start_s(part.conversations[0]) + (position * lap_s - shape.lead_in_s) % lap_s
    for place in count(bisect_left(part.conversations, origin_s, key=_start_s)):
        yield place, _start_s(part.conversations[place % size]) + place // size * lap_s - origin_s


def _starting_at(conversation: Conversation, at_s: float) -> Conversation:
    shift_s = at_s - _start_s(conversation)
    turns = [
        turn if turn.at_s is None else replace(turn, at_s=turn.at_s + shift_s) for turn in conversation.turns
    ]
    return replace(conversation, turns=tuple(turns))


def _start_s(conversation: Conversation) -> float:
    return conversation.turns[0].at_s or 0.0


def _lap_s(part: Lane) -> float:
    """The time from the first arrival to one mean gap after the last. It is 0 for a closed loop."""
    size = len(part.conversations)
    return (_start_s(part.conversations[-1]) - _start_s(part.conversations[0])) * size / max(size - 1, 1)
