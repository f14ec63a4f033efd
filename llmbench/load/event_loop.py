"""An event loop that wakes on time, and gives its spare moments to one job of low priority."""

import asyncio
import math
import select
import selectors
from collections.abc import Callable

MAX_SELECT_DESCRIPTOR = 1023


class _Selector(selectors.DefaultSelector):
    spare_time_job: Callable[[float], float] | None = None

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        wait_s = math.inf if timeout is None else timeout
        if self.spare_time_job is not None:
            wait_s = min(wait_s, self.spare_time_job(wait_s))
        if 0 < wait_s < math.inf and self.fileno() <= MAX_SELECT_DESCRIPTOR:
            # epoll rounds a timeout up to a whole millisecond. select, waiting on epoll, does not.
            if not select.select([self], [], [], wait_s)[0]:
                return []
            wait_s = 0
        return super().select(None if wait_s == math.inf else wait_s)


class EventLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._own_selector = _Selector()
        super().__init__(self._own_selector)

    def set_spare_time_job(self, job: Callable[[float], float] | None) -> None:
        """The job gets the seconds that the loop would sleep. It returns how long the loop still may."""
        self._own_selector.spare_time_job = job
