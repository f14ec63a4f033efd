import os
import subprocess
import sys
import time

import pytest

from llmbench.config.client import ClientConfig
from llmbench.core.errors import UserError
from llmbench.endpoints.target import Target
from llmbench.load import host, worker_count
from tests.load.support import plan_of, shard_of, singles

REMOTE = "http://gpu.example"


def workers_for(monkeypatch, plan, url=REMOTE, cores=16, free=16):
    monkeypatch.setattr(worker_count, "usable_cores", lambda: cores)
    monkeypatch.setattr(worker_count, "free_cores", lambda _: free)
    return worker_count.local_workers(shard_of(plan, [Target(url)]))


def at_rate(rate, cap=None):
    return plan_of(singles(6 * rate, tokens=256, every_s=1 / rate), cap)


@pytest.mark.parametrize(
    ("plan", "workers"),
    [
        (at_rate(100), 1),
        (at_rate(200), 1),
        (at_rate(800), 3),
        (at_rate(800, cap=32), 1),
        (plan_of(singles(5000, tokens=256), 64), 1),
        (plan_of(singles(5000, tokens=256), 1024), 3),
        (plan_of(singles(200, tokens=256, every_s=0)), 1),
    ],
    ids=["26k", "51k", "205k", "capped", "64 users", "1024 users", "one short burst"],
)
def test_the_token_rate_sets_the_number_of_workers(monkeypatch, plan, workers):
    assert workers_for(monkeypatch, plan) == workers


@pytest.mark.parametrize(
    ("url", "cores", "free", "workers"),
    [
        (REMOTE, 2, 2, 2),
        (REMOTE, 16, 2, 2),
        (REMOTE, 16, 0, 1),
        ("https://gpu.example", 16, 16, 4),
        ("http://localhost:8000", 4, 4, 2),
        ("http://[::1]:8000", 2, 2, 1),
    ],
)
def test_workers_take_only_free_cores_and_leave_a_local_server_half(monkeypatch, url, cores, free, workers):
    assert workers_for(monkeypatch, at_rate(800), url, cores, free) == workers


def test_workers_is_auto_or_a_number():
    assert (ClientConfig().workers, ClientConfig(workers="3").workers) == ("auto", 3)
    for wrong in ("many", 0):
        with pytest.raises(UserError, match=r"client\.workers"):
            ClientConfig(workers=wrong)


@pytest.mark.slow
@pytest.mark.skipif(not host.SCHEDULER_STATS.exists(), reason="only Linux counts the time waited for a core")
def test_a_core_shared_with_another_process_shows_as_waiting():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            meter, until_s = host.CpuMeter(), time.thread_time() + 0.15
            while time.thread_time() < until_s:
                pass
            used = meter.read()
            rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
    assert used.cpu_wait_s > 0.05
    assert used.host_cores == 1
    assert used.host_cpu_share * used.wall_s > used.cpu_s + 0.03  # the core was busy with more than us
