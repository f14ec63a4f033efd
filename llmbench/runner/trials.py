"""Runs the jobs that a sweeper plugin chooses, one at a time, as the children of one sweep."""

from dataclasses import dataclass

from llmbench.comparison.trials import Trial, Trials, write_trials
from llmbench.config.job import Invocation, Job, Tuning
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.measure.metrics import find_metric
from llmbench.report.progress import say
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner, what_went_wrong
from llmbench.runner.search import run_search, validate_search
from llmbench.runner.sweep_run import SweepRun, open_sweep


def run_trials(invocation: Invocation, tuning: Tuning, runner: JobRunner) -> bool:
    """Returns whether the sweeper ran to its end. Its `max_failure_rate` says how many trials may fail."""
    folder, config = SweepFolder(invocation.folder), invocation.jobs[0].config
    if folder.jobs():
        raise UserError(
            f"{folder.path} holds a sweep already, and a sweeper plugin cannot resume it: choose a new folder"
        )
    for job in invocation.jobs:
        with job.environment(), job.named_in_errors():
            if job.config.search.name == "none":
                runner.planner.validate(job.config)
            else:
                validate_search(job, folder.job(0).path, runner)
    trials = Trials(dict(zip(tuning.objectives, tuning.maximized, strict=True)))
    with open_sweep(folder, Listing(invocation.swept), invocation.name, config.mlflow, runner) as sweep:
        try:
            tuning.drive(_TrialRunner(sweep, invocation.swept, trials).run)
        except UserError as fault:
            if not trials.trials:
                raise
            sweep.failed = True
            say(f"The sweep stopped early: {fault}", is_warning=True)
            say("To go on past failed trials, raise the sweeper's max_failure_rate.")
        finally:
            runner.host.close()
            if trials.ranked():
                conclude_sweep(folder)
    return not sweep.failed


@dataclass(frozen=True)
class _TrialRunner:
    sweep: SweepRun
    swept: list[str]
    trials: Trials

    def run(self, number: int, name: str, job: Job | UserError) -> list[float]:
        """Returns the value of each objective. `job` is an error if the sweeper's values made no valid config."""
        trial, folder = Trial(number, name), self.sweep.folder
        self.trials.trials.append(trial)
        folder.create(Listing(self.swept, [each.overrides for each in self.trials.trials]))
        say(f"\nTrial {number}: {name}")
        try:
            if isinstance(job, UserError):
                raise job
            with job.hooks():
                trial.values = (
                    self._run(number, job) if job.config.search.name == "none" else self._search(number, job)
                )
        except (UserError, OSError) as fault:
            trial.error = str(fault)
            say(f"Trial {number} failed: {fault}", is_warning=True)
            raise UserError(f"trial {number} ({name}) failed") from None
        finally:
            write_trials(folder.path, self.trials)
        return list(trial.values.values())

    def _run(self, number: int, job: Job) -> dict[str, float]:
        """A server that drops requests answers the rest faster, so a trial with many failures gets no value."""
        self.sweep.runner.planner.validate(job.config)
        summary = self.sweep.run_job(number, job).summary
        if fault := what_went_wrong(job, summary):
            raise UserError(fault)
        values = {}
        for metric in map(find_metric, self.trials.maximized):
            if not isinstance(value := metric.read(summary), int | float):
                raise UserError(
                    f"it has no value for {metric.key}. {metric.why_unknown(summary) or ''}".strip()
                )
            values[metric.key] = float(value)
        return values

    def _search(self, number: int, job: Job) -> dict[str, float]:
        self.sweep.open_parent()  # so that the search is logged under it
        found = run_search(job, self.sweep.folder.job(number).path, job.name, self.sweep.runner)
        self.sweep.runner.interrupts.raise_if_received()
        if not found.went_well:
            raise UserError("its probes could not be measured")
        values = {}
        met_no_load = found.highest_met is None and found.lowest_missed is not None
        for name in self.trials.maximized:
            value = getattr(found, name)
            if value is None and not (met_no_load and self.trials.maximized[name]):
                reasons = [each.message for each in found.caveats]
                raise UserError(" ".join([f"its search gave no value for {name}.", *reasons]))
            values[name] = float(value or 0)
        return values
