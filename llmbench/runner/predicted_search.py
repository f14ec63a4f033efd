"""A search on `engine=predicted`, for the highest load or the fewest replicas.

Simulated time costs little, so each try is a long run, and bisection finds the answer. The same search on the fastest
and on the slowest server that the profile allows gives its range. The two runs nearest to the answer are saved.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from msgspec import structs

from llmbench.capacity.probe_evidence import judge_probe
from llmbench.capacity.probe_plan import ProbePlan
from llmbench.capacity.result import Capacity, Probe, add_costs
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.capacity.setup import searched_load
from llmbench.capacity.state import rounded
from llmbench.config.job import Job
from llmbench.config.slo import Slos
from llmbench.config.study import SearchConfig
from llmbench.config.workload import MixConfig, WorkloadConfig
from llmbench.core.checks import Check
from llmbench.core.run_folder import write_json
from llmbench.core.sweep_folder import SweepFolder
from llmbench.measure.cost import HOUR_S, Prices
from llmbench.measure.measurement import Measurement
from llmbench.measure.metrics import METRICS
from llmbench.measure.result import RunResult
from llmbench.predict.boundary import Axis, Boundary
from llmbench.predict.forecast import Doubt, doubt_of
from llmbench.predict.pace import Pace
from llmbench.predict.traffic import Fleet
from llmbench.report.progress import say
from llmbench.runner.predicted import Scenario, predict
from llmbench.runner.preparation import JobPlanner
from llmbench.workloads import scaling

USUAL_LOAD = 0.7  # of what full replicas complete
SCOUT_SHARE, SCOUT_PRECISION = 0.1, 0.15
PRECISION_SHARE = 0.2  # of search.precision, so that bisection adds little to the profile's own uncertainty


@dataclass(frozen=True)
class _Found:
    """The answer on one server."""

    ends: Boundary
    met: Probe | None = None


def predict_capacity(
    job: Job, planner: JobPlanner, folder: SweepFolder, keep: Callable[[RunResult, Job], None]
) -> None:
    """Saves the probes, calls `keep` with each, and writes `capacity.json`."""
    tries = _Tries(job, planner)
    found, fast, slow = tries.search()
    for earlier in folder.runs():
        folder.set_aside(int(earlier.path.name))
    runs, probes = list[RunResult](), list[Probe]()
    for value in filter(None, (found.ends.met, found.ends.missed)):
        probe_job, run = tries.job_at(value), RunResult(folder.job(len(runs)))
        say(f"Saving the run at {probe_job.name}")
        predict(probe_job, planner, run.folder)
        keep(run, probe_job)
        runs.append(run)
        probes.append(structs.replace(tries.judge(value, run.analysis.measurement), checks=run.checks))
    search, slos = job.config.search, Slos.of(asdict(job.config))
    result = Capacity(
        search=search.name,
        predicted=True,
        slo=slos.run,
        tenant_slos=dict(slos.tenants),
        tenant=search.tenant,
        capacity_low=0,
        highest_met=None,
        lowest_missed=None,
        target_rate=search.target_rate,
        probes=probes,
        caveats=[each for each in runs[0].checks if not each.consequence.is_overload],
    )
    if all(each.name != "beyond_profile" for each in result.caveats):
        result.caveats += _open_ends(search, found.ends)
        if found.met and search.name == "replicas":
            _add_replicas(result, runs[0], found.met, fast.ends, slow.ends)
        elif found.met:
            _add_capacity(result, tries.searched, found, fast, slow)
            if not result.obstacles:
                add_costs(result, found.met, Prices.of(asdict(job.config.engine)))
    write_json(folder.capacity_path, result)


class _Tries:
    """Simulates the job at any value of the searched key."""

    def __init__(self, job: Job, planner: JobPlanner) -> None:
        self._job, self._planner, self._search = job, planner, job.config.search
        self._sizes = self._search.name == "replicas"
        self._given = self._latest = Scenario.of(job.config, planner)
        self._pace = Pace.of(self._given.engine.profile, self._given.asks)
        as_given = SearchedLoad(1.0 if self._given.plan.is_open_loop else None)
        self.searched = as_given if self._sizes else searched_load(job.config, planner.plan)
        is_whole = self._sizes or self.searched.is_closed_loop
        self._axis = Axis(self._search.min, self._search.max, is_whole, is_load=not self._sizes)

    def search(self) -> tuple[_Found, _Found, _Found]:
        """The answer, and the answers on the fastest and on the slowest server."""
        fleet, start = self._given.fleet, self._axis.allowed(self._search.start)
        if self._given.beyond:  # at any load, as the one saved run will say
            return (_Found(Boundary(start, None)),) * 3
        say(f"Simulating the search over {self._search.key}")
        start = self._first_guess()
        if not (self._sizes or self.searched.trace):  # a trace's try is whole however short it should be
            scouted = self._find(fleet, start, 2, SCOUT_SHARE)[0].ends
            start = scouted.met or scouted.missed or start
        found, doubt = self._find(fleet, start, 1.2 if self.searched.trace else 1.07)
        if not (found.met and doubt) or doubt.beyond:
            return found, found, found
        gain = math.sqrt(doubt.prompts * doubt.decoding) ** (-1 if self._sizes else 1)
        fast, _ = self._find(doubt.faster(fleet), found.met.load * gain, 1.04)
        slow, _ = self._find(doubt.slower(fleet), found.met.load / gain, 1.04)
        return found, fast, slow

    def _first_guess(self) -> float:
        """The value at which the replicas would be nearly full."""
        pace, replicas = self._pace, self._given.fleet.replicas
        if self._sizes:
            span_s = max(each.turns[0].at_s or 0 for each in self._given.plan.conversations)
            return len(self._given.asks) / span_s / (USUAL_LOAD * pace.full_rate) if span_s else 1
        if (rate_per_load := self.searched.rate_per_load) is None:
            return replicas * pace.full_batch
        return USUAL_LOAD * replicas * pace.full_rate / rate_per_load

    def _find(
        self, servers: Fleet, start: float, stride: float, share: float = 1
    ) -> tuple[_Found, Doubt | None]:
        passed: dict[float | None, tuple[Probe, Doubt]] = {}

        def holds(value: float) -> bool:
            config = self.job_at(value, share).config
            if config.workload != self._latest.config.workload:
                self._latest = Scenario.of(config, self._planner)
            fleet = replace(servers, replicas=config.engine.replicas)
            measured, traffic = self._latest.measure(fleet)
            if (probe := self.judge(value, measured)).passed:
                passed[value] = probe, doubt_of(fleet.profile, traffic.logs)
            return probe.passed

        precision = SCOUT_PRECISION if share < 1 else PRECISION_SHARE * self._search.precision
        ends = self._axis.find(holds, start, stride, 0 if self._sizes else precision)
        probe, doubt = passed.get(ends.met, (None, None))
        return _Found(ends, probe), doubt

    def judge(self, value: float, measured: Measurement) -> Probe:
        """A try is so long that its start on an empty server hardly counts, so all of it is judged."""
        probe = judge_probe(ProbePlan(value, 1, 1, is_whole_trace=True), self.searched, measured)
        return structs.replace(
            probe,
            slo_met=bool(measured.slo_met),
            attainment=METRICS["slo_attainment"].value(measured),
            goodput=METRICS["request_goodput"].value(measured),
            max_in_flight=measured.most_in_flight,
            offered_load=None if self._sizes else probe.offered_load,
            evidence=None,
            judged_s=None,
        )

    def job_at(self, value: float, share: float = 1) -> Job:
        """The try as an ordinary job, whose saved command runs it again by itself."""
        config, search = self._job.config, self._search
        if self._sizes:
            config = replace(config, engine=replace(config.engine, replicas=int(value)))
            workload, overrides = self._lengthened()
            overrides = [*overrides, f"engine.replicas={value}"]
        else:
            workload, overrides = self._at_load(search.name, value, self.searched.rate_at(value), share)
        overrides += ["search.name=none", "search.target_rate=null", "search.tenant=null"]
        config, command = replace(config, workload=workload, search=SearchConfig()), self._job.command
        return replace(self._job, config=config, command=[*command, *overrides], name=f"{search.key}={value}")

    def _lengthened(self) -> tuple[WorkloadConfig, list[str]]:
        """A default length is too short for a queue to build. A trace, or a length that the user set, stays."""
        workload, lane = self._job.config.workload, self._given.plan.lanes[0]
        is_set = (
            workload.num_prompts or workload.duration_s or workload.stages or isinstance(workload, MixConfig)
        )
        is_drawn = not lane.is_open_loop or scaling.lasting(workload, 1) != workload
        if is_set or not is_drawn:
            return workload, []
        if lane.is_open_loop:
            return self._at_load("rate", rate := workload.rate or 1, rate)
        return self._at_load("concurrency", lane.concurrency or 1, None)

    def _at_load(
        self, axis: str, load: float, rate: float | None, share: float = 1
    ) -> tuple[WorkloadConfig, list[str]]:
        config, pace = self._job.config, self._pace
        if rate is None:
            replicas = math.ceil(load / pace.full_batch) if self._sizes else config.engine.replicas
            duration_s = pace.closed_loop_s(load, replicas, share)
        else:
            duration_s = pace.open_loop_s(rate, share)
        duration_s = rounded(duration_s + (config.measure.skip_s or 0))
        if lap_s := self.searched.lap_s(load):
            duration_s = 0.999 * lap_s * max(duration_s // lap_s, 1)  # or rounding may add a lap
        return scaling.at_load(
            config.workload, axis, load, duration_s=duration_s, tenant=self._search.tenant, seed=config.seed
        )


def _open_ends(search: SearchConfig, ends: Boundary) -> list[Check]:
    if ends.met is None:
        advice = "A limit may be below what an idle server takes."
        return [Check("no_lower_end", f"Even {search.key}={ends.missed:g} misses the SLO. {advice}")]
    if ends.missed is None and search.name != "replicas":
        return [Check("no_upper_end", f"Even {search.key}={ends.met:g} meets the SLO. Raise search.max.")]
    return []


def _add_capacity(
    result: Capacity, searched: SearchedLoad, found: _Found, fast: _Found, slow: _Found
) -> None:
    assert found.met
    load, turns = found.met.load, found.met.turns
    result.highest_met, result.lowest_missed = found.ends.met, found.ends.missed
    most = fast.ends.missed and (fast.ends.met if searched.is_closed_loop else fast.ends.missed)
    loads = load, min(slow.ends.met or 0, load), most and max(most, load)
    result.set_interval("capacity", *loads)
    rates = [each and searched.rate_at(each) for each in loads]
    if searched.is_closed_loop:
        rates = [each.met.completed_rate if each.met else 0 for each in (found, slow, fast)]
    result.set_interval("request_rate", *(each and rounded(each * turns) for each in rates))
    if searched.trace and rates[0]:
        result.speedup = rounded(rates[0] / searched.trace.rate)


def _add_replicas(result: Capacity, run: RunResult, met: Probe, fast: Boundary, slow: Boundary) -> None:
    """The rate and the costs are those of the whole workload on the fewest replicas."""
    if result.obstacles:
        return
    count, summary, prices = int(met.load), run.summary, run.analysis.measurement.prices
    counts = count, min(int(fast.met or count), count), slow.met and max(int(slow.met), count)
    result.set_interval("replicas", *counts)
    rate = rounded(summary["offered_request_rate"] or summary["request_throughput"])
    result.request_rate = result.target_rate = rate
    result.gpus = prices.gpus and prices.gpus * count
    result.output_throughput = summary["output_throughput"]
    result.output_throughput_per_gpu = summary["output_throughput_per_gpu"]
    result.cost_unknown = summary["unknown"].get("cost_usd")
    if summary["cost_usd"] is None:
        return
    usd_per_hour = HOUR_S * summary["cost_usd"] / summary["duration"]
    shares = [1.0] * 3 if prices.usd_per_hour is None else [each and each / count for each in counts]
    for figure, usd in (
        ("usd_per_hour", round(usd_per_hour, 9)),
        ("usd_per_1000_requests", 1000 * usd_per_hour / HOUR_S / rate),
        ("usd_per_million_output_tokens", summary["usd_per_million_output_tokens"]),
    ):
        result.set_interval(figure, *(each and usd and round(usd * each, 9) for each in shares))
