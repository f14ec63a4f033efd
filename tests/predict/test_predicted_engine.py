"""`engine=predicted`, as a user runs it. The profile is sure of a server with four slots and steps of 50 ms."""

import json
import shlex

import pytest

from llmbench.predict import pace
from llmbench.predict.profile import Profiled, Range
from tests.commands import llmbench
from tests.predict.scripted_servers import exact_profile, linear_model

SHAPE = ["workload=poisson", "workload.input_len=100", "workload.output_len=20"]
EVEN = [*SHAPE, "workload.burstiness=inf"]  # a request takes 1 s, so a replica serves 4 a second
SERVER = Profiled("vllm", "llama", arguments=["engine=vllm", "engine.url=http://127.0.0.1:1"])


@pytest.fixture(autouse=True)
def short_searches(monkeypatch):
    monkeypatch.setattr(pace, "CONVERSATIONS", 300)


@pytest.fixture
def predicted(tmp_path):
    def arguments(name="a", step_s=0.05, running_s=0, **fields):
        model = linear_model(step_s, running_s, 0, requests=4)
        exact_profile(model, server=SERVER, **fields).write(path := tmp_path / f"{name}.json")
        return ["engine=predicted", f"engine.profile={path}", "mlflow.enabled=false"]

    return arguments


def test_a_run_gives_the_models_figures_with_ranges_and_says_that_they_are_predicted(predicted, tmp_path):
    load = ["workload.rate=0.5", "workload.num_prompts=40", "engine.usd_per_hour=3.6", "engine.replicas=2"]
    run = llmbench(*predicted(), *EVEN, *load, "slo.e2el_ms=1030", folder=tmp_path / "run")
    summary = run.summary
    assert (run.status, list(run.checks), summary["predicted"]) == (0, ["predicted"], True)
    assert [summary[f"median_{each}_ms"] for each in ("ttft", "itl", "e2el")] == pytest.approx([50, 50, 1000])
    assert summary["prediction_error_pct"] == {"mean_e2el_ms": 2.0}
    assert summary["prediction_range"]["median_e2el_ms"] == pytest.approx([961, 1041], abs=1)
    assert summary["prediction_range"]["slo_attainment"] == [0, 1]
    assert summary["cost_usd"] == pytest.approx(2 * 0.001 * summary["duration"])
    assert [each["completed"] for each in summary["groups"]["replica"].values()] == [20, 20]


def test_the_range_widens_near_capacity(predicted, tmp_path):
    def width(rate):
        load = [f"workload.rate={rate}", "workload.num_prompts=600"]
        summary = llmbench(*predicted(), *SHAPE, *load, folder=tmp_path / str(rate)).summary
        low, high = summary["prediction_range"]["mean_e2el_ms"]
        return high / low

    assert width(1) < 1.1 < 1.5 < width(3.7)


@pytest.mark.parametrize(
    ("overrides", "reason", "flags"),
    [
        (["workload.input_len=5000"], "a prompt has 5,000 tokens", []),
        (["workload.rate=50"], "holds up to 4 requests at once", ["--budget-s", "540"]),
    ],
)
def test_beyond_the_range_there_are_no_figures_but_a_command(predicted, tmp_path, overrides, reason, flags):
    engine = predicted(range=Range(200, 300, 1, 10**6))
    run = llmbench(*engine, *SHAPE, *overrides, "slo.ttft_ms=99", folder=tmp_path / "run")
    for key in ("median_ttft_ms", "p99_e2el_ms", "output_throughput", "slo_met", "slo_attainment"):
        assert run.summary[key] is None
        assert "beyond_profile" in run.summary["unknown"][key]
    message = run.checks["beyond_profile"]
    assert reason in message
    assert not run.records
    words = shlex.split(message.partition("run: ")[2])
    assert words[:4] == ["llmbench", "profile", *SERVER.arguments]
    assert overrides[0] in words
    assert words[-2 - len(flags) :] == [*flags, "--output", str(tmp_path / "a.json")]


def test_a_search_finds_the_capacity_and_its_cost(predicted, tmp_path):
    asked = ["search=rate", "slo.ttft_ms=150", "search.target_rate=22", "engine.usd_per_hour=2"]
    found = llmbench(*predicted(), *EVEN, *asked, folder=tmp_path / "search").json("capacity.json")
    assert found["predicted"]
    assert [each["name"] for each in found["caveats"]] == ["predicted"]
    assert found["capacity"] == pytest.approx(4, rel=0.03)
    assert 3.7 < found["capacity_low"] < 3.9 < 4.1 < found["capacity_high"] < 4.3
    assert (found["replicas"], found["usd_per_hour"]) == (6, 12)


def test_a_search_by_concurrency_stops_where_the_steps_get_too_long(predicted, tmp_path):
    engine, asked = predicted(step_s=0.1, running_s=0.02), ["search=concurrency", "slo.tpot_ms=150"]
    found = llmbench(*engine, *SHAPE, *asked, "search.max=6", folder=tmp_path / "s").json("capacity.json")
    assert (found["capacity"], found["request_rate"]) == (3, pytest.approx(3 / 20 / 0.14, rel=0.06))


def test_the_replicas_are_those_of_a_traces_busiest_part_and_not_of_its_mean(predicted, tmp_path):
    times_s = [*range(100), *(100 + each / 11.9 for each in range(500)), *range(143, 243)]
    (trace := tmp_path / "day.csv").write_text(
        "at_s,input_tokens,output_tokens\n" + "".join(f"{each},100,20\n" for each in times_s)
    )
    asked = ["search=replicas", "slo.ttft_ms=300", "engine.usd_per_hour=2", "engine.gpus=2"]
    search = llmbench(*predicted(), "workload=trace", f"workload.path={trace}", *asked, folder=tmp_path / "s")
    found = search.json("capacity.json")
    assert [found[f"replicas{end}"] for end in ("", "_low", "_high")] == [3, 3, 4]
    assert (found["gpus"], found["usd_per_hour"], found["usd_per_hour_high"]) == (6, 6, 8)
    assert [(each["load"], each["slo_met"], each["requests"]) for each in found["probes"]] == [
        (3, True, 700),
        (2, False, 700),
    ]
    confirm = search.out.partition("To confirm it, run: ")[2].splitlines()[0]
    assert confirm.startswith("llmbench engine=vllm 'engine.url=[URL1,URL2,URL3]'")
    assert " search" not in confirm
    assert llmbench("report", search.folder, "slo.ttft_ms=30000").status == 0
    assert search.json("judged/slo.ttft_ms=30000/capacity.json")["replicas"] == 2


def test_an_slo_that_no_fleet_meets_gives_no_replicas(predicted, tmp_path):
    asked = ["search=replicas", "search.max=8", "slo.ttft_ms=10", "workload.num_prompts=30"]
    found = llmbench(*predicted(), *SHAPE, *asked, folder=tmp_path / "search").json("capacity.json")
    assert found["replicas"] is None
    assert found["caveats"][-1]["name"] == "no_lower_end"


def test_a_sweep_over_profiles_ranks_them(predicted, tmp_path):
    predicted("fast", step_s=0.02)
    asked = ["search=replicas", "slo.ttft_ms=150", "workload.rate=18", "workload.num_prompts=200"]
    profiles = f"engine.profile={tmp_path}/a.json,{tmp_path}/fast.json"
    choice = llmbench("-m", *predicted(), profiles, *EVEN, *asked, folder=tmp_path / "s").json("choice.json")
    assert choice["best"].endswith("fast.json")
    assert choice["is_clear"]
    assert [each["result"]["replicas"] for each in choice["candidates"]] == [2, 5]


def test_a_prediction_never_passes_a_gate(predicted, tmp_path):
    sweep = llmbench("-m", *predicted(), *SHAPE, "repeat=0,1,2", "engine.replicas=1,2", folder=tmp_path / "s")
    gate = llmbench("compare", sweep.folder, "--gate", "median_e2el_ms:50", "--json")
    (change,) = json.loads(gate.out)["comparisons"]
    assert (gate.status, change["stopped_by"]) == (3, "predicted")
    assert change["low_pct"] < -5
    assert change["high_pct"] > 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["engine.profile=null"], "needs engine.profile"),
        (["engine.profile=missing.json"], "cannot be read"),
        (["engine.max_batch=8"], "can't take engine.max_batch"),
        (["engine.replicas=0"], "engine.replicas must be"),
        (["sampling.frequency_penalty=0.5"], "cannot tell what sampling.frequency_penalty costs"),
        (["workload.endpoint=embeddings"], "text generation alone"),
        (["-m", "verdict=paired", "engine.replicas=1,2"], "never passes a gate"),
        (["search=replicas", "slo.ttft_ms=9", "search.target_rate=5"], "sizes for the workload as it is"),
    ],
)
def test_what_a_simulation_cannot_honour_is_refused(predicted, tmp_path, overrides, message):
    run = llmbench(*predicted(), "workload=poisson", *overrides, folder=tmp_path / "run")
    assert run.status == 2
    assert message in run.err


def test_a_refused_profile_gives_no_prediction(predicted, tmp_path):
    run = llmbench(*predicted(refusal="Its speed wanders."), *SHAPE, folder=tmp_path / "run")
    assert run.status == 2
    assert "gives no prediction" in run.err
    assert "Its speed wanders." in run.err


@pytest.mark.parametrize(
    "overrides",
    [["engine.replicas=2"], ["engine.routing=least_loaded"], ["search=replicas", "slo.ttft_ms=9"]],
)
def test_the_simulations_keys_are_refused_on_a_real_engine(tmp_path, overrides):
    run = llmbench("engine=vllm", "engine.url=http://127.0.0.1:1", *overrides, folder=tmp_path / "run")
    assert run.status == 2
    assert "engine=predicted" in run.err
