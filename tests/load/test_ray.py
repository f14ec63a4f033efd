"""A real Ray cluster of two nodes, on loopback."""

import os
import sys
import threading
from collections import Counter

import psutil
import pytest

from tests.commands import attached, line_count, llmbench, wait_for
from tests.scripted import steady

# Ray's switch for staying on loopback. It is read on import, here and in the processes that are started.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray", reason="the ray extra is not installed")
cluster_utils = pytest.importorskip("ray.cluster_utils")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def run_on(cluster, server, folder, *overrides):
    load = ["workload=poisson", "workload.num_prompts=20", "workload.output_len=2", "client.workers=2"]
    return llmbench(
        *attached(server), *load, f"client.ray_address={cluster.address}", *overrides, folder=folder
    )


def actors_by_node(cluster):
    raylets = [
        psutil.Process(node.all_processes["raylet"][0].process.pid) for node in cluster.list_all_nodes()
    ]
    return [
        [each for each in raylet.children(recursive=True) if "ray::Worker" in " ".join(each.cmdline())]
        for raylet in raylets
    ]


def test_a_workload_runs_on_both_nodes(cluster, serve, tmp_path):
    actors, first_two = [], threading.Barrier(2, lambda: actors.extend(actors_by_node(cluster)))
    server = serve(lambda call: (call.number < 2 and first_two.wait(30), steady()(call)))
    result = run_on(cluster, server, tmp_path, "workload.rate=100")
    assert [len(each) for each in actors] == [1, 1]
    assert (result.status, result.summary["completed"], len(server.calls)) == (0, 20, 20)
    assert all(record["sent_s"] >= record["scheduled_s"] for record in result.records)
    first, second = result.json("provenance.json")["workers"]
    for worker in (first, second):
        assert 0 < worker["clock_uncertainty_s"] >= abs(worker["clock_offset_s"])
        assert worker["clock"] == ("kernel" if sys.platform == "linux" else "process")


def test_a_killed_worker_leaves_a_partial_run_with_the_missing_counted(cluster, serve, tmp_path):
    """Each worker has one user, on one connection. One worker is killed while both wait for their third reply."""

    def kill_one():
        wait_for(lambda: line_count(tmp_path / "requests.jsonl") == 4)
        actors_by_node(cluster)[1][0].kill()

    requests_on, both_waiting = Counter(), threading.Barrier(2, kill_one)

    def script(call):
        requests_on[call.connection] += 1
        if requests_on[call.connection] == 3:
            both_waiting.wait(30)
        steady()(call)

    result = run_on(cluster, serve(script), tmp_path, "workload.concurrency=2")
    assert (result.status, result.summary["partial"]) == (1, True)
    assert (len(result.records), result.summary["missing"]) == (12, 8)
    assert "was lost" in result.checks["partial"]
    assert not ray.is_initialized()
