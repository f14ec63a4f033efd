"""Runs a plan here, on several processes or on Ray, and merges what comes back."""

import queue
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from msgspec.structs import replace

from llmbench.errors import UserError
from llmbench.load.driver import Hooks, drive
from llmbench.load.shard import Shard, split
from llmbench.load.worker import RemoteWorker, Report, WorkerLostError
from llmbench.records import WorkerStats

CLOCK_READINGS = 20
POLL_S = 0.05
REMOTE_LEAD_S = 0.3  # for every worker to hear of the origin before it comes


@dataclass(frozen=True)
class LoadResult:
    workers: list[WorkerStats]
    stop_reason: str | None
    """None when the whole plan ran."""


Outcome = LoadResult  # until the runner has moved


def run_load(whole: Shard, hooks: Hooks) -> LoadResult:
    shards = split(whole, whole.client.workers)
    if len(shards) == 1 and whole.client.ray_address is None:
        stats = drive(shards[0], hooks)
        return LoadResult([stats], stats.stopped)
    with _open_workers(len(shards), whole.client.ray_address) as workers:
        try:
            with ThreadPoolExecutor(len(workers)) as threads:
                list(threads.map(lambda worker, shard: worker.prepare(shard), workers, shards))
            clocks = [measure_clock(worker) for worker in workers]
        except WorkerLostError as fault:
            raise UserError(f"a worker died before the run began: {fault}") from None
        return _merge(workers, clocks, hooks)


def measure_clock(worker: RemoteWorker) -> tuple[float, float]:
    """Its clock less ours, and the most that this can be off: half of the quickest round trip."""
    readings = []
    for _ in range(CLOCK_READINGS):
        before_s, theirs_s, after_s = time.monotonic(), worker.clock(), time.monotonic()
        readings.append(((after_s - before_s) / 2, theirs_s - (before_s + after_s) / 2))
    uncertainty_s, offset_s = min(readings)
    return offset_s, uncertainty_s


def _open_workers(count: int, ray_address: str | None) -> AbstractContextManager[Sequence[RemoteWorker]]:
    if ray_address is None:
        from llmbench.load.processes import open_processes

        return open_processes(count)
    try:
        from llmbench.load.ray_actors import open_actors
    except ModuleNotFoundError as fault:
        raise UserError(
            f"client.ray_address needs {fault.name}: install llmbench with its `ray` extra"
        ) from None
    return open_actors(count, ray_address)


def _merge(workers: Sequence[RemoteWorker], clocks: list[tuple[float, float]], hooks: Hooks) -> LoadResult:
    reports: queue.SimpleQueue[tuple[int, Report | Exception]] = queue.SimpleQueue()
    origin_s = hooks.origin(REMOTE_LEAD_S)

    def listen(index: int) -> None:
        try:
            for report in workers[index].run(origin_s + clocks[index][0]):
                reports.put((index, report))
        except Exception as fault:
            reports.put((index, fault))

    for index in range(len(workers)):
        threading.Thread(target=listen, args=(index,), daemon=True).start()
    stats: dict[int, WorkerStats] = {}
    losses: list[str] = []
    stop_reason: str | None = None
    while len(stats) + len(losses) < len(workers):
        gave_up = next((each.stopped for each in stats.values() if each.stopped), None)
        if stop_reason is None and (stop_reason := hooks.stop_reason() or gave_up) is not None:
            for worker in workers:
                worker.stop(stop_reason)
        try:
            index, report = reports.get(timeout=POLL_S)
        except queue.Empty:
            continue
        if isinstance(report, Exception):
            losses.append(f"worker {index} was lost ({report})")
        elif isinstance(report, WorkerStats):
            stats[index] = replace(
                report, clock_offset_s=clocks[index][0], clock_uncertainty_s=clocks[index][1]
            )
        else:
            for record in report:
                hooks.on_record(record)
    reasons = dict.fromkeys([*(each.stopped for each in stats.values() if each.stopped), *losses])
    return LoadResult([stats[index] for index in sorted(stats)], "; ".join(reasons) or None)
