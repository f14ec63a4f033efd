"""Workers as Ray actors, spread over the cluster's nodes. Every node needs this version of llmbench."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from llmbench.errors import UserError
from llmbench.load.shard import Shard
from llmbench.load.worker import Report, Worker, WorkerLostError

PLACEMENT_TIMEOUT_S = 60


class WorkerActor:
    def __init__(self, group: Any, index: int) -> None:
        placement = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
        actor_class: Any = ray.remote(Worker)
        # Two calls at once, so that `stop` gets through while `run` streams.
        self._actor = actor_class.options(
            num_cpus=1, max_concurrency=2, scheduling_strategy=placement
        ).remote()

    def clock(self) -> float:
        with _losses():
            return float(ray.get(self._actor.clock.remote()))

    def prepare(self, shard: Shard) -> None:
        with _losses():
            ray.get(self._actor.prepare.remote(shard))

    def run(self, origin_s: float) -> Iterator[Report]:
        with _losses():
            for report in self._actor.run.remote(origin_s):
                yield ray.get(report)

    def stop(self, reason: str) -> None:
        self._actor.stop.remote(reason)


@contextmanager
def open_actors(count: int, address: str) -> Iterator[list[WorkerActor]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # Ray would try a wrong address for many minutes.
    os.environ.setdefault("RAY_gcs_server_request_timeout_seconds", "3")
    os.environ.setdefault("RAY_py_gcs_connect_timeout_s", "3")
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as fault:
        raise UserError(f"client.ray_address={address}: no Ray cluster answers there ({fault})") from None
    try:
        cpus = ray.cluster_resources().get("CPU", 0)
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
    finally:
        ray.shutdown()


@contextmanager
def _losses() -> Iterator[None]:
    try:
        yield
    except RayError as fault:
        if isinstance(fault, RayTaskError) and isinstance(fault.cause, UserError):
            raise fault.cause from None
        raise WorkerLostError(str(fault).strip().splitlines()[-1]) from None
