"""A driver on a thread of its own, behind the few calls that a pool makes from another process."""

import queue
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from llmbench.load.driver import Hooks, drive
from llmbench.load.shard import Shard
from llmbench.records import Record, WorkerStats

SEND_BACK_EVERY_S = 0.05

Report = list[Record] | WorkerStats


class WorkerLostError(Exception):
    pass


class RemoteWorker(Protocol):
    """A `Worker` in another process. Any call but `stop` may raise WorkerLostError."""

    def clock(self) -> float: ...
    def prepare(self, shard: Shard) -> None: ...
    def run(self, origin_s: float) -> Iterator[Report]: ...
    def stop(self, reason: str) -> None: ...


class Worker:
    """Call `prepare`, then `run` with the origin on this host's `clock`. `stop` may come at any time."""

    def __init__(self) -> None:
        self._ready = threading.Event()
        self._origins: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._records: queue.SimpleQueue[Record] = queue.SimpleQueue()
        self._stop_reason: str | None = None
        self._outcome: WorkerStats | Exception | None = None

    def clock(self) -> float:
        return time.monotonic()

    def prepare(self, shard: Shard) -> None:
        threading.Thread(target=self._drive, args=(shard,), daemon=True).start()
        self._ready.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome

    def run(self, origin_s: float) -> Iterator[Report]:
        """Yields records in batches as they finish, and its statistics last."""
        self._origins.put(origin_s)
        outcome = None
        while outcome is None:
            time.sleep(SEND_BACK_EVERY_S)
            outcome = self._outcome
            if batch := [self._records.get() for _ in range(self._records.qsize())]:
                yield batch
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome

    def stop(self, reason: str) -> None:
        self._stop_reason = reason

    def _drive(self, shard: Shard) -> None:
        try:
            self._outcome = drive(
                shard, Hooks(self._await_origin, self._records.put, lambda: self._stop_reason)
            )
        except Exception as fault:
            self._outcome = fault
        self._ready.set()

    def _await_origin(self, _lead_s: float) -> float:
        self._ready.set()
        return self._origins.get()
