"""The kinds of study. A new one is a file here, a line in `study_of`, and its result in `results.KINDS`."""

from llmbench.config.job import Invocation
from llmbench.runner.studies.paired import PairedSweep
from llmbench.runner.studies.search import Search, SearchSweep
from llmbench.runner.studies.trials import TrialSweep
from llmbench.runner.studies.whole_runs import GridSweep, SingleRun
from llmbench.runner.study import Study


def study_of(invocation: Invocation) -> Study:
    if invocation.tuning is not None:
        return TrialSweep(invocation)
    if any(job.config.search.name != "none" for job in invocation.jobs):
        return (SearchSweep if invocation.is_sweep else Search)(invocation)
    if invocation.jobs[0].config.verdict.is_paired:
        return PairedSweep(invocation)
    return (GridSweep if invocation.is_sweep else SingleRun)(invocation)
