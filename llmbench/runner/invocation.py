"""Runs whatever a command asks for: one run, a search or a sweep."""

from contextlib import ExitStack

from llmbench import tracking
from llmbench.config.job import Invocation
from llmbench.core.sweep_folder import SweepFolder
from llmbench.report.progress import print_whereabouts, say
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.jobs import JobRunner, open_runner, run_single
from llmbench.runner.resuming import reuse_first_release_searches, with_defaults_of_saved_runs


def run_invocation(invocation: Invocation) -> bool:
    """Returns whether it went well. The results are in the invocation's folder."""
    tracking.forget_failed_stores()
    interrupts = Interrupts()
    with invocation.hooks(), interrupts.caught(), open_runner(interrupts) as runner:
        if invocation.tuning is None and reuse_first_release_searches(invocation):
            _show_finished_searches(invocation)
            return True
        went_well = _run_sweep(invocation, runner) if invocation.is_sweep else _run_job(invocation, runner)
        interrupts.raise_if_received()
        return went_well


def _run_job(invocation: Invocation, runner: JobRunner) -> bool:
    (job,) = invocation.jobs
    with job.hooks():
        if job.config.search.name == "none":
            return run_single(job, invocation.folder, runner)
        from llmbench.runner.search import run_search

        return run_search(job, invocation.folder, invocation.name, runner).went_well


def _run_sweep(invocation: Invocation, runner: JobRunner) -> bool:
    from llmbench.runner.sweep import run_sweep
    from llmbench.runner.trials import run_trials

    first = invocation.jobs[0]
    with ExitStack() as stack:
        if all(job.env == first.env for job in invocation.jobs):
            stack.enter_context(first.environment())  # it may name the MLflow server, which outlasts each job
        if invocation.tuning is not None:
            return run_trials(invocation, invocation.tuning, runner)
        if first.config.verdict.is_paired:  # the variants take turns, so all of them last from start to end
            for job in invocation.jobs:
                stack.enter_context(job.hooks())
        return run_sweep(with_defaults_of_saved_runs(invocation), runner)


def _show_finished_searches(invocation: Invocation) -> None:
    from llmbench.runner.conclusion import conclude_sweep

    path, mlflow = invocation.folder, invocation.jobs[0].config.mlflow
    say(f"Finished already, in {path}. To search with this version's method, choose a new folder.")
    conclude_sweep(SweepFolder(path))
    print_whereabouts(path, tracking.log_folder(path, mlflow, invocation.name))
