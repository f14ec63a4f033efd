"""Simulated replicas queue as real ones do. One that differs is named, and equal ones are not."""

import random

import pytest
from msgspec.structs import replace

from llmbench.config.slo import SloConfig
from llmbench.core.records import Sample
from llmbench.measure.replicas import find_uneven_replica
from tests.measure.made_records import measurement_of, served, summary_of
from tests.queueing import Model, Simulation, poisson

LENGTHS = {"input_len": (20, 1000), "output_len": (8, 40)}
SLO = SloConfig(ttft_ms=600)


def behind_a_router(models, rate, requests, seed, weights=None):
    """The router chooses at random, which makes the replicas' queues differ more than round robin does."""
    draw, arrivals = (
        random.Random(seed),
        list(poisson(rate * len(models), requests / rate / len(models), seed, **LENGTHS)),
    )
    chosen = draw.choices(range(len(models)), weights, k=len(arrivals))
    return [
        replace(record, id=f"{index}-{record.id}", conversation=None, replica=f"gpu-{index}")
        for index, model in enumerate(models)
        for record in Simulation(Model(**model, seed=seed + index)).open_loop(
            [each for each, own in zip(arrivals, chosen, strict=True) if own == index]
        )
    ]


def named(records):
    found = find_uneven_replica(measurement_of(records, SLO).run)
    return found and (found.name, found.finding)


@pytest.mark.parametrize(("replicas", "rate", "requests"), [(2, 2, 40), (4, 3, 200), (3, 5, 300)])
def test_equal_replicas_name_none(replicas, rate, requests):
    found = [
        named(behind_a_router([{"wander": 0.03}] * replicas, rate, requests, seed)) for seed in range(12)
    ]
    assert found == [None] * 12


@pytest.mark.parametrize(
    ("third", "weights", "finding"),
    [
        ({"step_s": 1.6 * Model.step_s}, None, "slower"),
        ({"slots": 1}, None, "than the others"),
        ({}, [1, 1, 3, 1], "its share"),
    ],
)
def test_the_replica_that_differs_is_named(third, weights, finding):
    found = [named(behind_a_router([{}, {}, third, {}], 1, 160, seed, weights)) for seed in range(4)]
    assert [(name, finding in text) for name, text in found] == [("gpu-2", True)] * 4


def test_the_replica_with_all_the_misses_is_the_cause_and_is_named_by_its_address():
    records = [served(at, [700 if at % 4 == 1 and at % 3 else 500, 720], replica=at % 4) for at in range(240)]
    summary = summary_of(records, SLO, engine={"replicas": [f"http://gpu-{each}" for each in range(4)]})
    assert (summary["slo_miss"]["cause"], summary["uneven_replica"]["replica"]) == ("replica", 1)
    assert "40 of them went to replica http://gpu-1" in summary["slo_miss"]["evidence"]


def test_a_slow_replica_is_not_the_cause_when_the_others_miss_too():
    records = [served(at, [3000, 3010] if at % 2 else [700, 710], replica=at % 2) for at in range(60)]
    summary = summary_of(records, SLO)
    assert (summary["uneven_replica"]["replica"], summary["slo_miss"]["cause"] == "replica") == (1, False)


def test_a_replica_that_fails_is_named():
    records = [served(at, [50, 60], replica=at % 3) for at in range(60)]
    assert named([replace(each, status="error") if each.replica == 2 else each for each in records]) == (
        "2",
        "failed more requests than the others",
    )


def test_longer_prompts_and_long_sticky_conversations_blame_no_replica():
    long = [
        served(at, [500, 510], replica="a", prompt_tokens=5000, conversation=f"c{at % 3}") for at in range(90)
    ]
    short = [served(3 * at, [50, 60], replica="b", prompt_tokens=400, conversation="d") for at in range(30)]
    assert named(long + short) is None


def test_servers_of_different_tenants_are_not_replicas_of_each_other():
    large = [served(at, [500, 600], replica=f"large-{at % 2}", tenant="a") for at in range(20)]
    small = [served(at, [50, 60], replica="small", tenant="b") for at in range(90)]
    assert named(large + small) is None


@pytest.mark.parametrize(("second", "name"), [(9, "http://b"), (3, None)])
def test_without_a_header_the_workers_gauges_name_the_busiest_of_a_pool(second, name):
    gauges = {"running@0": 2, "running@1": second, "running@2": 40}
    pools = {"http://a": "prefill", "http://b": "prefill", "http://c": "decode"}
    samples = [Sample(at, gauges) for at in range(12)]
    found = summary_of([served(0, [50, 60])], samples=samples, engine={"metrics_urls": pools})[
        "uneven_replica"
    ]
    assert (found and found["name"]) == name


@pytest.mark.parametrize(
    ("cause", "running", "max_batch"),
    [("queue", [16], 0), ("kv_cache", [9, 16, 12], 0), ("kv_cache", [16], 64)],
)
def test_a_full_cache_is_blamed_only_where_no_limit_of_requests_explains_the_queue(cause, running, max_batch):
    records = [served(at, [800, 810]) for at in range(21)]
    samples = [
        Sample(at, {"running": running[at % len(running)], "queued": 30, "kv_cache_usage": 0.97})
        for at in range(21)
    ]
    summary = summary_of(records, SLO, samples, engine={"settings": {"max_batch": max_batch}})
    assert summary["slo_miss"]["cause"] == cause
