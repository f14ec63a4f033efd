"""Decides when each request of a lane goes. It uses only its event loop's clock, so tests can simulate time.

Times count from the run's origin, so that lateness never adds up. Each request is handed to the courier a
little before it is due, and the courier keeps the exact moment.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from llmbench.core.plan import Conversation, Message
from llmbench.core.records import Status
from llmbench.endpoints.target import Request
from llmbench.load.shard import Lane
from llmbench.load.slots import Order, Slots

STARTS_AT_ONCE = 16  # a burst starts in groups, so that its first requests leave before its last are set up


@dataclass(frozen=True, slots=True)
class Departure:
    """A request that is ready to be sent. `due_s` is its scheduled time."""

    conversation: Conversation
    position: int
    turn: int
    request: Request
    due_s: float
    ready_s: float
    """When it is written. That is later than `due_s` if it had to wait for a slot or for an earlier turn."""


@dataclass(frozen=True, slots=True)
class Arrival:
    """How and when a request ended."""

    status: Status
    ended_s: float
    answer: Message | None = None


class Courier(Protocol):
    @property
    def lead_s(self) -> float:
        """How long before it is due a request should be handed over."""

    def encode(self, conversation: Conversation, turn: int, answers: Sequence[Message | None]) -> Request: ...

    async def send(self, departure: Departure, on_end: Callable[[float], None] | None) -> Arrival:
        """`on_end` is told when the reply ended, before the reply is decoded."""

    def skip(self, conversation: Conversation, turn: int, cause: Status) -> None:
        """Records a turn as not sent. It needs the answer of an earlier turn, which ended with `cause`."""


@dataclass(slots=True)
class _Progress:
    """How far one conversation has got. The mappings are by turn."""

    conversation: Conversation
    position: int
    started_s: float
    answers: list[Message | None]
    ended_s: dict[int, float] = field(default_factory=dict)
    failures: dict[int, Status] = field(default_factory=dict)


class Pacer:
    """In an open loop a slot is held by a request. In a closed loop it is held by a whole conversation."""

    def __init__(
        self,
        lane: Lane,
        slots: Slots,
        first_requests: Callable[[], Request],
        courier: Courier,
        origin_s: float,
        should_drain: Callable[[], bool],
    ) -> None:
        self._lane, self._slots, self._first_requests, self._courier = lane, slots, first_requests, courier
        self._origin_s, self._should_drain = origin_s, should_drain
        self._loop = asyncio.get_running_loop()
        self._caps_requests = lane.is_open_loop and lane.cap is not None
        self._end_s = math.inf if lane.duration_s is None else lane.duration_s
        self._starter: asyncio.Task[None] | None = None
        self._tickets: deque[asyncio.Future[float]] = deque()
        self._asked = 0

    async def run(self) -> None:
        async with asyncio.TaskGroup() as helpers:
            async with asyncio.TaskGroup() as conversations:
                self._starter = conversations.create_task(self._start_conversations(conversations))
                stepper = helpers.create_task(self._follow_steps())
            stepper.cancel()

    def drain(self) -> None:
        """Starts no further conversation."""
        if self._starter is not None:
            self._starter.cancel()

    async def _follow_steps(self) -> None:
        while (next_s := self._slots.advance(self._now_s(), self._courier.lead_s)) is not None:
            await asyncio.sleep(next_s - self._now_s())

    async def _start_conversations(self, tasks: asyncio.TaskGroup) -> None:
        deadline = None if self._end_s == math.inf else self._origin_s + self._end_s
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline):
                    await self._start_each(tasks)
        finally:
            for ticket in self._tickets:
                if not ticket.cancel() and not ticket.cancelled():
                    self._slots.release(ticket.result())

    async def _start_each(self, tasks: asyncio.TaskGroup) -> None:
        lane = self._lane
        for index, (conversation, position) in enumerate(
            zip(lane.conversations, lane.positions, strict=True)
        ):
            due_s = ready_s = conversation.turns[0].at_s or 0.0
            if lane.is_open_loop:
                await self._sleep_until_near(due_s)
            if lane.cap is not None:
                # Waiting here, before a task is made, means that a long queue holds no encoded bodies.
                self._ask_for_slots(index, lane.cap)
                ready_s = max(due_s, await self._tickets[0])
            if ready_s >= self._end_s or self._should_drain():
                return
            if lane.cap is not None:
                self._tickets.popleft()
            due_s = due_s if lane.is_open_loop else ready_s
            first = Departure(conversation, position, 0, self._first_requests(), due_s, ready_s)
            tasks.create_task(self._converse(first))
            if (index + 1) % STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _ask_for_slots(self, index: int, cap: int) -> None:
        """Asks ahead for the next conversations too, because a slot from another process takes time to come."""
        lane, near_s = self._lane, self._now_s() + self._courier.lead_s
        while self._asked < min(index + max(cap, 1), len(lane.conversations)):
            due_s = lane.conversations[self._asked].turns[0].at_s or 0.0
            if self._asked > index and lane.is_open_loop and due_s > near_s:
                return
            self._tickets.append(self._ticket((due_s, lane.positions[self._asked])))
            self._asked += 1

    async def _converse(self, first: Departure) -> None:
        conversation = first.conversation
        progress = _Progress(conversation, first.position, first.due_s, [None] * len(conversation.turns))
        if conversation.is_sequential:
            await self._send(progress, first)
            for turn in range(1, len(conversation.turns)):
                await self._take_turn(progress, turn, [])
        else:
            async with asyncio.TaskGroup() as group:
                turns = [group.create_task(self._send(progress, first))]
                for turn in range(1, len(conversation.turns)):
                    earlier = [turns[each] for each in conversation.waits_for(turn)]
                    turns.append(group.create_task(self._take_turn(progress, turn, earlier)))
        if not self._lane.is_open_loop:
            self._slots.release(max(progress.ended_s.values()))

    async def _take_turn(self, progress: _Progress, index: int, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:
            await asyncio.wait(earlier)
        conversation, turn = progress.conversation, progress.conversation.turns[index]
        free_s = max(
            (progress.ended_s[each] for each in conversation.waits_for(index)), default=progress.started_s
        )
        needed = conversation.live_answers(index) if progress.failures else []
        if causes := [progress.failures[each] for each in needed if each in progress.failures]:
            progress.ended_s[index], progress.failures[index] = free_s, causes[0]
            self._courier.skip(conversation, index, causes[0])
            return
        due_s = free_s + turn.think_s if turn.at_s is None else turn.at_s
        request = self._courier.encode(conversation, index, progress.answers)
        await self._sleep_until_near(due_s)
        ready_s = max(due_s, free_s)
        if self._caps_requests:
            ready_s = max(ready_s, await self._ticket((due_s, progress.position)))
        await self._send(progress, Departure(conversation, progress.position, index, request, due_s, ready_s))

    async def _send(self, progress: _Progress, departure: Departure) -> None:
        arrival = await self._courier.send(departure, self._slots.release if self._caps_requests else None)
        progress.ended_s[departure.turn], progress.answers[departure.turn] = arrival.ended_s, arrival.answer
        if arrival.status != "ok":
            progress.failures[departure.turn] = arrival.status

    def _ticket(self, order: Order) -> asyncio.Future[float]:
        """Resolves when a slot is granted, to the time since which that slot has been free."""
        ticket: asyncio.Future[float] = self._loop.create_future()

        def grant(free_s: float) -> bool:
            if not ticket.cancelled():
                ticket.set_result(free_s)
            return not ticket.cancelled()

        self._slots.ask(order, grant)
        return ticket

    async def _sleep_until_near(self, due_s: float) -> None:
        if (wait_s := due_s - self._courier.lead_s - self._now_s()) > 0:
            await asyncio.sleep(wait_s)

    def _now_s(self) -> float:
        return self._loop.time() - self._origin_s
