import gc
import os
from contextlib import ExitStack

import pytest

from llmbench.capacity import probe_plan, search, state
from llmbench.comparison import schedule
from tests.scripted import Scripted

os.environ |= {
    "LLMBENCH_OFFLINE": "1",  # no test downloads data
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "OMP_NUM_THREADS": "1",  # tests run side by side, and spinning threads would starve each other
}
os.environ.pop("MLFLOW_TRACKING_URI", None)
gc.set_threshold(50_000)


def pytest_collection_finish():
    """The tests have imported torch and MLflow, and each full collection would take a second to search them."""
    gc.freeze()


@pytest.fixture
def no_collector_pauses():
    """For servers in this process: with torch and MLflow loaded, a full collection stops them for over a second."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def serve(no_collector_pauses):
    """Starts scripted servers, and stops them after the test."""
    with ExitStack() as servers:
        yield lambda script=None, **options: servers.enter_context(Scripted(script, **options))


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_BLOCK_S", 0.05)


@pytest.fixture
def short_probes(monkeypatch):
    for module in (probe_plan, search, state):
        monkeypatch.setattr(module, "MIN_SCOUT_S", 0.2)
    monkeypatch.setattr(search, "MIN_PROBE_S", 0.3)
    monkeypatch.setattr(search, "FIRST_SCOUT_S", 2)
