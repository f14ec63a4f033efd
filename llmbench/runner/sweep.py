"""Runs a sweep's jobs in turn, and ends with their comparison."""

from collections.abc import Sequence

from llmbench.comparison.blocks import refuse_uncuttable
from llmbench.config.job import Invocation, Job
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.report.progress import say
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner, what_went_wrong
from llmbench.runner.paired import run_paired
from llmbench.runner.searches import run_searches
from llmbench.runner.sweep_run import SweepRun, open_sweep, refuse_other_run


def run_sweep(sweep: Invocation, runner: JobRunner) -> bool:
    """Returns whether every job went well."""
    if any(job.config.search.name != "none" for job in sweep.jobs):
        return run_searches(sweep, runner)
    folder = SweepFolder(sweep.folder)
    for number, job in enumerate(sweep.jobs):
        refuse_other_run(folder.job(number), job)
        with job.environment(), job.named_in_errors():
            runner.planner.validate(job.config)
            if job.config.verdict.is_paired:
                refuse_uncuttable(runner.planner.plan(job.config))
    listing = Listing(sweep.swept, [job.name for job in sweep.jobs])
    with open_sweep(folder, listing, sweep.name or "sweep", sweep.jobs[0].config.mlflow, runner) as running:
        failures = (run_paired if sweep.jobs[0].config.verdict.is_paired else _run_whole)(sweep.jobs, running)
        runner.host.close()
        running.failed = bool(failures)
        if folder.runs():
            conclude_sweep(folder)
        for failure in failures:
            say(failure.partition("\n")[0], is_warning=True)
        runner.interrupts.raise_if_received()
    return not failures


def _run_whole(jobs: Sequence[Job], sweep: SweepRun) -> list[str]:
    """Runs each job from start to end, and returns the failures. A failed job does not stop the others."""
    failures = []
    for number, job in enumerate(jobs):
        say(f"\nJob {number + 1} of {len(jobs)}: {job.name}")
        try:
            with job.hooks():
                summary = sweep.run_job(number, job).summary
            if reason := what_went_wrong(job, summary):
                failures.append(f"Job {number + 1} ({job.name}) failed: {reason}")
        except (UserError, OSError) as fault:
            failures.append(f"Job {number + 1} ({job.name}) failed: {fault}")
            say(failures[-1], is_warning=True)
    return failures
