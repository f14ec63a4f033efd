"""Runs a sweep's jobs in turn, and ends with their comparison."""

from llmbench.config.job import Invocation
from llmbench.errors import UserError
from llmbench.report.progress import say
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner, went_well
from llmbench.runner.searches import run_searches
from llmbench.runner.sweep_run import open_sweep, refuse_other_run
from llmbench.sweep_folder import Listing, SweepFolder


def run_sweep(sweep: Invocation, runner: JobRunner) -> bool:
    """Returns whether every job went well."""
    if any(job.config.search.name != "none" for job in sweep.jobs):
        return run_searches(sweep, runner)
    folder = SweepFolder(sweep.folder)
    for number, job in enumerate(sweep.jobs):
        refuse_other_run(folder.job(number), job)
        try:
            runner.preparer.validate(job.config)
        except UserError as fault:
            raise UserError(f"{fault} (in the job {job.name})" if job.name else str(fault)) from None
    failures: list[str] = []
    listing = Listing(sweep.swept, [job.name for job in sweep.jobs])
    with open_sweep(folder, listing, sweep.name or "sweep", sweep.jobs[0].config.mlflow, runner) as running:
        for number, job in enumerate(sweep.jobs):
            say(f"\nJob {number + 1} of {len(sweep.jobs)}: {job.name}")
            try:
                with job.hooks():
                    summary = running.run_job(number, job).summary
                if not went_well(job, summary):
                    failures.append(
                        f"Job {number + 1} ({job.name}) was partial, or too many of its requests failed"
                    )
            except (UserError, OSError) as fault:
                failures.append(f"Job {number + 1} ({job.name}) failed: {fault}")
                say(failures[-1], is_warning=True)
        runner.host.close()
        running.failed = bool(failures)
        if folder.runs():
            conclude_sweep(folder)
        for failure in failures:
            say(failure.partition("\n")[0], is_warning=True)
    return not failures
