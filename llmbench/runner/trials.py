"""Runs the jobs that a sweeper plugin chooses, one at a time, as the children of one sweep."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass

from llmbench.config.job import Invocation, Job, Tuning
from llmbench.errors import UserError
from llmbench.metrics import find_metric
from llmbench.report.grid import plain
from llmbench.report.progress import say
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner, went_well
from llmbench.runner.search import run_search, validate_search
from llmbench.runner.search_conclusion import conclude_search
from llmbench.runner.sweep_run import SweepRun, open_sweep
from llmbench.study.trials import Trial, Trials, write_trials
from llmbench.sweep_folder import Listing, SweepFolder

SHOWN_TRIALS = 10


def run_trials(invocation: Invocation, tuning: Tuning, runner: JobRunner) -> bool:
    """Returns whether the sweeper ran to its end. It decides how many failed trials that allows."""
    folder, config = SweepFolder(invocation.folder), invocation.jobs[0].config
    if folder.jobs():
        raise UserError(
            f"{folder.path} holds a sweep already, and a sweeper plugin cannot resume it: choose a new folder"
        )
    for job in invocation.jobs:
        try:
            with job.environment():
                if job.config.search.name == "none":
                    runner.planner.validate(job.config)
                else:
                    validate_search(job, folder.job(0).path, runner)
        except UserError as fault:
            raise UserError(f"{fault} (in the job {job.name})") from None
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
                with redirect_stdout(io.StringIO()):  # trial 0 is no baseline, so the ranking is the answer
                    (conclude_search if folder.searches() else conclude_sweep)(folder)
                print_trials(trials)
    return not sweep.failed


def print_trials(trials: Trials) -> None:
    def line(trial: Trial) -> str:
        values = ", ".join(f"{name} {value:.5g}" for name, value in trial.values.items())
        return f"{trial.overrides} ({values}; trial {trial.number})"

    best, ranked = trials.best(), trials.ranked()
    if len(best) == 1:
        lines = [f"The best of {len(ranked)} trials is {line(best[0])}."]
    else:
        lines = [f"Of {len(ranked)} trials, these are not beaten on every objective:"]
        lines += [f"  {line(each)}" for each in best]
    lines.append(
        "The best of many noisy measurements tends to look better than it is. Before you rely on it, compare it "
        "with your present setting in a new sweep."
    )
    if failed := len(trials.trials) - len(ranked):
        lines.append(f"{failed} more failed. trials.json gives the reason for each.")
    if others := [each for each in ranked if each not in best][:SHOWN_TRIALS]:
        lines += ["", "The next best:", *(f"  {line(each)}" for each in others)]
    print(plain("\n".join(["", *lines])))


@dataclass(frozen=True)
class _TrialRunner:
    sweep: SweepRun
    swept: list[str]
    trials: Trials

    def run(self, number: int, name: str, job: Job | UserError) -> list[float]:
        """`job` is the mistake, where the values that the sweeper chose make no valid config."""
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
        """A server that drops requests answers the rest faster, so such a trial must not be given a value."""
        self.sweep.runner.planner.validate(job.config)
        summary = self.sweep.run_job(number, job).summary
        if not went_well(job, summary):
            raise UserError("it ended early, or too many of its requests failed")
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
                raise UserError(f"its search gave no value for {name}")
            values[name] = float(value or 0)
        return values
