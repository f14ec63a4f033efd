"""Measures CPU use, so that a check can say whether the client was overloaded or other processes took the cores."""

import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

SCHEDULER_STATS = Path("/proc/thread-self/schedstat")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


@dataclass(frozen=True)
class CpuUse:
    wall_s: float
    cpu_s: float
    cpu_wait_s: float | None
    """How long this thread was ready to run while others held the cores. Only Linux says."""
    host_cores: int
    host_cpu_share: float | None


class CpuMeter:
    """Measures from when it is made. Make it and read it on one thread."""

    def __init__(self) -> None:
        self._cores = _own_cores()
        self._wall_s, self._cpu_s, self._waited_s = time.monotonic(), time.process_time(), _waited_s()
        self._idle_s = _idle_s(self._cores)

    def read(self) -> CpuUse:
        wall_s, waited_s = time.monotonic() - self._wall_s, _waited_s()
        idle_share = (_idle_s(self._cores) - self._idle_s) / (wall_s * len(self._cores))
        return CpuUse(
            wall_s=wall_s,
            cpu_s=time.process_time() - self._cpu_s,
            cpu_wait_s=None if waited_s is None or self._waited_s is None else waited_s - self._waited_s,
            host_cores=usable_cores(),
            host_cpu_share=min(max(1 - idle_share, 0.0), 1.0),
        )


def core_demand_s() -> float:
    """How long this thread has run, or has waited for a core."""
    return time.thread_time() + (_waited_s() or 0)


def usable_cores() -> int:
    """The number of cores that this process may run on, or its container's quota if that is less."""
    cores = len(_own_cores())
    try:
        quota, period = CPU_QUOTA.read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # there is no such file, or the quota is "max"
        return cores


def free_cores(watch_s: float) -> int:
    meter = CpuMeter()
    time.sleep(watch_s)
    idle = (1 - (meter.read().host_cpu_share or 0)) * len(_own_cores())
    return min(round(idle), usable_cores())


def _own_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _idle_s(cores: list[int]) -> float:
    times = psutil.cpu_times(percpu=True)
    if cores[-1] < len(times):  # a container may list only its own cores, numbered from 0
        times = [times[core] for core in cores]
    return sum(each.idle + getattr(each, "iowait", 0) for each in times)


def _waited_s() -> float | None:
    try:
        return int(SCHEDULER_STATS.read_text().split()[1]) / 1e9
    except OSError:
        return None
