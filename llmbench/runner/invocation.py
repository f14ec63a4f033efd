"""Runs whatever a command asks for: one run, a search or a sweep."""

from llmbench.config.job import Invocation
from llmbench.runner.interrupts import Interrupts
from llmbench.runner.jobs import open_runner, run_single


def run_invocation(invocation: Invocation) -> bool:
    """Returns whether it went well. The results are in the invocation's folder."""
    job, interrupts = invocation.jobs[0], Interrupts()
    with interrupts.caught(), open_runner(interrupts) as runner:
        if invocation.is_sweep:
            from llmbench.runner.sweep import run_sweep

            return run_sweep(invocation, runner)
        if job.config.search.name != "none":
            from llmbench.runner.search import run_search

            run_search(job, invocation.folder, invocation.name, runner)
            return True
        went_well = run_single(job, invocation.folder, runner)
        interrupts.raise_if_received()
        return went_well
