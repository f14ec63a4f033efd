"""Samples the server's gauges and its GPUs during a run."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llmbench.engines.control import NoReplyError
from llmbench.engines.counters import STATE_SERIES, read_state
from llmbench.engines.engine import Engine
from llmbench.engines.gpus import read_gpus

INTERVAL_S = 1.0
MAX_WAIT_S = 0.25  # for the first sample and for the last
PREFIXES = {series.partition(":")[0].encode() + b":" for series in STATE_SERIES}


@contextmanager
def sample_telemetry(engine: Engine, on_sample: Callable[[float, dict[str, float]], None]) -> Iterator[None]:
    """Calls `on_sample(time.monotonic(), values)` from a thread: on entry, each second, and on exit."""
    started, stopping, closed = threading.Event(), threading.Event(), threading.Event()
    delivering = threading.Lock()

    def poll() -> None:
        has_metrics = True
        while has_metrics or engine.gpus:
            is_last = stopping.is_set()
            at_s, values = time.monotonic(), read_gpus(engine.gpus)
            if has_metrics:
                state = _read_server(engine)
                has_metrics, values = state is not None, values | (state or {})
            with delivering:
                if values and not closed.is_set():
                    on_sample(at_s, values)
            started.set()
            if is_last or closed.is_set():
                return
            if has_metrics or engine.gpus:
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


def _read_server(engine: Engine) -> dict[str, float] | None:
    """None when the server has no such metrics. A busy one that misses a sample is asked again."""
    try:
        status, page = engine.control.request("/metrics")
    except NoReplyError:
        return {}
    if status in (429, 500, 502, 503, 504):
        return {}
    return read_state(page) if status == 200 and any(prefix in page for prefix in PREFIXES) else None
