"""Sends a plan from this process, from several local processes or from Ray actors, and merges their records."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from msgspec.structs import replace

from llmbench.core.errors import UserError
from llmbench.core.records import Record, WorkerStats
from llmbench.load.driver import LoadHooks, drive
from llmbench.load.http import LEAD_S
from llmbench.load.shard import Shard, split, usable_workers
from llmbench.load.slots import SlotBroker
from llmbench.load.worker import News, RemoteWorker, WorkerLostError
from llmbench.load.worker_count import local_workers, wanted_workers

CLOCK_READINGS = 20
POLL_S = 0.02
REMOTE_LEAD_S = 0.3  # every worker must learn the start time before that time comes


@dataclass(frozen=True)
class LoadResult:
    workers: list[WorkerStats]
    stop_reason: str | None
    """None when the whole plan ran, or when it was drained."""


def run_load(whole: Shard, hooks: LoadHooks) -> LoadResult:
    client = whole.client
    if isinstance(client.workers, int):
        count = client.workers
    else:
        count = local_workers(whole) if client.ray_address is None else wanted_workers(whole)
    count = usable_workers(whole, count)
    if count == 1 and client.ray_address is None:
        stats = drive(whole, hooks)
        return LoadResult([stats], stats.stopped)
    with _open_workers(count, client.ray_address, may_be_fewer=client.workers == "auto") as workers:
        shards = split(whole, len(workers))
        try:
            with ThreadPoolExecutor(len(workers)) as threads:
                list(
                    threads.map(lambda worker, shard: worker.prepare(shard, len(shards) > 1), workers, shards)
                )
            clocks = [measure_clock(worker) for worker in workers]
        except WorkerLostError as fault:
            raise UserError(f"A worker died before the run began: {fault}") from None
        return _Coordinator(whole, shards, workers, clocks, hooks).run()


def measure_clock(worker: RemoteWorker) -> tuple[float, float]:
    """Returns how far the worker's clock is ahead of ours, and the uncertainty: half of the quickest round trip."""
    readings = []
    for _ in range(CLOCK_READINGS):
        before_s, theirs_s, after_s = time.monotonic(), worker.clock(), time.monotonic()
        readings.append(((after_s - before_s) / 2, theirs_s - (before_s + after_s) / 2))
    uncertainty_s, offset_s = min(readings)
    return offset_s, uncertainty_s


def broker_for(whole: Shard, shards: list[Shard], grant: Callable[[int, int, float], None]) -> SlotBroker:
    """The broker starts with the slots that `split` did not deal out to the workers."""
    held = {
        (shard.worker, index): lane.steps[0][1]
        for shard in shards
        for index, lane in enumerate(shard.lanes)
        if lane.steps
    }
    steps = [[] if lane.has_fixed_users or len(shards) == 1 else lane.steps for lane in whole.lanes]
    return SlotBroker(steps, Counter(held), grant)


def _open_workers(
    count: int, ray_address: str | None, may_be_fewer: bool
) -> AbstractContextManager[Sequence[RemoteWorker]]:
    if ray_address is None:
        from llmbench.load.processes import open_processes

        return open_processes(count)
    try:
        from llmbench.load.ray_actors import open_actors
    except ModuleNotFoundError as fault:
        raise UserError(
            f"client.ray_address needs {fault.name}: install llmbench with its `ray` extra"
        ) from None
    return open_actors(count, ray_address, may_be_fewer)


class _Coordinator:
    """Starts all workers at one moment, holds the concurrency caps that they share, and passes their records on."""

    def __init__(
        self,
        whole: Shard,
        shards: list[Shard],
        workers: Sequence[RemoteWorker],
        clocks: list[tuple[float, float]],
        hooks: LoadHooks,
    ) -> None:
        self._shards, self._workers, self._clocks, self._hooks = shards, workers, clocks, hooks
        self._inbox: queue.SimpleQueue[tuple[int, list[News] | Exception]] = queue.SimpleQueue()
        self._stats: dict[int, WorkerStats] = {}
        self._losses: list[str] = []
        self._records: Counter[int] = Counter()
        self._has_stopped = self._has_drained = False
        self._broker = broker_for(whole, shards, lambda worker, *slot: workers[worker].tell("grant", *slot))
        self._origin_s = hooks.origin(REMOTE_LEAD_S)

    def run(self) -> LoadResult:
        for index, (worker, (offset_s, _)) in enumerate(zip(self._workers, self._clocks, strict=True)):
            reports = worker.run(self._origin_s + offset_s)
            threading.Thread(target=self._listen, args=(index, reports), daemon=True).start()
        while len(self._stats) + len(self._losses) < len(self._workers):
            self._pass_on_endings()
            next_step_s = self._broker.advance(self._now_s(), LEAD_S)
            wait_s = POLL_S if next_step_s is None else min(POLL_S, max(next_step_s - self._now_s(), 0))
            try:
                index, report = self._inbox.get(timeout=wait_s)
            except queue.Empty:
                continue
            if isinstance(report, Exception):
                self._lose(index, report)
            else:
                for news in report:
                    self._hear(index, news)
        stats = [self._stats[index] for index in sorted(self._stats)]
        reasons = dict.fromkeys([*(each.stopped for each in stats if each.stopped), *self._losses])
        return LoadResult(stats, "; ".join(reasons) or None)

    def _listen(self, index: int, reports: Iterator[list[News]]) -> None:
        try:
            for report in reports:
                self._inbox.put((index, report))
                if report and isinstance(report[-1], WorkerStats):
                    return  # asking Ray for more after it has shut down would make it connect again
        except Exception as fault:
            self._inbox.put((index, fault))

    def _pass_on_endings(self) -> None:
        stopped_itself = next((each.stopped for each in self._stats.values() if each.stopped), None)
        if not self._has_stopped and (reason := self._hooks.stop_reason() or stopped_itself) is not None:
            self._has_stopped = True
            for worker in self._workers:
                worker.tell("stop", reason)
        if not self._has_drained and self._hooks.should_drain():
            self._has_drained = True
            for worker in self._workers:
                worker.tell("drain")

    def _hear(self, index: int, news: News) -> None:
        if isinstance(news, Record):
            self._records[index] += 1
            self._hooks.on_record(news)
        elif isinstance(news, WorkerStats):
            offset_s, uncertainty_s = self._clocks[index]
            self._stats[index] = replace(news, clock_offset_s=offset_s, clock_uncertainty_s=uncertainty_s)
            self._broker.reclaim(index, self._now_s())
        else:
            self._broker.hear(index, news)

    def _lose(self, index: int, fault: Exception) -> None:
        if index in self._stats:
            return  # it had already handed over everything
        planned = sum(len(each.turns) for lane in self._shards[index].lanes for each in lane.conversations)
        self._losses.append(
            f"worker {index} was lost {max(self._now_s(), 0):.1f} s into the run, with {self._records[index]:,} "
            f"of its {planned:,} requests recorded ({fault})"
        )
        self._broker.reclaim(index, self._now_s())

    def _now_s(self) -> float:
        return time.monotonic() - self._origin_s
