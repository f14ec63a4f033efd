"""Takes a job from its config to a saved, reported and logged run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmbench import tracking
from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.measure.summary import Analysis, analyse
from llmbench.report import terminal
from llmbench.report.progress import print_whereabouts
from llmbench.runner.engine_host import EngineHost, open_host
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.measure import ReadyJob, Watch, measure
from llmbench.runner.preparation import JobPlanner


@dataclass(frozen=True)
class JobRunner:
    """Runs the jobs of one command, which share an engine, the tokenizers and the signal handlers."""

    host: EngineHost
    interrupts: Interrupts
    planner: JobPlanner = field(default_factory=JobPlanner)

    def run(self, job: Job, path: Path, watch: Watch | None = None) -> Analysis:
        folder = RunFolder(path)
        path.mkdir(parents=True, exist_ok=True)
        endpoints = self.planner.plan(job.config).endpoints
        with secrets_masked(job), self.host.lend(job, folder.engine_log_path, endpoints) as engine:
            prepared = self.planner.prepare(job.config, engine)
            measure(ReadyJob(job, prepared, engine, self.interrupts), folder, watch)
        analysis = rebuild(folder)
        if analysis.provenance.state == "aborted":
            self.host.close()  # the engine may hang, or still hold the requests
        if job.config.print_output:
            terminal.print_outputs(folder.read_records())
        return analysis


@contextmanager
def open_runner(interrupts: Interrupts) -> Iterator[JobRunner]:
    with open_host() as host:
        yield JobRunner(host, interrupts)


@contextmanager
def secrets_masked(job: Job) -> Iterator[None]:
    """Masks secrets in errors, because an error may quote a server's reply, and that may repeat an API key."""
    try:
        yield
    except UserError as fault:
        raise UserError(job.secrets().mask(str(fault))) from None


def run_single(job: Job, path: Path, runner: JobRunner) -> bool:
    """Runs a job that belongs to no sweep, and returns whether it went well."""
    if RunFolder(path).holds_run():
        raise UserError(f"{path} holds a run already: give hydra.run.dir a new folder, or delete that one")
    runner.planner.validate(job.config)
    analysis = runner.run(job, path)
    runner.host.close()
    terminal.print_run(analysis)
    print_whereabouts(path, tracking.log_run(analysis, job.config.mlflow))
    return went_well(job, analysis.summary)


def rebuild(folder: RunFolder) -> Analysis:
    """Writes the summary and the report from the records."""
    from llmbench.report.html import write_run_report

    analysis = analyse(folder)
    folder.write_summary(analysis.summary)
    write_run_report(analysis)
    return analysis


def went_well(job: Job, summary: dict[str, Any]) -> bool:
    return what_went_wrong(job, summary) is None


def what_went_wrong(job: Job, summary: dict[str, Any]) -> str | None:
    failed, allowed = summary["failure_rate"] or 0, job.config.client.max_failure_rate
    if summary["partial"]:
        return "it ended early"
    if failed > allowed:
        return f"{failed:.1%} of its requests failed, and client.max_failure_rate allows {allowed:.1%}"
    return None
