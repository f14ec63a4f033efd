"""The queueing model is the truth that other tests rest on, so it is checked against arithmetic."""

import math
from statistics import fmean, pstdev

import pytest

from tests.commands import attached, llmbench
from tests.queueing import Batcher, Model, Queueing, Request, Simulation, closed_loop, open_loop


def test_one_slot_has_the_mean_wait_of_an_md1_queue():
    model = Model(slots=1, step_s=1, per_sequence_s=0, prefill_s=0)
    records = open_loop(model, rate=0.5, duration_s=20_000, output_len=1)
    assert fmean(each.e2el_ms for each in records) == pytest.approx(1500, rel=0.04)  # Pollaczek-Khinchine


def test_a_step_costs_its_base_its_sequences_its_prompts_and_its_penalty():
    model = Model(slots=4, step_s=0.1, per_sequence_s=0.01, prefill_s=0.001, penalty_cost=0.5)
    plain, penalised = (closed_loop(model, 4, 0.01, output_len=2, penalty=each)[0] for each in (False, True))
    assert plain.chunk_ms == pytest.approx([140 + 4 * 64, 280 + 4 * 64])
    assert penalised.e2el_ms == pytest.approx(1.5 * plain.e2el_ms)


def test_a_full_kv_cache_preempts_and_every_request_still_ends():
    simulation = Simulation(Model(kv_tokens=300), sample_every_s=0.5)
    records = list(simulation.closed_loop(4, [Request(64, 50) for _ in range(8)]))
    assert [len(each.chunk_ms) for each in records] == [50] * 8
    assert simulation.samples[-1].values["preemptions"] > 0


def test_the_prefix_cache_honours_a_salt():
    sent = [Request(prompt=tuple(range(64)), salt=salt) for salt in "aab"]
    records = Simulation(Model(prefix_cache=True)).closed_loop(1, sent)
    assert [each.cached_tokens for each in records] == [0, 48, 0]


def test_speed_wanders_as_far_as_asked():
    batcher = Batcher(Model(wander=0.1, wander_s=2))
    assert pstdev(math.log(batcher.speed(at_s)) for at_s in range(2000)) == pytest.approx(0.1, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("workload", [("workload=spec_bench", "workload.max_turns=1"), ("workload=poisson",)])
def test_it_serves_chat_and_completions_over_http(workload, tmp_path):
    load = [*workload, "workload.num_prompts=6", "workload.output_len=4", "workload.rate=inf"]
    with Queueing(Model(slots=2, step_s=0.01, prefill_s=0)) as server:
        result = llmbench(*attached(server), *load, folder=tmp_path)
    assert (result.summary["completed"], result.summary["total_output_tokens"]) == (6, 24)
    assert result.summary["duration"] >= 3 * 4 * 0.01
    assert "max_queued" in result.summary
