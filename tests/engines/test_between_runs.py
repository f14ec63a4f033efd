"""What happens between two measurements: caches are cleared, the server drains, and engines stay alive."""

import json
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from llmbench.config.engine import EngineConfig, GpuConfig
from llmbench.config.sampling import SamplingConfig
from llmbench.engines.sharing import launch_conflict


def names(checks):
    return [check.name for check in checks]


def paths(toy):
    return [path.partition("?")[0] for path, _ in toy.seen]


def salt(engine):
    return json.loads(engine.request_format(SamplingConfig(), "completions").encode("Hi", 1))["cache_salt"]


def test_each_run_gets_a_new_salt(serve_toy, opened):
    engine, salts = opened(url=serve_toy().url), set()
    for _ in range(3):
        assert engine.fresh_cache() == []
        salts |= {salt(engine), salt(engine)}
    assert len(salts) == 3


def test_a_cache_that_cannot_be_cleared_is_a_warning(serve_toy, opened):
    url = serve_toy(owner="someone").url
    assert names(opened("openai", url=url).fresh_cache()) == ["prefix_cache"]
    assert opened("openai", url=url, extensions=["cache_salt"]).fresh_cache() == []


def test_an_attached_llamacpp_has_its_slots_erased_once_it_has_served(serve_toy, opened):
    unused = (200, "# TYPE\nllamacpp:prompt_tokens_total 0\n")
    toy = serve_toy(
        owner="llamacpp", routes={"/slots": (200, [{"id": 0}]), "/slots/0": (200, {}), "/metrics": unused}
    )
    engine = opened("llamacpp", url=toy.url)
    assert engine.fresh_cache() == []
    toy.routes["/metrics"] = (200, "# TYPE\nllamacpp:prompt_tokens_total 12\n")
    assert "--cache-ram 0" in engine.fresh_cache()[0].message
    assert toy.seen[-1][0] == "/slots/0?action=erase"


def test_a_salt_that_the_server_does_not_read_is_not_trusted(serve_toy, opened):
    assert names(opened("vllm", url=serve_toy(owner="llamacpp").url).fresh_cache()) == ["prefix_cache"]
    toy = serve_toy(owner="sglang", routes={"/flush_cache": (200, "")})
    engine = opened("sglang", url=toy.url)
    assert (engine.fresh_cache(["chat"]), "/flush_cache" in paths(toy)) == ([], False)
    assert (engine.fresh_cache(["embeddings"]), "/flush_cache" in paths(toy)) == ([], True)


def test_sglangs_ngram_drafter_is_flushed_on_every_replica_or_warned_of(serve_toy, opened):
    routes = {"/server_info": (200, {"speculative_algorithm": "NGRAM"}), "/flush_cache": (200, "")}
    toys = [serve_toy(owner="sglang", routes=dict(routes)) for _ in range(2)]
    engine = opened("sglang", url=[toy.url for toy in toys])
    assert [engine.fresh_cache(may_restart=False) for _ in range(3)] == [[], [], []]
    assert [paths(toy).count("/flush_cache") for toy in toys] == [3, 3]
    toys[1].routes["/flush_cache"] = (400, "busy")
    assert names(engine.fresh_cache()) == ["drafter_memory"]


@pytest.mark.parametrize(
    ("name", "args", "left"),
    [
        ("llamacpp", [], ["prefix_cache"]),
        ("llamacpp", ["--no-cache-prompt", "--spec-type", "ngram-mod"], ["drafter_memory"]),
        ("vllm", ["--speculative-config", '{"method": "suffix"}'], ["drafter_memory"]),
    ],
)
def test_what_only_a_restart_clears_is_reported_for_a_block_and_cleared_for_a_run(
    opened, toy_command, name, args, left
):
    engine = opened(name, model="org/toy-GGUF", command=toy_command, args=args)
    pid = engine.process.pid
    assert [names(engine.fresh_cache(may_restart=False)) for _ in range(2)] == [left, left]
    assert engine.process.pid == pid
    assert (engine.fresh_cache(), engine.process.pid != pid) == ([], True)


@pytest.mark.parametrize(
    ("name", "path", "state"),
    [
        ("vllm", "/metrics", lambda n: f"vllm:num_requests_running 0\nvllm:num_requests_waiting {n}\n"),
        ("openai", "/metrics", lambda n: f"sglang:num_running_reqs {n}\n"),
        ("sglang", "/v1/loads", lambda n: {"loads": [{"num_running_reqs": 0, "num_waiting_reqs": n}]}),
        ("llamacpp", "/slots", lambda n: [{"id": 0, "is_processing": n > 0}]),
    ],
)
def test_draining_waits_for_the_last_request_of_the_last_replica(serve_toy, opened, name, path, state):
    idle, busy = (serve_toy(owner=name, routes={path: (200, state(0))}) for _ in range(2))
    engine, backlog = opened(name, url=[idle.url, busy.url]), [0, 1, 2, 3]
    busy.routes[path] = lambda _: (200, state(backlog.pop()))
    assert engine.wait_until_drained(0) is False
    assert (engine.wait_until_drained(60), backlog) == (True, [])


@pytest.mark.parametrize("busy", [lambda _: None, (503, "")], ids=["hangs up", "503"])
def test_a_server_too_busy_to_answer_is_not_taken_for_one_without_metrics(serve_toy, opened, busy):
    toy = serve_toy(routes={"/metrics": (200, "vllm:num_requests_running 0\n")})
    engine = opened(url=toy.url)
    assert engine.wait_until_drained(0) is True
    toy.routes["/metrics"] = busy
    assert engine.wait_until_drained(0) is False


def test_a_server_that_publishes_no_state_is_not_called_drained(serve_toy, opened):
    assert opened(url=serve_toy().url).wait_until_drained(60) is None


def test_an_engine_is_not_launched_onto_a_taken_port_or_into_too_little_memory(
    opened, toy_command, monkeypatch
):
    alive = opened(command=toy_command, gpu=GpuConfig("cpu"))
    assert launch_conflict(alive.config, [alive]) is None
    alive.config = replace(alive.config, port=1234)
    assert "engine.port=1234" in launch_conflict(alive.config, [alive])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    assert "is free" in launch_conflict(replace(alive.config, port=None), [alive])
    assert launch_conflict(EngineConfig(url="http://127.0.0.1:1234"), [alive]) is None


@pytest.mark.parametrize(
    ("name", "first", "second", "remedy"),
    [
        ("vllm", {}, {}, "memory_fraction to 0.45"),
        ("vllm", {"devices": [0]}, {"devices": [1]}, None),
        ("vllm", {"tensor_parallel": 2}, {"devices": ["GPU-1"]}, "engine.gpu.devices"),
        ("vllm", {"memory_fraction": 0.45}, {"memory_fraction": 0.45}, None),
        ("sglang", {"memory_fraction": 0.45}, {"memory_fraction": 0.45}, "engine.gpu.devices."),
        ("llamacpp", {}, {"devices": [2]}, "engine.gpu.devices."),
        ("vllm", {}, {"name": "cpu"}, None),
    ],
)
@pytest.mark.usefixtures("cards")
def test_two_engines_share_a_gpu_only_with_a_fixed_share_each(name, first, second, remedy, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**50))
    alive = SimpleNamespace(config=EngineConfig(name, gpu=GpuConfig(**first)), process=psutil.Process())
    conflict = launch_conflict(EngineConfig(name, gpu=GpuConfig(**second)), [alive])
    assert conflict is None if remedy is None else remedy in conflict
