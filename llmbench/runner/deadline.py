"""`verdict.deadline_s`: a limit on the whole command, by the clock."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# The time that is kept for the answer, the reports and MLflow. A short deadline keeps a share of itself.
RESERVE_S = 10.0
MAX_RESERVE_SHARE = 0.3
GRACE_SHARE = 0.3  # of the reserve; a round that takes longer than foreseen may use it
RING_AGAIN_S = 1.0


@dataclass(frozen=True)
class Deadline:
    limit_s: float
    started_s: float
    """When the command began, on the monotonic clock."""

    def load_left_s(self) -> float:
        """The time in which load can still be planned."""
        return self.started_s + self.limit_s - self._reserve_s - time.monotonic()

    def left_s(self) -> float:
        """The time until whatever still runs is stopped, such as a request to a server that hangs."""
        return self.load_left_s() + GRACE_SHARE * self._reserve_s

    @contextmanager
    def alarm(self, ring: Callable[[], None]) -> Iterator[None]:
        """Calls `ring` when no time is left. On the main thread it goes on ringing, and may raise to end a call.

        Python lets no other thread be interrupted, so there a call that blocks runs to its own timeout.
        """
        wait_s = max(self.left_s(), 1e-3)
        if threading.current_thread() is not threading.main_thread():
            (timer := threading.Timer(wait_s, ring)).start()
            try:
                yield
            finally:
                timer.cancel()
            return
        handler = signal.signal(signal.SIGALRM, lambda *_: ring())
        callers_timer, set_s = signal.setitimer(signal.ITIMER_REAL, wait_s, RING_AGAIN_S), time.monotonic()
        try:
            yield
        finally:
            delay_s = callers_timer[0] and max(callers_timer[0] - (time.monotonic() - set_s), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, delay_s, callers_timer[1])
            signal.signal(signal.SIGALRM, handler)

    @property
    def _reserve_s(self) -> float:
        return min(RESERVE_S, MAX_RESERVE_SHARE * self.limit_s)
