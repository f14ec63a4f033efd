"""The commands that the Python API and the command line share. Imports are late, so that errors come quickly."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.config.job import Invocation, Job
from llmbench.config.rules import require_range
from llmbench.config.run import MlflowConfig, RunConfig
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Recipe

if TYPE_CHECKING:
    from llmbench.capacity.choice import Choice
    from llmbench.comparison.comparison import Comparison
    from llmbench.config.compose import CommandLine
    from llmbench.results import Result
    from llmbench.workloads.describe import PlanDescription

FETCHED_DIR = Path("outputs/fetched")


def compose(line: "CommandLine") -> Invocation:
    from llmbench.config import compose as composing

    return composing.compose(line)


def compose_to_measure(line: "CommandLine") -> Invocation:
    """Like `compose`, but after a mistake the sweep's folder no longer holds an old answer for a gate to find."""
    try:
        return compose(line)
    except UserError:
        named = [
            each.partition("=")[2]
            for each in line.overrides
            if each.lstrip("+").startswith("hydra.sweep.dir=")
        ]
        if named and (path := Path(named[-1].strip("'\"")).expanduser()).is_dir():
            from llmbench.runner.executor import forestall

            forestall(path)
        raise


def execute(invocation: Invocation) -> "Result":
    from llmbench.runner import executor

    return executor.execute(invocation)


def one_job(line: "CommandLine") -> Job:
    jobs = compose(line).jobs
    if len(jobs) > 1:
        raise UserError(
            f"This verb takes one config, but that study has {len(jobs)} jobs. Give each swept key one value"
        )
    return jobs[0]


def describe_plan(config: RunConfig) -> "PlanDescription":
    from llmbench.engines.engine import tokenizer_name
    from llmbench.workloads.describe import PlanDescription
    from llmbench.workloads.tokenizer import Tokenizer, load_tokenizer

    def tokenizer() -> Tokenizer:
        if (name := tokenizer_name(config.engine)) is None:
            raise UserError("counting the tokens of text needs a tokenizer: set engine.tokenizer")
        return load_tokenizer(name)

    return PlanDescription.of(config.workload, config.seed, tokenizer)


def require_single_run(invocation: Invocation) -> None:
    if invocation.is_sweep or invocation.jobs[0].config.search.name != "none":
        raise UserError("A study or a search makes several runs, so call llmbench.sweep for it")


@dataclass(frozen=True)
class CompareArguments:
    """The arguments of `compare`."""

    runs: list[str]
    baseline: list[str]
    gate: str | None
    metrics: list[str]
    drift_pct: float | None
    tracking_uri: str | None
    labels: Sequence[str] = ()


def compare(asked: CompareArguments) -> "Comparison | Choice":
    from llmbench.comparison import comparison
    from llmbench.comparison.margins import parse_margins
    from llmbench.comparison.matchups import DEFAULT_DRIFT_PCT
    from llmbench.measure.metrics import find_metric
    from llmbench.results import runs_in
    from llmbench.results.studies import choose_among, is_of_searches

    if not asked.runs:
        raise UserError("Name the runs or sweeps to compare")
    if asked.gate is not None and asked.metrics:
        raise UserError("A gate names its own metrics, so give either the gate or the metrics")
    require_range("The drift in percent", asked.drift_pct, 0)
    margins_pct = dict.fromkeys(find_metric(each).key for each in asked.metrics)
    if asked.gate is not None:
        margins_pct = parse_margins(asked.gate)
    results, earlier = (
        [open_saved(each, asked.tracking_uri) for each in names] for names in (asked.runs, asked.baseline)
    )
    if asked.gate is not None and any(map(is_of_searches, results + earlier)):
        raise UserError(
            "A gate compares runs at one load, so it cannot judge a search. Compare searches without it"
        )
    if choice := choose_among(results):
        if margins_pct or earlier or asked.drift_pct is not None:
            raise UserError(
                "Searches are compared by capacity and cost, so they take no metrics, baseline or drift"
            )
        return choice
    runs, nights = ([run.folder for each in side for run in runs_in(each)] for side in (results, earlier))
    drift_pct = DEFAULT_DRIFT_PCT if asked.drift_pct is None else asked.drift_pct
    return comparison.compare(
        runs, margins_pct=margins_pct or None, nights=nights, drift_pct=drift_pct, labels=asked.labels
    )


def report(name: str, overrides: list[str], tracking_uri: str | None, print_output: bool = False) -> "Result":
    from llmbench.report.progress import print_whereabouts
    from llmbench.report.views import show, show_outputs
    from llmbench.results import runs_in
    from llmbench.runner.folders import locked
    from llmbench.runner.saved import judge_again, rebuild

    result = open_saved(name, tracking_uri)
    runs_in(result)  # refuses a study that left no run
    with locked(result.path):
        result = judge_again(result, overrides, _recompose) if overrides else result
        rebuild(result)
    for run in runs_in(result) if print_output else ():
        show_outputs(run)
    if not result.has_answer:
        raise UserError(f"{result.path} holds no answer. {' '.join(result.failures)}")
    show(result)
    print_whereabouts(result.path, None)
    return result


def _recompose(recipe: Recipe, overrides: list[str]) -> Job:
    from llmbench.config.compose import CommandLine

    # A tenant's SLO is no field of the schema, so Hydra must be told that it may add the key.
    overrides = [f"++{each.lstrip('+')}" if "workload.tenants." in each else each for each in overrides]
    return compose(replace(CommandLine.again(recipe, overrides, multirun=False), sends_load=False)).jobs[0]


def log(path: Path, tracking_uri: str | None, experiment: str | None) -> bool:
    """Returns whether the runs reached the MLflow store."""
    from llmbench import tracking
    from llmbench.report.progress import print_whereabouts
    from llmbench.results import open_result, runs_in
    from llmbench.runner.folders import locked
    from llmbench.runner.saved import rebuild

    runs = runs_in(result := open_result(path))
    config = MlflowConfig(True, tracking_uri, experiment or runs[0].config["mlflow"]["experiment"])
    tracking.forget_failed_stores()
    with locked(path):
        for run in runs:
            if run.folder.read_summary() is None:
                rebuild(run)
        logged = tracking.log_result(result, config)
    if logged:
        print_whereabouts(path, logged)
    return logged is not None


def open_saved(name: str, tracking_uri: str | None) -> "Result":
    from llmbench.results import open_result

    return open_result(locate(name, tracking_uri))


def locate(name: str, tracking_uri: str | None) -> Path:
    """Takes a folder or an MLflow run id, which is then downloaded."""
    if Path(name).exists():
        return Path(name)
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        from llmbench.config.compose.secrets import mask_override

        raise UserError(
            f"{mask_override(name)} is neither a folder nor an MLflow run id (32 hexadecimal digits)"
        )

    from llmbench.tracking import fetch_runs

    fetch_runs(name, MlflowConfig(tracking_uri=tracking_uri), FETCHED_DIR)
    return FETCHED_DIR / name
