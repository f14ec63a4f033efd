"""A real Ray cluster of two nodes, on loopback."""

import os
import sys

import psutil
import pytest

from tests.commands import attached, finish, line_count, start, wait_for

# Ray's switch for staying on loopback. It is read on import, here and in the processes that are started.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
cluster_utils = pytest.importorskip("ray.cluster_utils", reason="the ray extra is not installed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    yield cluster
    cluster.shutdown()


def run_on(cluster, server, folder, *overrides):
    load = [
        "workload=poisson",
        "workload.rate=10",
        "client.workers=2",
        f"client.ray_address={cluster.address}",
    ]
    return start(*attached(server), *load, *overrides, folder=folder)


def actors_by_node(cluster):
    raylets = [
        psutil.Process(node.all_processes["raylet"][0].process.pid) for node in cluster.list_all_nodes()
    ]
    return [
        [each for each in raylet.children(recursive=True) if "ray::Worker" in " ".join(each.cmdline())]
        for raylet in raylets
    ]


def test_a_workload_runs_on_both_nodes(cluster, serve, tmp_path):
    server = serve()
    process = run_on(cluster, server, tmp_path, "workload.num_prompts=30")
    wait_for(lambda: line_count(tmp_path / "requests.jsonl") or process.poll() is not None)
    assert [len(actors) for actors in actors_by_node(cluster)] == [1, 1]
    result = finish(process, tmp_path)
    assert (result.status, result.summary["completed"], len(server.calls)) == (0, 30, 30)
    assert all(record["sent_s"] >= record["scheduled_s"] for record in result.records)
    workers = result.json("provenance.json")["workers"]
    assert [0 < each["clock_uncertainty_s"] >= abs(each["clock_offset_s"]) for each in workers] == [
        True,
        True,
    ]
    assert {each["clock"] for each in workers} == {"kernel" if sys.platform == "linux" else "process"}


def test_a_killed_worker_leaves_a_partial_run_with_the_missing_counted(cluster, serve, tmp_path):
    process = run_on(cluster, serve(), tmp_path, "workload.num_prompts=50")
    wait_for(lambda: line_count(tmp_path / "requests.jsonl") >= 4 or process.poll() is not None)
    actors_by_node(cluster)[1][0].kill()
    result = finish(process, tmp_path)
    assert (result.status, result.summary["partial"]) == (1, True)
    assert 0 < result.summary["missing"] == 50 - len(result.records) < 25
    assert "was lost" in result.checks["partial"]
