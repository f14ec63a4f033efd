"""The jobs that a sweeper plugin chooses, one at a time."""

from dataclasses import dataclass

from llmbench.comparison.objectives import directions
from llmbench.comparison.trials import Trial, Trials, write_trials
from llmbench.config.job import Job, Tuning
from llmbench.core.errors import UserError
from llmbench.core.sweep_folder import Listing
from llmbench.measure.metrics import find_metric
from llmbench.report.progress import say
from llmbench.results import SearchResult
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.studies.search import Search
from llmbench.runner.studies.whole_runs import must_mark, run_job
from llmbench.runner.study import Session, Study


class TrialSweep(Study):
    kind = "trials"
    can_resume = False

    @property
    def _tuning(self) -> Tuning:
        assert self.invocation.tuning is not None
        return self.invocation.tuning

    def validate(self, planner: JobPlanner) -> None:
        directions(self._tuning, self.invocation.jobs[0].config)
        super().validate(planner)

    def validate_job(self, job: Job, planner: JobPlanner) -> None:
        if job.config.search.name == "none":
            planner.validate(job.config)
        else:
            Search.of(job, self.invocation, 0).validate_job(job, planner)

    def listing(self) -> Listing:
        return Listing(self.invocation.swept, command=self.invocation.command, recipe=self.invocation.recipe)

    def conduct(self, session: Session) -> None:
        jobs, maximized = self.invocation.jobs, directions(self._tuning, self.invocation.jobs[0].config)
        trials = Trials(dict(zip(self._tuning.objectives, maximized, strict=True)))
        marks = jobs[0].config.search.name == "none" and must_mark(session, jobs[:1], all_repeat=True)
        try:
            self._tuning.drive(maximized, _TrialRunner(session, trials, marks).run)
        except UserError as fault:
            if not trials.trials:
                raise
            advice = "To go on past failed trials, raise the sweeper's max_failure_rate."
            session.fail(f"The sweep stopped early: {fault}. {advice}")
            say(session.listing.failures[-1], is_warning=True)


@dataclass(frozen=True)
class _TrialRunner:
    session: Session
    trials: Trials
    marks: bool

    def run(self, number: int, name: str, job: Job | UserError) -> list[float]:
        """Returns the value of each objective. `job` is an error if the sweeper's values made no valid config."""
        trial, session = Trial(number, name), self.session
        self.trials.trials.append(trial)
        session.listing.jobs.append(name)
        session.folder.write_listing(session.listing)
        say(f"\nTrial {number}: {name}")
        try:
            if isinstance(job, UserError):
                raise job
            trial.values = (self._run if job.config.search.name == "none" else self._search)(number, job)
        except (UserError, OSError) as fault:
            trial.error = str(fault)
            say(f"Trial {number} failed: {fault}", is_warning=True)
            raise UserError(f"trial {number} ({name}) failed") from None
        finally:
            write_trials(session.folder.path, self.trials)
        return list(trial.values.values())

    def _run(self, number: int, job: Job) -> dict[str, float]:
        """A server that drops or cuts work does the rest faster, so such a trial gets no value."""
        with job.hooks():
            self.session.bench.planner.validate(job.config)
            run = run_job(self.session, number, job, marks=self.marks)
        self.session.bench.interrupts.raise_if_received()
        if faults := run.failures or [each.message for each in run.checks if each.consequence.stops_sizing]:
            raise UserError(faults[0])
        values = {}
        for metric in map(find_metric, self.trials.maximized):
            if not isinstance(value := metric.read(run.summary), int | float):
                raise UserError(
                    f"it has no value for {metric.key}. {metric.why_unknown(run.summary) or ''}".strip()
                )
            values[metric.key] = float(value)
        return values

    def _search(self, number: int, job: Job) -> dict[str, float]:
        self.session.open_parent()  # so that the search is logged under it
        result = self.session.conduct(Search.of(job, self.session.invocation, number))
        self.session.bench.interrupts.raise_if_received()
        assert isinstance(result, SearchResult)
        if faults := result.failures or [each.message for each in result.capacity.obstacles]:
            raise UserError(f"its probes could not be measured. {faults[0]}")
        found, values = result.capacity, {}
        met_no_load = found.highest_met is None and found.lowest_missed is not None
        for name in self.trials.maximized:
            value = getattr(found, name)
            if value is None and not (met_no_load and self.trials.maximized[name]):
                reasons = [each.message for each in found.caveats]
                raise UserError(" ".join([f"its search gave no value for {name}.", *reasons]))
            values[name] = float(value or 0)
        return values
