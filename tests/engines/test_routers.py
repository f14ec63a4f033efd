"""A load through a router: which replica served each request, the workers' own gauges, and each conversation's id."""

import json
from collections import Counter

import pytest

from llmbench.config.client import ClientConfig
from llmbench.core.errors import UserError
from llmbench.endpoints.target import MAX_NAMED_REPLICAS, Target
from llmbench.engines.monitors import finish_reading, sample_of
from tests.commands import attached, llmbench
from tests.scripted import steady

AGENTS = ["workload=agent", "workload.steps=2", "workload.tool_delay_s=0", "workload.system_len=8"]
AGENTS += ["workload.input_len=8", "workload.tool_result_len=8", "workload.output_len=2"]


def router(header, slow_s=0.0):
    """Sends requests to three replicas in turn, of which the second may be slow."""

    def script(call):
        replica = call.number % 3
        named = f"\r\n{header}: 10.0.0.9:80, gpu-{replica}:8000\r\n\r\n"
        call.head = call.head.replace(b"\r\n\r\n", named.encode())
        steady(slow_s * (replica == 1))(call)

    return script


def gauges(running, queued=0, usage=0.0, hits=0):
    series = {"num_requests_running": running, "num_requests_waiting": queued, "kv_cache_usage_perc": usage}
    page = "".join(
        f"vllm:{name} {value}\n" for name, value in (series | {"prefix_cache_hits_total": hits}).items()
    )
    return {"/metrics": page}


@pytest.mark.slow
def test_the_headline_names_a_slow_replica_behind_a_router_that_gets_each_conversations_id(serve, tmp_path):
    server, workers = serve(router("x-upstream", slow_s=0.4)), [serve(pages=gauges(each)) for each in (1, 2)]
    through = [
        f"engine.metrics_urls=[{workers[0].url},{workers[1].url}/metrics]",
        "client.session_header=X-Session",
    ]
    result = llmbench(
        *attached(server),
        *AGENTS,
        *through,
        "workload.num_prompts=24",
        "workload.concurrency=6",
        folder=tmp_path,
    )
    headline = " ".join(result.out.split())
    assert "Replica gpu-1:8000 was slower than the others. Over its 16 requests, its median TTFT" in headline
    assert headline.count("was slower") == 1
    assert sorted(result.summary["groups"]["replica"]) == ["gpu-0:8000", "gpu-1:8000", "gpu-2:8000"]
    assert Counter(call.headers["X-Session"] for call in server.calls) == Counter(
        each["conversation"] for each in result.records
    )
    sample = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])["values"]
    assert (result.summary["max_running"], sample["running@1"]) == (3, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("header", "replicas"), [("X-Pod", 3), ("X-Other", 0)])
def test_a_header_of_the_users_own_groups_the_requests_or_is_missed(serve, tmp_path, header, replicas):
    result = llmbench(
        *attached(serve(router(header))), *AGENTS, "engine.replica_header=X-Pod", folder=tmp_path
    )
    assert (len(result.summary["groups"]["replica"]), "replica_header" in result.checks) == (
        replicas,
        not replicas,
    )


@pytest.mark.slow
@pytest.mark.parametrize("sign", ["a key", "a header"])
def test_two_routers_may_share_their_replicas_so_they_never_get_the_same_prompts(serve, tmp_path, sign):
    pages = {"/version": (404, "", ("X-Upstream", "gpu-0"))} if sign == "a header" else {}
    first, second = serve(pages=pages), serve(pages=pages)
    routers = [
        f"engine.url={first.url},{second.url}",
        *["client.session_header=X-Session"] * (sign == "a key"),
    ]
    llmbench("-m", *attached(first, "openai"), *routers, *AGENTS, "workload.num_prompts=2", folder=tmp_path)
    prompts = [{str(call.body["messages"][0]) for call in each.calls} for each in (first, second)]
    assert all(prompts)
    assert prompts[0].isdisjoint(prompts[1])


def test_a_header_that_differs_for_every_request_gives_a_bounded_number_of_names_and_no_password():
    target = Target("http://router", replica_headers=("X-Upstream",))
    names = {target.replica_in({"X-Upstream": f"http://me:hunter2@gpu-{each}"}) for each in range(1000)}
    assert (len(names), "hunter2" in str(names)) == (MAX_NAMED_REPLICAS + 1, False)


def test_each_pool_has_its_own_gauges_and_the_workers_get_none_of_the_routers_headers(
    serve_toy, opened, serve
):
    prefill = serve_toy(routes={"/metrics": (200, gauges(1, 9, 0.2, 50)["/metrics"])})
    decode = [serve(pages=gauges(each, 0, 0.9, 50)) for each in (3, 5)]
    pools = {"prefill": [prefill.url], "decode": [each.url for each in decode]}
    engine = opened(client=ClientConfig(headers={"X-Key": "abc"}), url=serve_toy().url, metrics_urls=pools)
    values = sample_of(engine.monitors, [finish_reading(each.start()) for each in engine.monitors])
    wanted = {
        "running": 9,
        "running@decode": 8,
        "queued@prefill": 9,
        "kv_cache_usage": 0.9,
        "prefix_cache_hits": 50,
    }
    assert values.items() >= wanted.items()
    assert {(path, "X-Key" in headers) for path, headers in prefill.seen} == {("/metrics", False)}


def test_a_worker_without_metrics_or_named_twice_is_refused(serve_toy, opened, serve):
    url, worker = serve_toy().url, serve(pages=gauges(1)).url
    with pytest.raises(UserError, match="has no metrics"):
        opened(url=url, metrics_urls=[serve().url])
    with pytest.raises(UserError, match="Name each worker once"):
        opened(url=url, metrics_urls=[worker, f"{worker}/v1"])


def test_sglangs_running_requests_come_from_its_current_loads_and_not_its_stale_gauge(serve_toy, opened):
    loads = {"loads": [{"num_running_reqs": 4, "num_waiting_reqs": 1}]}
    routes = {"/metrics": (200, "sglang:num_running_reqs 0\n"), "/v1/loads": (200, loads)}
    (monitor,) = opened("sglang", url=serve_toy(owner="sglang", routes=routes).url).monitors
    assert finish_reading(monitor.start()).items() >= {"running": 4, "queued": 1}.items()
