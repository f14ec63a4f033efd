"""A sweep or a search while it runs: one folder, one MLflow parent, and numbered jobs that never run twice."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llmbench import tracking
from llmbench.analysis.summary import Analysis, analyse
from llmbench.config.job import Job
from llmbench.config.run import MlflowConfig
from llmbench.errors import UserError
from llmbench.report.progress import print_whereabouts, say, say_brief
from llmbench.run_folder import RunFolder
from llmbench.runner.jobs import JobRunner, went_well
from llmbench.runner.measure import Watch
from llmbench.sweep_folder import Listing, SweepFolder

UNMEASURED_KEYS = ("mlflow", "print_output", "verdict")


@dataclass
class SweepRun:
    folder: SweepFolder
    name: str
    mlflow: MlflowConfig
    runner: JobRunner
    failed: bool = False
    logged: tracking.Logged | None = None

    def run_job(
        self,
        number: int,
        job: Job,
        watch: Watch | None = None,
        is_worth_keeping: Callable[[Job, dict[str, Any]], bool] = went_well,
    ) -> Analysis:
        """A job that an earlier command finished is only logged, if its summary is worth keeping."""
        folder = self.folder.job(number)
        refuse_other_run(folder, job)
        summary = folder.read_summary()
        if summary is not None and is_worth_keeping(job, summary):
            say(f"Finished already, in {folder.path}")
            analysis = analyse(folder)
        else:
            if folder.holds_run():
                self.folder.set_aside(number)
            analysis = self.runner.run(job, folder.path, watch)
            if watch is None:
                say_brief(analysis.summary)
        self.log(analysis, job.name)
        self.runner.interrupts.raise_if_received()
        return analysis

    def open_parent(self) -> tracking.Logged | None:
        self.logged = self.logged or tracking.open_parent(self.folder.path, self.mlflow, self.name)
        return self.logged

    def log(self, analysis: Analysis, name: str) -> None:
        if parent := self.open_parent():
            tracking.log_run(analysis, self.mlflow, name or None, parent.run_id)


@contextmanager
def open_sweep(
    folder: SweepFolder, listing: Listing, name: str, mlflow: MlflowConfig, runner: JobRunner
) -> Iterator[SweepRun]:
    folder.create(listing)
    sweep, status = SweepRun(folder, name, mlflow, runner), "FAILED"
    try:
        yield sweep
        status = "FAILED" if sweep.failed else "FINISHED"
    except KeyboardInterrupt:
        status = "KILLED"
        raise
    finally:
        print_whereabouts(folder.path, sweep.logged and tracking.close_parent(folder.path, mlflow, status))


def refuse_other_run(folder: RunFolder, job: Job) -> None:
    if not folder.holds_run():
        return
    saved, wanted = folder.read_config(), job.saved_config()
    changed = [key for key in wanted if key not in UNMEASURED_KEYS and saved.get(key) != wanted[key]]
    if saved.get("verdict", {}).get("name", "none") != job.config.verdict.name:
        changed.append("verdict")
    if changed:
        raise UserError(
            f"{folder.path} holds a run with other {' and '.join(changed)} settings. To resume, give the same "
            "command; for a new one, choose a new folder"
        )
