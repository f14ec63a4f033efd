"""Runs a sweep whose jobs are capacity searches, and ends with the choice among them."""

from llmbench.config.job import Invocation
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.report.progress import say
from llmbench.runner.jobs import JobRunner
from llmbench.runner.search import run_search, validate_search
from llmbench.runner.search_conclusion import conclude_search
from llmbench.runner.sweep_run import open_sweep


def run_searches(sweep: Invocation, runner: JobRunner) -> bool:
    """Returns whether every search went well."""
    if any(job.config.search.name == "none" for job in sweep.jobs):
        raise UserError(
            "A sweep cannot mix search=none with a search, since a run and a capacity can't be compared"
        )
    folder, listing = SweepFolder(sweep.folder), Listing(sweep.swept, [job.name for job in sweep.jobs])
    for number, job in enumerate(sweep.jobs):
        try:
            validate_search(job, folder.job(number).path, runner)
        except UserError as fault:
            raise UserError(f"{fault} (in the job {job.name})" if job.name else str(fault)) from None
    with open_sweep(folder, listing, sweep.name or "sweep", sweep.jobs[0].config.mlflow, runner) as running:
        running.open_parent()
        try:
            for number, job in enumerate(sweep.jobs):
                say(f"\nSearch {number + 1} of {len(sweep.jobs)}: {job.name}")
                try:
                    with job.hooks():
                        result = run_search(job, folder.job(number).path, job.name or sweep.name, runner)
                    running.failed |= not result.went_well
                except (UserError, OSError) as fault:
                    say(f"Search {number + 1} ({job.name}) failed: {fault}", is_warning=True)
                    running.failed = True
        finally:
            if folder.searches():
                conclude_search(folder)
    return not running.failed
