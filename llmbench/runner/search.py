"""Runs a capacity search. Each probe is an ordinary child run, and all share one engine."""

import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import takewhile
from pathlib import Path

from msgspec import structs

from llmbench.capacity.conclusion import conclude
from llmbench.capacity.probe_evidence import judge_probe
from llmbench.capacity.probe_plan import ProbePlan, ProbeWatch
from llmbench.capacity.result import Capacity, Probe
from llmbench.capacity.search import CapacitySearch
from llmbench.capacity.searched_load import SearchedLoad
from llmbench.capacity.state import SearchState
from llmbench.config.job import Job
from llmbench.config.run import MeasureConfig
from llmbench.config.slo import Slos
from llmbench.config.study import SearchConfig
from llmbench.core.checks import Check
from llmbench.core.run_folder import read_json, write_json
from llmbench.core.study import conduct
from llmbench.core.sweep_folder import Listing, SweepFolder
from llmbench.measure.cost import Prices
from llmbench.measure.metrics import METRICS
from llmbench.measure.summary import Analysis, analyse
from llmbench.report import capacity_view
from llmbench.report.progress import say
from llmbench.runner.jobs import JobRunner, secrets_masked
from llmbench.runner.search_conclusion import conclude_search
from llmbench.runner.search_setup import searched_load
from llmbench.runner.sweep_run import SweepRun, open_sweep, refuse_other_run
from llmbench.workloads import scaling

BACKLOG_TIMEOUT_S = 300.0
IDLE_TIMEOUT_S = 10.0  # a server that others use too may never be idle


def validate_search(job: Job, path: Path, runner: JobRunner) -> CapacitySearch:
    """Finds every mistake that needs no engine. Returns the search, with the probes that `path` holds already."""
    config, folder = job.config, SweepFolder(path)
    state = SearchState(config.search, Slos.of(asdict(config)), searched_load(config, runner.planner))
    search = CapacitySearch(state, config.seed)
    if first := search.choose():
        runner.planner.validate((first_job := _probe_job(job, first, ())).config)
        refuse_other_run(folder.job(0), first_job)
    if folder.capacity_path.exists():
        saved = read_json(folder.capacity_path, Capacity)
        # What made a search fail may have been mended since, so the probes that it spoilt are taken again.
        kept = takewhile(lambda each: saved.went_well or not (each.fault or each.failed), saved.probes)
        search.state = replace(state, probes=tuple(kept))
    return search


def run_search(job: Job, path: Path, name: str, runner: JobRunner) -> Capacity:
    """Runs or resumes a search. It saves `capacity.json` after every probe, and Ctrl-C prints the answer so far."""
    search, folder = validate_search(job, path, runner), SweepFolder(path)
    prices = Prices.of(asdict(job.config.engine))
    if (job.config.workload.num_prompts or 0) > 0:
        say("A search sets the length of each probe itself, so workload.num_prompts does not apply.")
    listing = Listing([f"workload.{job.config.search.name}"])
    with open_sweep(folder, listing, name, job.config.mlflow, runner) as sweep:
        for run in folder.runs():
            if int(run.path.name) >= len(search.state.probes):
                folder.set_aside(int(run.path.name))

        def take(plan: ProbePlan) -> Probe:
            if search.state.probes:
                write_json(folder.capacity_path, so_far := conclude(search.state, prices))
                say(capacity_view.progress_line(so_far))
            return _take_probe(plan, search, job, sweep)

        try:
            conduct(search, take)
        finally:
            result = conclude(search.state, prices)
            if result.probes:
                write_json(folder.capacity_path, result)
                sweep.failed = not result.went_well
                sweep.open_parent()
                conclude_search(folder)
    return result


def _take_probe(plan: ProbePlan, search: CapacitySearch, job: Job, sweep: SweepRun) -> Probe:
    state = search.state
    number, probe_job = len(state.probes), _probe_job(job, plan, state.probes)
    folder = sweep.folder.job(number)
    say(f"\nProbe {number + 1}: {capacity_view.planned_line(plan, state.config.name, state.probes)}")
    folder.path.mkdir(exist_ok=True)
    endpoints = sweep.runner.planner.plan(probe_job.config).endpoints
    with secrets_masked(job), sweep.runner.host.lend(probe_job, folder.engine_log_path, endpoints) as engine:
        began_s = time.monotonic()
        timeout_s = BACKLOG_TIMEOUT_S if _may_have_left_backlog(state.probes) else IDLE_TIMEOUT_S
        if engine.wait_until_drained(min(timeout_s, plan.deadline_s / 2)) is False:
            say(
                "The server is still busy with other requests, which lowers this probe's result.",
                is_warning=True,
            )
    plan = replace(plan, deadline_s=plan.deadline_s - (time.monotonic() - began_s))
    try:
        analysis = sweep.run_job(number, probe_job, ProbeWatch(plan, state.slos))
    except KeyboardInterrupt:
        if folder.holds_run():
            search.learn(plan, _judged(plan, state.searched, analyse(folder), time.monotonic() - began_s))
        raise
    return _judged(plan, state.searched, analysis, time.monotonic() - began_s)


def _may_have_left_backlog(earlier: Sequence[Probe]) -> bool:
    """Whether the server may still be working on the last probe. Some servers go on with cancelled requests."""
    return bool(earlier) and bool(earlier[-1].cancelled or earlier[-1].failed or earlier[-1].queue_growing)


def _judged(plan: ProbePlan, searched: SearchedLoad, analysis: Analysis, took_s: float) -> Probe:
    summary, provenance = analysis.summary, analysis.provenance
    probe = judge_probe(plan, searched, analysis.measurement)
    fault = None
    if provenance.state == "aborted":
        fault = Check("server_lost", f"The search could not go on, because {provenance.stop_reason}")
    elif analysis.measurement.unjudged.any() and (reason := METRICS["slo_met"].why_unknown(summary)):
        fault = Check("slo_unknown", f"The search could not judge the SLO. {reason}")
    checks = [each["name"] for each in summary["checks"]]
    errors = [each["message"] for each in summary["errors"] if each["count"] <= probe.failed]
    return structs.replace(
        probe,
        goodput=summary["request_goodput"],
        max_in_flight=summary["max_concurrent_requests"],
        partial=summary["partial"],
        client_limit="concurrency_cap" in checks or (summary["slo_miss"] or {}).get("cause") == "client",
        took_s=round(took_s, 3),
        error=errors[0] if errors else None,
        fault=fault,
        evidence=None if fault else probe.evidence,
    )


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
