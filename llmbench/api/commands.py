"""The commands that the Python API and the command line share. Imports are late, so that errors come quickly."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from llmbench.config.job import Invocation
from llmbench.config.rules import require_range
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.redaction import mask_override
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import SweepFolder, find_runs

if TYPE_CHECKING:
    from llmbench.capacity.choice import Choice
    from llmbench.comparison.comparison import Comparison
    from llmbench.config.compose import CommandLine

FETCHED_DIR = Path("outputs/fetched")


def compose(line: "CommandLine") -> Invocation:
    from llmbench.config import compose as composing

    return composing.compose(line)


def compose_rerun(
    name: str,
    overrides: list[str],
    tracking_uri: str | None,
    multirun: bool = False,
    config_dir: str | None = None,
) -> Invocation:
    from llmbench.config.compose import CommandLine, SavedRun
    from llmbench.runner.preparation import JobPlanner

    folder = locate_run(name, tracking_uri)
    provenance = folder.read_provenance()
    saved = SavedRun(folder.read_config(), provenance.command)
    again = compose(CommandLine(overrides, multirun, config_dir, saved=saved))
    if not any(each.lstrip("+~").startswith(("workload", "seed", "experiment")) for each in overrides):
        with again.jobs[0].environment():
            digest, data = JobPlanner().plan(again.jobs[0].config).source.digest, provenance.data
        if digest != data.get("digest"):
            raise UserError(
                f"{data.get('location') or data['name']} no longer holds the data that this run read. To send the "
                f"same prompts again, run with workload=trace workload.path={folder.path}"
            )
    return replace(again, jobs=[replace(job, command=["rerun", name, *job.command]) for job in again.jobs])


def require_single_run(invocation: Invocation) -> None:
    if invocation.is_sweep or invocation.jobs[0].config.search.name != "none":
        raise UserError("A study or a search makes several runs, so call llmbench.sweep for it")


def execute(invocation: Invocation) -> bool:
    """Returns whether it went well. The results are in the invocation's folder."""
    from llmbench.runner.invocation import run_invocation

    return run_invocation(invocation)


@dataclass(frozen=True)
class CompareArguments:
    """The arguments of `compare`."""

    runs: list[str]
    baseline: list[str]
    gate: str | None
    metrics: list[str]
    drift_pct: float | None
    tracking_uri: str | None
    ranks_searches: bool = True
    """Whether searches are ranked by capacity and cost. If not, their probes are compared like any other runs."""


def compare(asked: CompareArguments) -> "Comparison | Choice":
    from llmbench.comparison import comparison
    from llmbench.comparison.gate import parse_gate
    from llmbench.comparison.matchups import DEFAULT_DRIFT_PCT
    from llmbench.measure.metrics import find_metric
    from llmbench.runner.search_conclusion import compare_searches, is_search

    if not asked.runs:
        raise UserError("Name the runs or sweeps to compare")
    if asked.gate is not None and asked.metrics:
        raise UserError("A gate names its own metrics, so give either the gate or the metrics")
    require_range("The drift in percent", asked.drift_pct, 0)
    margins_pct = dict.fromkeys(find_metric(each).key for each in asked.metrics)
    if asked.gate is not None:
        margins_pct = parse_gate(asked.gate)
    paths, earlier = (
        [locate(each, asked.tracking_uri) for each in names] for names in (asked.runs, asked.baseline)
    )
    if asked.gate is not None and any(is_search(SweepFolder(path)) for path in paths + earlier):
        raise UserError(
            "A gate compares runs at one load, so it cannot judge a search. Compare searches without it"
        )
    if asked.ranks_searches and (choice := compare_searches(paths)):
        if margins_pct or earlier or asked.drift_pct is not None:
            raise UserError(
                "Searches are compared by capacity and cost, so they take no metrics, baseline or drift"
            )
        return choice
    return comparison.compare(
        find_runs(paths),
        margins_pct=margins_pct or None,
        nights=find_runs(earlier),
        drift_pct=DEFAULT_DRIFT_PCT if asked.drift_pct is None else asked.drift_pct,
    )


def report(name: str, tracking_uri: str | None, print_output: bool) -> None:
    from llmbench.report.progress import print_whereabouts
    from llmbench.runner.conclusion import report_folder

    path = locate(name, tracking_uri)
    report_folder(path, print_output=print_output)
    print_whereabouts(path, None)


def log(path: Path, tracking_uri: str | None, experiment: str | None) -> bool:
    """Returns whether the runs reached the MLflow store."""
    from llmbench import tracking
    from llmbench.report.progress import print_whereabouts
    from llmbench.runner.jobs import rebuild

    runs = find_runs([path])
    for run in runs:
        if run.read_summary() is None:
            rebuild(run)
    tracking.forget_failed_stores()
    config = MlflowConfig(True, tracking_uri, experiment or runs[0].read_config()["mlflow"]["experiment"])
    if logged := tracking.log_folder(path, config, path.resolve().name if SweepFolder(path).jobs() else None):
        print_whereabouts(path, logged)
    return logged is not None


def locate_run(name: str, tracking_uri: str | None) -> RunFolder:
    path = locate(name, tracking_uri)
    if not RunFolder(path).holds_run() and (jobs := SweepFolder(path).jobs()):
        raise UserError(f"{name} is a sweep: name one of its jobs, such as {jobs[0].path}")
    return RunFolder.open(path)


def locate(name: str, tracking_uri: str | None) -> Path:
    """Takes a folder or an MLflow run id, which is then downloaded."""
    if Path(name).exists():
        return Path(name)
    if not re.fullmatch(r"[0-9a-f]{32}", name):
        raise UserError(
            f"{mask_override(name)} is neither a folder nor an MLflow run id (32 hexadecimal digits)"
        )

    from llmbench.tracking import fetch_runs

    fetch_runs(name, MlflowConfig(tracking_uri=tracking_uri), FETCHED_DIR)
    return FETCHED_DIR / name
