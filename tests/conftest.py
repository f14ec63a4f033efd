import gc
import os
from contextlib import ExitStack

import pytest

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
