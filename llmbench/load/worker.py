"""The object that the main process controls in each worker process or Ray actor. Its driver runs on a thread."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from llmbench.core.records import Record, WorkerStats
from llmbench.load.driver import LoadHooks, drive
from llmbench.load.shard import Shard
from llmbench.load.slots import SlotMessage

News = Record | SlotMessage | WorkerStats
Command = Literal["stop", "drain", "grant"]
"""The methods of `Worker` that may be called while it runs."""


class WorkerLostError(Exception):
    pass


class RemoteWorker(Protocol):
    """A `Worker` in another process. Any call but `tell` may raise WorkerLostError."""

    def clock(self) -> float: ...
    def prepare(self, shard: Shard, shares_caps: bool) -> None: ...
    def run(self, origin_s: float) -> Iterator[list[News]]:
        """Read it no further than the `WorkerStats`, which come last."""

    def tell(self, command: Command, *arguments: object) -> None:
        """Does not wait for the worker."""


class Worker:
    """Call `prepare`, then `run` with the origin on this host's `clock`."""

    def __init__(self) -> None:
        self.on_grant: Callable[[int, float], None]
        self._ready = threading.Event()
        self._origins: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[News | Exception] = queue.SimpleQueue()
        self._stop_reason: str | None = None
        self._is_draining = False
        self._fault: Exception | None = None

    def clock(self) -> float:
        return time.monotonic()

    def prepare(self, shard: Shard, shares_caps: bool) -> None:
        threading.Thread(target=self._drive, args=(shard, shares_caps), daemon=True).start()
        self._ready.wait()
        if self._fault is not None:
            raise self._fault

    def run(self, origin_s: float) -> Iterator[list[News]]:
        """Yields each record as soon as it is finished, so that a crash loses none, and its statistics last."""
        self._origins.put(origin_s)
        while True:
            batch = [self._news.get() for _ in range(max(self._news.qsize(), 1))]
            yield [each for each in batch if not isinstance(each, Exception)]
            if isinstance(batch[-1], Exception):
                raise batch[-1]
            if isinstance(batch[-1], WorkerStats):
                return

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def drain(self) -> None:
        self._is_draining = True

    def grant(self, lane: int, free_s: float) -> None:
        self.on_grant(lane, free_s)

    def tell_broker(self, message: SlotMessage) -> None:
        self._news.put(message)

    def _drive(self, shard: Shard, shares_caps: bool) -> None:
        hooks = LoadHooks(
            self._await_origin, self._news.put, lambda: self._stop_reason, lambda: self._is_draining
        )
        try:
            self._news.put(drive(shard, hooks, self if shares_caps else None))
        except Exception as fault:
            self._fault = fault
            self._news.put(fault)
        self._ready.set()

    def _await_origin(self, _lead_s: float) -> float:
        self._ready.set()
        return self._origins.get()
