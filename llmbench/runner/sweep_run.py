"""Runs the numbered jobs of a sweep or a search into one folder, and logs them under one MLflow parent run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from llmbench import tracking
from llmbench.config.job import Job
from llmbench.config.run import MlflowConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.measure.summary import Analysis, analyse
from llmbench.report.progress import print_whereabouts, say, say_brief
from llmbench.runner.jobs import JobRunner, rebuild, went_well
from llmbench.runner.measure import Watch
from llmbench.runner.resuming import changed_keys, is_from_first_release

SHOWN_KEYS = 5


@dataclass
class SweepRun:
    folder: SweepFolder
    name: str
    mlflow: MlflowConfig
    runner: JobRunner
    failed: bool = False
    logged: tracking.Logged | None = None

    def run_job(self, number: int, job: Job, watch: Watch | None = None) -> Analysis:
        """Runs and logs a job. If an earlier command finished that job and it went well, it is only logged."""
        folder = self.folder.job(number)
        refuse_other_run(folder, job)
        summary = folder.read_summary()
        if summary is not None and went_well(job, summary):
            say(f"Finished already, in {folder.path}")
            # The comparison reads the saved summaries, so all of them must follow today's formulas.
            analysis = rebuild(folder) if is_from_first_release(folder) else analyse(folder)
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
    """A folder that holds a run with another config is never overwritten, nor taken for this job's result."""
    if folder.holds_run() and (keys := changed_keys(folder, job)):
        sections = " and ".join(dict.fromkeys(key.partition(".")[0] for key in keys))
        named = ", ".join(keys[:SHOWN_KEYS]) + (", ..." if len(keys) > SHOWN_KEYS else "")
        raise UserError(
            f"{folder.path} holds a run with other {sections} settings ({named}). To resume, give the command "
            "that made it. To start afresh, choose a new folder"
        )
