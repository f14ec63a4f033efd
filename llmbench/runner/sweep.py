"""Runs a sweep's jobs in turn, and ends with their comparison."""

from llmbench.config.job import Invocation
from llmbench.errors import UserError
from llmbench.report import terminal
from llmbench.report.progress import say
from llmbench.runner.conclusion import conclude_sweep
from llmbench.runner.jobs import JobRunner, went_well
from llmbench.runner.search import run_search
from llmbench.runner.sweep_run import open_sweep, refuse_other_run
from llmbench.sweep_folder import Listing, SweepFolder


def run_sweep(sweep: Invocation, runner: JobRunner) -> bool:
    """Returns whether every job went well."""
    folder = SweepFolder(sweep.folder)
    for number, job in enumerate(sweep.jobs):
        refuse_other_run(folder.job(number), job)
        try:
            runner.preparer.validate(job.config)
        except UserError as fault:
            raise UserError(f"{fault} (in the job {job.name})" if job.name else str(fault)) from None
    if any(job.config.search.name != "none" for job in sweep.jobs):
        return _run_searches(sweep, runner)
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


def _run_searches(sweep: Invocation, runner: JobRunner) -> bool:
    """Each search is a parent of its own."""
    if any(job.config.search.name == "none" for job in sweep.jobs):
        raise UserError("a sweep cannot mix search=none with a search: their results do not compare")
    lines, all_found = [], True
    for number, job in enumerate(sweep.jobs):
        say(f"\nSearch {number + 1} of {len(sweep.jobs)}: {job.name}")
        try:
            with job.hooks():
                capacity = run_search(job, sweep.folder / str(number), job.name or sweep.name, runner)
            met, missed = capacity.highest_met or "none", capacity.lowest_missed or "none"
            caveats = (
                f" ({', '.join(dict.fromkeys(each.name for each in capacity.caveats))})"
                if capacity.caveats
                else ""
            )
            lines.append(f"{job.name}: highest {capacity.search} met {met}, lowest missed {missed}{caveats}")
        except (UserError, OSError) as fault:
            lines.append(f"{job.name}: failed: {fault}")
            all_found = False
    print(terminal.plain("\n".join(["", *lines])))
    return all_found
