"""The slots of a concurrency cap, in one process or shared among workers. Times count from the run's origin."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

Order = tuple[float, int]
"""When a request is due, and its conversation's place in the plan. The lowest is served first."""
Grant = Callable[[float], bool]
"""Takes the time at which the slot became free. Returns False if the request no longer wants a slot."""
Steps = Sequence[tuple[float, int]]
"""Pairs of a time and the number of slots from that time on."""


class Slots:
    def __init__(self, steps: Steps) -> None:
        self._steps = deque(steps)
        self._limit = 0
        self._excess = 0  # slots in use beyond a lowered limit, which vanish as they are released
        self._free_since_s: deque[float] = deque()
        self._waiting: list[tuple[Order, int, Grant]] = []
        self._arrivals = count()

    def ask(self, order: Order, grant: Grant) -> None:
        heapq.heappush(self._waiting, (order, next(self._arrivals), grant))
        if self._free_since_s:
            self.release(self._free_since_s.popleft())

    def release(self, free_s: float) -> None:
        if self._excess:
            self._excess -= 1
        elif not self._offer(free_s):
            self._free_since_s.append(free_s)

    def advance(self, now_s: float, lead_s: float) -> float | None:
        """Takes the steps that are due, and returns when the next is. New slots come `lead_s` early."""
        while self._steps:
            at_s, limit = self._steps[0]
            if (due_s := at_s - lead_s if limit > self._limit else at_s) > now_s:
                return due_s
            self._steps.popleft()
            for _ in range(limit - self._limit):
                self.release(at_s)
            for _ in range(self._limit - limit):
                if self._free_since_s:
                    self._free_since_s.pop()
                else:
                    self._excess += 1
            self._limit = limit
        return None

    def _offer(self, free_s: float) -> bool:
        while self._waiting:
            if heapq.heappop(self._waiting)[2](free_s):
                return True
        return False


class SlotWanted(NamedTuple):
    lane: int
    order: Order


class SlotReturned(NamedTuple):
    lane: int
    free_s: float


SlotMessage = SlotWanted | SlotReturned


class BorrowedSlots(Slots):
    """A worker's side of a shared cap. It holds no idle slot: what it can't use goes back to the broker.

    With `own_steps`, the worker starts with slots of its own, and passes each from one request to its next
    without asking. A closed loop of a fixed size works so, since a round trip would leave the slot idle.
    """

    def __init__(self, lane: int, own_steps: Steps, tell_broker: Callable[[SlotMessage], None]) -> None:
        super().__init__(own_steps)
        self._lane, self._tell_broker = lane, tell_broker
        self._passes_slots_on = bool(own_steps)
        self._wanted = 0

    def ask(self, order: Order, grant: Grant) -> None:
        super().ask(order, grant)
        if self._wanted < len(self._waiting):
            self._wanted += 1
            self._tell_broker(SlotWanted(self._lane, order))

    def release(self, free_s: float) -> None:
        if not (self._passes_slots_on and self._offer(free_s)):
            self._tell_broker(SlotReturned(self._lane, free_s))

    def receive(self, free_s: float) -> None:
        """The broker has granted a slot."""
        self._wanted -= 1
        if not self._offer(free_s):
            self._tell_broker(SlotReturned(self._lane, free_s))


class SlotBroker:
    """Holds each lane's cap for all workers, and gives a free slot to the request that is first in the plan."""

    def __init__(
        self, steps: Sequence[Steps], held: Counter[tuple[int, int]], grant: Callable[[int, int, float], None]
    ) -> None:
        """`held` counts the slots that each (worker, lane) starts with. `grant` gets those two and a time."""
        self._lanes = [Slots(each) for each in steps]
        self._held, self._grant = held, grant
        self._gone: set[int] = set()

    def hear(self, worker: int, message: SlotMessage) -> None:
        lane = message.lane

        def grant(free_s: float) -> bool:
            if worker in self._gone:
                return False
            self._held[worker, lane] += 1
            self._grant(worker, lane, free_s)
            return True

        if isinstance(message, SlotWanted):
            self._lanes[lane].ask(message.order, grant)
        else:
            self._held[worker, lane] -= 1
            self._lanes[lane].release(message.free_s)

    def reclaim(self, worker: int, now_s: float) -> None:
        """Takes back the slots of a worker that has finished or died."""
        self._gone.add(worker)
        for lane, slots in enumerate(self._lanes):
            for _ in range(self._held.pop((worker, lane), 0)):
                slots.release(now_s)

    def advance(self, now_s: float, lead_s: float) -> float | None:
        due_s = [each.advance(now_s, lead_s) for each in self._lanes]
        return min((each for each in due_s if each is not None), default=None)
