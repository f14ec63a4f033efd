"""A capacity search, whose probes are ordinary runs on one engine, and a sweep of such searches."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import takewhile

from msgspec import structs

from llmbench.capacity.conclusion import conclude
from llmbench.capacity.probe_plan import ProbePlan, ProbeWatch
from llmbench.capacity.probe_runs import judge_run
from llmbench.capacity.result import Capacity, Probe
from llmbench.capacity.search import CapacitySearch
from llmbench.capacity.setup import searched_load
from llmbench.capacity.state import SearchState
from llmbench.config.job import Invocation, Job
from llmbench.config.run import MeasureConfig
from llmbench.config.slo import Slos
from llmbench.config.study import SearchConfig
from llmbench.core.errors import UserError
from llmbench.core.run_folder import RunFolder, read_json, write_json
from llmbench.core.study import conduct
from llmbench.core.sweep_folder import Listing, Recipe, SweepFolder
from llmbench.measure.cost import Prices
from llmbench.report import capacity_view
from llmbench.report.progress import say
from llmbench.runner.freshness import needs_marks
from llmbench.runner.predicted_search import predict_capacity
from llmbench.runner.preparation import JobPlanner
from llmbench.runner.study import Session, Study
from llmbench.workloads import scaling

BACKLOG_TIMEOUT_S = 300.0
IDLE_TIMEOUT_S = 10.0  # a server that others use too may never be idle


class Search(Study):
    kind = "search"

    @classmethod
    def of(cls, job: Job, sweep: Invocation, number: int) -> "Search":
        """The search that is one job of a sweep."""
        folder, name = SweepFolder(sweep.folder).job(number).path, job.name or sweep.name
        return cls(Invocation([job], folder, False, [], name, command=job.command))

    def validate_job(self, job: Job, planner: JobPlanner) -> None:
        for _, first in self.saved_runs(planner):
            planner.validate(first.config)

    def listing(self) -> Listing:
        (job,) = self.invocation.jobs
        recipe = Recipe(saved_config=job.saved_config(), saved_command=job.command)
        return Listing([job.config.search.key], command=job.command, recipe=recipe)

    def saved_runs(self, planner: JobPlanner) -> Iterator[tuple[RunFolder, Job]]:
        """The first probe follows from the config alone, so it shows whether that is still the same."""
        (job,) = self.invocation.jobs
        if job.config.engine.is_predicted:  # it keeps nothing, and simulates afresh
            return
        if first := CapacitySearch(empty_state(job, planner), job.config.seed).choose():
            yield SweepFolder(self.invocation.folder).job(0), _probe_job(job, first, ())

    def conduct(self, session: Session) -> None:
        (job,), folder = self.invocation.jobs, session.folder
        if job.config.engine.is_predicted:
            with job.hooks():
                predict_capacity(job, session.bench.planner, folder, session.keep)
            return
        prices = Prices.of(asdict(job.config.engine))
        state = replace(empty_state(job, session.bench.planner), probes=_saved_probes(folder))
        search = CapacitySearch(state, job.config.seed)
        if (job.config.workload.num_prompts or 0) > 0:
            say("A search sets the length of each probe itself, so workload.num_prompts does not apply.")
        if state.probes and search.choose() is None:
            say(f"The search in {folder.path} has nothing left to measure, so its answer is the saved one.")

        def save() -> Capacity | None:
            """Saved probes that are to be taken again stay in the answer until one has been."""
            if not search.state.probes or folder.job(len(search.state.probes)) in folder.runs():
                return None
            write_json(folder.capacity_path, so_far := conclude(search.state, prices))
            return so_far

        def take(plan: ProbePlan) -> Probe:
            if search.state is not state and (so_far := save()):
                say(capacity_view.progress_line(so_far))
            return _take_probe(plan, search, job, session)

        with job.hooks():
            try:
                conduct(search, take)
            except BaseException:
                if search.state is not state:  # a resumption that was refused changes nothing
                    save()
                raise
            save()


class SearchSweep(Study):
    kind = "searches"

    def validate(self, planner: JobPlanner) -> None:
        if any(job.config.search.name == "none" for job in self.invocation.jobs):
            raise UserError(
                "A sweep cannot mix search=none with a search, since a run and a capacity can't be compared"
            )
        for search in self._searches():
            search.validate(planner)

    def saved_runs(self, planner: JobPlanner) -> Iterator[tuple[RunFolder, Job]]:
        return (each for search in self._searches() for each in search.saved_runs(planner))

    def conduct(self, session: Session) -> None:
        session.open_parent()
        for number, search in enumerate(searches := self._searches()):
            (job,) = search.invocation.jobs
            say(f"\nSearch {number + 1} of {len(searches)}: {job.name}")
            with session.attempt(number, job):
                session.conduct(search)

    def _searches(self) -> list[Search]:
        return [Search.of(job, self.invocation, number) for number, job in enumerate(self.invocation.jobs)]


def empty_state(job: Job, planner: JobPlanner) -> SearchState:
    return SearchState(
        job.config.search, Slos.of(asdict(job.config)), searched_load(job.config, planner.plan)
    )


def _saved_probes(folder: SweepFolder) -> tuple[Probe, ...]:
    if not folder.capacity_path.exists():
        return ()
    saved = read_json(folder.capacity_path, Capacity)
    # What made a search fail may have been mended since, so the probes that it spoilt are taken again.
    return tuple(takewhile(lambda each: not (saved.faults and (each.fault or each.failed)), saved.probes))


def _take_probe(plan: ProbePlan, search: CapacitySearch, job: Job, session: Session) -> Probe:
    state, bench = search.state, session.bench
    number, probe_job = len(state.probes), _probe_job(job, plan, state.probes)
    folder = session.folder.job(number)
    say(f"\nProbe {number + 1}: {capacity_view.planned_line(plan, state.config.name, state.probes)}")
    with bench.engine_for(probe_job, folder) as engine:
        for spoilt in (each for each in session.folder.runs() if int(each.path.name) >= number):
            session.folder.set_aside(int(spoilt.path.name))
        folder.path.mkdir(exist_ok=True)
        began_s = time.monotonic()
        timeout_s = BACKLOG_TIMEOUT_S if _may_have_left_backlog(state.probes) else IDLE_TIMEOUT_S
        if engine.wait_until_drained(min(timeout_s, plan.deadline_s / 2)) is False:
            say(
                "The server is still busy with other requests, which lowers this probe's result.",
                is_warning=True,
            )
        # Only a search's first probe has a preflight, so the test of the cache goes by the search's own setting.
        marks = needs_marks(job, engine, bench.planner.plan(probe_job.config))
    plan = replace(plan, deadline_s=plan.deadline_s - (time.monotonic() - began_s))
    bench.run(probe_job, folder, ProbeWatch(plan, state.slos), marks=marks)
    probe, run = judge_run(plan, state.searched, folder)
    session.keep(run, probe_job)
    probe = structs.replace(probe, took_s=round(time.monotonic() - began_s, 3))
    if bench.interrupts.received:
        search.learn(plan, probe)
        bench.interrupts.raise_if_received()
    return probe


def _may_have_left_backlog(earlier: Sequence[Probe]) -> bool:
    """Whether the server may still be working on the last probe. Some servers go on with cancelled requests."""
    return bool(earlier) and bool(earlier[-1].cancelled or earlier[-1].failed or earlier[-1].queue_growing)


def _probe_job(job: Job, plan: ProbePlan, earlier: Sequence[Probe]) -> Job:
    """The probe as an ordinary job, whose saved command runs it again by itself."""
    config, search = job.config, job.config.search
    duration_s = plan.duration_s * (0.999 if plan.is_whole_trace else 1)  # or rounding may add a lap
    workload, overrides = scaling.at_load(
        config.workload, search.name, plan.load, duration_s=duration_s, tenant=search.tenant, seed=config.seed
    )
    # A warm-up request queues behind any backlog, which matters on a server that does not publish its queue.
    warmup = max(config.warmup, 1) if _may_have_left_backlog(earlier) else config.warmup
    changes = {"seed": plan.seed, "warmup": warmup, "preflight": config.preflight and not earlier}
    overrides += [f"{key}={value}".lower() for key, value in changes.items()]
    overrides += ["search.name=none", "search.target_rate=null", "search.tenant=null", "measure.skip_s=null"]
    config = replace(config, workload=workload, search=SearchConfig(), measure=MeasureConfig(), **changes)  # type: ignore[arg-type]
    name = f"workload.{search.name}={plan.load}"
    return replace(job, config=config, command=[*job.command, *overrides], name=name)
