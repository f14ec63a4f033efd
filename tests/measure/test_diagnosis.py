"""Each cause of a missed SLO is staged, in simulated time and over HTTP, and must be named."""

import pytest
from msgspec.structs import replace

from llmbench.config.slo import SloConfig
from llmbench.core.records import Record, Sample
from tests.commands import attached, llmbench
from tests.measure.made_records import checks_of, served, summary_of
from tests.queueing import Batcher, Model, Queueing, Simulation, merged, poisson
from tests.scripted import steady

ROOMY = {"slots": 256}
LONG_PROMPTS = {"input_len": (100, 8000)}
# The cause, the server, the rate, the lengths and the SLO.
SIMULATED = [
    ("queue", {}, 11, {}, {"ttft_ms": 500}),
    ("queue", {}, 11, {"output_len": (4, 40), "input_len": (10, 500)}, {"e2el_ms": 3000}),
    ("queue", {"slots": 1}, 0.9, {}, {"ttft_ms": 300}),
    ("kv_cache", ROOMY | {"kv_tokens": 1500}, 5, {"output_len": (50, 150)}, {"ttft_ms": 500}),
    ("kv_cache", ROOMY | {"kv_tokens": 1500}, 5, {"output_len": (50, 150)}, {"tpot_ms": 70}),
    ("long_prompts", ROOMY, 0.4, LONG_PROMPTS, {"ttft_ms": 400}),
    ("long_prompts", ROOMY, 0.2, {"input_len": 8000}, {"ttft_ms": 400}),
    ("long_prompts", ROOMY, 0.4, LONG_PROMPTS | {"output_len": 4}, {"e2el_ms": 600}),
    ("batch_size", ROOMY | {"per_sequence_s": 0.01}, 4.5, {}, {"tpot_ms": 100}),
    ("batch_size", ROOMY | {"per_sequence_s": 0.01}, 4.5, {}, {"e2el_ms": 1800}),
    ("long_outputs", ROOMY, 1, {"output_len": (4, 200)}, {"e2el_ms": 4000}),
    ("unclear", ROOMY | {"step_s": 0.5}, 0.05, {}, {"ttft_ms": 300}),
]


def simulate(model, arrivals, slo, with_samples=True, **facts):
    simulation = Simulation(Model(**model), sample_every_s=1)
    records = list(simulation.open_loop(arrivals))
    return summary_of(records, SloConfig(**slo), simulation.samples * with_samples, **facts)


@pytest.mark.parametrize(("cause", "model", "rate", "lengths", "slo"), SIMULATED)
def test_a_simulated_cause_is_named_with_any_seed(cause, model, rate, lengths, slo):
    misses = [
        simulate(model | {"wander": 0.03, "seed": seed}, poisson(rate, 150 / rate, seed, **lengths), slo)[
            "slo_miss"
        ]
        for seed in range(5)
    ]
    assert [each["cause"] for each in misses] == [cause] * 5, misses
    assert {f"{each['limit']}_ms" for each in misses} == slo.keys()


def test_a_queue_is_found_without_the_servers_own_figures():
    assert simulate({}, poisson(11, 20), {"ttft_ms": 500}, with_samples=False)["slo_miss"]["cause"] == "queue"


@pytest.mark.parametrize(("cause", "usage"), [("queue", 0.2), ("kv_cache", 0.99)])
def test_the_servers_own_figures_explain_a_wait_that_other_clients_cause(cause, usage):
    records = [served(at, [800, 810]) for at in range(20)]
    samples = [Sample(at, {"queued": 30, "kv_cache_usage": usage}) for at in range(20)]
    assert summary_of(records, SloConfig(ttft_ms=500), samples)["slo_miss"]["cause"] == cause


@pytest.mark.parametrize(("cause", "preemptions"), [("queue", 1), ("kv_cache", 10)])
def test_one_stray_preemption_does_not_make_the_kv_cache_the_cause(cause, preemptions):
    records = [served(at, [800, 810]) for at in range(40)]
    samples = [Sample(at, {"queued": 30, "preemptions": preemptions * (at > 20)}) for at in range(40)]
    assert summary_of(records, SloConfig(ttft_ms=500), samples)["slo_miss"]["cause"] == cause


def test_slow_decoding_that_does_not_follow_the_batch_size_is_not_blamed_on_it():
    """Batches of four decode as fast as a lone request half of the time."""
    batches = [served(at, [50, 100 if at % 2 else 60]) for at in range(1, 21) for _ in range(4)]
    summary = summary_of([served(0, [50, 60]), *batches], SloConfig(tpot_ms=20))
    assert summary["slo_miss"]["cause"] == "unclear"


def test_a_wait_that_does_not_grow_with_the_prompt_is_not_blamed_on_long_prompts():
    records = [served(at, [800 + at % 3, 810], prompt_tokens=100 + 400 * at) for at in range(20)]
    assert summary_of(records, SloConfig(ttft_ms=500))["slo_miss"]["cause"] == "unclear"


def test_a_healthy_run_names_no_cause():
    summary = simulate({}, poisson(2, 60), {"ttft_ms": 500, "tpot_ms": 100, "e2el_ms": 3000})
    assert (summary["slo_met"], summary["slo_miss"], summary["checks"]) == (True, None, [])


def test_a_miss_says_when_it_happened():
    arrivals = merged(poisson(2, 200), poisson(30, 3, start_s=100))
    miss = simulate({}, arrivals, {"ttft_ms": 500})["slo_miss"]
    assert 100 <= miss["start_s"] < miss["end_s"] < 115
    assert "from 100." in miss["when"]
    assert simulate({}, poisson(20, 20), {"ttft_ms": 500})["slo_miss"]["when"] == "throughout the run"


def chat_beside_batch(model, chat_rate, batch_rate):
    chat = poisson(chat_rate, 100, labels={"tenant": "chat"})
    batch = poisson(batch_rate, 100, seed=1, input_len=8000, labels={"tenant": "batch"})
    config = {"workload": {"tenants": {"chat": {"slo": {"ttft_ms": 300}}, "batch": {}}}}
    return simulate(model, merged(chat, batch), {}, config=config)["slo_miss"]


def test_a_queue_for_slots_is_not_blamed_on_a_few_long_prompts():
    assert chat_beside_batch({}, 10, 0.1)["cause"] == "queue"


@pytest.mark.parametrize(("batch_rate", "reports_queue"), [(0.3, False), (0.3, True), (0.8, False)])
def test_another_tenants_long_prompts_are_named_for_the_tenant_that_they_hold_up(
    batch_rate, reports_queue, monkeypatch
):
    if reports_queue:  # as a real server does for the requests that arrive during a prefill
        monkeypatch.setattr(Batcher, "gauges", lambda _: {"queued": 2})
    miss = chat_beside_batch(ROOMY, 3, batch_rate)
    assert (miss["tenant"], miss["cause"]) == ("chat", "long_prompts")
    assert "another request's far longer prompt" in miss["evidence"]


@pytest.mark.parametrize(
    ("cause", "fault", "engine"),
    [
        ("client", {"late_s": 0.4}, {}),
        ("client", {"wait_s": 0.4}, {}),
        ("network", {"connect_s": 0.4}, {}),
        ("network", {"chunk_ms": [450, 460], "upload_ms": 400, "prompt_tokens": 30_000}, {}),
        ("network", {"chunk_ms": [450, 460], "request_bytes": 400_000}, {"upload_bytes_per_s": 1e6}),
        ("network", {"chunk_ms": [450, 460]}, {"round_trip_ms": 400}),
        ("network", {"chunk_ms": [450] * 30}, {}),
    ],
)
def test_time_lost_outside_the_server_is_not_blamed_on_it(cause, fault, engine):
    records = [served(at, **{"chunk_ms": [50, 60]} | fault) for at in range(20)]
    assert summary_of(records, SloConfig(ttft_ms=200), engine=engine)["slo_miss"]["cause"] == cause


def test_two_causes_of_equal_weight_are_both_given_and_neither_is_named():
    records = [served(at, [50, 60], **{["late_s", "connect_s"][at % 2]: 0.4}) for at in range(20)]
    miss = summary_of(records, SloConfig(ttft_ms=200))["slo_miss"]
    assert miss["cause"] == "unclear"
    assert "50% point to the client and 50% point to the network" in miss["evidence"]


def test_failures_are_a_cause_even_when_nothing_was_sent():
    refused = Record("0", "error", "refused", scheduled_s=0, ended_s=0.1)
    for records in ([refused], [replace(refused, scheduled_s=None, ended_s=None)]):
        miss = summary_of(records, SloConfig(ttft_ms=200))["slo_miss"]
        assert (miss["limit"], miss["cause"]) == ("failures", "failures")


def test_the_requests_that_a_search_stopped_are_not_the_cause_of_an_overload():
    records = list(Simulation(Model()).open_loop(poisson(30, 10)))
    stopped = {"status": "cancelled", "error": "the run was stopped", "ttft_ms": None, "ended_s": 10}
    summary = summary_of(
        [each if each.ended_s < 10 else replace(each, **stopped) for each in records], SloConfig(500)
    )
    assert summary["failed"] > 2 * summary["slo_missed_ttft"]
    assert (summary["slo_miss"]["limit"], summary["slo_miss"]["cause"]) == ("ttft", "queue")
    assert f"llmbench itself cancelled {summary['failed']} of them" in checks_of(summary)["failures"]


def run_against(server, tmp_path, *settings):
    return llmbench(
        *attached(server), "workload=poisson", "workload.input_len=32", *settings, folder=tmp_path
    )


# Each fault is large enough to stay the cause if the machine freezes for 0.3 s.
OVER_HTTP = {
    "queue": (Model(slots=1, step_s=0.02), "rate=100 num_prompts=12 output_len=7", "slo.ttft_ms=700"),
    "kv_cache": (
        Model(slots=64, step_s=0.01, kv_tokens=200),
        "rate=100 num_prompts=16 output_len=30",
        "slo.ttft_ms=700",
    ),
    "long_prompts": (
        Model(step_s=0.01),
        "rate=null concurrency=1 num_prompts=1 input_len=9000 output_len=2",
        "slo.ttft_ms=500",
    ),
    "batch_size": (
        Model(slots=64, step_s=0.01, per_sequence_s=0.015),
        "rate=14 num_prompts=24 output_len=8",
        "slo.tpot_ms=130",
    ),
    "client": (Model(step_s=0.02), "rate=100 concurrency=1 num_prompts=8 output_len=6", "slo.ttft_ms=400"),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", OVER_HTTP)
def test_a_cause_staged_on_a_server_is_named_first_on_the_terminal(cause, tmp_path, no_collector_pauses):
    model, workload, slo = OVER_HTTP[cause]
    with Queueing(model) as server:
        result = run_against(server, tmp_path, slo, *(f"workload.{each}" for each in workload.split()))
    assert result.summary["slo_miss"]["cause"] == cause, result.out
    assert result.out.strip().startswith("The SLO was missed")


@pytest.mark.slow
def test_a_healthy_run_on_a_server_names_no_cause(serve, tmp_path):
    settings = ["workload.rate=20", "workload.num_prompts=5", "workload.output_len=3", "slo.ttft_ms=20000"]
    result = run_against(serve(steady(0.01, 0.005)), tmp_path, *settings)
    assert result.summary["slo_miss"] is None
    assert result.out.strip().startswith("The SLO was met")
