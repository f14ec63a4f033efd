"""Workers as Ray actors, spread over the cluster's nodes. Every node needs this version of llmbench."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from llmbench.core.errors import UserError
from llmbench.load.shard import Shard
from llmbench.load.worker import Command, News, Worker, WorkerLostError

PLACEMENT_TIMEOUT_S = 60
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would try a wrong address for many minutes.
    "RAY_gcs_server_request_timeout_seconds": "3",
    "RAY_py_gcs_connect_timeout_s": "3",
}


class WorkerActor:
    def __init__(self, group: Any, index: int) -> None:
        placement = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
        actor_class: Any = ray.remote(Worker)
        # Two calls at once, so that a command gets through while `run` streams.
        self._actor = actor_class.options(
            num_cpus=1, max_concurrency=2, scheduling_strategy=placement
        ).remote()

    def clock(self) -> float:
        with _losses():
            return float(ray.get(self._actor.clock.remote()))

    def prepare(self, shard: Shard, shares_caps: bool) -> None:
        with _losses():
            ray.get(self._actor.prepare.remote(shard, shares_caps))

    def run(self, origin_s: float) -> Iterator[list[News]]:
        with _losses():
            for report in self._actor.run.remote(origin_s):
                yield ray.get(report)

    def tell(self, command: Command, *arguments: object) -> None:
        getattr(self._actor, command).remote(*arguments)


@contextmanager
def open_actors(count: int, address: str, may_be_fewer: bool) -> Iterator[list[WorkerActor]]:
    """With `may_be_fewer`, it takes no more workers than the cluster has CPUs."""
    with _connected(address):
        cpus = ray.cluster_resources().get("CPU", 0)
        count = max(1, min(count, int(cpus))) if may_be_fewer else count
        group = placement_group([{"CPU": 1}] * count, strategy="SPREAD")
        try:
            ray.get(group.ready(), timeout=PLACEMENT_TIMEOUT_S)
            yield [WorkerActor(group, index) for index in range(count)]
        except GetTimeoutError:
            raise UserError(
                f"client.workers={count} needs {count} free CPUs, and the Ray cluster has {cpus:g} in all"
            ) from None
        finally:
            remove_placement_group(group)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Undoes what `ray.init` does to this process. A connection that the caller already has is used as it is."""
    if ray.is_initialized():
        yield
        return
    added = [name for name in RAY_SETTINGS if name not in os.environ]
    os.environ.update({name: RAY_SETTINGS[name] for name in added})
    on_terminate, on_exception = signal.getsignal(signal.SIGTERM), sys.excepthook
    try:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as fault:
            raise UserError(f"client.ray_address={address}: no Ray cluster answers there ({fault})") from None
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler would exit without saving the run
        yield
    finally:
        ray.shutdown()
        sys.excepthook = on_exception
        for name in added:
            del os.environ[name]


@contextmanager
def _losses() -> Iterator[None]:
    try:
        yield
    except RayError as fault:
        if isinstance(fault, RayTaskError) and isinstance(fault.cause, UserError):
            raise fault.cause from None
        # Ray goes on to list every possible cause.
        raise WorkerLostError(str(fault).strip().splitlines()[-1].partition(". ")[0]) from None
