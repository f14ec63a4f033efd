"""The kinds of study. A new one is a file here, a line in `study_of`, and its result in `results.KINDS`."""

from llmbench.config.job import Invocation
from llmbench.runner.studies.whole_runs import GridSweep, SingleRun
from llmbench.runner.study import Study


def study_of(invocation: Invocation) -> Study:
    """A study is imported only when it is chosen, so that a single run starts quickly."""
    if invocation.tuning is not None:
        from llmbench.runner.studies.trials import TrialSweep

        return TrialSweep(invocation)
    if any(job.config.search.name != "none" for job in invocation.jobs):
        from llmbench.runner.studies.search import Search, SearchSweep

        return (SearchSweep if invocation.is_sweep else Search)(invocation)
    if invocation.jobs[0].config.verdict.is_paired:
        from llmbench.runner.studies.paired import PairedSweep

        return PairedSweep(invocation)
    return (GridSweep if invocation.is_sweep else SingleRun)(invocation)
