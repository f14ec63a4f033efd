"""Sweeps that Optuna's sweeper plugin drives."""

import pytest
import yaml

from llmbench import open_sweep
from llmbench.comparison.objectives import directions
from llmbench.comparison.trials import Trial, Trials
from llmbench.config.compose import CommandLine, compose
from tests.commands import attached, llmbench, new_mlflow_store
from tests.scripted import DONE, steady, usage

pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")

OPTUNA = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=1"]
ONE_REQUEST = ["workload=poisson", "workload.rate=inf", "workload.num_prompts=1", "workload.output_len=40"]


def best_at_seven(call):
    """A free answer is longest at top_k=7, which makes a known best that no clock can blur."""
    length = 40 - 3 * abs(call.body["top_k"] - 7)
    call.send(call.token(" w") * length + call.token("", "stop") + usage(length) + DONE, last=True)


@pytest.mark.slow
def test_optuna_finds_the_known_best_as_one_mlflow_parent_with_its_trials(serve, tmp_path):
    from mlflow import MlflowClient

    mlflow_store, prompts = new_mlflow_store(tmp_path), tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Go on."}\n')
    search = [
        "sampling.top_k=range(1,12)",
        "hydra.sweeper.n_trials=8",
        "hydra.sweeper.sampler.n_startup_trials=4",
    ]
    result = llmbench(
        *OPTUNA,
        *attached(serve(best_at_seven)),
        *["workload=dataset", f"workload.path={prompts}", "workload.output_len=40"],
        *search,
        "objective=total_output_tokens",
        "hydra.sweeper.direction=maximize",
        "+client.headers.X-Key=hunter2pass",
        "mlflow.enabled=true",
        f"mlflow.tracking_uri={mlflow_store}",
        folder=tmp_path / "sweep",
    )
    assert (result.status, "The best of 8 trials is sampling.top_k=7 " in result.out) == (0, True), result.err
    optunas = yaml.safe_load((result.folder / "optimization_results.yaml").read_text())
    assert (optunas["best_params"], optunas["best_value"]) == ({"sampling.top_k": 7}, 40)
    assert open_sweep(result.folder).best[0]["values"] == {"total_output_tokens": 40}
    runs = MlflowClient(mlflow_store).search_runs(["1"])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert [run.data.tags.get("mlflow.parentRunId") for run in runs].count(parent.info.run_id) == 8
    assert (parent.info.status, parent.data.tags["best"]) == ("FINISHED", "sampling.top_k=7")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert llmbench("report", result.folder).out.split("Saved in")[0] == result.out.split("Saved in")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("allowed", "status", "trials"), [(0, 1, 2), (1, 0, 3)])
def test_a_trial_whose_requests_fail_gets_no_value(serve, tmp_path, allowed, status, trials):
    server = serve(lambda call: call.refuse(503, {}) if call.number == 1 else steady()(call))
    limits = ["hydra.sweeper.n_trials=3", f"hydra.sweeper.max_failure_rate={allowed}"]
    result = llmbench(
        *OPTUNA,
        *attached(server),
        *ONE_REQUEST,
        *limits,
        "seed=range(9)",
        "objective=output_throughput",
        folder=tmp_path,
    )
    saved = result.json("trials.json")["trials"]
    assert (result.status, len(saved)) == (status, trials), result.err
    assert [bool(each["values"]) for each in saved[:2]] == [True, False]
    assert "requests failed" in saved[1]["error"]
    if status == 0:  # no direction was given, and Optuna's own default is to minimize
        optunas = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
        assert optunas["best_value"] == max(each["values"].get("output_throughput", 0) for each in saved)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "maximized"),
    [
        ("objective=output_throughput", [True]),
        ("objective=[p95_ttft_ms,output_throughput]", [False, True]),
        ("objective=output_throughput hydra.sweeper.direction=minimize", [False]),
        ("objective=capacity search=rate slo.ttft_ms=9 workload=poisson", [True]),
        (
            "objective=usd_per_1000_requests engine.usd_per_hour=1 search=rate slo.ttft_ms=9 workload=poisson",
            [False],
        ),
    ],
)
def test_the_direction_follows_the_metric_unless_it_is_given(settings, maximized):
    overrides = ["hydra/sweeper=optuna", "engine.max_batch=range(1,9)", *settings.split()]
    asked = compose(CommandLine(overrides, multirun=True))
    assert directions(asked.tuning, asked.jobs[0].config) == maximized


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("seed=0,1", "needs a metric"),
        ("seed=0,1 objective=thruput", "no metric"),
        ("seed=0,1 objective=capacity", "search=rate"),
        ("seed=0,1 objective=usd_per_million_output_tokens", "engine.usd_per_hour"),
        ("sampling.top_p=interval(0.5,2) objective=output_throughput", "in the job sampling.top_p=2"),
        ("+client.headers.A=a,b objective=output_throughput", "hold a secret"),
        ("seed=0,1 verdict=paired objective=output_throughput", "Tune first"),
        ("seed=0,1 objective=output_throughput hydra.sweeper.storage=sqlite:///a.db", "sqlalchemy<2"),
        ("objective=output_throughput", "nothing to tune"),
    ],
)
def test_a_mistake_anywhere_in_the_search_space_is_refused_before_any_trial(settings, message, tmp_path):
    result = llmbench(*OPTUNA, *settings.split(), folder=tmp_path / "sweep")
    assert (result.status, message in result.err, list(tmp_path.iterdir())) == (2, True, []), result.err


def test_with_two_objectives_the_best_are_those_that_nothing_beats_on_both():
    points = [(9, 9), (5, 1), (5, 2), (8, 3), (7, 4), (8, 3)]
    trials = [
        Trial(number, "", {"rate": rate, "delay": delay}) for number, (rate, delay) in enumerate(points)
    ]
    best = Trials({"rate": True, "delay": False}, [*trials, Trial(6, "", error="failed")]).best()
    assert [each.number for each in best] == [0, 3, 1]
