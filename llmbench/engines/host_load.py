"""How much of this machine's CPU other programs took while a launched engine was measured."""

import contextlib
import os
import time
from dataclasses import dataclass

import psutil

MIN_INTERVAL_S = 0.5  # the kernel counts CPU time in ticks of 10 ms


@dataclass(frozen=True)
class CpuReading:
    at_s: float
    cores: int
    idle_s: float
    """Idle time, summed over the cores that this process may run on."""
    own_s: float
    """The CPU time of llmbench and all its descendants, which include the engine."""


def read_cpu() -> CpuReading:
    """This lists every process, which takes milliseconds, so call it only before and after a load."""
    own_s, ours = 0.0, psutil.Process()
    for process in [ours, *ours.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            own_s += sum(process.cpu_times()[:4])  # user and system, its own and its ended children's
    every = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    cores = [times for index, times in enumerate(every) if index in allowed]
    idle_s = sum(times.idle + getattr(times, "iowait", 0) for times in cores)
    return CpuReading(time.monotonic(), len(cores), idle_s, own_s)


def host_load(before: CpuReading, after: CpuReading) -> dict[str, float]:
    """Means over the time between the readings. Time that a hypervisor took counts as other programs'."""
    elapsed_s = after.at_s - before.at_s
    if elapsed_s < MIN_INTERVAL_S or not after.cores:
        return {}
    busy_cores = max(0, after.cores - (after.idle_s - before.idle_s) / elapsed_s)
    other_cores = max(0, busy_cores - (after.own_s - before.own_s) / elapsed_s)
    return {"host_busy_share": round(busy_cores / after.cores, 3), "other_cpu_cores": round(other_cores, 3)}
