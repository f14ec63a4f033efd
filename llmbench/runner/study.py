"""What a kind of study must say, and what the executor gives it to work with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from llmbench.config.job import Invocation, Job
from llmbench.config.study import VerdictConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.measure.metrics import find_metric
from llmbench.report.progress import say
from llmbench.report.views import show_outputs, write_report
from llmbench.results import Result, RunResult
from llmbench.runner.bench import Bench
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.resuming import ChangedError

if TYPE_CHECKING:
    from llmbench.tracking import Logged


@dataclass
class Study:
    """Chooses what to measure. It concludes nothing: its answer is the result that its folder opens as."""

    kind: ClassVar[str]
    """A key of `results.KINDS`, or `run`."""
    can_resume: ClassVar[bool] = True

    invocation: Invocation

    def validate(self, planner: JobPlanner) -> None:
        """Finds every mistake that needs no engine."""
        for job in self.invocation.jobs:
            with job.environment(), job.named_in_errors():
                _validate_metrics(job.config.verdict)
                if job.config.engine.is_predicted:
                    from llmbench.runner.predicted import validate_prediction

                    validate_prediction(job.config, planner)
                self.validate_job(job, planner)

    def validate_job(self, job: Job, planner: JobPlanner) -> None:
        planner.validate(job.config)

    def listing(self) -> Listing | None:
        """What `sweep.json` starts as. None for a single run."""
        asked = self.invocation
        return Listing(
            asked.swept, [job.name for job in asked.jobs], command=asked.command, recipe=asked.recipe
        )

    def saved_runs(self, planner: JobPlanner) -> Iterator[tuple[RunFolder, Job]]:
        """For `resume`: the folders that may hold a run, each with the job that must have measured it."""
        folder = SweepFolder(self.invocation.folder)
        return ((folder.job(number), job) for number, job in enumerate(self.invocation.jobs))

    def conduct(self, session: "Session") -> None:
        raise NotImplementedError


@dataclass
class Session:
    """One study's folder while it is being measured."""

    invocation: Invocation
    listing: Listing
    bench: Bench
    conduct: Callable[[Study], Result]
    """Runs a study that is one job of this one."""
    _parent: "Logged | None" = None

    @property
    def folder(self) -> SweepFolder:
        return SweepFolder(self.invocation.folder)

    def keep(self, run: RunResult, job: Job) -> None:
        """Writes a job's summary and report, and logs it under the study."""
        from llmbench import tracking

        run.save()
        if job.config.print_output:
            show_outputs(run)
        write_report(run)
        if parent := self.open_parent():
            tracking.log_run(run.analysis, job.config.mlflow, job.name or None, parent.run_id)

    def open_parent(self) -> "Logged | None":
        from llmbench import tracking

        self._parent = self._parent or tracking.open_parent(
            self.folder.path, self.invocation.jobs[0].config.mlflow, self.invocation.name or "sweep"
        )
        return self._parent

    @property
    def is_logged(self) -> bool:
        return self._parent is not None

    def fail(self, message: str) -> None:
        """Notes something that makes the study's status `failed`."""
        self.listing.failures.append(message)
        self.folder.write_listing(self.listing)

    @contextmanager
    def attempt(self, number: int, job: Job) -> Iterator[None]:
        """A job that can't be measured fails the study, but does not stop the other jobs."""
        try:
            yield
        except ChangedError:
            raise
        except (UserError, OSError) as fault:
            self.fail(f"Job {number + 1} ({job.name}) failed: {fault}")
            say(self.listing.failures[-1], is_warning=True)
        self.bench.interrupts.raise_if_received()


def _validate_metrics(verdict: VerdictConfig) -> None:
    if verdict.margins is not None:
        from llmbench.comparison.margins import parse_margins

        parse_margins(verdict.margins)
    for key in verdict.metrics or []:
        from llmbench.comparison.answers.verdict import GATE_KEY

        if key != GATE_KEY and find_metric(key).better is None:
            raise UserError(
                f"verdict.metrics can't use {key}, since neither more nor less of it is better in itself"
            )
