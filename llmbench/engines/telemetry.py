"""Samples the gauges of every replica, and the GPUs that they use, during a run."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from llmbench.engines.control import NoReplyError, Response
from llmbench.engines.counters import combine_states, has_known_series, read_state
from llmbench.engines.engine import Engine
from llmbench.engines.gpus import read_gpus
from llmbench.engines.host_load import host_load, read_cpu

INTERVAL_S = 1.0
MAX_WAIT_S = 0.25  # for the first sample and for the last
BUSY_STATUSES = (429, 500, 502, 503, 504)


@contextmanager
def sample_telemetry(engine: Engine, on_sample: Callable[[float, dict[str, float]], None]) -> Iterator[None]:
    """Calls `on_sample(time.monotonic(), values)` from a thread: on entry, each second, and on exit.

    With several replicas, `values` has their combined figures, and each one's own under names like `running@0`.
    For a launched engine, the last sample also tells how busy this machine was since the first.
    """
    started, stopping, closed = threading.Event(), threading.Event(), threading.Event()
    delivering = threading.Lock()

    def poll() -> None:
        publishing = set(range(len(engine.replicas)))
        cpu_before = read_cpu() if engine.process else None
        while publishing or engine.gpus or cpu_before:
            is_last = stopping.is_set()
            at_s, values = time.monotonic(), read_gpus(engine.gpus)
            values |= _read_replicas(engine, publishing)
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


def _read_replicas(engine: Engine, publishing: set[int]) -> dict[str, float]:
    """A replica that turns out to have no metrics is removed from `publishing`, and not asked again."""
    pending = {index: engine.replicas[index].control.start("/metrics") for index in publishing}
    states: list[dict[str, float]] = [{} for _ in engine.replicas]
    for index, response in pending.items():
        if (state := _state_in(response)) is None:
            publishing.remove(index)
        else:
            states[index] = state
    values = combine_states(states)
    if len(states) > 1:
        values |= {f"{name}@{index}": state[name] for index, state in enumerate(states) for name in state}
    return values


def _state_in(pending: Future[Response]) -> dict[str, float] | None:
    """None when the server has no such metrics. A busy server that misses a sample gives an empty state."""
    try:
        status, page, _ = pending.result()
    except NoReplyError:
        return {}
    if status in BUSY_STATUSES:
        return {}
    return read_state(page) if status == 200 and has_known_series(page) else None
