"""An event loop that writes requests on time, and gives its spare moments to one job of low priority.

asyncio's own timers run after whatever is already queued, and a sleeping thread wakes about 0.1 ms late. So
writes are made from inside the selector: shortly before a deadline it keeps the loop from starting other
work, and it waits out the last moment without sleeping.
"""

import asyncio
import heapq
import math
import select
import selectors
import time
from collections.abc import Callable
from itertools import count

MAX_SELECT_DESCRIPTOR = 1023
KEEP_CLEAR_S = 0.001  # queued work could outlast a deadline that is this close, so it waits
SPIN_S = 0.00013
MIN_SLEEP_S = 0.00005  # a shorter wait found its data already there
MAX_OVERSLEEP_S = 0.0005

SpareTimeJob = Callable[[float], float]
"""Gets the seconds that the loop would sleep. Returns how long until it wants to run again, or 0 if it has
given the loop something to do."""


class _Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.spare_time_job: SpareTimeJob | None = None
        self.nap_s = 0.0
        self.writes: list[tuple[float, int, Callable[[], None]]] = []
        self.unseen_since_s = self._polled_s = time.monotonic()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        now_s = time.monotonic()
        until_s = math.inf if timeout is None else now_s + timeout
        if self.writes:
            deadline_s = self.writes[0][0]
            if deadline_s - now_s < (KEEP_CLEAR_S if timeout == 0 else SPIN_S):
                self._write_at(deadline_s)
                return self._wait(0)
            until_s = min(until_s, deadline_s - SPIN_S)
        while True:
            wait_s = until_s - time.monotonic()
            again_s = math.inf if self.spare_time_job is None else self.spare_time_job(wait_s)
            wait_s = until_s - time.monotonic()
            events = self._wait(max(0, min(wait_s, again_s)))
            if events or not 0 < again_s < wait_s:
                break
        if not events and self.writes and self.writes[0][0] - time.monotonic() < SPIN_S:
            self._write_at(self.writes[0][0])
        return events

    def until_next_write_s(self) -> float:
        return self.writes[0][0] - SPIN_S - time.monotonic() if self.writes else math.inf

    def _wait(self, wait_s: float) -> list[tuple[selectors.SelectorKey, int]]:
        if self.nap_s and wait_s > 0:
            if events := self._wait(0):
                return events
            time.sleep(max(0, min(self.nap_s, self.until_next_write_s())))
            wait_s = 0
        began_s, events = time.monotonic(), self._poll(wait_s)
        now_s = time.monotonic()
        was_woken = MIN_SLEEP_S < now_s - began_s < wait_s + MAX_OVERSLEEP_S
        self.unseen_since_s, self._polled_s = now_s if was_woken else self._polled_s, now_s
        return events

    def _poll(self, wait_s: float) -> list[tuple[selectors.SelectorKey, int]]:
        if 0 < wait_s < math.inf and self.fileno() <= MAX_SELECT_DESCRIPTOR:
            # epoll rounds a timeout up to a whole millisecond. select, waiting on epoll, does not.
            if not select.select([self], [], [], wait_s)[0]:
                return []
            wait_s = 0
        return super().select(None if wait_s == math.inf else wait_s)

    def _write_at(self, deadline_s: float) -> None:
        while (spare_s := deadline_s - SPIN_S - time.monotonic()) > 0:
            again_s = math.inf if self.spare_time_job is None else self.spare_time_job(spare_s)
            time.sleep(max(0, min(again_s, deadline_s - SPIN_S - time.monotonic())))
        while time.monotonic() < deadline_s:
            pass
        while self.writes and self.writes[0][0] <= time.monotonic():
            heapq.heappop(self.writes)[2]()


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._own_selector = _Selector()
        self._write_numbers = count()
        super().__init__(self._own_selector)

    def write_at(self, deadline_s: float, write: Callable[[], None]) -> None:
        """Calls `write` at the deadline, ahead of all other work. It must be quick, and must not raise."""
        heapq.heappush(self._own_selector.writes, (deadline_s, next(self._write_numbers), write))

    @property
    def unseen_since_s(self) -> float:
        """The earliest time at which the data that the loop is now reading can have arrived."""
        return self._own_selector.unseen_since_s

    def until_next_write_s(self) -> float:
        return self._own_selector.until_next_write_s()

    def set_nap(self, seconds: float) -> None:
        """Makes an idle loop sleep this long, or until a write, since waking for each packet and timer is costly."""
        self._own_selector.nap_s = seconds

    def set_spare_time_job(self, job: SpareTimeJob | None) -> None:
        self._own_selector.spare_time_job = job

    def stop_watching(self, descriptor: int) -> Callable[[], object]:
        """Hides a socket from its transport, even from one under TLS. Returns the call that undoes this."""
        key = self._own_selector.unregister(descriptor)
        return lambda: self._own_selector.register(key.fileobj, key.events, key.data)
