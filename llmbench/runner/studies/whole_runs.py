"""One run, and a grid of runs. Each job is measured from its start to its end."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from llmbench.config.job import Job
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder
from llmbench.measure.result import RunResult
from llmbench.report.progress import say, say_brief
from llmbench.report.views import show_outputs
from llmbench.runner.freshness import MARK_NOTE, has_real_text, needs_marks, servers_of
from llmbench.runner.study import Session, Study


class SingleRun(Study):
    kind = "run"
    can_resume = False

    def listing(self) -> None:
        return None

    def conduct(self, session: Session) -> None:
        (job,) = self.invocation.jobs
        with job.hooks():
            run = session.bench.run(job, RunFolder(self.invocation.folder))
            if job.has_callbacks:  # they are given the summary
                run.save()
        if job.config.print_output:
            show_outputs(run)


class GridSweep(Study):
    kind = "grid"

    def conduct(self, session: Session) -> None:
        jobs = self.invocation.jobs
        marks = must_mark(session, jobs)
        for number, job in enumerate(jobs):
            say(f"\nJob {number + 1} of {len(jobs)}: {job.name}")
            with session.attempt(number, job), job.hooks():
                run_job(session, number, job, marks=marks)


def run_job(session: Session, number: int, job: Job, *, marks: bool) -> RunResult:
    """Measures and keeps one job. In a resumed sweep, a job that went well stays, and any other is measured again."""
    run = RunResult(folder := session.folder.job(number))
    if folder.holds_run() and run.status == "ok":
        say(f"Measured before the sweep was resumed, in {folder.path}")
    else:
        if folder.holds_run():
            with session.bench.engine_for(job, folder):  # which refuses a server that has changed
                session.folder.set_aside(number)
                folder.path.mkdir()
        run = session.bench.run(job, folder, marks=marks)
        say_brief(run.summary)
    session.keep(run, job)
    return run


def must_mark(session: Session, jobs: Sequence[Job], *, all_repeat: bool = False) -> bool:
    """Whether some attached server would get real text twice, and might remember it. A launched one is restarted.

    All the jobs are then marked, so that their prompts have equal lengths.
    """
    uses = Counter(server for job in jobs for server in servers_of(job))
    tried = set()
    for number, job in enumerate(jobs):
        key = repr((job.config.engine.urls, job.config.engine, job.config.workload, job.config.sampling.omit))
        is_repeated = all_repeat or any(uses[each] > 1 for each in servers_of(job))
        if not job.config.engine.urls or not is_repeated or key in tried:
            continue
        tried.add(key)
        with job.environment(), suppress(UserError):  # a server that is down fails its own job later
            if not has_real_text(plan := session.bench.planner.plan(job.config)):
                continue
            with session.bench.engine_for(job, session.folder.job(number)) as engine:
                if needs_marks(job, engine, plan):
                    say(MARK_NOTE)
                    return True
    return False
