"""Samples the gauges of every replica, and the GPUs that they use, during a run."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmbench.engines.engine import Engine
from llmbench.engines.gpus import read_gpus
from llmbench.engines.host_load import host_load, read_cpu
from llmbench.engines.monitors import Monitor, State, finish_reading, sample_of

INTERVAL_S = 1.0
MAX_WAIT_S = 0.25  # for the first sample and for the last


@contextmanager
def sample_telemetry(engine: Engine, on_sample: Callable[[float, dict[str, float]], None]) -> Iterator[None]:
    """Calls `on_sample(time.monotonic(), values)` from a thread: on entry, each second, and on exit.

    With several replicas, `values` has their combined figures, and each one's own under names like `running@0`.
    For a launched engine, the last sample also tells how busy this machine was since the first.
    """
    started, stopping, closed = threading.Event(), threading.Event(), threading.Event()
    delivering = threading.Lock()

    def poll() -> None:
        publishing = set(range(len(engine.monitors)))
        cpu_before = read_cpu() if engine.process else None
        while publishing or engine.gpus or cpu_before:
            is_last = stopping.is_set()
            at_s, values = time.monotonic(), read_gpus(engine.gpus)
            values |= _read_servers(engine.monitors, publishing)
            if is_last and cpu_before:
                values |= host_load(cpu_before, read_cpu())
            with delivering:
                if values and not closed.is_set():
                    on_sample(at_s, values)
            started.set()
            if is_last or closed.is_set():
                return
            if publishing or engine.gpus or cpu_before:
                stopping.wait(max(0, at_s + INTERVAL_S - time.monotonic()))

    thread = threading.Thread(target=poll, name="telemetry", daemon=True)
    thread.start()
    started.wait(MAX_WAIT_S)
    try:
        yield
    finally:
        stopping.set()
        thread.join(MAX_WAIT_S)
        with delivering:
            closed.set()
            if thread.is_alive() and engine.gpus:  # a slow metrics page must not cut the energy short
                on_sample(time.monotonic(), read_gpus(engine.gpus))


def _read_servers(monitors: list[Monitor], publishing: set[int]) -> State:
    """A server that turns out to have no metrics is removed from `publishing`, and not asked again."""
    pending = {index: monitors[index].start() for index in publishing}
    states: list[State] = [{} for _ in monitors]
    for index, responses in pending.items():
        if (state := finish_reading(responses)) is None:
            publishing.remove(index)
        else:
            states[index] = state
    return sample_of(monitors, states)
