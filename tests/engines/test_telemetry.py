import os
import threading
import time

import pytest

from llmbench.core.records import Acceptance
from llmbench.engines import gpus, telemetry
from llmbench.engines.counters import acceptance_between, read_acceptance, read_state
from llmbench.engines.host_load import CpuReading, host_load, read_cpu

VLLM_PAGE = """vllm:num_requests_running{engine="0",model_name="a } b"} 3.0
vllm:num_requests_running{engine="1",model_name="a } b"} 4.0
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:prefix_cache_hits_total{engine="0"} 1.5e+06
vllm:prefix_cache_hits_created{engine="0"} 1.79e+09
vllm:prefix_cache_queries_total NaN
vllm:num_preemptions_total{engine="0" torn
vllm:spec_decode_num_drafts_total{engine="0"} 3.0
vllm:spec_decode_num_drafts_total{engine="1"} 1.0
vllm:spec_decode_num_draft_tokens_total{engine="0"} 8.0
vllm:spec_decode_num_accepted_tokens_total{engine="0"} 5.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="1"} 2.0
vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"} 3.0"""
GIB = 2**30


def test_series_are_matched_by_whole_names_and_combined_over_replicas():
    wanted = {"running": 7, "queued": 2, "kv_cache_usage": 0.5, "prefix_cache_hits": 1_500_000}
    assert read_state(VLLM_PAGE.encode()) == wanted
    assert read_acceptance(VLLM_PAGE.encode()) == Acceptance(8, 5, 4, [3, 2])


def test_what_a_server_does_not_count_is_missing_rather_than_zero():
    assert read_acceptance(b"llamacpp:requests_processing 1\n") is None
    assert read_acceptance(b'sglang:spec_verify_calls_total{tp_rank="0"} 9\n') == Acceptance(drafts=9)


def test_a_runs_acceptance_is_the_difference_of_two_readings():
    before, after = Acceptance(8, 5, 4, [3, 2]), Acceptance(20, 9, 10, [6, 3])
    assert acceptance_between(before, after) == Acceptance(12, 4, 6, [3, 1])
    assert acceptance_between(Acceptance(drafts=1), Acceptance(drafts=5)) == Acceptance(drafts=4)
    assert acceptance_between(after, before) is None
    assert acceptance_between(None, after) is None


def sglang_page(series, *samples):
    def line(labels, value):
        pairs = ",".join(f'{name}="{each}"' for name, each in labels.items())
        return f"sglang:{series}{{{pairs}}} {value}\n"

    return "".join(line(*sample) for sample in samples).encode()


@pytest.mark.parametrize("series", ["num_running_reqs", "num_retracted_requests_total"])
def test_ranks_of_one_model_count_once_and_data_parallel_ranks_add_up(series):
    def total(*ranks):
        state = read_state(sglang_page(series, *((labels, 2) for labels in ranks)))
        return state.get("running", state["preemptions"])

    assert total(*({"tp_rank": rank, "moe_ep_rank": rank % 4} for rank in range(8))) == 2
    assert total({"pp_rank": 0}, {"pp_rank": 1}) == 2
    assert total(*({"dp_rank": rank // 4, "tp_rank": rank} for rank in range(8))) == 4


def test_a_total_and_its_parts_by_priority_count_once():
    samples = [({"priority": ""}, 5), ({"priority": 0}, 2), ({"priority": 9}, 3)]
    assert read_state(sglang_page("num_queue_reqs", *samples))["queued"] == 5
    # A counter has no total: the empty priority is that of the requests that named none.
    assert read_state(sglang_page("prompt_tokens_total", *samples))["prefix_cache_queries"] == 10


def test_a_counter_that_appears_during_the_run_started_at_zero():
    before = b"sglang:num_running_reqs 0\n"
    after = before + b"sglang:num_retracted_requests_total 12\nsglang:spec_verify_calls_total 9\n"
    assert read_state(after)["preemptions"] - read_state(before)["preemptions"] == 12
    assert acceptance_between(read_acceptance(before), read_acceptance(after)) == Acceptance(drafts=9)
    assert acceptance_between(read_acceptance(before), read_acceptance(before)) is None


def test_a_colon_written_as_an_underscore_is_the_same_series():
    assert read_state(VLLM_PAGE.replace("vllm:", "vllm_").encode()) == read_state(VLLM_PAGE.encode())


def collect(engine, during=lambda samples: None):
    samples = []
    with telemetry.sample_telemetry(engine, lambda at_s, values: samples.append((at_s, values))):
        during(samples)
    return samples


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(telemetry, "MAX_WAIT_S", 30)


@pytest.mark.usefixtures("patient")
def test_every_replica_is_sampled_and_a_partial_sum_is_left_out(serve_toy, opened):
    toys = [serve_toy(routes={"/metrics": (200, VLLM_PAGE)}) for _ in range(2)]
    engine = opened(url=[toy.url for toy in toys])
    assert engine.read_acceptance() == Acceptance(16, 10, 8, [6, 4])
    samples = collect(engine, lambda _: toys[1].routes.update({"/metrics": (503, "")}))
    (_, first), (_, last) = samples[0], samples[-1]
    assert [first[name] for name in ("running", "running@0", "running@1", "kv_cache_usage")] == [
        14,
        7,
        7,
        0.5,
    ]
    assert ("running" in last, last["running@0"], engine.read_acceptance()) == (False, 7, None)


@pytest.mark.usefixtures("patient")
def test_a_run_has_a_first_sample_a_last_and_some_between(serve_toy, opened, monkeypatch):
    monkeypatch.setattr(telemetry, "INTERVAL_S", 0.05)
    toy = serve_toy(routes={"/metrics": (200, "llamacpp:requests_processing 1\n")})

    def run(samples):
        assert len(samples) == 1
        while len(samples) < 2:
            time.sleep(0.01)
        toy.routes["/metrics"] = (200, "llamacpp:requests_processing 0\n")

    times, values = zip(*collect(opened("openai", url=toy.url), run), strict=True)
    assert (values[0], values[-1]) == ({"running": 1}, {"running": 0})
    assert times[1] - times[0] >= 0.99 * telemetry.INTERVAL_S


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("reply", [(404, ""), (501, ""), (200, "<html>")])
def test_a_server_without_metrics_is_asked_once(serve_toy, opened, reply):
    toy = serve_toy(routes={"/metrics": reply})
    engine = opened(url=toy.url)
    toy.seen.clear()
    assert (collect(engine), len(toy.seen)) == ([], 1)


def test_metrics_that_hang_hold_up_neither_end_of_the_run(serve_toy, opened, monkeypatch):
    monkeypatch.setattr(telemetry, "MAX_WAIT_S", 0.02)
    toy, released = serve_toy(), threading.Event()
    engine = opened(url=toy.url)
    toy.routes["/metrics"] = lambda _: released.wait(60) and None
    assert collect(engine) == []
    assert any(thread.name == "telemetry" for thread in threading.enumerate())
    released.set()


@pytest.mark.usefixtures("patient")
def test_only_the_gpus_of_the_process_behind_a_local_port_are_read(serve_toy, opened, cards):
    url = serve_toy().url
    assert collect(opened(url=url)) == []
    cards[1].pids = cards[2].pids = [os.getpid()]
    wanted = {"gpu_utilization": pytest.approx(0.3), "gpu_memory_gib": 2, "gpu_power_w": 200}
    assert [values for _, values in collect(opened(url=url))] == [wanted, wanted]
    assert collect(opened(url=[url, serve_toy().url]))[0][1] == wanted  # two replicas on the same GPUs


@pytest.mark.usefixtures("patient")
def test_the_gpus_energy_is_summed_in_joules_unless_one_cannot_count_it(serve_toy, opened, cards):
    cards[0].pids = cards[1].pids = [os.getpid()]
    engine = opened(url=serve_toy().url)
    cards[0].energy_mj, cards[1].energy_mj = 1_000, 20_000
    samples = collect(engine, lambda _: setattr(cards[0], "energy_mj", 301_000))
    assert (samples[0][1]["gpu_energy_j"], samples[-1][1]["gpu_energy_j"]) == (21, 321)
    cards[1].energy_mj = None
    assert "gpu_energy_j" not in collect(engine)[0][1]


def test_where_process_ids_are_hidden_a_launched_engines_gpu_is_the_one_that_filled(cards):
    before = gpus.memory_in_use()
    assert gpus.gpus_of_launched(os.getpid(), before, 1) == []
    cards[2].used += GIB
    assert gpus.gpus_of_launched(os.getpid(), before, 1) == [cards[2]]
    cards[0].used += GIB
    assert gpus.gpus_of_launched(os.getpid(), before, 1) == []


def test_other_programs_cpu_is_what_is_neither_idle_nor_our_own():
    before = CpuReading(at_s=100, cores=2, idle_s=50, own_s=7)
    assert host_load(before, CpuReading(110, 2, 51, 16)) == {"host_busy_share": 0.95, "other_cpu_cores": 1.0}
    assert host_load(before, CpuReading(100.1, 2, 50, 7)) == {}


def test_the_cpu_time_of_this_process_counts_as_our_own():
    before, until_s = read_cpu(), time.process_time() + 0.1
    while time.process_time() < until_s:
        pass
    assert read_cpu().own_s - before.own_s >= 0.05


@pytest.mark.usefixtures("patient")
def test_a_launched_engines_last_sample_tells_how_busy_the_host_was(opened, toy_command, monkeypatch):
    readings = iter([CpuReading(at_s=100, cores=2, idle_s=50, own_s=7), CpuReading(110, 2, 51, 16)])
    monkeypatch.setattr(telemetry, "read_cpu", readings.__next__)
    *earlier, (_, last) = collect(opened(command=toy_command))
    assert (last["host_busy_share"], last["other_cpu_cores"]) == (0.95, 1.0)
    assert not any("host_busy_share" in values for _, values in earlier)


def test_metrics_that_hang_do_not_lose_the_gpus_last_reading(serve_toy, opened, cards, monkeypatch):
    monkeypatch.setattr(telemetry, "MAX_WAIT_S", 0.02)
    cards[0].pids, toy, released = [os.getpid()], serve_toy(), threading.Event()
    engine = opened(url=toy.url)
    toy.routes["/metrics"] = lambda _: released.wait(60) and None
    samples = collect(engine, lambda _: setattr(cards[0], "used", 3 * GIB))
    released.set()
    assert samples[-1][1]["gpu_memory_gib"] == 3
